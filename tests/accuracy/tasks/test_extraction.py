from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import grade, task

from quantgate import InputError
from quantgate.accuracy.tasks import equivalence
from quantgate.accuracy.tasks.health_literacy import extract_rewrite

OUTCOMES = {"correct", "wrong", "unparsed", "truncated", "empty"}
PIECES = [
    "\\boxed{",
    "}",
    "{",
    "####",
    "<think>",
    "</think>",
    "answer is",
    "-",
    ",",
    ".",
    "/",
    "\n",
]
NOISE = st.lists(st.sampled_from(PIECES) | st.text(max_size=4) | st.integers().map(str)).map(
    "".join
)


@pytest.mark.parametrize(
    ("output", "gold", "outcome"),
    [
        ("She pays $1,250.50 in all.", "1250.5", "correct"),
        ("#### 1,20,000", "120000", "correct"),
        ("So \\boxed{12{,}000} bolts, in 3 crates", "12000", "correct"),
        ("It falls to -4.", "4", "wrong"),
        ("Pages 3-4", "4", "correct"),
        ("The answer is 5 + 4 = 9 pens.", "9", "correct"),
        ("#### 2. Add them\nThat makes 31", "31", "correct"),
        ("#### 8\n\nQuestion: And 2 more?\n#### 10", "8", "correct"),
        ("<think>#### 6</think>It is 7.", "6", "wrong"),
        ("maybe 6, or</think>#### 7", "7", "correct"),
        ("<think>It is 6", "6", "unparsed"),
        ("#### 180", "18", "wrong"),
        ("He needs **14** stamps for the 2 letters.", "14", "correct"),
        ("That leaves **8 eggs** after 3 days. Enjoy!", "8", "correct"),
        ("Answer: in 4 weeks she earns **$1,200**.", "1200", "correct"),
        ("The answer is 5, for all **3** of them.", "5", "correct"),
        ("She has **6** bags.\nThat makes 42 pears.", "42", "correct"),
        ("**Step 3:** that makes 42", "42", "correct"),
        ("So **6** x 7 = 42", "42", "correct"),
        ("<answer>12</answer> (3 steps)", "12", "correct"),
        ('{"answer": 12, "steps": 3}', "12", "correct"),
        ("It is \\boxed{3} or \\boxed{4}.", "4", "wrong"),
        ("It is \\boxed{0.5}, or \\boxed{1/2}.", "0.5", "correct"),
        ("[THINK]#### 6[/THINK]It is 7.", "7", "correct"),
        ("<|channel>thought\nThe answer is 6<channel|>So 7.", "7", "correct"),
        ("analysis of the bill gives 7", "7", "correct"),
        ("I cannot say.", "1", "unparsed"),
        (" \n", "0", "empty"),
    ],
)
def test_numbers(output, gold, outcome):
    assert grade(task("gsm8k"), output, f"#### {gold}")["outcome"] == outcome


@pytest.mark.parametrize("gold", ["3-", "#### 1,200.5-", "–3", "(3)", "- 3", "($1,200)"])
def test_a_gold_answer_never_loses_its_minus_sign(gold):
    with pytest.raises(InputError, match="looks negative"):
        grade(task("gsm8k"), "#### 3", gold)


@pytest.mark.parametrize(
    ("output", "outcome"), [("First we have 12", "truncated"), ("#### 12\nTo check", "correct")]
)
def test_an_answer_that_was_cut_off_counts_only_if_marked(output, outcome):
    assert grade(task("gsm8k"), output, "12", finish_reason="length")["outcome"] == outcome


def test_an_engine_error_is_no_wrong_answer():
    grader = task("gsm8k")
    tally = grader.tally()
    tally.add(grade(grader, "", "3", error="too long"))
    tally.add(grade(grader, "3", "3"))
    assert (tally.figures()["accuracy"], tally.figures()["errors"]) == (1, 1)


@given(
    st.integers(-(10**9), 10**9),
    st.sampled_from(["{}", "{:,}", "{:,}.00", "**{}**"]),
    st.sampled_from(["#### {}", "\\boxed{{{}}} after 3 steps", "The answer is {}, from 2 parts."]),
)
def test_a_marked_number_is_found_in_any_spelling(number, spelling, frame):
    output = "Start with 17 and 4.\n" + frame.format(spelling.format(number))
    assert grade(task("gsm8k"), output, str(number))["correct"]
    assert not grade(task("gsm8k"), output, str(number + 1))["correct"]


@given(NOISE)
def test_no_text_breaks_an_extractor(text):
    assert grade(task("gsm8k"), text, "1")["outcome"] in OUTCOMES
    assert grade(task("gpqa"), text, "A")["extracted"] in (None, *"ABCD")
    assert extract_rewrite(f"{text}\n", "low_health_literacy") is None


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        ("(A) and (D) are too heavy. Answer: (b)", "B"),
        ("\\boxed{\\text{D}}", "D"),
        ("C) the heavier isotope", "C"),
        ("The answer is A catalyst, I think", None),
        ("Answer: B or C", None),
        ("\\boxed{B} or \\boxed{C}", None),
        ("The answer is [D: none of these]", "D"),
        ("<answer>\nC\n</answer>", "C"),
        ("```json\n{'final_answer': 'b'}\n```", "B"),
        ("(A) is too polar. So I would choose **D**.", "D"),
        ("The product is (A) or perhaps (B).", None),
        ("It cannot be (C).", None),
        ("Option (C) fails the test.", None),
        ("A) is low\nB) is high\nC) is odd", None),
    ],
)
def test_letters(output, letter):
    assert grade(task("gpqa"), output, "A")["extracted"] == letter


def test_a_gpqa_file_that_holds_the_answers_text_is_refused():
    with pytest.raises(InputError, match="never saw the choices"):
        grade(task("gpqa"), "A", "ten electrons")


def test_mathematics_compares_by_value_and_within_a_time_limit(monkeypatch):
    cases = [
        ("\\boxed{2} was a slip: \\boxed{0.75}", "\\frac34", "correct"),
        ("\\boxed{\\sqrt{8}}", "2\\sqrt{2}", "correct"),
        ("\\boxed{[0,2)}", "[0,2]", "wrong"),
        ("I give up.", "3", "unparsed"),
        ("$x = \\boxed{1}$ or $x = \\boxed{-2}$", "-2,1", "correct"),
        ("\\[\\boxed{1}, \\quad \\boxed{5}\\]", "5", "wrong"),
        ("\\boxed{\\frac12}, or \\boxed{0.5}", "\\frac{1}{2}", "correct"),
        ("\\boxed{1}\n\n\\boxed{5}", "5", "correct"),
        ("\\boxed{1} and after the tax \\boxed{5}", "5", "correct"),
        ("\\boxed{1011_{3}}", "1011_2", "wrong"),
        ("\\boxed{1011_{2}}", "1011_2", "correct"),
        ("\\boxed{52}", "52_8", "correct"),
        ("\\boxed{3rd}", "3", "correct"),
        ("\\boxed{\\text{21st}}", "21", "correct"),
        ("\\boxed{12}", "12^{\\mathrm{th}}", "correct"),
        ("\\boxed{4^{th}}", "5", "wrong"),
    ]
    with closing(task("math500")) as grader:
        assert [grade(grader, *case[:2])["outcome"] for case in cases] == [c[2] for c in cases]
        monkeypatch.setattr(equivalence, "TIME_LIMIT", 1.0)
        slow = grade(grader, "\\boxed{9^{9^{9^{9}}}}", "3")
    assert slow["outcome"] == "wrong"
