"""The speed gates on interleaved timings of two builds: a slowdown, and a required speed-up.

A pair's cost is the logarithm of this variant's time over the other build's.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from quantgate.speed.metrics import cost
from quantgate.verdicts.check import GateResult, Metrics, Verdict
from quantgate.verdicts.statistics import monotone_t
from quantgate.verdicts.thresholds import Thresholds

# The other build's metrics and this variant's, timed one after the other.
Pair = tuple[Metrics, Metrics]
# Both builds stay on the device; they take turns on it; or each timing has a load of its own.
Mode = Literal["resident", "asleep", "reloaded"]
# What an undecided gate needs: a pair on the same loads, one on new loads, or to start again with a
# load for each timing.
Need = Literal["rounds", "loads", "reloading"]

_POWER = 0.8
# The standard deviation of one pair's cost on a very noisy machine.
_WORST_NOISE = 0.5
# The standard deviation that is allowed for between one pair of loads and the next.
_LOAD_NOISE = 0.03
# Pairs of loads that are surely this far apart are too unlike for three of them to decide.
_UNLIKE_LOADS = 0.15
# A pair of loads has had enough rounds at this standard error.
_PRECISION = 0.015
_SECONDS_A_LOAD, _MOST_SHORT_PAIRS = 60, 150


class Costs(NamedTuple):
    # For each pair of loads, the costs of the pairs that were timed on it.
    by_loads: Sequence[Sequence[float]]
    # Whether each pair is of whole runs on loads of its own, and not of single rounds.
    are_runs: bool = False


@dataclass
class Comparison:
    mode: Mode
    # For each pair of loads, the pairs that were timed on it.
    loads: list[list[Pair]] = field(default_factory=list)
    # What ended a cheaper mode.
    fell_back: str | None = None

    @property
    def pairs(self) -> list[Pair]:
        return [pair for pairs in self.loads for pair in pairs]

    def limits(self, thresholds: Thresholds, round_seconds: float) -> Thresholds:
        """Pairs of short rounds are cheap, so more of them are allowed unless the user has said."""
        if self.mode == "reloaded" or thresholds.source("max_pairs") == "user":
            return thresholds
        affordable = min(int(_SECONDS_A_LOAD / round_seconds), _MOST_SHORT_PAIRS)
        return replace(thresholds, max_pairs=max(thresholds.max_pairs, affordable))

    def costs(self, metric: str) -> Costs:
        found = [
            [(cost(new, metric) or 0.0) - (cost(old, metric) or 0.0) for old, new in pairs]
            for pairs in self.loads
        ]
        return Costs(found, are_runs=self.mode == "reloaded")


def slowdown_gate(costs: Costs, thresholds: Thresholds) -> GateResult:
    least, most = math.log1p(thresholds.min_slowdown), math.log1p(thresholds.max_slowdown)

    def look(pairs: _PairedRuns) -> GateResult:
        low, high = pairs.mean - pairs.margin(0.975), pairs.mean + pairs.margin(0.975)
        verdict: Verdict = "inconclusive"
        # A slowdown that is large enough to fail gets all its pairs before it may pass.
        may_pass = pairs.mean < least or pairs.is_complete
        if pairs.is_above(0, least):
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
            min_detectable=math.expm1(pairs.detectable(least)),
            sample_size=pairs.n,
            more_needed=min(
                pairs.more_needed(most - pairs.mean, 0.975),
                pairs.more_needed(pairs.mean if pairs.mean >= least else 0, pairs.confidence),
            ),
        )

    return _sequential("slowdown", costs, least, thresholds, look)


def speedup_gate(costs: Costs, required: float, thresholds: Thresholds) -> GateResult:
    """The other build is the reference."""
    limit = -math.log(required)

    def look(pairs: _PairedRuns) -> GateResult:
        shortfall, margin = pairs.mean - limit, pairs.margin(0.95)
        has_failed = pairs.is_above(limit, limit + pairs.load_noise)
        verdict: Verdict = "fail" if has_failed else "inconclusive"
        return GateResult(
            name="speedup",
            verdict="pass" if pairs.is_below(limit, 0.95) else verdict,
            value=math.exp(-pairs.mean),
            interval=(math.exp(-pairs.mean - margin), math.exp(-pairs.mean + margin)),
            limit=required,
            limit_source="user",
            min_detectable=required / math.exp(pairs.detectable(pairs.load_noise)),
            sample_size=pairs.n,
            more_needed=pairs.more_needed(
                abs(shortfall), pairs.confidence if shortfall > 0 else 0.95
            ),
        )

    return _sequential("speedup", costs, limit, thresholds, look)


class _PairedRuns:
    """A t test on pairs of fresh runs, corrected for looking after each pair."""

    # What differs from load to load is already a part of each pair's noise.
    load_noise = 0.0

    def __init__(self, costs: Sequence[Sequence[float]], thresholds: Thresholds) -> None:
        self.costs = np.concatenate(costs)
        self.n, self.mean = len(self.costs), statistics.fmean(map(statistics.fmean, costs))
        self.error = _standard_error(self.costs)
        self.is_complete = self.n >= thresholds.max_pairs
        self._most_pairs = thresholds.max_pairs
        # Pocock's correction, fitted to simulations of the t test.
        looks = 1 + 14 * math.log(thresholds.max_pairs / thresholds.pairs)
        self.confidence = 1 - thresholds.levels["speed"] / looks

    def is_above(self, cost: float, least: float) -> bool:
        """Whether the mean is significantly above `cost`, and is `least` or more.

        A slower pair cannot make this false.
        """
        return self.mean >= least and _is_positive(self.costs - cost, self.confidence)

    def is_below(self, cost: float, confidence: float) -> bool:
        return _is_positive(cost - self.costs, confidence)

    def margin(self, confidence: float) -> float:
        return float(stdtrit(self.n - 1, confidence)) * self.error

    def detectable(self, least: float) -> float:
        """How far the true cost must be above the one tested, to fail four times in five."""
        by_chance = _by_chance(self._most_pairs, self.confidence)
        return max(least, self.margin(self.confidence), by_chance) + self.margin(_POWER)

    def more_needed(self, distance: float, confidence: float) -> int:
        """How many more pairs it takes for the margin to be under `distance`."""
        z = float(ndtri(confidence))
        growth = min((z * self.error / distance) ** 2, 1e4) if distance > 0 else 1e4
        # The last term allows for the t distribution's heavier tails.
        return max(1, math.ceil(growth * self.n + z * z / 2) - self.n)


class _PairedRounds(_PairedRuns):
    """The same test on pairs of rounds, which a few pairs of loads must each bear out.

    The rounds of one load share its luck, such as where its memory lies or which kernels it chose.
    """

    load_noise = _LOAD_NOISE

    def __init__(self, costs: Sequence[Sequence[float]], thresholds: Thresholds) -> None:
        super().__init__(costs, thresholds)
        self.means = np.array([statistics.fmean(pairs) for pairs in costs])
        self._errors = np.array([_standard_error(np.array(pairs)) for pairs in costs])
        self._counts = np.array([*map(len, costs)])
        self._loads, self._limits = len(costs), thresholds
        within = math.sqrt((self._errors**2).sum()) / len(costs)
        self.error = max(within, _standard_error(self.means) if len(costs) > 1 else 0.0)
        self._last, self._has_all_loads = len(costs[-1]), len(costs) >= thresholds.load_pairs
        self.is_complete = self._has_all_loads and self._last >= thresholds.max_pairs
        self._most_pairs *= thresholds.load_pairs

    def is_above(self, cost: float, least: float) -> bool:
        # A mean plus one standard error cannot fall when one of its values rises.
        in_each = bool((self.means + self._errors >= least).all())
        return self._has_all_loads and in_each and super().is_above(cost, least)

    def is_below(self, cost: float, confidence: float) -> bool:
        in_each = self._loads > 1 and bool((self.means < cost).all())
        return in_each and super().is_below(cost - _LOAD_NOISE / math.sqrt(self._loads), confidence)

    def detectable(self, least: float) -> float:
        error = float(self._errors.mean())
        each = float(ndtri(_POWER ** (1 / self._limits.load_pairs)))
        return max(super().detectable(least), least + each * math.hypot(_LOAD_NOISE, error) - error)

    def next_step(self, limit: float) -> Need | None:
        """New loads once it is clear on which side of `limit` these lie, or is not going to be."""
        if self._has_all_loads:
            margins = stdtrit(self._counts - 1, 0.995) * self._errors
            apart = (self.means - margins).max() - (self.means + margins).min()
            if apart > _UNLIKE_LOADS and self.mean >= limit:
                return "reloading"
            return None if self.is_complete else "rounds"
        error = self._errors[-1]
        is_clear = abs(self.means[-1] - limit) > stdtrit(self._last - 1, 0.975) * error
        has_enough = is_clear or error <= _PRECISION or self._last >= self._limits.max_pairs
        return "loads" if has_enough else "rounds"


def _sequential(
    name: str,
    costs: Costs,
    limit: float,
    thresholds: Thresholds,
    look: Callable[[_PairedRuns], GateResult],
) -> GateResult:
    """The result so far. Its detail `needs` is a `Need`, or None if nothing more can be done."""
    loads, are_runs = costs
    count = sum(map(len, loads))
    gate = GateResult(name=name, verdict="inconclusive", sample_size=count)
    on_new_loads = are_runs or not loads
    if (more := thresholds.pairs - (count if on_new_loads else len(loads[-1]))) > 0:
        needs = "loads" if on_new_loads else "rounds"
        return structs.replace(gate, more_needed=more, details={"needs": needs})
    if are_runs:
        # The first pair that decides counts. Later ones were timed for other gates.
        for end in range(thresholds.pairs, count + 1):
            if (gate := look(_PairedRuns(loads[:end], thresholds))).verdict != "inconclusive":
                break
        details: dict[str, object] = {"needs": "loads" if count < thresholds.max_pairs else None}
    else:
        rounds = _PairedRounds(loads, thresholds)
        gate = look(rounds)
        details = {"needs": rounds.next_step(limit), "by_loads": np.expm1(rounds.means).tolist()}
    if gate.verdict != "inconclusive":
        return structs.replace(gate, more_needed=None, details=details | {"needs": None})
    return structs.replace(gate, details=details)


def _standard_error(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def _is_positive(values: NDArray[np.float64], confidence: float) -> bool:
    n = len(values)
    return monotone_t(values - _by_chance(n, confidence)) > float(stdtrit(n - 1, confidence))


def _by_chance(pairs: int, confidence: float) -> float:
    """How far chance alone can put every pair on one side, which `monotone_t` takes as proof.

    It is zero once there are enough pairs for their signs alone to be significant.
    """
    return max(0.0, -_WORST_NOISE * float(ndtri((1 - confidence) ** (1 / pairs))))
