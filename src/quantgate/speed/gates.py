"""Compares a timing with its limits, its history and other builds. Pure functions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import get_args

from quantgate.config.throughput import MAX_RATE, SPEED, THROUGHPUTS
from quantgate.core.payloads import HistoryBasis, Metrics
from quantgate.core.results import Problem, Timing
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.thresholds import Thresholds
from quantgate.speed.history_gates import history_gates, runs_known
from quantgate.speed.machine import YARDSTICK_METRICS, MachineFit, RunCosts
from quantgate.speed.metrics import SLO_RATES, cost
from quantgate.speed.paired_gates import Interleaving, Need, PairTest
from quantgate.steps import Comparison
from quantgate.store.history import Past

# Two single runs, of two builds, give their ratio of speeds to within this factor.
_SINGLE_RUN_NOISE = 1.5
# Short rounds are cheap, so by default a pair of loads gets a minute of them, up to this many.
_SECONDS_A_LOAD, _MOST_SHORT_PAIRS = 60, 150
# This many runs in a row may be left undecided by a disturbed machine. The next one is red.
MOST_DISTURBED_RUNS = 2
_NO_PAIRS = Interleaving("reloaded")


@dataclass(frozen=True)
class SpeedMeasurement:
    """All the timings of one check."""

    # The first run, then any that were made to confirm it.
    runs: Sequence[Metrics]
    timing: Timing
    # By the other build's name.
    interleavings: Mapping[str, Interleaving] = field(default_factory=dict)
    on_cpu: bool = True


@dataclass(frozen=True, kw_only=True)
class SpeedBaseline:
    """What a timing is judged against."""

    # The metrics to compare with the history and with `against`.
    metrics: Sequence[str]
    # The workload's own limits, by metric.
    at_most: Mapping[str, float] = field(default_factory=dict)
    at_least: Mapping[str, float] = field(default_factory=dict)
    # The earlier runs of this build and workload. None if no history is kept.
    history: Sequence[Past] | None = None
    # What the last of those ran on.
    provenance: Mapping[str, str] = field(default_factory=dict)
    # How many of them, in a row up to the last, were on a machine too disturbed to decide.
    disturbed_runs: int = 0
    # The builds that it must keep up with, and must beat by `min_speedup`.
    against: str | None = None
    reference: str | None = None


def compare(
    measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> Comparison:
    """The gates that the matrix asks for. On a disturbed machine, they may be left undecided."""
    gates, problem = strict_gates(measurement, baseline, thresholds)
    if baseline.disturbed_runs < MOST_DISTURBED_RUNS and is_disturbed(gates, thresholds):
        gates = [replace(gate, must_decide=False) if _is_time(gate) else gate for gate in gates]
    return Comparison(gates, problem)


def strict_gates(
    measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> Comparison:
    """The gates, before a disturbance excuses any. Each metric that they judge must be reported."""
    runs = measurement.runs
    at_most = dict(baseline.at_most)
    if thresholds.budget.peak_memory_gib is not None:
        at_most["peak_memory_bytes"] = thresholds.budget.peak_memory_gib * 2**30
    is_compared = baseline.history is not None or baseline.against
    compared = baseline.metrics if is_compared else ()
    pairs = chain(*measurement.interleavings.get(baseline.against or "", _NO_PAIRS).loads)
    with_pairs = [*runs, *chain(*pairs)]
    unreported = [name for name in (*at_most, *baseline.at_least) if _lacks(name, runs)]
    unreported += [name for name in compared if _lacks(name, with_pairs)]

    gates = [
        _limit_gate(metric, limit, higher_is_better, runs)
        for limits, higher_is_better in ((at_most, False), (baseline.at_least, True))
        for metric, limit in limits.items()
        if metric not in unreported
    ]
    for metric in compared:
        if metric not in unreported:
            gates += _compared(metric, measurement, baseline, thresholds)
    if baseline.reference and thresholds.budget.min_speedup:
        gates.append(_speedup_gate(measurement, baseline, thresholds))
    if not unreported:
        return Comparison(gates)
    message = f"{unreported[0]} is gated, but this build does not report it"
    if unreported[0].startswith(("decode", "tpot", "itl")):
        message += ", or its answers are too short to measure it: raise `output_len`"
    return Comparison(gates, Problem("input", message))


def is_disturbed(gates: Sequence[Gate], thresholds: Thresholds) -> bool:
    """Whether a time is inconclusive, on a machine that was `min_change` off its usual speed.

    Only the yardstick can show that. A slow run of the build itself must never excuse it.
    """
    found = (gate.basis for gate in gates if isinstance(gate.basis, HistoryBasis))
    is_off = any(one.disturbance >= thresholds.min_change for one in found)
    return is_off and any(gate.verdict == "inconclusive" and _is_time(gate) for gate in gates)


def _is_time(gate: Gate) -> bool:
    return not gate.metric.endswith("_bytes")


def next_pair(
    measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> tuple[str, Need] | None:
    """The build to time another pair against, and how. None if every paired verdict is final."""
    gates = compare(measurement, baseline, thresholds).gates
    for name, other in (("slowdown", baseline.against), ("speedup", baseline.reference)):
        # A speed-up that single runs show has no sample size.
        paired = [g for g in gates if g.name == name and g.estimate.sample_size is not None]
        # One metric's failure settles the comparison.
        if not other or any(g.verdict == "fail" for g in paired):
            continue
        needs = [
            _pair_test(measurement, baseline, thresholds, other, gate.metric or SPEED).need(gate)
            for gate in paired
        ]
        if any(needs):
            return other, next(need for need in get_args(Need) if need in needs)  # The cheapest.
    return None


def _pair_test(
    measurement: SpeedMeasurement,
    baseline: SpeedBaseline,
    thresholds: Thresholds,
    against: str,
    metric: str,
) -> PairTest:
    """The test of one metric on the pairs that have been timed against another build."""
    interleaving = measurement.interleavings.get(against, _NO_PAIRS)
    costs = [
        [(cost(new, metric) or 0.0) - (cost(old, metric) or 0.0) for old, new in pairs]
        for pairs in interleaving.loads
    ]
    max_pairs, shares_loads = thresholds.repeats.max_pairs, interleaving.mode != "reloaded"
    # One timing in a pair is one round, but for a sweep, where it is many.
    seconds = None if MAX_RATE in baseline.metrics else measurement.runs[0].get("round_seconds")
    if seconds and shares_loads and thresholds.source("max_pairs") != "user":
        max_pairs = max(max_pairs, min(int(_SECONDS_A_LOAD / seconds), _MOST_SHORT_PAIRS))
    return PairTest(costs, thresholds, max_pairs, shares_loads, against)


def comparable(history: Sequence[Past], now: Timing) -> list[Past]:
    """The earlier runs that did the same work on the same hardware."""
    return [p for p in history if (p.timing.work, p.timing.hardware) == (now.work, now.hardware)]


def _lacks(metric: str, runs: Sequence[Metrics]) -> bool:
    return metric != "slo_attainment" and any(cost(run, metric) is None for run in runs)


def _limit_gate(metric: str, limit: float, higher_is_better: bool, runs: Sequence[Metrics]) -> Gate:
    """The best of the runs is held against the limit. A floor of 0 asks for anything above it."""
    values = [run[metric] or 0.0 for run in runs]
    best = max(values) if higher_is_better else min(values)
    limits = Limits.budget(limit or math.ulp(1.0), "user" if limit else "default", higher_is_better)
    return Gate("speed_limit", Estimate.exact(best, len(runs)), limits, metric=metric)


def _compared(
    metric: str, measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> list[Gate]:
    gates = []
    if baseline.history is not None:
        gates += _against_history(metric, measurement, baseline.history, thresholds)
    if baseline.against:
        gates.append(
            _pair_test(measurement, baseline, thresholds, baseline.against, metric).slowdown()
        )
    if not any(run[metric] for run in measurement.runs):
        # A goodput of 0 is no worse than another of 0, and can never get worse.
        gates = [replace(gate, estimate=replace(gate.estimate, high=math.inf)) for gate in gates]
    return [replace(gate, metric=metric) for gate in gates]


def _against_history(
    metric: str, measurement: SpeedMeasurement, history: Sequence[Past], thresholds: Thresholds
) -> list[Gate]:
    """Allows for the machine's speed, once enough runs have timed tonight's yardstick."""
    now = measurement.timing

    def epochs(needs_yardstick: bool) -> list[list[Metrics]]:
        found: list[list[Metrics]] = [[]]
        for past in comparable(history, now):
            if past.timing.accepted:
                found.append([])
            has_same_slo = metric not in SLO_RATES or past.timing.slo == now.slo
            has_yardstick = not needs_yardstick or past.timing.yardstick == now.yardstick
            if cost(past.metrics, metric) is not None and has_same_slo and has_yardstick:
                found[-1].append(past.metrics)
        return found

    def costs(run: Metrics) -> RunCosts:
        own = cost(run, metric) or 0.0
        if is_fitted and metric in THROUGHPUTS:
            # By the mean round, as the yardstick is. On a machine that is now fast and now slow,
            # the median lands on one side or the other.
            own += (cost(run, "mean_round_seconds") or 0) - (cost(run, "round_seconds") or 0)
        return RunCosts(own, tuple(cost(run, name) or 0.0 for name in YARDSTICK_METRICS))

    has_enough = runs_known(epochs(needs_yardstick=True)) >= thresholds.repeats.min_runs
    is_fitted = has_enough and bool(now.yardstick) and not metric.endswith("_bytes")
    past = [[*map(costs, epoch)] for epoch in epochs(is_fitted)]
    fit = MachineFit(past, measurement.on_cpu, thresholds.repeats.window) if is_fitted else None
    return history_gates(past, [*map(costs, measurement.runs)], thresholds, fit)


def _speedup_gate(
    measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> Gate:
    """One run of each build is enough to pass an ample speed-up. Otherwise, pairs decide."""
    assert baseline.reference
    required, seen = thresholds.budget.min_speedup or 0.0, measurement.runs[0].get("relative_speed")
    gate = _pair_test(measurement, baseline, thresholds, baseline.reference, SPEED).speedup(
        required
    )
    if seen is None or seen / _SINGLE_RUN_NOISE < required:
        return gate
    low, high = seen / _SINGLE_RUN_NOISE, seen * _SINGLE_RUN_NOISE
    return replace(gate, estimate=Estimate(seen, low, high, min_detectable=required))
