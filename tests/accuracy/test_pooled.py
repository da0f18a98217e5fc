"""The verdict across a variant's tasks."""

import json
from pathlib import Path

import pytest
from support.gated import A_LITTLE, SIZES, configure_tasks, run_checks

from quantgate.accuracy.drop import DropTest, compare_scores
from quantgate.accuracy.pooled import with_pooled_check
from quantgate.accuracy.scores import Score
from quantgate.cli.main import main
from quantgate.core.payloads import AccuracyPayload
from quantgate.core.results import Check
from quantgate.core.rule import decide
from quantgate.core.thresholds import Thresholds


def task(name, count, wrong, requests=None, side="against_reference"):
    """The check of a task on which the baseline has every item right."""
    before, now = ({str(n): Score(n >= k, "") for n in range(count)} for k in (0, wrong))
    found = compare_scores(before, now, DropTest(Thresholds()))
    payload = AccuracyPayload(flips=found.flips, requests=[requests or name], **{side: found.falls})
    build = {"variant": "v", "engine": "e", "model": "m", "quantization": "nf4"}
    check = Check(id=f"test[{name}]", kind="accuracy", workload=name, payload=payload, **build)
    return check.judged([decide(found.gate)])


def pooled(*tasks, excused=(), task_count=None):
    checks = with_pooled_check(tasks, excused, task_count or len(tasks), Thresholds())
    return {check.workload: check for check in checks}


def failed(checks):
    return [name for name, check in checks.items() if check.verdict == "fail"]


@pytest.mark.parametrize(
    ("side", "gate"),
    [("against_reference", "accuracy_drop"), ("against_accepted", "accuracy_regression")],
)
def test_a_drop_that_no_task_shows_alone_fails_them_together(side, gate):
    checks = pooled(*(task(name, 200, 4, side=side) for name in "abc"))
    assert (failed(checks), checks["all tasks"].failed_gates) == (["all tasks"], {gate})
    assert checks["all tasks"].metrics["p_value"] == pytest.approx(0.5**12)


def test_a_regression_that_is_in_doubt_at_the_matrixs_level_is_not_dropped():
    def fallen(name):
        own = task(name, 100, 5, side="against_accepted").payload.against_accepted
        return task(name, 100, 0).with_payload(against_accepted=own)

    thresholds = Thresholds(levels={"accuracy": 1e-4})
    *_, check = with_pooled_check([fallen("a"), fallen("b")], (), 2, thresholds)
    assert check.verdict == "inconclusive"


def test_the_recovery_has_an_interval():
    found = pooled(*(task(name, 200, 4) for name in "abc"))["all tasks"].metrics
    assert found["recovery_low"] < found["recovery"] == pytest.approx(0.98)
    assert found["recovery"] < found["recovery_high"] < 1


def test_a_small_tasks_collapse_fails_though_the_pool_hides_it():
    assert failed(pooled(task("a", 700, 0), task("b", 700, 0), task("small", 12, 12))) == ["small"]


def test_the_same_answers_graded_twice_count_once():
    assert [*pooled(*(task(name, 200, 4, requests="same") for name in "abc"))] == [*"abc"]


def test_a_task_that_is_expected_to_fail_adds_no_items():
    checks = pooled(task("a", 200, 0), task("b", 200, 0), task("c", 200, 99), excused=["test[c]"])
    assert (failed(checks), checks["all tasks"].metrics["items"]) == (["c"], 400)


def test_some_of_the_tasks_give_no_verdict():
    checks = pooled(task("a", 200, 4), task("b", 200, 4), task_count=3)
    assert ([*checks], checks["a"].payload.unpooled) == (["a", "b"], (2, 3))


def run(project, **options):
    checks = run_checks(project, "accuracy", **options)
    return {check.workload: check for check in checks if check.quantization == "nf4"}


def test_a_build_that_fails_only_across_tasks_has_nothing_stored(project):
    configure_tasks(project, A_LITTLE)
    checks = run(project, update=True)
    assert (failed(checks), checks["a"].update) == (["all tasks"], "refused")
    assert {Path(file).name for file in project.stored()} == {"bf16.json"}


def test_shards_reach_the_same_verdict(project):
    def gates(folder):
        checks = json.loads(Path(folder, "results.json").read_text())["checks"]
        return {check["id"]: check["gates"] for check in checks}

    configure_tasks(project, {}, others=["int8"])
    run(project, update=True)
    configure_tasks(project, A_LITTLE, others=["int8"])
    assert failed(run(project)) == ["all tasks"]
    for index in (1, 2):
        run(project, shard=f"{index}/2", out=f"parts/{index}")
    assert main(["merge", "parts", "--out=all"]) == 1
    assert gates("all") == gates("quantgate-results")


def test_of_overlapping_tasks_the_largest_is_pooled(project):
    def spec(name, data="a", **keys):
        return {"name": name, "task": "gsm8k", "data": f"{data}.jsonl", "max_tokens": 24, **keys}

    samples = [spec(f"r{n}", limit=100, subset="random", subset_seed=n) for n in (1, 2)]
    wrong = [1000 * at + 100 + n for at in range(3) for n in range(4)]
    tasks = [spec("smoke", limit=10), *samples, spec("again"), *(spec(n, n) for n in SIZES)]
    configure_tasks(project, {"wrong": wrong}, tasks=tasks)
    found = run(project, update=True, allow_inconclusive=True)["all tasks"].metrics
    assert (found["items"], found["right_to_wrong"]) == (600, 12)


@pytest.mark.parametrize(("limit", "verdict"), [(None, "pass"), (1.5, "pass"), (1.2, "fail")])
def test_longer_answers_are_reported_and_may_be_limited(project, limit, verdict):
    budget = {"nf4": {"length_ratio": limit}} if limit else {}
    configure_tasks(project, {"thinking": "So "}, {"a": 200}, budget=budget)
    check = run(project, update=True)["a"]
    low, ratio, high = (check.metrics[f"length_ratio{end}"] for end in ("_low", "", "_high"))
    assert 1.3 < low < ratio < high < 1.4
    assert check.verdict == verdict
    assert ("as long as the reference's" in check.reason) is bool(limit)
