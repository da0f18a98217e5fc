"""Against grades and figures that others have published."""

import json
import random
from pathlib import Path

import pytest
from support.data import graded_endings, public, read_rows, task, write_rows

from quantgate.cli.main import main


@pytest.fixture
def score(capsys):
    def score(name, path):
        assert main(["score", "--task", name, str(path)]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]

    return score


@pytest.mark.parametrize("model", ["6b_finetuning", "175b_verification"])
def test_gsm8k_grades_are_the_authors(score, model):
    rows = score("gsm8k", public("gsm8k", "outputs", f"{model}.jsonl"))
    assert len(rows) == 1319
    assert [row["correct"] for row in rows] == [row["published_correct"] for row in rows]


@pytest.mark.parametrize(("model", "right"), [("gpt", 481), ("qwen3", 299)])
def test_math500_grades(score, model, right):
    """math-verify alone finds 471 and 298. It does not read `pi` with no backslash."""
    rows = score("math500", public("math500", "outputs", f"{model}.jsonl"))
    assert sum(row["correct"] for row in rows) == pytest.approx(right, abs=1)


@pytest.mark.parametrize("name", ["gsm8k", "math500", "gpqa"])
def test_faults_reported_of_other_harnesses(score, name):
    rows = score(name, Path(__file__).with_name("cases") / f"{name}.jsonl")
    assert rows
    assert [row["outcome"] for row in rows] == [row["expected_outcome"] for row in rows]


def lm_eval_rows(steady, falling, has_fallen):
    """As lm-eval logs them. If it has fallen, the last metric is lost on a third of the items."""
    rows = []
    for number in range(90):
        is_right = not (has_fallen and number % 3 == 0)
        metrics = steady | {falling: [True, is_right] if "inst" in falling else float(is_right)}
        about = {"doc_id": number, "filtered_resps": ["a"], "filter": "none", "metrics": [*metrics]}
        rows.append(about | metrics)
    return rows


@pytest.mark.parametrize(
    ("steady", "metric", "options", "is_folder"),
    [
        ({"exact_match": 1.0}, "math_verify", [], False),
        ({"perplexity": -2.0}, "acc", [], False),
        ({}, "inst_level_strict_acc", ["--metric=inst_level_strict_acc"], False),
        ({}, "acc", [], True),
    ],
    ids=["second metric", "perplexity first", "list metric", "one task of a folder"],
)
def test_drops_that_hide_in_lm_evals_output(capsys, tmp_path, steady, metric, options, is_folder):
    paths = []
    for side in ("ref", "new"):
        name = "samples_{}_2024-08-01T09-00-00.000001.jsonl"
        rows = lm_eval_rows(steady, metric, has_fallen=side == "new")
        file = write_rows(tmp_path / side / name.format("sums"), rows)
        write_rows(tmp_path / side / name.format("words"), lm_eval_rows(steady, metric, False))
        paths.append(str(file.parent if is_folder else file))
    before, after = paths
    assert main(["compare", before, after, "--json", *options]) == 1
    assert json.loads(capsys.readouterr().out)["metric"] == metric
    assert main(["compare", after, before, *options]) == 0


@pytest.mark.parametrize(
    ("build", "flips", "p", "points", "verdict"),
    [
        ("kv4", (34, 30), 0.35, (0.8, -2.4, 4.0), "pass"),
        ("awq_w4", (31, 23), 0.17, (1.6, -1.3, 4.6), "pass"),
        ("gptq_w4", (32, 22), 0.11, (2.0, -0.9, 5.0), None),
        ("gptq_w3", (88, 20), 1e-11, (13.6, 9.8, 17.6), "fail"),
        ("awq_w3", (171, 9), 3e-40, (32.4, 28.0, 36.9), "fail"),
    ],
)
def test_paired_figures_in_any_row_order(tmp_path, capsys, build, flips, p, points, verdict):
    folder = public("math500", "graded")
    rows = read_rows(folder / f"{build}.jsonl")
    random.Random(0).shuffle(rows)
    new = write_rows(tmp_path / "new.jsonl", rows)
    status = main(["compare", str(folder / "baseline.jsonl"), str(new), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert (found["right_to_wrong"], found["wrong_to_right"]) == flips
    assert found["p_value"] == pytest.approx(p, rel=0.02 if p > 0.01 else 0.5)
    assert tuple(round(100 * x, 1) for x in (found["drop"], *found["interval"])) == points
    assert status == (verdict == "fail")
    assert verdict in (None, found["verdict"])


def test_lm_evals_samples_are_compared_filter_by_filter(capsys):
    files = [str(public("lm_eval", f"samples_{name}.jsonl")) for name in ("reference", "gptq")]
    assert main(["compare", *files, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [(f["n"], f["verdict"]) for f in found["filters"].values()] == [(12, "inconclusive")] * 2


def test_lm_eval_logs_that_name_no_filter_have_one_for_each_pass(tmp_path, capsys):
    for name, right in (("ref", 54), ("new", 30)):
        passes = [[1.0] * 60, [float(n < right) for n in range(60)]]
        rows = [
            {"doc_id": n, "filtered_resps": ["a"], "exact_match": score}
            for scores in passes
            for n, score in enumerate(scores)
        ]
        write_rows(tmp_path / name / "samples_sums.jsonl", rows)
    assert main(["compare", str(tmp_path / "ref"), str(tmp_path / "new")]) == 1
    assert "fail" in capsys.readouterr().out.lower()


def test_the_original_math_layout_has_its_answer_in_its_solution(tmp_path):
    rows = [{"problem": "Halve 1.", "solution": "It is $\\boxed{\\frac{1}{2}}$."}]
    [item] = task("math500", data=str(write_rows(tmp_path / "math.jsonl", rows))).items
    assert item.fields["gold_answer"] == "\\frac{1}{2}"


@pytest.mark.parametrize(
    ("name", "rows", "disagreements"), [("development", 780, 7), ("held_out", 150, 12)]
)
def test_the_graders_agree_with_the_labelled_endings(name, rows, disagreements):
    graded = [*graded_endings(name)]
    missed = [row["id"] for row in graded if row["outcome"] != row["expected_outcome"]]
    assert (len(graded), len(missed) <= disagreements) == (rows, True), missed
