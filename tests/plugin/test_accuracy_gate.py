"""The accuracy check from end to end. `tests/accuracy` has its rules and its steps."""

import pytest
from support.data import sums, write_rows


@pytest.fixture
def gate(project):
    """Runs the accuracy benchmark, with these arguments for nf4."""
    write_rows(project.path / "sums.jsonl", sums(300))

    def gate(*options, nf4=None, **tables):
        variants = [
            {"engine": "solver", "quantization": name, "args": args or {}}
            for name, args in (("bf16", {}), ("nf4", nf4))
        ]
        spec = {"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 16}
        project.configure(variants, tasks=[spec], **tables)
        gate.result = project.run("benchmarks/test_accuracy.py", *options)
        return project.verdicts("accuracy")

    return gate


def wrong(count):
    return {"wrong": [*range(count)]}


def test_a_drop_fails_with_its_flips_and_is_never_accepted(gate, project):
    assert gate("--snapshot-update") == {"bf16": "pass", "nf4": "pass"}
    before = project.stored()
    assert b"What is" not in b"".join(before.values())
    assert gate("--snapshot-update", nf4=wrong(30))["nf4"] == "fail"
    gate.result.stdout.fnmatch_lines(
        [
            "FAIL: it scores 90.0% against the reference's 100.0% on 300 items, a drop of 10.0 *",
            "  right to wrong: 30",
            "*set `accuracy_drop = 0.16` (16 points) under [[]budget.nf4]*",
        ]
    )
    assert project.stored() == before
    options, budget = ("--snapshot-update", "--qg-accept-regression"), {"accuracy_drop": 0.16}
    assert gate(*options, nf4=wrong(30), budget={"nf4": budget})["nf4"] == "pass"


def test_the_matrixs_level_does_not_change_with_the_selection(gate, project):
    """Seven flips give p = 0.008: a failure alone, but not among several tests."""
    gate("--snapshot-update")
    found = []
    for options in ([], ["-k", "nf4"], ["--qg-quant=nf4"]):
        assert gate(*options, nf4=wrong(7))["nf4"] == "pass"
        found.append(project.check("nf4", "accuracy")["gates"])
    assert found[0] == found[1] == found[2]
    assert gate(nf4=wrong(7), false_alarms=1)["nf4"] == "fail"
