import json

import pytest
from support.data import sums, write_rows

from quantgate.cli.main import main


def graded(count, wrong=(), **more):
    return [{"problem_id": f"p{n}", "correct": n not in wrong, **more} for n in range(count)]


@pytest.fixture
def compare(tmp_path, capsys):
    def compare(reference, new, *args, suffix=".jsonl"):
        files = [write_rows(tmp_path / f"{n}{suffix}", r) for n, r in enumerate((reference, new))]
        status = main(["compare", *map(str, files), "--json", *args])
        return status, json.loads(capsys.readouterr().out)

    return compare


@pytest.mark.parametrize(
    ("reference", "new", "status", "verdict", "words"),
    [
        (graded(200), graded(200, range(20)), 1, "fail", "a drop of 10.0 points"),
        (graded(200, range(20)), graded(200), 0, "pass", "a drop of -10.0 points"),
        (graded(10), graded(10), 1, "inconclusive", "63 more items"),
        (
            graded(200, range(200)),
            graded(200, range(200)),
            1,
            "inconclusive",
            "the baseline scores only 0.0%",
        ),
        (graded(200), graded(50), 2, "invalid", "150 are only in"),
        (graded(9), graded(9) + graded(1), 2, "invalid", "'p0' is there twice"),
        (graded(9), graded(9, outcome="error"), 2, "invalid", "an error in place of an answer"),
        (graded(9, question="a"), graded(9, question="b"), 2, "invalid", "another question"),
    ],
    ids=["drop", "gain", "few", "zero", "subset", "repeat", "error", "other items"],
)
def test_verdicts(compare, reference, new, status, verdict, words):
    found = compare(reference, new)
    assert (found[0], found[1]["verdict"]) == (status, verdict)
    assert words in found[1]["reason"]


@pytest.mark.parametrize("column", [{"outcome": " Error"}, {"Error": "out of memory"}])
def test_an_error_in_any_letter_case_is_not_a_wrong_answer(compare, column):
    assert compare(graded(9), graded(9, range(9), **column))[1]["verdict"] == "invalid"


def test_flips_have_causes(compare):
    new = graded(100, range(3))
    new[0]["outcome"] = "truncated"
    causes = compare(graded(100, [50]), new)[1]["causes"]
    assert causes == {
        "right_to_wrong": {"truncated": 1, "wrong": 2},
        "wrong_to_right": {"wrong": 1},
    }


def test_continuous_scores_get_a_paired_t(compare):
    before = [{"problem_id": n, "score": 0.5 + n % 7 / 20} for n in range(40)]
    after = [{**row, "score": row["score"] - 0.1 + n % 3 / 50} for n, row in enumerate(before)]
    status, found = compare(before, after)
    assert (status, found["test"]) == (1, "paired t")


def test_greedy_outputs_give_the_comparison_that_scripts_read(compare, tmp_path):
    def outputs(**texts):
        return [{name: {"text": text, "token_ids": None} for name, text in texts.items()}]

    out = tmp_path / "out.json"
    sides = outputs(a="same", b="abcdef"), outputs(b="abX", a="same")
    compare(*sides, "--label=awq", f"--out={out}", suffix=".json")
    assert json.loads(out.read_text()) == {
        "label": "awq",
        "prompts": 2,
        "exact_match": "1/2",
        "mean_prefix_kept": 0.6,
        "detail": [
            {"prompt": "a", "exact": True, "common_prefix_chars": 4, "ref_chars": 4},
            {"prompt": "b", "exact": False, "common_prefix_chars": 2, "ref_chars": 6},
        ],
    }


@pytest.mark.parametrize(("models", "has_mean"), [("aa", True), ("ab", False)])
def test_score_gives_a_mean_only_over_runs_of_one_model(tmp_path, capsys, models, has_mean):
    files = [
        write_rows(tmp_path / f"{n}.jsonl", [{"output": str(n), "gold_answer": "1", "model": m}])
        for n, m in enumerate(models)
    ]
    assert main(["score", "--task=gsm8k", *map(str, files)]) == 0
    assert ("2 runs: accuracy 50.0%" in capsys.readouterr().err) is has_mean


def samples(count, **metrics):
    """As lm-eval logs them. A metric is a function of the item's number."""
    return [
        {"doc_id": n, "filtered_resps": ["a"], "filter": "none", "metrics": [*metrics]}
        | {name: value(n) for name, value in metrics.items()}
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("metric", "good", "bad"),
    [
        ("perplexity", lambda n: -1.0 - n % 3, lambda n: -1.5 - n % 3),
        ("word_perplexity", lambda n: [-40.0 - n, 20], lambda n: [-50.0 - n, 20]),
        ("bits_per_byte", lambda n: [-40.0 - n, 90], lambda n: [-60.0 - n, 90]),
        ("inst_level_loose_acc", lambda n: [True, True], lambda n: [True, n % 3 > 0]),
        ("bleu", lambda n: ["a b c d e", "a b c d e"], lambda n: ["a b c d e", f"a b {n}"]),
        ("f1", lambda n: [n % 2, n % 2], lambda n: [n % 2, 1]),
    ],
)
def test_each_of_lm_evals_metrics_is_judged_in_its_direction(compare, metric, good, bad):
    better, worse = (samples(120, acc=lambda n: 1, **{metric: one}) for one in (good, bad))
    status, found = compare(better, worse)
    assert (status, found["metric"]) == (1, metric)
    assert compare(worse, better)[0] == compare(better, worse, "--metric=acc")[0] == 0


def test_a_metric_on_too_few_items_for_a_bound_claims_to_see_nothing(compare):
    rows = samples(3, bits_per_byte=lambda n: [-40.0 - n, 90])
    found = compare(rows, rows)[1]
    assert (found["verdict"], found["could_see"]) == ("inconclusive", "")


def test_folders_are_paired_by_task_with_the_directions_that_lm_eval_states(tmp_path, capsys):
    def folder(name, **tasks):
        time, place = "2026-01-02T03-04-05.6", tmp_path / name / "org__model"
        for task, slips in tasks.items():
            rows = samples(120, slips=lambda n, slips=slips: float(n < slips))
            write_rows(place / f"samples_{task}_{time}.jsonl", rows)
        stated = {"higher_is_better": {task: {"slips": False} for task in tasks}}
        write_rows(place / f"results_{time}.json", [stated])
        return str(place.parent)

    few, many, part = folder("a", x=20, y=20), folder("b", x=20, y=60), folder("c", x=20)
    assert [main(["compare", *sides]) for sides in ((few, many), (many, few))] == [1, 0]
    assert main(["compare", few, part]) == 2
    assert "120 are only in" in capsys.readouterr().out


@pytest.mark.parametrize("metric", ["f1", "mcc"])
def test_a_metric_of_classes_is_not_taken_for_accuracy(compare, metric):
    def side(chosen):
        return samples(2000, **{metric: lambda n: [int(n < 60), int(n in chosen)]})

    sound = {*range(40), *range(60, 100)}
    status, found = compare(side(sound), side(()))
    assert (status, found["new"]) == (1, 0)
    assert found["reference"] == pytest.approx({"f1": 4 / 7, "mcc": 0.5624}[metric], abs=1e-4)
    assert compare(side(sound), side(sound - {0, 1, 2}))[1]["verdict"] == "inconclusive"


def test_a_small_tasks_collapse_in_a_folder_is_never_a_pass(tmp_path, capsys):
    for side, solved in (("ref", 8), ("new", 0)):
        tasks = {f"big{n}": samples(150, acc=lambda n: float(n % 3 > 0)) for n in range(20)}
        tasks["small"] = samples(30, acc=lambda n, solved=solved: float(n < solved))
        for name, rows in tasks.items():
            write_rows(tmp_path / side / f"samples_{name}_2026-01-02T03-04-05.6.jsonl", rows)
    assert main(["compare", str(tmp_path / "ref"), str(tmp_path / "new"), "--strict"]) == 1
    assert "(small, acc): it scores 0.0% against the reference's 26.7%" in capsys.readouterr().out


def test_rows_of_two_graders_are_graded_again_or_paired_with_a_warning(compare):
    answer = {"output": "So **14** for 2 letters.", "gold_answer": "14"}
    old, new = graded(100, range(100), **answer), graded(100, grader="gsm8k 2", **answer)
    status, found = compare(new, old)
    assert (status, found["drop"]) == (0, 0)
    assert "both were graded again" in found["notes"][0]
    notes = compare(graded(100, grader="gsm8k 2"), graded(100))[1]["notes"]
    assert "a difference may be the graders'" in notes[0]


def test_metric_chooses_among_quantgates_own(compare):
    def rows(wrong):
        metrics = ({"acc": 1.0, "acc_norm": float(n >= wrong)} for n in range(120))
        return [{"problem_id": n, "outcome": "scored", "metrics": m} for n, m in enumerate(metrics)]

    assert [compare(rows(0), rows(30), f"--metric={m}")[0] for m in ("acc", "acc_norm")] == [0, 1]


def test_runs_on_other_prompts_are_compared_with_a_warning(project, capsys):
    project.configure([{"engine": "solver", "quantization": "bf16"}])
    write_rows(project.path / "sums.jsonl", sums(8))
    for out, more in (("a", []), ("b", []), ("c", ["--system=Be brief."])):
        assert main(["generate", "--task=gsm8k", "--data=sums.jsonl", f"--out={out}", *more]) == 0
    for out in "bc":
        main(["compare", "a", out])
        assert ("different prompts" in capsys.readouterr().err) is (out == "c")


@pytest.mark.parametrize(
    ("task", "change", "file"),
    [
        (["--task=gsm8k", "--data=sums.jsonl"], "--max-tokens=9", ""),
        (["--task=gsm8k", "--data=sums.jsonl"], "--temperature=0.5", ""),
        (["--task=greedy", "--data=prompts.jsonl"], "--max-tokens=9", "/greedy.json"),
    ],
)
def test_runs_with_other_sampling_are_not_compared(project, capsys, task, change, file):
    project.configure([{"engine": "solver", "quantization": "bf16"}])
    write_rows(project.path / "sums.jsonl", sums(8))
    for out, more in (("a", []), ("b", [change])):
        assert main(["generate", *task, "--max-tokens=12", f"--out={out}", *more]) == 0
    assert main(["compare", f"a{file}", f"b{file}"]) == 2
    assert "INVALID: the two were generated with other settings" in capsys.readouterr().out


@pytest.mark.parametrize("metric", ["f1", "mcc"])
@pytest.mark.parametrize("always", [0, 1])
def test_one_class_for_every_item_does_not_pass_against_a_reference_near_zero(
    compare, metric, always
):
    def side(chosen):
        return samples(300, **{metric: lambda n: [int(n < 6), int(chosen(n))]})

    status, found = compare(side(lambda n: n == 0 or n > 230), side(lambda n: always))
    assert (status, found["verdict"]) == (1, "inconclusive")
