"""The speed gates. They are pure functions, and the unit of evidence is the run, not the round.

They compare costs: the logarithm of a time or a size, so that more is worse.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from quantgate.speed.metrics import SPEED, cost
from quantgate.store.history import Past
from quantgate.verdicts.check import GateResult, Metrics, Verdict
from quantgate.verdicts.statistics import monotone_t
from quantgate.verdicts.thresholds import Thresholds

# The costs of the runs since one accepted change, oldest first.
Epoch = Sequence[float]
# The other build's metrics and this variant's, timed one after the other.
Pair = tuple[Metrics, Metrics]
_OUTLIER_DEVIATIONS = 5
_MAD_TO_DEVIATION = 1.4826
_CREEP_RUNS = 10
_LAXEST_LEVEL = 0.025
_POWER = 0.8
# A speed-up this many times the required one is beyond the noise of two single runs.
_AMPLE = 1.5
# The standard deviation of one pair's cost on a very noisy machine.
_WORST_NOISE = 0.5


@dataclass
class Measurement:
    # The first run, then any that were made to confirm it.
    runs: list[Metrics]
    # Interleaved runs, by the other build's name.
    pairs: dict[str, list[Pair]] = field(default_factory=dict)


@dataclass(frozen=True)
class Baseline:
    """What a timing is judged against."""

    # The metrics to compare with the history and with `against`.
    metrics: Sequence[str]
    # The workload's limits on latency, by metric.
    max_seconds: Mapping[str, float]
    # The earlier runs of the same work on the same hardware. None if no history is kept.
    history: Sequence[Past] | None
    # The builds that it must keep up with, and must beat by `min_speedup`.
    against: str | None
    reference: str | None


def judge(measurement: Measurement, baseline: Baseline, thresholds: Thresholds) -> list[GateResult]:
    """Every speed gate that the matrix asks for. With none, a valid timing passes."""
    runs, gates = measurement.runs, []
    limits = dict(baseline.max_seconds)
    if thresholds.peak_memory_gib is not None:
        limits["peak_memory_bytes"] = thresholds.peak_memory_gib * 2**30
    for metric, limit in limits.items():
        gates += _unreported(metric, runs) or [_limit_gate(metric, limit, runs)]
    for metric in baseline.metrics:
        if (past := baseline.history) is not None:
            gates += _unreported(metric, runs) or _against_history(metric, runs, past, thresholds)
        if against := baseline.against:
            pairs = measurement.pairs.get(against, [])
            gate = slowdown_gate(_log_ratios(pairs, metric), thresholds)
            gate = _with_details(gate, against=against, metric=metric)
            gates += _unreported(metric, chain(runs[:1], *pairs)) or [gate]
    if baseline.reference and thresholds.min_speedup:
        pairs = measurement.pairs.get(baseline.reference, [])
        gate = _required_speedup(runs[0].get("relative_speed"), pairs, thresholds)
        gates.append(_with_details(gate, against=baseline.reference))
    return gates


def _unreported(metric: str, runs: Iterable[Metrics]) -> list[GateResult]:
    """An `invalid` in place of a metric's gates, if a run lacks it. Otherwise nothing."""
    if any(cost(run, metric) is None for run in runs):
        return [GateResult(name="reported", verdict="invalid", details={"metric": metric})]
    return []


def _with_details(gate: GateResult, **details: object) -> GateResult:
    return structs.replace(gate, details=gate.details | details)


def _limit_gate(metric: str, limit: float, runs: Sequence[Metrics]) -> GateResult:
    best = min(run[metric] or math.inf for run in runs)
    return GateResult(
        name="speed_limit",
        verdict="fail" if best > limit else "pass",
        value=best,
        limit=limit,
        limit_source="user",
        min_detectable=limit,
        sample_size=len(runs),
        details={"metric": metric},
    )


def _against_history(
    metric: str, runs: Sequence[Metrics], history: Sequence[Past], thresholds: Thresholds
) -> list[GateResult]:
    epochs: list[list[float]] = [[]]
    for past in history:
        if (value := cost(past.metrics, metric)) is not None:
            epochs += [[]] if past.timing.accepted else []
            epochs[-1].append(value)
    gates = history_gates(epochs, [cost(run, metric) or 0.0 for run in runs], thresholds)
    return [_with_details(gate, metric=metric) for gate in gates]


def history_gates(
    epochs: Sequence[Epoch], runs: Sequence[float], thresholds: Thresholds
) -> list[GateResult]:
    """A step, and a slow creep. `runs` are this check's costs, of which the best counts."""
    blocks = _recent(epochs, thresholds)
    known = 1 + sum(len(epoch) - 1 for epoch in epochs if epoch) if blocks else 0
    if known < thresholds.min_runs:
        more = thresholds.min_runs - known
        return [
            GateResult(
                name="speed_step", verdict="inconclusive", sample_size=known, more_needed=more
            )
        ]
    freedom = sum(len(block) - 1 for block in blocks)
    spread = _pooled_deviation(blocks) * math.sqrt(1 + 1 / len(blocks[-1]))
    # Runs made minutes apart are correlated, so each confirmation counts as half a run.
    level = thresholds.levels["speed"] ** (1 / (1 + thresholds.confirmations / 2))
    by_noise = float(stdtrit(freedom, 1 - min(level, _LAXEST_LEVEL))) * spread
    limit = max(by_noise, math.log1p(thresholds.min_change))
    change = min(runs) - statistics.fmean(blocks[-1])
    step = GateResult(
        name="speed_step",
        verdict="fail" if change > limit else "pass",
        value=math.expm1(change),
        limit=math.expm1(limit),
        limit_source="calibrated" if limit == by_noise else thresholds.source("min_change"),
        min_detectable=math.expm1(limit + float(stdtrit(freedom, _POWER)) * spread),
        sample_size=len(blocks[-1]),
        details={"runs": len(runs)},
    )
    return [step, *_creep_gate(epochs[-1], min(runs), thresholds)]


def _recent(epochs: Sequence[Epoch], thresholds: Thresholds) -> list[list[float]]:
    """The last `window` runs. Those before an accepted change still show how noisy runs are."""
    blocks: list[list[float]] = []
    room = thresholds.window
    for epoch in (epoch for epoch in reversed(epochs) if epoch):
        if room > 0:
            blocks.insert(0, _without_outliers(epoch[-room:], thresholds))
            room -= len(epoch) - 1 if len(epoch) < room else room
    return blocks


def _creep_gate(epoch: Epoch, now: float, thresholds: Thresholds) -> Iterator[GateResult]:
    """The window follows a slow decline, so the last runs are also compared with the first."""
    size = min(_CREEP_RUNS, (len(epoch) + 1) // 2)
    if size < thresholds.min_runs:
        return
    first = _without_outliers(epoch[:size], thresholds)
    last = _without_outliers(epoch[1 - size :], thresholds)
    # Capped, or a slower run would widen the interval and could pass. That is a step, not a creep.
    last.append(min(now, statistics.fmean(last)))
    start = statistics.fmean(first)
    change = statistics.fmean(last) - start
    error = _pooled_deviation([first, last]) * math.sqrt(1 / len(first) + 1 / len(last))
    least = math.log1p(thresholds.min_change)
    by_noise = float(stdtrit(len(first) + len(last) - 2, 1 - thresholds.levels["speed"])) * error
    yield GateResult(
        name="speed_creep",
        # This run must be slow too, or a fix could never turn the gate green.
        verdict="fail" if change > max(by_noise, least) and now - start > least else "pass",
        value=math.expm1(change),
        limit=math.expm1(max(by_noise, least)),
        limit_source="calibrated" if by_noise > least else thresholds.source("min_change"),
        sample_size=len(last),
    )


def _without_outliers(costs: Sequence[float], thresholds: Thresholds) -> list[float]:
    """One freak run would otherwise widen the interval until nothing could fail."""
    middle = statistics.median(costs)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(cost - middle) for cost in costs)
    reach = max(_OUTLIER_DEVIATIONS * deviation, 2 * math.log1p(thresholds.min_change))
    return [cost for cost in costs if abs(cost - middle) <= reach]


def _pooled_deviation(blocks: Sequence[Sequence[float]]) -> float:
    squares = sum(len(block) * statistics.pvariance(block) for block in blocks)
    return math.sqrt(squares / sum(len(block) - 1 for block in blocks))


def _required_speedup(
    seen: float | None, pairs: Sequence[Pair], thresholds: Thresholds
) -> GateResult:
    """`seen` is from one run of each build. Unless it is ample, interleaved pairs decide."""
    required = thresholds.min_speedup or 0.0
    if seen is None or seen < required * _AMPLE:
        return speedup_gate(_log_ratios(pairs, SPEED), required, thresholds)
    return GateResult(
        name="speedup",
        verdict="pass",
        value=seen,
        limit=required,
        limit_source="user",
        min_detectable=required,
    )


def _log_ratios(pairs: Sequence[Pair], metric: str) -> list[float]:
    return [(cost(new, metric) or 0.0) - (cost(old, metric) or 0.0) for old, new in pairs]


class _PairedTimes:
    """A t test on the log ratios of interleaved pairs, corrected for looking after each pair."""

    def __init__(self, costs: Sequence[float], thresholds: Thresholds) -> None:
        self.n, self.mean = len(costs), statistics.fmean(costs)
        self.costs = np.asarray(costs)
        self.error = float(self.costs.std(ddof=1)) / math.sqrt(self.n)
        # Pocock's correction, fitted to simulations of the t test.
        looks = 1 + 14 * math.log(thresholds.max_pairs / thresholds.pairs)
        self.confidence = 1 - thresholds.levels["speed"] / looks
        self.to_fail = max(
            self.margin(self.confidence), _by_chance(thresholds.max_pairs, self.confidence)
        )

    def is_above(self, cost: float) -> bool:
        """Whether the mean is significantly above `cost`. A slower pair cannot make this false."""
        return _is_positive(self.costs - cost, self.confidence)

    def is_below(self, cost: float, confidence: float) -> bool:
        return _is_positive(cost - self.costs, confidence)

    def margin(self, confidence: float) -> float:
        return float(stdtrit(self.n - 1, confidence)) * self.error

    def more_needed(self, distance: float, confidence: float) -> int:
        """How many more pairs it takes for the margin to be under `distance`."""
        z = float(ndtri(confidence))
        growth = min((z * self.error / distance) ** 2, 1e4) if distance > 0 else 1e4
        # The last term allows for the t distribution's heavier tails.
        return max(1, math.ceil(growth * self.n + z * z / 2) - self.n)


def _is_positive(values: NDArray[np.float64], confidence: float) -> bool:
    n = len(values)
    return monotone_t(values - _by_chance(n, confidence)) > float(stdtrit(n - 1, confidence))


def _by_chance(pairs: int, confidence: float) -> float:
    """How far chance alone can put every pair on one side, which `monotone_t` takes as proof.

    It is zero once there are enough pairs for their signs alone to be significant.
    """
    return max(0.0, -_WORST_NOISE * float(ndtri((1 - confidence) ** (1 / pairs))))


def _sequential(
    name: str,
    costs: Sequence[float],
    thresholds: Thresholds,
    look: Callable[[_PairedTimes], GateResult],
) -> GateResult:
    """The result at the first pair that decides. Later pairs were timed for other gates."""
    more = thresholds.pairs - len(costs)
    gate = GateResult(name=name, verdict="inconclusive", sample_size=len(costs), more_needed=more)
    for count in range(thresholds.pairs, len(costs) + 1):
        gate = look(_PairedTimes(costs[:count], thresholds))
        if gate.verdict != "inconclusive":
            return structs.replace(gate, more_needed=None)
    return gate


def slowdown_gate(costs: Sequence[float], thresholds: Thresholds) -> GateResult:
    """Each cost is the logarithm of this variant's time over the other build's, in one pair."""
    least, most = math.log1p(thresholds.min_slowdown), math.log1p(thresholds.max_slowdown)

    def look(pairs: _PairedTimes) -> GateResult:
        low, high = pairs.mean - pairs.margin(0.975), pairs.mean + pairs.margin(0.975)
        verdict: Verdict = "inconclusive"
        # A slowdown that is large enough to fail gets all its pairs before it may pass.
        may_pass = pairs.mean < least or pairs.n >= thresholds.max_pairs
        if pairs.mean >= least and pairs.is_above(0):
            verdict = "fail"
        elif may_pass and pairs.is_below(most, 0.975):
            verdict = "pass"
        return GateResult(
            name="slowdown",
            verdict=verdict,
            value=math.expm1(pairs.mean),
            interval=(math.expm1(low), math.expm1(high)),
            limit=thresholds.min_slowdown,
            limit_source=thresholds.source("min_slowdown"),
            min_detectable=math.expm1(max(least, pairs.to_fail) + pairs.margin(_POWER)),
            sample_size=pairs.n,
            more_needed=min(
                pairs.more_needed(most - pairs.mean, 0.975),
                pairs.more_needed(pairs.mean if pairs.mean >= least else 0, pairs.confidence),
            ),
        )

    return _sequential("slowdown", costs, thresholds, look)


def speedup_gate(costs: Sequence[float], required: float, thresholds: Thresholds) -> GateResult:
    """Each cost is the logarithm of this variant's time over the reference's, in one pair."""

    def look(pairs: _PairedTimes) -> GateResult:
        shortfall, margin = math.log(required) + pairs.mean, pairs.margin(0.95)
        verdict: Verdict = "fail" if pairs.is_above(-math.log(required)) else "inconclusive"
        return GateResult(
            name="speedup",
            verdict="pass" if pairs.is_below(-math.log(required), 0.95) else verdict,
            value=math.exp(-pairs.mean),
            interval=(math.exp(-pairs.mean - margin), math.exp(-pairs.mean + margin)),
            limit=required,
            limit_source="user",
            min_detectable=required / math.exp(pairs.to_fail + pairs.margin(_POWER)),
            sample_size=pairs.n,
            more_needed=pairs.more_needed(
                abs(shortfall), pairs.confidence if shortfall > 0 else 0.95
            ),
        )

    return _sequential("speedup", costs, thresholds, look)
