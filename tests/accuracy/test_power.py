"""A task that cannot reliably pass is found when it is recorded, and its advice mends it."""

import re

import pytest
from support.data import sums, write_rows
from support.gated import configure_tasks

import quantgate


@pytest.fixture
def gate(project):
    def gate(size, nf4=None, bf16=None, task=None, **options):
        write_rows(project.path / "sums.jsonl", sums(size))
        builds = {"bf16": bf16 or {}, "nf4": nf4 or {}}
        project.configure(
            [{"engine": "solver", "quantization": q, "args": args} for q, args in builds.items()],
            tasks=[{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12, **(task or {})}],
        )
        return quantgate.run(kinds=["accuracy"], **options)

    return gate


def advised(check, key):
    return float(re.search(rf"`{key} = ([\d.]+)`", check.reason)[1])


@pytest.mark.parametrize(("size", "wrong"), [(20, 6), (10, 1), (40, 0)])
def test_a_drop_on_too_few_items_is_red(gate, size, wrong):
    assert gate(size, update=True, allow_inconclusive=True).ok
    results = gate(size, nf4={"wrong": [*range(wrong)]})
    assert (results.exit_status, results.checks[1].verdict) == (1, "inconclusive")


def test_too_few_items_are_refused_with_both_ways_to_mend_it(gate, project):
    check = gate(20, update=True).checks[0]
    assert (check.verdict, check.update, project.stored()) == ("inconclusive", "refused", {})
    assert "use at least 73 items" in check.reason
    wider = {"max_drop": advised(check, "max_drop")}
    assert gate(20, task=wider, update=True).ok
    assert gate(20, task=wider).ok
    assert gate(73, update=True).ok


def test_a_lucky_recording_of_a_noisy_task_is_refused(gate):
    builds = {"bf16": {"wrong": [*range(30)]}, "nf4": {"wrong": [*range(30, 48)]}}
    check = gate(198, update=True, **builds).checks[1]
    assert [(one.name, one.verdict) for one in check.gates] == [
        ("accuracy_drop", "pass"),
        ("power", "inconclusive"),
    ]
    assert "runs = " not in check.reason
    assert gate(198, update=True, task={"max_drop": advised(check, "max_drop")}, **builds).ok


def test_a_sampled_reference_shows_its_own_noise_and_more_runs_mend_it(gate):
    def record(**task):
        return gate(
            198, bf16={"luck": 0.1}, task={"temperature": 1, **task}, update=True, quant="bf16"
        )

    [check] = record().checks
    assert check.verdict == "inconclusive"
    assert record(runs=int(advised(check, "runs"))).ok


def test_an_undecided_subset_is_decided_on_all_the_items_unless_doubt_is_allowed(gate):
    assert gate(200, update=True).ok
    allowed = gate(200, limit=20, allow_inconclusive=True).checks[1]
    assert (allowed.verdict, allowed.gates[0].sample_size) == ("inconclusive", 20)
    decided = gate(200, limit=20).checks[1]
    assert (decided.verdict, decided.gates[0].sample_size) == ("pass", 200)
    assert gate(200, limit=20, nf4={"wrong": [*range(20, 60)]}).checks[1].verdict == "fail"


def test_no_wider_limit_is_advised_where_the_scores_are_too_low_for_it(gate):
    builds = {"bf16": {"wrong": [*range(138)]}, "nf4": {"wrong": [*range(35, 173)]}}
    check = gate(198, update=True, **builds).checks[1]
    assert ("use at least" in check.reason, "max_drop" in check.reason) == (True, False)


def test_the_verdict_across_tasks_takes_their_second_looks(project):
    configure_tasks(project, {})
    assert quantgate.run(update=True).ok
    assert quantgate.run(limit=20).ok
