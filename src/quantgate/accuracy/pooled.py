"""One verdict for a build across its tasks.

# Accuracy across tasks

Quantization lowers all tasks together. So a build with several tasks also gets a check named
`all tasks`, which tests all their items as one sample. Each task keeps its own verdict too.

- It is made after the build's last test, and before any snapshot is stored. A failure is in the
  exit status and the JUnit file, though no test holds it.
- It needs all the matrix's tasks. With only some, as under `-k`, there is a note in its place.
- If tasks have their own `max_drop`, it takes their mean over the items.
- It leaves out a task with no gold answers or no metric that is a share, one under `xfail`, and one
  that grades the same answers as a larger task.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from msgspec import structs

from quantgate.accuracy.drop import DropTest
from quantgate.core.payloads import AccuracyPayload, Falls, Metrics, PooledPayload
from quantgate.core.results import ALL_TASKS, Check
from quantgate.core.rule import GateResult, decide, finite
from quantgate.core.statistics import PairedTest, paired_test
from quantgate.core.thresholds import POOLED_WEIGHT, Thresholds
from quantgate.steps import snapshot_remedy


def with_pooled_check(
    checks: Sequence[Check], excused: Collection[str], task_count: int, thresholds: Thresholds
) -> list[Check]:
    """One build's checks, and after them the check across its tasks, if it ran them all.

    On fewer, the verdict would vary with -k. The checks whose ids are `excused` add no items.
    """
    compared = [c for c in checks if isinstance(c.payload, AccuracyPayload) and c.payload.flips]
    skipped = [check for check in checks if (check.kind, check.verdict) == ("accuracy", "skipped")]
    tasks = {check.workload: check for check in [*skipped, *compared]}
    if not compared or task_count < 2:
        return list(checks)
    if len(tasks) < task_count:
        noted = compared[0].with_payload(unpooled=(len(tasks), task_count))
        return [noted if check is compared[0] else check for check in checks]
    pooled = pooled_check([*tasks.values()], thresholds, excused)
    return [*checks, pooled] if pooled else list(checks)


def pooled_check(
    checks: Sequence[Check], thresholds: Thresholds, excused: Collection[str] = ()
) -> Check | None:
    """The check across one build's tasks. None if fewer than two of them can be pooled."""
    counted = [check for check in checks if check.id not in excused]
    tasks = _distinct(
        {c.workload: c.payload for c in counted if isinstance(c.payload, AccuracyPayload)}
    )
    reference = {name: t.against_reference for name, t in tasks.items() if t.against_reference}
    accepted = {name: t.against_accepted for name, t in tasks.items() if t.against_accepted}
    if any(tasks[name].max_drop for name in reference):
        limits = [tasks[name].max_drop or thresholds.max_drop for name in reference]
        thresholds = thresholds.with_max_drop(fmean(limits, [f.items for f in reference.values()]))
    drop = DropTest(thresholds, "accuracy_drop", thresholds.budget.accuracy_drop, POOLED_WEIGHT)
    regression = DropTest(thresholds, "accuracy_regression", 0.0, POOLED_WEIGHT)
    sides: list[tuple[GateResult, PairedTest, Mapping[str, Falls]]] = []
    for test, falls in ((drop, reference), (regression, accepted)):
        if len(falls) > 1:
            found = _as_one_sample([*falls.values()], test)
            gate = decide(test.gate(found, len(falls)))
            # As for one task, a fall from the accepted scores counts only if it is significant.
            if test is drop or found.p_value < thresholds.alpha:
                sides.append((gate, found, falls))
    if not sides:
        return None
    member = next(check for check in checks if check.workload in tasks)
    id_ = f"{member.id.partition('[')[0]}[{member.variant}-{ALL_TASKS}]"
    check = Check.begin(structs.replace(member, id=id_, workload=ALL_TASKS))
    check = check.judged(gate for gate, _, _ in sides)
    _, found, deciding = next(side for side in sides if side[0].verdict == check.verdict)
    metrics = drop_metrics(found) | {"items": found.items, "tasks": len(deciding)}
    if len(reference) > 1:
        metrics |= recovery([*reference.values()])
    drops = {name: one.baseline - one.score for name, one in deciding.items()}
    return structs.replace(
        check,
        metrics=metrics,
        # To run it again takes every task, even one that is skipped.
        payload=PooledPayload(drops, members=[one.id for one in checks]),
        remedy=snapshot_remedy(check, check.failed_gates - {"accuracy_regression"}),
        suspects=next((one.suspects for one in checks if one.suspects), []),
        changes=member.changes,
        ran=member.ran,
        provenance=member.provenance,
    )


def _distinct(tasks: Mapping[str, AccuracyPayload]) -> dict[str, AccuracyPayload]:
    """Of tasks that grade the same answers, the largest. Counted twice, noise would look real."""

    falls = {name: task.against_reference or task.against_accepted for name, task in tasks.items()}
    sizes = {name: one.items if one else 0 for name, one in falls.items()}
    kept: set[str] = set()
    for name in sorted(tasks, key=lambda name: -sizes[name]):
        if all(set(tasks[name].requests).isdisjoint(tasks[other].requests) for other in kept):
            kept.add(name)
    return {name: task for name, task in tasks.items() if name in kept}


def _as_one_sample(tasks: Sequence[Falls], test: DropTest) -> PairedTest:
    """McNemar's test on all the items, or the t test if some scores are not right or wrong."""
    falls = [points / 100 for task in tasks for points, count in task.counts for _ in range(count)]
    before, now = [max(fall, 0) for fall in falls], [max(-fall, 0) for fall in falls]
    sizes = [task.items for task in tasks]
    return replace(
        paired_test(before, now, test.alpha, test.tolerated),
        baseline=fmean([task.baseline for task in tasks], sizes),
        score=fmean([task.score for task in tasks], sizes),
    )


def drop_metrics(found: PairedTest, is_share: bool = True) -> Metrics:
    """The figures of a paired test, by their names in `results.json`."""
    name = "drop" if is_share else "relative_loss"
    low, high = found.interval
    metrics: Metrics = {
        name: found.drop,
        f"{name}_low": finite(low),
        f"{name}_high": finite(high),
        "p_value": found.p_value,
        "right_to_wrong": found.right_to_wrong,
        "wrong_to_right": found.wrong_to_right,
    }
    if is_share:
        metrics |= {"score": found.score, "reference_score": found.baseline}
    return metrics


def recovery(tasks: Sequence[Falls]) -> Metrics:
    """The mean of the tasks' scores over the reference's, as on model cards, with a 95% interval.

    The interval is that of the drop, with the tasks' margins added in quadrature.
    """
    baseline, score = sum(t.baseline for t in tasks), sum(t.score for t in tasks)
    if not baseline:
        return {}
    drops = [(task.baseline - task.score, *task.interval) for task in tasks]
    above = math.hypot(*(drop - low for drop, low, _ in drops))
    below = math.hypot(*(high - drop for drop, _, high in drops))
    return {
        "recovery": score / baseline,
        "recovery_low": max(score - below, 0.0) / baseline,
        "recovery_high": (score + above) / baseline,
    }
