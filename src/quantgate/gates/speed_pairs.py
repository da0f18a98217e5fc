"""Judging interleaved pairs of runs: a paired t test on the logarithms of their times."""

import math
import statistics
from collections.abc import Sequence

from scipy.special import ndtri, stdtrit

from quantgate.gates.levels import SINGLE
from quantgate.gates.speed_history import worse_or_better
from quantgate.gates.verdict import Judgement
from quantgate.matrix.rules import SpeedRule


class _Pairs:
    def __init__(self, costs: Sequence[float], rule: SpeedRule, level: float) -> None:
        self.n, self.mean = len(costs), statistics.fmean(costs)
        self.error = statistics.stdev(costs) / math.sqrt(self.n)
        # Looking after every pair gives chance several tries. This is Pocock's correction, fitted
        # to simulations of the t test.
        self.level = level / (1 + 7 * math.log(rule.max_pairs / rule.pairs))
        self.to_fail = self.margin(1 - self.level)

    def margin(self, confidence: float) -> float:
        return float(stdtrit(self.n - 1, confidence)) * self.error

    def more_to_clear(self, distance: float, confidence: float) -> float:
        """How many more pairs until the margin is under `distance`."""
        if distance <= 0:
            return math.inf
        z = float(ndtri(confidence))
        # The last term allows for the t distribution's heavier tails.
        return max(
            1, math.ceil(min((z * self.error / distance) ** 2, 1e4) * self.n + z * z / 2) - self.n
        )


def judge_pairs(
    costs: Sequence[float], rule: SpeedRule, level: float = SINGLE["speed"]
) -> Judgement:
    """Each cost is the logarithm of one pair's new time over its old one."""
    pairs = _Pairs(costs, rule, level)
    least, most = math.log1p(rule.min_slowdown), math.log1p(rule.max_slowdown)
    low, high = (math.expm1(pairs.mean + side * pairs.margin(0.975)) for side in (-1, 1))
    figure = f"{worse_or_better(pairs.mean)} in {pairs.n} pairs [{low:+.0%}, {high:+.0%}]"
    could_see = f"{math.expm1(max(least, pairs.to_fail) + pairs.margin(0.8)):.0%} in pairs"
    if pairs.mean >= least and pairs.mean > pairs.to_fail:
        return Judgement("fail", figure, could_see)
    if high < rule.max_slowdown:
        return Judgement("pass", figure, could_see)
    more = min(
        pairs.more_to_clear(most - pairs.mean, 0.975),
        pairs.more_to_clear(pairs.mean if pairs.mean >= least else 0, 1 - pairs.level),
    )
    return Judgement(
        "inconclusive", f"{figure}; about {more} more pairs would decide it", could_see
    )


def judge_speedup(
    costs: Sequence[float], required: float, rule: SpeedRule, level: float = SINGLE["speed"]
) -> Judgement:
    """`costs` are against the reference."""
    pairs = _Pairs(costs, rule, level)
    shortfall = math.log(required) + pairs.mean
    figure = (
        f"{math.exp(-pairs.mean):.2f}x the reference's speed in {pairs.n} pairs, "
        f"where {required:g}x is required"
    )
    could_see = f"a speed-up under {required / math.exp(pairs.to_fail + pairs.margin(0.8)):.2f}x"
    if shortfall + pairs.margin(0.95) <= 0:
        return Judgement("pass", figure, could_see)
    if shortfall > pairs.to_fail:
        return Judgement("fail", figure, could_see)
    more = pairs.more_to_clear(
        max(abs(shortfall), 1e-6), 1 - pairs.level if shortfall > 0 else 0.95
    )
    return Judgement(
        "inconclusive", f"{figure}; about {more} more pairs would decide it", could_see
    )
