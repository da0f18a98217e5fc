"""One verdict for a variant across its tasks.

Quantization lowers all tasks together, so their items as one sample show a drop that none shows
alone. Each task's check carries its evidence, because under xdist they meet in another process.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Self

from msgspec import Struct, convert, structs

from quantgate.accuracy.drop import Comparison, DropTest, drop_gate
from quantgate.verdicts.check import ALL_TASKS, Check, GateResult, Metrics
from quantgate.verdicts.statistics import paired
from quantgate.verdicts.thresholds import POOLED_WEIGHT, Thresholds

# The key of a check's `details` that holds its `Evidence`.
EVIDENCE = "pooling"
_LIMITS = ("alpha", "min_drop", "max_drop", "accuracy_drop")


class Falls(Struct):
    """One task's main comparison with one baseline."""

    # Pairs of a fall in points and the number of items that fell by it.
    counts: list[tuple[int, int]]
    baseline: float
    score: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, comparison: Comparison | None) -> Self | None:
        if not (comparison and comparison.is_share):
            return None
        found = comparison.statistics
        return cls(sorted(comparison.falls.items()), found.reference, found.new, found.interval)


class Evidence(Struct, kw_only=True):
    # How many tasks the matrix has, whichever were selected.
    tasks: int
    # Hashes of a few of its requests. Tasks that share one grade the same answers.
    requests: list[str] = []
    reference: Falls | None = None
    accepted: Falls | None = None
    limits: dict[str, float] = {}
    level: float = 1.0

    @property
    def items(self) -> int:
        falls = self.reference or self.accepted
        return sum(count for _, count in falls.counts) if falls else 0

    def with_limits(self, thresholds: Thresholds) -> Self:
        limits = {
            name: getattr(thresholds, name) for name in _LIMITS if name in thresholds.user_set
        }
        return structs.replace(self, limits=limits, level=thresholds.levels["accuracy"])


def leave_out(check: Check) -> None:
    """For a check that is expected to fail: the other tasks are pooled without it."""
    if EVIDENCE in check.details:
        check.details[EVIDENCE] |= {"reference": None, "accepted": None, "requests": []}


def pooled_checks(checks: Sequence[Check]) -> Iterator[Check]:
    """A check for each variant that has run all its tasks. On fewer, it would vary with -k."""
    variants: dict[str, dict[str, Check]] = {}
    for check in checks:
        if check.kind == "accuracy" and (EVIDENCE in check.details or check.verdict == "skipped"):
            variants.setdefault(check.variant, {})[check.workload] = check
    for tasks in variants.values():
        members = [check for check in tasks.values() if EVIDENCE in check.details]
        evidence = {c.workload: convert(c.details[EVIDENCE], Evidence) for c in members}
        if not members or len(tasks) < (wanted := evidence[members[0].workload].tasks):
            for check in members[:1]:
                check.notes.append(
                    f"{check.variant} has no verdict across tasks: {len(tasks)} of its {wanted} "
                    "tasks were judged."
                )
        elif pooled := _pooled(members, _distinct(evidence)):
            # To run it again takes every task, even one that is skipped.
            pooled.details["members"] = [check.id for check in tasks.values()]
            yield pooled


def _distinct(evidence: dict[str, Evidence]) -> dict[str, Evidence]:
    """Of tasks that grade the same answers, the largest. Counted twice, noise would look real."""
    kept: set[str] = set()
    for name in sorted(evidence, key=lambda name: -evidence[name].items):
        if all({*evidence[name].requests}.isdisjoint(evidence[one].requests) for one in kept):
            kept.add(name)
    return {name: one for name, one in evidence.items() if name in kept}


def _pooled(members: Sequence[Check], evidence: dict[str, Evidence]) -> Check | None:
    first = next(iter(evidence.values()))
    thresholds = Thresholds.with_user_limits(first.limits, levels={"accuracy": first.level})
    test = DropTest(thresholds, share=POOLED_WEIGHT)
    reference = {name: one.reference for name, one in evidence.items() if one.reference}
    accepted = {name: one.accepted for name, one in evidence.items() if one.accepted}
    gates = {}
    if len(reference) > 1:
        tolerant = replace(test, tolerated=thresholds.accuracy_drop)
        gates["reference"] = _gate("accuracy_drop", [*reference.values()], tolerant)
    if len(accepted) > 1:
        gate = _gate("accuracy_regression", [*accepted.values()], test)
        if gate.verdict == "fail" or gate.details["fails_alone"]:
            gates["accepted"] = gate
    if not gates:
        return None
    member = members[0]
    check = Check(
        id=f"{member.id.partition('[')[0]}[{member.variant}-{ALL_TASKS}]",
        kind="accuracy",
        workload=ALL_TASKS,
        **{key: getattr(member, key) for key in _IDENTITY},
    )
    check.set_gates(gates.values())
    side = min(gates, key=lambda key: gates[key].verdict != check.verdict)
    falls = reference if side == "reference" else accepted
    check.metrics = _metrics(gates[side], [*falls.values()])
    if len(reference) > 1:
        check.metrics |= recovery([*reference.values()])
    remedy = "raise_budget" if side == "reference" else "accept"
    check.details = {
        "drops": {name: one.baseline - one.score for name, one in falls.items()},
        "remedy": "record_all" if member.is_reference else remedy,
    }
    check.suspects = next((one.suspects for one in members if one.suspects), [])
    return check


_IDENTITY = (
    *("variant", "engine", "model", "quantization", "name", "reference"),
    *("ran", "provenance", "changes"),
)


def _counts(tasks: Sequence[Falls]) -> Counter[int]:
    return sum((Counter(dict(task.counts)) for task in tasks), Counter())


def _gate(name: str, tasks: Sequence[Falls], test: DropTest) -> GateResult:
    """McNemar's test on all the items, or the t test if some scores are not right or wrong."""
    falls = [points / 100 for points in _counts(tasks).elements()]
    found = paired([max(f, 0) for f in falls], [max(-f, 0) for f in falls], test.tolerated)
    sizes = [sum(count for _, count in task.counts) for task in tasks]
    before, now = (
        fmean([getattr(t, side) for t in tasks], sizes) for side in ("baseline", "score")
    )
    gate = drop_gate(name, replace(found, reference=before, new=now), test)
    flips = {"right_to_wrong": found.right_to_wrong, "wrong_to_right": found.wrong_to_right}
    return structs.replace(gate, details=gate.details | flips | {"tasks": len(tasks)})


def _metrics(gate: GateResult, tasks: Sequence[Falls]) -> Metrics:
    low, high = gate.interval or (None, None)
    named = ("score", "p_value", "right_to_wrong", "wrong_to_right")
    return {name: gate.details[name] for name in named} | {
        "reference_score": gate.details["baseline_score"],
        "drop": gate.value,
        "drop_low": low,
        "drop_high": high,
        "items": gate.sample_size,
        "tasks": len(tasks),
    }


def recovery(tasks: Sequence[Falls]) -> Metrics:
    """As on model cards: the mean of the tasks' scores over the reference's, with a 95% interval.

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
