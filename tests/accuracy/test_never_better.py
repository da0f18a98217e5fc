"""A worse answer, or less evidence, never turns a failure into a green run."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support.data import sums, write_rows
from support.gated import items, task_gates

import quantgate
from quantgate.accuracy.batch.outputs import Meta
from quantgate.cli.main import main
from quantgate.config.variant import Budget
from quantgate.core.thresholds import Thresholds


def gates(before, now, tolerated=0.0, is_likeness=False):
    thresholds = Thresholds(budget=Budget(kl=0.0, accuracy_drop=tolerated))
    return task_gates(items(before), items(now), items(before), thresholds, is_likeness=is_likeness)


@st.composite
def declines(draw):
    """A baseline's scores, and steps that each lower one score, to well past a failure."""
    score = draw(st.sampled_from([st.sampled_from([1.0, 1.0, 0.0]), st.floats(0.2, 1)]))
    before = draw(st.lists(score, min_size=20, max_size=20)) * draw(st.sampled_from([1, 3, 6]))
    # A few items start better than they were.
    start = [1.0] * 6 + before[6:]
    item, factor = st.integers(0, 19), st.sampled_from([0.0, 0.0, 0.5, 0.9])
    return before, start, draw(st.lists(st.tuples(item, factor), min_size=25, max_size=25))


@settings(max_examples=20)
@given(declines(), st.sampled_from([0.0, 0.03]), st.booleans())
# The last step leaves only scores of 0 and 1, which get another test.
@example(([1.0] * 120, [0.0] * 5 + [1.0] * 115, [(5, 0.5), (5, 0.0)]), 0.0, False)
def test_lowering_a_score_never_lifts_a_failure(decline, tolerated, is_likeness):
    before, start, steps = decline
    now, failed = [*start], set()
    for item, factor in steps:
        now[item] *= factor
        found = gates(before, now, tolerated, is_likeness)
        assert failed <= (failed := {gate.name for gate in found if gate.verdict == "fail"})


@settings(max_examples=50)
@given(st.integers(20, 120), st.integers(0, 12), st.floats(0, 1, exclude_max=True))
@example(120, 9, 0.99)
def test_one_partly_right_answer_never_lifts_a_failure(count, wrong, score):
    def fails(last):
        now = [0.0] * wrong + [1.0] * (count - wrong - 1) + [last]
        return gates([1.0] * count, now, 0.03)[0].verdict == "fail"

    assert fails(1.0) <= fails(score) <= fails(0.0)


@settings(max_examples=30)
@given(st.integers(1, 99))
def test_a_smaller_limit_is_labelled_and_passes_only_on_enough_items(limit):
    now = [1.0] * 100 + [0.0] * 20
    assert gates([1.0] * 120, now)[0].verdict == "fail"
    [gate] = gates([1.0] * 120, now[:limit])
    assert (gate.sample_size, gate.verdict) == (limit, "pass" if limit > 72 else "inconclusive")


def write_run(folder, run, wrong):
    rows = [
        {"problem_id": f"p{n}", "gold_answer": "1", "output": "2" if n in wrong else "1"}
        for n in range(30)
    ]
    file = write_rows(folder / f"gsm8k_run{run}.jsonl", rows)
    stored = {"run": run, "seed": run, "temperature": 1.0}
    Meta(quantgate="0", started="", rows=30, settings=stored, provenance={}).write(file)
    return file


CHANGES = {
    "wrong": lambda row: row | {"output": "2"},
    "empty": lambda row: row | {"output": ""},
    "null": lambda row: row | {"output": None},
    "cut off": lambda row: row | {"output": "So", "finish_reason": "length"},
    "no answer": lambda row: {key: row[key] for key in row if key != "output"},
    "error": lambda row: row | {"error": "out of memory"},
    "skipped": lambda row: row | {"skipped": "no text"},
    "no row": lambda row: None,
}


@pytest.mark.parametrize("change", [*CHANGES, "no rows", "no run"])
@settings(max_examples=4)
@given(st.sets(st.integers(0, 29), min_size=9), st.sets(st.integers(0, 29)), st.booleans())
def test_compare_stays_red(change, wrong, more, keeps_meta):
    """Only the second run is bad, and the change reaches at least its wrong answers."""
    with TemporaryDirectory() as scratch:
        reference, new = Path(scratch, "reference"), Path(scratch, "new")
        write_run(reference, 0, ()), write_run(reference, 1, ()), write_run(new, 0, ())
        file, command = write_run(new, 1, wrong), ["compare", str(reference), str(new)]
        assume(main(command) == 1)
        if change in CHANGES:
            rows = enumerate(map(json.loads, file.read_text().splitlines()))
            changed = (CHANGES[change](row) if n in wrong | more else row for n, row in rows)
            write_rows(file, filter(None, changed))
        else:
            file.write_text("") if change == "no rows" else file.unlink()
        if not keeps_meta:
            (new / "gsm8k_run1_meta.json").unlink()
        assert main(command) != 0


def test_compare_takes_more_runs_than_the_references_but_no_fewer_and_none_lost(tmp_path, capsys):
    one, two = tmp_path / "one", tmp_path / "two"
    write_run(one, 0, ()), write_run(two, 0, ())
    second = write_run(two, 5, ())
    assert main(["compare", str(one), str(two), "--allow-inconclusive"]) == 0
    assert main(["compare", str(two), str(one)]) == 2
    assert "one holds 1 of the 2 runs that" in capsys.readouterr().out
    second.unlink()
    assert main(["compare", str(one), str(two)]) == 2
    assert "gsm8k_run5.jsonl is missing" in capsys.readouterr().out


def test_the_gate_takes_no_fewer_runs_and_no_fewer_items_than_limit_asks_for(project):
    def check(items=80, update=False, **keys):
        write_rows(project.path / "sums.jsonl", sums(items))
        task = {"name": "gsm8k", "data": "sums.jsonl", "temperature": 1, "runs": 2, **keys}
        project.configure([{"engine": "solver", "quantization": "bf16"}], tasks=[task])
        [found] = quantgate.run(kinds=["accuracy"], update=update).checks
        return found.verdict, " ".join([found.reason, *found.notes])

    check(update=True)
    for keys, verdict, words in [
        ({"runs": 1}, "invalid", "runs: 2 -> 1"),
        ({"items": 75}, "invalid", "5 of its items are no longer in the data"),
        ({"items": 75, "limit": 80}, "invalid", "5 of its items are no longer in the data"),
        ({"limit": 75}, "pass", "compared on 75 of the reference's 80 items"),
    ]:
        found = check(**keys)
        assert (found[0], words in found[1]) == (verdict, True), found
