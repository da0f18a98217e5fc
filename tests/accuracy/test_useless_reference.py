"""A reference that could show no drop is refused, or at least never gives a pass."""

import json
from pathlib import Path

import pytest
from support.data import sums, write_rows
from support.gated import items, task_gates

import quantgate
from quantgate.cli.main import main


@pytest.fixture
def check(project):
    write_rows(project.path / "sums.jsonl", sums(100))

    def check(update, task=None, **args):
        variant = {"engine": "solver", "quantization": "bf16", "args": args}
        project.configure([variant], tasks=[task or {"name": "gsm8k", "data": "sums.jsonl"}])
        [found] = quantgate.run(kinds=["accuracy"], update=update).checks
        return found

    return check


@pytest.mark.parametrize("task", [None, {"name": "translation", "data": "en.txt", "tgt": "hi"}])
def test_empty_answers_are_not_recorded(check, project, task):
    Path("en.txt").write_text("One line\n" * 100)
    found = check(True, task, reply=" ")
    assert found.verdict == "invalid"
    assert found.reason.startswith("100 of the reference's 100 answers are empty")
    assert "No snapshot was written" in found.reason
    assert not project.stored()


def test_a_stored_reference_with_over_half_empty_is_invalid_until_recorded_again(check, project):
    check(True)
    [file] = map(Path, project.stored())
    right, empty = '[1.0],"outcomes":["correct"]', '[0.0],"outcomes":["empty"]'
    file.write_text(file.read_text().replace(right, empty, 51))
    found = check(False)
    assert found.verdict == "invalid"
    assert "51 of the reference's 100 answers are empty" in found.reason
    assert "--snapshot-update" in str(found.next_steps[-1].run)
    assert check(True).verdict == "pass"
    assert empty not in file.read_text()


def test_likeness_to_nothing_is_not_a_pass():
    """The items that `limit` keeps may be the reference's few empty ones."""
    [gate] = task_gates(items([0.0] * 20), items([0.0] * 20), is_likeness=True)
    assert gate.verdict == "inconclusive"


def graded(n, is_lost, **lost):
    return {"problem_id": n, "correct": not is_lost, **(lost if is_lost else {})}


def lm_eval(n, is_lost, **lost):
    return {"doc_id": n, "filtered_resps": [], "acc": int(not is_lost), **(lost if is_lost else {})}


@pytest.mark.parametrize(
    ("row", "count", "lost", "verdict", "words"),
    [
        (graded, 100, {"outcome": "empty"}, "pass", "a drop of 0.0"),
        (graded, 101, {"outcome": "empty"}, "invalid", "101 of the reference's 200 answers are"),
        (graded, 101, {"output": " "}, "invalid", "answers are empty"),
        (lm_eval, 101, {"resps": [["\n"]]}, "invalid", "answers are empty"),
        (graded, 200, {"outcome": "truncated"}, "inconclusive", "200 of its answers were cut off"),
        (graded, 197, {"outcome": "unparsed"}, "inconclusive", "197 of its answers hold nothing"),
        (graded, 200, {"outcome": "wrong"}, "inconclusive", "Use an easier task"),
    ],
)
def test_the_baseline_of_compare(tmp_path, capsys, row, count, lost, verdict, words):
    file = write_rows(tmp_path / "rows.jsonl", [row(n, n < count, **lost) for n in range(200)])
    status = main(["compare", str(file), str(file), "--json", "--strict"])
    found = json.loads(capsys.readouterr().out)
    assert (found["verdict"], status == 0) == (verdict, verdict == "pass")
    assert words in found["reason"]
