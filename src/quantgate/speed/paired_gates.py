"""The speed gates on interleaved timings of two builds: a slowdown, and a required speed-up.

A pair's cost is the logarithm of this variant's time over the other build's.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from scipy.special import ndtri, stdtrit

from quantgate.core.payloads import Metrics, Mode, PairBasis
from quantgate.core.rule import POWER, Estimate, Gate, Limits, verdict_of
from quantgate.core.speeds import LOAD_NOISE
from quantgate.core.statistics import TWO_SIDED, mean_lower_bound, standard_error
from quantgate.core.thresholds import Thresholds
from quantgate.engines.logprobs import Floats

# The other build's metrics and this variant's, timed one after the other.
Pair = tuple[Metrics, Metrics]
# What an undecided gate needs: a pair on the same loads, one on new loads, or to start again with a
# load for each timing.
Need = Literal["rounds", "loads", "reloading"]

# The standard deviation of one pair's cost on a very noisy machine.
_WORST_NOISE = 0.5
# The pairs of loads that a pass takes, and that a failure takes.
_LOADS_TO_PASS, _LOADS_TO_FAIL = 2, 3
# Pairs of loads that are surely this far apart are too unlike for three of them to decide.
_UNLIKE_LOADS = 0.15
# A pair of loads has had enough rounds at this standard error.
_PRECISION = 0.015


@dataclass(frozen=True)
class Interleaving:
    """The timings of two builds that took turns."""

    mode: Mode
    # For each pair of loads, the pairs that were timed on it.
    loads: Sequence[Sequence[Pair]] = ()
    # What ended a cheaper mode.
    fell_back: str | None = None


@dataclass(frozen=True)
class PairTest:
    """A paired t test on log times, corrected for looking after every pair.

    If the pairs share loads, they share those loads' luck, such as where the memory lies or which
    kernels were chosen. Then a few pairs of loads must each bear the result out.
    """

    # For each pair of loads, the costs of the pairs that were timed on it.
    costs: Sequence[Sequence[float]]
    thresholds: Thresholds
    # The most pairs, counted for each pair of loads if they share any.
    max_pairs: int
    shares_loads: bool
    # The other build's name.
    against: str = ""

    def slowdown(self) -> Gate:
        """The gate on the rise in time."""
        thresholds = self.thresholds
        estimate = self._estimate(math.log1p(thresholds.min_slowdown), TWO_SIDED, tolerance=0.0)
        limits = Limits(0.0, thresholds.max_slowdown, thresholds.source("min_slowdown"))
        return Gate("slowdown", estimate.converted(math.expm1), limits, basis=self._basis)

    def speedup(self, required: float) -> Gate:
        """The gate on this build's speed over the other's."""
        # With a load for each timing, the loads' luck is already a part of each pair's noise.
        load_noise = LOAD_NOISE if self.shares_loads else 0.0
        estimate = self._estimate(load_noise, 2 * TWO_SIDED, -math.log(required))
        limits = Limits.budget(required, "user", higher_is_better=True)
        as_speed = estimate.converted(lambda cost: math.exp(-cost))
        return Gate("speedup", as_speed, limits, basis=self._basis)

    def need(self, gate: Gate) -> Need | None:
        """What to time next for one of its own gates. None if the verdict is final."""
        if not self._has_enough:
            return "rounds" if self.shares_loads and self.costs else "loads"
        # The cost from which the gate can fail.
        if gate.name == "slowdown":
            limit = math.log1p(self.thresholds.min_slowdown)
        else:
            limit = -math.log(gate.limits.tolerance)
        verdict = verdict_of(gate.estimate, gate.limits)
        # A slowdown that is large enough to fail gets all its pairs before it may pass.
        if verdict == "fail" or (verdict == "pass" and self._means.mean() < limit):
            return None
        if not self.shares_loads:
            return "loads" if len(self.costs) < self.max_pairs else None
        return self._next_on_shared_loads(limit)

    @property
    def _basis(self) -> PairBasis:
        has_loads = self.shares_loads and self._has_enough
        return PairBasis(self.against, np.expm1(self._means).tolist() if has_loads else [])

    @property
    def _has_enough(self) -> bool:
        counted = self.costs[-1] if self.shares_loads and self.costs else self.costs
        return len(counted) >= self.thresholds.repeats.pairs

    @cached_property
    def _means(self) -> Floats:
        return np.array([statistics.fmean(pairs) for pairs in self.costs])

    @cached_property
    def _errors(self) -> Floats:
        return np.array([standard_error(np.array(pairs)) for pairs in self.costs])

    def _estimate(self, least: float, pass_level: float, tolerance: float) -> Estimate:
        """The mean cost. It has to be `least` over the tolerance to fail."""
        repeats = self.thresholds.repeats
        if not self._has_enough:
            return Estimate(None, sample_size=sum(map(len, self.costs)))
        costs, means = np.concatenate(self.costs), self._means
        # Pocock's correction for repeated looks, fitted to simulations of the t test.
        looks = 1 + 14 * math.log(self.max_pairs / repeats.pairs)
        level = self.thresholds.levels["speed"] / looks
        low, high = _lower_bound(costs, level), -_lower_bound(-costs, pass_level)
        error, most_pairs, to_fail = standard_error(costs), self.max_pairs, least
        if self.shares_loads:
            errors, loads = self._errors, len(means)
            # A mean plus one standard error cannot fall when one of its values rises.
            low = min(low, float((means + errors).min()) - least)
            high = max(high + LOAD_NOISE / math.sqrt(loads), float(means.max()))
            if loads < _LOADS_TO_FAIL:
                low = min(low, tolerance - least)
            if loads < _LOADS_TO_PASS:
                high = math.inf
            error = max(math.hypot(*errors) / loads, standard_error(means) if loads > 1 else 0.0)
            in_each = float(ndtri(POWER ** (1 / _LOADS_TO_FAIL)))
            to_fail += in_each * math.hypot(LOAD_NOISE, errors.mean()) - float(errors.mean())
            most_pairs *= _LOADS_TO_FAIL
        by_noise = float(stdtrit(len(costs) - 1, 1 - level)) * error
        by_power = float(stdtrit(len(costs) - 1, POWER)) * error
        detectable = max(to_fail, max(least, by_noise, _by_chance(most_pairs, level)) + by_power)
        return Estimate(
            float(means.mean()),
            low=low,
            high=high,
            sample_size=len(costs),
            noise_below=least,
            min_detectable=tolerance + detectable,
        )

    def _next_on_shared_loads(self, limit: float) -> Need | None:
        """New loads once it is clear on which side of `limit` these lie, or is not going to be."""
        means, errors, last = self._means, self._errors, len(self.costs[-1])
        if len(means) >= _LOADS_TO_FAIL:
            margins = stdtrit([len(pairs) - 1 for pairs in self.costs], 0.995) * errors
            apart = (means - margins).max() - (means + margins).min()
            if apart > _UNLIKE_LOADS and means.mean() >= limit:
                return "reloading"
            return "rounds" if last < self.max_pairs else None
        is_clear = abs(means[-1] - limit) > stdtrit(last - 1, 1 - TWO_SIDED) * errors[-1]
        is_settled = is_clear or errors[-1] <= _PRECISION or last >= self.max_pairs
        return "loads" if is_settled else "rounds"


def _lower_bound(costs: Floats, level: float) -> float:
    """The bound on the mean cost. A slower pair cannot lower it."""
    return mean_lower_bound(costs, level) - _by_chance(len(costs), level)


def _by_chance(pairs: int, level: float) -> float:
    """How far chance alone can put every pair on one side, which `monotone_t` takes as proof.

    It is zero once there are enough pairs for their signs alone to be significant.
    """
    return max(0.0, -_WORST_NOISE * float(ndtri(level ** (1 / pairs))))
