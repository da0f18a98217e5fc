"""Against grades and figures that others have published."""

import json
import random

import pytest
from support.data import public, read_rows, write_rows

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


@pytest.mark.parametrize(("model", "right"), [("gpt", 471), ("qwen3", 298)])
def test_math500_grades(score, model, right):
    rows = score("math500", public("math500", "outputs", f"{model}.jsonl"))
    assert sum(row["correct"] for row in rows) == pytest.approx(right, abs=1)


@pytest.mark.parametrize(
    "case",
    [
        *("gsm8k", "math500", "gpqa"),
        *("field/bold_answer.gsm8k", "field/other_thinking.gsm8k"),
        *("field/letter_forms.gpqa", "field/other_thinking.gpqa"),
        *("field/base_and_ordinal.math500", "field/several_boxes.math500"),
        "field/think_opened_by_prompt.math500",
    ],
)
def test_faults_reported_of_other_harnesses(score, case):
    rows = score(case.rpartition(".")[2], public("..", "cases", f"{case}.jsonl"))
    assert rows
    assert [row["outcome"] for row in rows] == [row["expected_outcome"] for row in rows]


@pytest.mark.parametrize(
    ("case", "options", "metric"),
    [
        ("lm_second_metric/{}.jsonl", [], "math_verify"),
        ("lm_perplexity_first/{}.jsonl", [], "acc"),
        ("lm_list_metric/{}.jsonl", ["--metric=inst_level_strict_acc"], "inst_level_strict_acc"),
        ("lm_folder/{}", [], "acc"),
    ],
)
def test_drops_that_hide_in_lm_evals_output(capsys, case, options, metric):
    before, after = (str(public("..", "cases", "field", case.format(s))) for s in ("ref", "new"))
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
    assert main(["compare", *files, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(f["n"], f["verdict"]) for f in found["filters"].values()] == [(12, "inconclusive")] * 2
