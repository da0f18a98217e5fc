"""Holding a timing to earlier runs. The run is the unit, never the round.

Figures are costs: the logarithm of a time or a size, so that more is worse.
"""

import math
import statistics
from collections.abc import Sequence

from scipy.special import ndtri, stdtrit

from quantgate.config.schema import SpeedRule
from quantgate.verdicts.gate import Judgement, combine
from quantgate.verdicts.thresholds import SINGLE

# Runs since one accepted change, oldest first.
Epoch = Sequence[float]
_OUTLIER_DEVIATIONS = 5
_MAD_TO_DEVIATION = 1.4826
_CREEP_RUNS = 10
_LAXEST_RUN = 0.025
_POWER = 0.8


def judge_history(
    epochs: Sequence[Epoch],
    runs: Sequence[float],
    rule: SpeedRule,
    level: float = SINGLE["speed"],
) -> Judgement:
    """`runs` are tonight's: the first, and any that were made to confirm it. The best counts."""
    blocks = _recent(epochs, rule)
    freedom = sum(len(block) - 1 for block in blocks)
    known = 1 + sum(len(epoch) - 1 for epoch in epochs if epoch)
    if not blocks or known < rule.min_runs:
        more = rule.min_runs - (known if blocks else 0)
        return Judgement("inconclusive", f"too little history: {more} more runs would decide it")
    spread = _pooled_deviation(blocks) * math.sqrt(1 + 1 / len(blocks[-1]))
    # Runs made minutes apart share some of their luck, so each one after the first counts as half.
    each = min(level ** (1 / (1 + rule.confirmations / 2)), _LAXEST_RUN)
    limit = max(float(stdtrit(freedom, 1 - each)) * spread, math.log1p(rule.min_change))
    change = min(runs) - statistics.fmean(blocks[-1])
    could_see = (
        f"{math.expm1(limit + float(stdtrit(freedom, _POWER)) * spread):.0%} against history"
    )
    figure = (
        f"{worse_or_better(change)} than the last {len(blocks[-1])} runs "
        f"(the limit is {math.expm1(limit):.0%})"
    )
    if len(runs) > 1:
        figure += f", in the best of {len(runs)} runs"
    step = Judgement("fail" if change > limit else "pass", figure, could_see)
    return combine([step, *_creep(epochs[-1], min(runs), rule, level)])


def worse_or_better(cost: float) -> str:
    return f"{math.expm1(abs(cost)):.0%} {'worse' if cost > 0 else 'better'}"


def _recent(epochs: Sequence[Epoch], rule: SpeedRule) -> list[list[float]]:
    """The last `window` runs. Those before an accepted change still tell how noisy runs are."""
    blocks: list[list[float]] = []
    room = rule.window
    for epoch in (epoch for epoch in reversed(epochs) if epoch):
        if room > 0:
            blocks.insert(0, _without_outliers(epoch[-room:], rule))
            room -= len(epoch) - 1 if len(epoch) < room else room
    return blocks


def _creep(epoch: Epoch, tonight: float, rule: SpeedRule, level: float) -> list[Judgement]:
    """The window follows a slow decline, so recent runs are also held to the first ones."""
    size = min(_CREEP_RUNS, (len(epoch) + 1) // 2)
    if size < rule.min_runs:
        return []
    first = _without_outliers(epoch[:size], rule)
    last = _without_outliers([*epoch[1 - size :], tonight], rule)
    start = statistics.fmean(first)
    change = statistics.fmean(last) - start
    error = _pooled_deviation([first, last]) * math.sqrt(1 / len(first) + 1 / len(last))
    least = math.log1p(rule.min_change)
    limit = max(float(stdtrit(len(first) + len(last) - 2, 1 - level)) * error, least)
    # Tonight must be slow too, or a fix could never turn the gate green.
    if change <= limit or tonight - start <= least:
        return []
    reason = (
        f"a slow creep: the last {len(last)} runs are {worse_or_better(change)} than the first "
        f"{len(first)} (the limit is {math.expm1(limit):.0%})"
    )
    return [Judgement("fail", reason)]


def _without_outliers(costs: Sequence[float], rule: SpeedRule) -> list[float]:
    """One freak run would otherwise widen the interval until nothing could fail."""
    middle = statistics.median(costs)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(cost - middle) for cost in costs)
    reach = max(_OUTLIER_DEVIATIONS * deviation, 2 * math.log1p(rule.min_change))
    return [cost for cost in costs if abs(cost - middle) <= reach]


def _pooled_deviation(blocks: Sequence[Sequence[float]]) -> float:
    squares = sum(len(block) * statistics.pvariance(block) for block in blocks)
    return math.sqrt(squares / sum(len(block) - 1 for block in blocks))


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
