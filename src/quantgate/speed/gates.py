"""Compares a timing with its limits, its history and other builds. Pure functions.

# Speed limits

A speed gate's figure is a relative rise in time or size: at 0.2, the same work takes 20% longer.
Messages give it as a ratio of the metric, here a speed of 0.83x. With no gate, a timing is
`measured`. A gated metric that the engine does not give is `invalid`, and a goodput of 0 is
`inconclusive`.

- **`speed_limit`** applies `peak_memory_gib`, `max_seconds`, `at_least` and an SLO's `attainment`.
  It fails only if two fresh timings are beyond the limit too.
- **`speedup`** applies `min_speedup`. It passes at once if the run shows 1.5 times as much and its
  interval is above the limit. Otherwise alternating timings with the reference decide it. It does
  not apply at a fixed `request_rate`.
- **`saved_timing`** makes pytest-benchmark's `--benchmark-compare-fail` an ordinary test failure.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import get_args

from quantgate.config.throughput import MAX_RATE, SPEED, THROUGHPUTS
from quantgate.core.payloads import GpuCondition, Metrics
from quantgate.core.results import Problem, Timing
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.speeds import yardstick_costs
from quantgate.core.thresholds import Thresholds
from quantgate.speed.history_gates import history_gates, runs_known
from quantgate.speed.metrics import SLO_RATES, cost
from quantgate.speed.paired_gates import Interleaving, Need, PairTest
from quantgate.speed.prediction import RunCost
from quantgate.steps import Comparison
from quantgate.store.history import Past

# Whatever their interval, two single runs give a ratio of speeds only to within this factor.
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
    # What slowed the GPU when the baseline was accepted, and is therefore a part of it.
    usual_gpu: Collection[GpuCondition] = ()
    # The builds that it must keep up with, and must beat by `min_speedup`.
    against: str | None = None
    reference: str | None = None


def compare(
    measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> Comparison:
    """The gates that the matrix asks for. Each metric that they judge must be reported."""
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
    if is_gpu_slowed(measurement.timing, baseline):
        gates = [gate if gate.metric.endswith("_bytes") else _unless_met(gate) for gate in gates]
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


def is_gpu_slowed(timing: Timing, baseline: SpeedBaseline) -> bool:
    """Whether the GPU was throttled or shared in a way that the baseline's was not."""
    return bool({*timing.gpu}.difference(baseline.usual_gpu))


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


def _unless_met(gate: Gate) -> Gate:
    """A limit that is missed on a slowed GPU may be met on a sound one, so it cannot fail."""
    unknown = {"high": math.inf} if gate.limits.higher_is_better else {"low": -math.inf}
    return replace(gate, estimate=replace(gate.estimate, **unknown))  # type: ignore[arg-type]


def _compared(
    metric: str, measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> list[Gate]:
    gates = []
    if baseline.history is not None:
        gates += _against_history(metric, measurement, baseline, thresholds)
    if baseline.against:
        gates.append(
            _pair_test(measurement, baseline, thresholds, baseline.against, metric).slowdown()
        )
    if not any(run[metric] for run in measurement.runs):
        # A goodput of 0 is no worse than another of 0, and can never get worse.
        gates = [replace(gate, estimate=replace(gate.estimate, high=math.inf)) for gate in gates]
    return [replace(gate, metric=metric) for gate in gates]


def _against_history(
    metric: str, measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> list[Gate]:
    now, is_time = measurement.timing, not metric.endswith("_bytes")

    def epochs(needs_yardstick: bool) -> list[list[Metrics]]:
        found: list[list[Metrics]] = [[]]
        for past in comparable(baseline.history or (), now):
            if past.timing.accepted:
                found.append([])
            has_same_slo = metric not in SLO_RATES or past.timing.slo == now.slo
            has_yardstick = not needs_yardstick or past.timing.yardstick == now.yardstick
            if cost(past.metrics, metric) is not None and has_same_slo and has_yardstick:
                found[-1].append(past.metrics)
        return found

    def costs(run: Metrics) -> RunCost:
        own = cost(run, metric) or 0.0
        if metric in THROUGHPUTS:
            # By the mean round, as the yardstick is. On a machine that is now fast and now slow,
            # the median lands on one side or the other.
            own += (cost(run, "mean_round_seconds") or 0) - (cost(run, "round_seconds") or 0)
        waiting, *work = yardstick_costs(run if is_time else {})
        # Only the time spent waiting for a core means the same on every yardstick.
        return RunCost(own, [waiting, *(work if has_same_yardstick else [0.0] * len(work))])

    known, with_yardstick = (runs_known(epochs(needed)) for needed in (False, True))
    has_same_yardstick = with_yardstick >= min(known, thresholds.repeats.min_runs)
    return history_gates(
        [[*map(costs, epoch)] for epoch in epochs(has_same_yardstick)],
        [*map(costs, measurement.runs)],
        thresholds,
        on_cpu=measurement.on_cpu,
        may_wait=baseline.disturbed_runs < MOST_DISTURBED_RUNS,
        gpu_is_slowed=is_time and is_gpu_slowed(now, baseline),
    )


def _speedup_gate(
    measurement: SpeedMeasurement, baseline: SpeedBaseline, thresholds: Thresholds
) -> Gate:
    """One run of each build is enough to pass an ample speed-up. Otherwise, pairs decide."""
    assert baseline.reference
    required, get = thresholds.budget.min_speedup or 0.0, measurement.runs[0].get
    test = _pair_test(measurement, baseline, thresholds, baseline.reference, SPEED)
    gate, seen = test.speedup(required), get("relative_speed") or 0.0
    low = min(seen / _SINGLE_RUN_NOISE, get("relative_speed_low") or 0.0)
    if low < required:
        return gate
    return replace(gate, estimate=Estimate(seen, low, min_detectable=required))
