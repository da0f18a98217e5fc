"""Applies the speed gates that a matrix asks for. They are pure functions of the timings."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from msgspec import structs

from quantgate.config.throughput import MAX_RATE, SPEED, THROUGHPUTS
from quantgate.speed import yardstick
from quantgate.speed.history_gates import Run, history_gates, runs_known, yardstick_gates
from quantgate.speed.metrics import REVISIONS, SLO_RATES, cost
from quantgate.speed.paired_gates import Comparison, slowdown_gate, speedup_gate
from quantgate.store.history import Past
from quantgate.verdicts.check import GateResult, Metrics, Timing
from quantgate.verdicts.thresholds import Thresholds

T = TypeVar("T")

# A speed-up this many times the required one is beyond the noise of two single runs.
_AMPLE = 1.5


@dataclass
class Measurement:
    # The first run, then any that were made to confirm it.
    runs: list[Metrics]
    timing: Timing
    # Interleaved timings, by the other build's name.
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    on_cpu: bool = True

    def against(self, build: str) -> Comparison:
        return self.comparisons.get(build) or Comparison("reloaded")


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What a timing is judged against."""

    # The metrics to compare with the history and with `against`.
    metrics: Sequence[str]
    # The workload's own limits, by metric.
    at_most: Mapping[str, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)
    # The earlier runs of the same work on the same hardware. None if no history is kept.
    history: Sequence[Past] | None = None
    # The builds that it must keep up with, and must beat by `min_speedup`.
    against: str | None = None
    reference: str | None = None


def judge(measurement: Measurement, baseline: Baseline, thresholds: Thresholds) -> list[GateResult]:
    """With no gate to apply, a valid timing passes."""
    runs, gates = measurement.runs, []
    # Of one timing in a pair. That of a sweep is many rounds.
    seconds = (MAX_RATE not in baseline.metrics and runs[0].get("round_seconds")) or math.inf
    at_most = dict(baseline.at_most)
    if thresholds.peak_memory_gib is not None:
        at_most["peak_memory_bytes"] = thresholds.peak_memory_gib * 2**30
    for metric, limit in at_most.items():
        gates += _unreported(metric, runs) or [_limit_gate(metric, limit, runs, is_floor=False)]
    for metric, limit in baseline.at_least.items():
        gates += _unreported(metric, runs) or [_limit_gate(metric, limit, runs, is_floor=True)]
    for metric in baseline.metrics:
        found: list[GateResult] = []
        if (past := baseline.history) is not None:
            found += _unreported(metric, runs) or _against_history(
                metric, measurement, past, thresholds
            )
        if against := baseline.against:
            comparison = measurement.against(against)
            gate = slowdown_gate(comparison.costs(metric), comparison.limits(thresholds, seconds))
            gate = _with_details(gate, against=against)
            found += _unreported(metric, chain(runs[:1], *comparison.pairs)) or [gate]
        gates += [_unless_zero(_with_details(gate, metric=metric), runs) for gate in found]
    if baseline.reference and thresholds.min_speedup:
        comparison = measurement.against(baseline.reference)
        limits = comparison.limits(thresholds, seconds)
        gate = _required_speedup(runs[0].get("relative_speed"), comparison, limits)
        gates.append(_with_details(gate, against=baseline.reference))
    return gates


def is_comparable(metric: str, then: Timing, now: Timing) -> bool:
    """Whether a metric of the same work meant the same in both runs."""
    if metric in SLO_RATES:
        return then.slo == now.slo
    return then.revisions.get(metric, 0) == REVISIONS.get(metric, 0)


def _unreported(metric: str, runs: Iterable[Metrics]) -> list[GateResult]:
    """An `invalid` in place of a metric's gates, if a run lacks it. Otherwise nothing."""
    if metric != "slo_attainment" and any(cost(run, metric) is None for run in runs):
        return [GateResult(name="reported", verdict="invalid", details={"metric": metric})]
    return []


def _unless_zero(gate: GateResult, runs: Sequence[Metrics]) -> GateResult:
    """A goodput of 0 is no worse than another of 0, and can never get worse."""
    if gate.verdict != "pass" or any(run[gate.details["metric"]] for run in runs):
        return gate
    return GateResult(name="slo_unmet", verdict="inconclusive", details=gate.details)


def _with_details(gate: GateResult, **details: object) -> GateResult:
    return structs.replace(gate, details=gate.details | details)


def _limit_gate(metric: str, limit: float, runs: Sequence[Metrics], is_floor: bool) -> GateResult:
    best = (max if is_floor else min)(run[metric] or 0.0 for run in runs)
    has_failed = (best < limit or not best) if is_floor else best > limit
    return GateResult(
        name="speed_floor" if is_floor else "speed_limit",
        verdict="fail" if has_failed else "pass",
        value=best,
        limit=limit,
        limit_source="user",
        min_detectable=limit,
        sample_size=len(runs),
        details={"metric": metric},
    )


def _against_history(
    metric: str, measurement: Measurement, history: Sequence[Past], thresholds: Thresholds
) -> list[GateResult]:
    """Against the yardstick, once enough runs have tonight's. Memory does not follow it."""
    now = measurement.timing

    def epochs(value: Callable[[Metrics], T], beside: str | None = None) -> list[list[T]]:
        found: list[list[T]] = [[]]
        for past in history:
            found += [[]] if past.timing.accepted else []
            is_usable = cost(past.metrics, metric) is not None and (
                beside in (None, past.timing.yardstick)
            )
            if is_usable and is_comparable(metric, past.timing, now):
                found[-1].append(value(past.metrics))
        return found

    def own(metrics: Metrics) -> float:
        return cost(metrics, metric) or 0.0

    def both(metrics: Metrics) -> Run:
        found = own(metrics)
        if metric in THROUGHPUTS:
            # By the mean round, as the yardstick is. On a machine that is now fast and now slow,
            # the median lands on one side or the other.
            found += (cost(metrics, "mean_round_seconds") or 0) - (
                cost(metrics, "round_seconds") or 0
            )
        return Run(found, tuple(cost(metrics, name) or 0.0 for name in yardstick.METRICS))

    if now.yardstick and not metric.endswith("_bytes"):
        measured = epochs(both, now.yardstick)
        if runs_known(measured) >= thresholds.min_runs:
            runs = [*map(both, measurement.runs)]
            return yardstick_gates(measured, runs, measurement.on_cpu, thresholds)
    return history_gates(epochs(own), [*map(own, measurement.runs)], thresholds)


def _required_speedup(
    seen: float | None, comparison: Comparison, thresholds: Thresholds
) -> GateResult:
    """`seen` is from one run of each build. Unless it is ample, interleaved pairs decide."""
    required = thresholds.min_speedup or 0.0
    if seen is None or seen < required * _AMPLE:
        return speedup_gate(comparison.costs(SPEED), required, thresholds)
    return GateResult(
        name="speedup",
        verdict="pass",
        value=seen,
        limit=required,
        limit_source="user",
        min_detectable=required,
    )
