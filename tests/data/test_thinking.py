"""Reasoning marks are found in a model's own template and tokenizer."""

import io
import json
from contextlib import redirect_stdout

import pytest
from support.data import installed, write_rows
from support.tiny import TEMPLATE, write_tokenizer

from quantgate import Prompt
from quantgate.cli.main import main
from quantgate.data.thinking import Marks, after_reasoning, marks_among, reply_of


def template(name):
    [file] = installed("trl", f"trl/chat_templates/{name}.jinja")
    return file.read_text()


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen3", "<think>\nIt is 6.\n</think>\n\nSeven."),
        (
            "gptoss",
            "<|channel|>analysis<|message|>It is 6.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Seven.",
        ),
    ],
)
def test_a_real_template_gives_its_marks(tiny_tokenizer, name, output):
    marks = tiny_tokenizer.with_template(template(name)).marks
    assert output.startswith(marks.start)
    assert reply_of(output, marks).strip() == "Seven."
    assert reply_of(output[: output.index("6")], marks) == ""


def test_a_model_that_does_not_reason_has_none(tiny_tokenizer):
    assert tiny_tokenizer.with_template(template("llama3_1")).marks is None


def test_marks_that_no_list_has_are_learnt(tiny_tokenizer):
    own = TEMPLATE.replace(
        "{{ m.content }}",
        "{% if m.thinking %}<muse>{{ m.thinking }}<speak>{% endif %}{{ m.content }}",
    )
    assert tiny_tokenizer.with_template(own).marks == Marks("<muse>", "<speak>")
    tokens = ["<|START_THINKING|>", "<|END_THINKING|>", "<|START_TURN|>", "<|END_TURN|>"]
    assert marks_among(tokens) == Marks(*tokens[:2])


def test_a_prompt_may_open_the_reasoning(tiny_tokenizer):
    tokenizer = tiny_tokenizer.with_template(TEMPLATE + "<think>\n")
    marks = tokenizer.marks_after(
        tokenizer.encode(Prompt(messages=[{"role": "user", "content": "Hi"}]))
    )
    assert reply_of("The answer is 6, or", marks) == ""
    assert reply_of("The answer is 6, or</think>7", marks) == "7"


def generate(project, tokenizer, row, *options, **args):
    write_tokenizer(project.path / "tiny", **tokenizer)
    project.configure([{"engine": "solver", "quantization": "bf16", "args": args}])
    write_rows(project.path / "one.jsonl", [row])
    assert main(["generate", "--task=gsm8k", "--data=one.jsonl", "--out=out", *options]) == 0
    with redirect_stdout(io.TextIOWrapper(graded := io.BytesIO())):
        assert main(["score", "--task=gsm8k", "out/gsm8k_run0.jsonl"]) == 0
        return json.loads(graded.getvalue())


def test_marks_that_are_special_tokens_stay_in_the_output(project):
    row = generate(
        project,
        {"special": ["[THINK]", "[/THINK]"]},
        {"question": "What is 9+9?", "answer": "#### 18"},
        thinking="[THINK]The answer is 9. Or not[/THINK]",
        reply="That makes 18.",
    )
    assert row["outcome"] == "correct"
    assert row["output"].endswith("[/THINK]That makes 18.")


@pytest.mark.parametrize(
    ("tokenizer", "thinking"),
    [
        ({"special": ["<reason>", "</reason>"]}, "<reason>The answer is 9. Or not</reason>"),
        ({"template": TEMPLATE + "<think>\n"}, "The answer is 9. Or is it not</think>"),
    ],
    ids=["special tokens", "opened by the prompt"],
)
def test_an_answer_cut_off_while_reasoning_earns_nothing(project, tokenizer, thinking):
    row = {"question": "2+7?", "answer": "#### 9"}
    graded = generate(project, tokenizer, row, "--max-tokens=21", thinking=thinking)
    assert (graded["outcome"], graded["correct"]) == ("truncated", False)


@pytest.mark.parametrize(
    ("output", "reply"),
    [
        *((label, label) for label in ("analysis", "analysis_team", "analysis-report")),
        ("analysisWe need to add 6 and", ""),
        (
            "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
            "<|channel|>final <|constrain|>json<|message|>{}",
            "{}",
        ),
    ],
)
def test_only_harmonys_own_channels_are_taken_for_them(output, reply):
    assert reply_of(output) == reply


def test_the_marks_of_a_call_outlast_the_reasoning():
    call = "<|tool_call_start|>[f()]<|tool_call_end|>"
    assert after_reasoning(f"<think>Hm</think>{call}", Marks("<think>", "</think>")) == call


@pytest.mark.parametrize(
    ("start", "reply"),
    [("[START OF NOTES]", "\n[START OF REPLY]\n"), ("My reasoning:\n", "\nMy answer:\n")],
)
def test_marks_of_any_spelling_come_from_the_template(tiny_tokenizer, start, reply):
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.reasoning_content %}"
        f"{start}{{{{ m.reasoning_content }}}}{reply}"
        "{% endif %}{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    marks = tiny_tokenizer.with_template(source).marks
    assert reply_of(f"{start}Perhaps 6.{reply}It is 8.", marks).strip() == "It is 8."
    assert reply_of(f"{start}Perhaps 8, and once more", marks) == ""
