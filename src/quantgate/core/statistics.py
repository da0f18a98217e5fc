"""Confidence bounds for paired data: scores on the same items, and totals on the same prompts.

A lower bound on a loss never falls when one item or prompt gets worse, so neither does a verdict.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betainc, ndtr, ndtri, stdtr, stdtrit

from quantgate.engines.logprobs import Floats

# The level of each end of a two-sided 95% interval.
TWO_SIDED = 0.025
_BISECTIONS = 32


@dataclass(frozen=True)
class PairedTest:
    """A test of the drop from one set of scores to another, on the same items."""

    name: str
    items: int
    baseline: float
    score: float
    # The baseline less the score, with its two-sided 95% interval.
    drop: float
    interval: tuple[float, float]
    standard_error: float
    # One-sided: the chance of a drop this clear if the true drop were only the tolerated one.
    p_value: float
    # The least true drop that the same test does not reject, at the level that was asked for.
    lower_bound: float
    # The numbers of items that fell and rose.
    right_to_wrong: int
    wrong_to_right: int
    is_binary: bool


def paired_test(
    baseline: Sequence[float], scores: Sequence[float], alpha: float, tolerated: float = 0.0
) -> PairedTest:
    """Test scores from 0 to 1 for a drop: by their flips if all are 0 or 1, and otherwise by t."""
    falls = np.subtract(baseline, scores, dtype=float)
    flips, items = Flipped.of(falls), len(falls)
    is_binary = {*baseline, *scores} <= {0, 1}
    drop = statistics.fmean(falls)
    error = standard_error(falls) if items > 1 else 0.0
    if is_binary:
        name = "Tango score" if tolerated else "exact McNemar"
        p_value, bound = flips.p_value(tolerated), flips.lower_bound(alpha)
        interval = flips.tango_interval()
    else:
        name = "paired t"
        p_value = t_p_value(falls - tolerated)
        bound = max(mean_lower_bound(falls, alpha), -1.0) if items >= fewest_units(alpha) else -1.0
        interval = _t_interval(drop, error, items)
    if not is_binary and {*baseline} <= {0, 1}:
        # Kept between the results for the scores rounded down and up. Otherwise lowering one score
        # could switch to a laxer test.
        worse = Flipped.of(np.subtract(baseline, np.floor(scores)))
        better = Flipped.of(np.subtract(baseline, np.ceil(scores)))
        p_value = min(max(p_value, worse.p_value(tolerated)), better.p_value(tolerated))
        bound = max(min(bound, worse.lower_bound(alpha)), better.lower_bound(alpha))
    return PairedTest(
        name=name,
        items=items,
        baseline=statistics.fmean(baseline),
        score=statistics.fmean(scores),
        drop=drop,
        interval=interval,
        standard_error=error,
        p_value=p_value,
        lower_bound=bound,
        right_to_wrong=flips.down,
        wrong_to_right=flips.up,
        is_binary=is_binary,
    )


@dataclass(frozen=True)
class Flipped:
    """How many of some right-or-wrong items went down, and how many went up."""

    down: int
    up: int
    items: int

    @classmethod
    def of(cls, falls: Floats) -> Self:
        return cls(int((falls > 0).sum()), int((falls < 0).sum()), len(falls))

    def p_value(self, tolerated: float = 0.0) -> float:
        """One-sided, by McNemar's exact test. Beyond a tolerated drop, Tango's must reject too."""
        exact = float(betainc(self.down, self.up + 1, 0.5)) if self.down else 1.0
        return max(exact, float(ndtr(-self._tango_score(tolerated)))) if tolerated else exact

    def lower_bound(self, alpha: float) -> float:
        """Tango's one-sided bound on the drop. It is above 0 just when McNemar's test rejects."""
        bound = self._tango_bound(alpha)
        if self.p_value() < alpha:
            return max(bound, math.ulp(1.0))
        return min(bound, 0.0)

    def tango_interval(self) -> tuple[float, float]:
        """Tango's (1998) 95% interval. Unlike a t interval, it stays wide if nothing flipped."""
        mirrored = Flipped(self.up, self.down, self.items)
        return self._tango_bound(TWO_SIDED), -mirrored._tango_bound(TWO_SIDED)

    def _tango_bound(self, alpha: float) -> float:
        needed, seen = float(ndtri(1 - alpha)), (self.down - self.up) / self.items
        return _last_true(lambda drop: self._tango_score(drop) >= needed, -1.0, seen)

    def _tango_score(self, drop: float) -> float:
        down, up, n = self.down, self.up, self.items
        # The likeliest share of upward flips, given this drop.
        b = -down - up + (2 * n - down + up) * drop
        rises = (math.sqrt(max(b * b + 8 * n * up * drop * (1 - drop), 0)) - b) / (4 * n)
        return (down - up - n * drop) / math.sqrt(max(n * (2 * rises + drop * (1 - drop)), 1e-300))


def _t_interval(drop: float, error: float, items: int) -> tuple[float, float]:
    if items < 2:
        return -1.0, 1.0
    # Never narrower than Tango's with no flips: a few steady items cannot rule out that some
    # other item falls all the way.
    _, with_no_flips = Flipped(0, 0, items).tango_interval()
    margin = max(float(stdtrit(items - 1, 1 - TWO_SIDED)) * error, with_no_flips)
    return max(drop - margin, -1.0), min(drop + margin, 1.0)


def standard_error(values: Floats) -> float:
    """The standard error of the mean of two or more values."""
    return float(values.std(ddof=1)) / math.sqrt(len(values))


def fewest_units(alpha: float) -> int:
    """The smallest sample that can be significant. Chance puts n values on one side once in 2^n."""
    return max(math.floor(-math.log2(alpha)) + 1, 2)


def fewest_steady_items(drop: float) -> int:
    """The fewest items on which Tango's interval rules out `drop`, if none of them flips."""
    return math.ceil(float(ndtri(1 - TWO_SIDED)) ** 2 * (1 / drop - 1))


def t_p_value(values: Floats) -> float:
    """The one-sided p-value of a mean above zero, by `monotone_t`."""
    if len(values) < 2:
        return 1.0
    return max(float(stdtr(len(values) - 1, -monotone_t(values))), 0.5 ** len(values))


def monotone_t(values: Floats) -> float:
    """A one-sample t statistic that, once positive, cannot fall when one of the values rises.

    The plain statistic does: one large value adds more to the variance than to the mean. This is
    the largest statistic of any sample that is nowhere above `values`, which is always `values`
    capped at some level.
    """
    ordered, n = np.sort(values), len(values)
    if ordered[0] > 0:
        return math.inf
    # With the k lowest values left as they are, the best cap is their squares over their sum.
    sums, squares, capped = ordered.cumsum(), (ordered**2).cumsum(), np.arange(n - 1, -1, -1)
    best = np.divide(squares, sums, out=np.full(n, np.inf), where=sums > 0)
    caps = best.clip(ordered, np.append(ordered[1:], ordered[-1]))
    sums, squares = sums + capped * caps, squares + capped * caps**2
    spread = np.sqrt(np.maximum(n * squares - sums**2, 1e-300) / (n - 1))
    return float(np.where(squares > 0, sums / spread, -np.inf).max())


def mean_lower_bound(values: Floats, alpha: float) -> float:
    """The highest mean that `monotone_t` rejects: the best t bound of the values under any cap."""
    ordered, n = np.sort(values), len(values)
    scale = stdtrit(n - 1, 1 - alpha) / math.sqrt(n * (n - 1))
    # For each number of values that stay as they are, how far above their mean the best cap lies.
    kept = np.arange(1, n)
    means, weights = ordered[:-1].cumsum() / kept, kept * (n - kept) / n
    squares = np.maximum((ordered[:-1] ** 2).cumsum() - kept * means**2, 0)
    best = np.sqrt((squares + 1e-100) / np.maximum((scale * kept) ** 2 - weights, 1e-200))
    above = np.minimum(np.maximum(best, ordered[:-1] - means), ordered[1:] - means)
    return float(
        (means + weights / kept * above - scale * np.sqrt(squares + weights * above**2)).max()
    )


@dataclass(frozen=True, eq=False)
class Ratio:
    """A ratio of two totals over the same units, such as KL / accepted KL over prompts."""

    numerators: Floats
    denominators: Floats

    @classmethod
    def of(cls, numerators: ArrayLike, denominators: ArrayLike) -> Self:
        return cls(np.asarray(numerators, float), np.asarray(denominators, float))

    @property
    def units(self) -> int:
        return len(self.numerators)

    @property
    def value(self) -> float:
        return float(self.numerators.sum() / self.denominators.sum())

    @property
    def standard_error(self) -> float:
        """The standard error of the ratio, by linearization. It is 0 for a single unit."""
        if self.units < 2:
            return 0.0
        residuals = self.numerators - self.value * self.denominators
        return standard_error(residuals) / float(self.denominators.mean())

    def lower_bound(self, alpha: float) -> float:
        """The highest ratio that `monotone_t` rejects. With too few units there is none."""
        if self.units < fewest_units(alpha):
            return -math.inf
        ratios, needed = self.numerators / self.denominators, stdtrit(self.units - 1, 1 - alpha)

        def is_rejected(ratio: float) -> bool:
            return bool(monotone_t(self.numerators - ratio * self.denominators) >= needed)

        return _last_true(is_rejected, float(ratios.min()), float(ratios.max()))

    def upper_bound(self, alpha: float) -> float:
        """The same bound, from above."""
        return -Ratio(-self.numerators, self.denominators).lower_bound(alpha)


def _last_true(holds: Callable[[float], bool], low: float, high: float) -> float:
    """By bisection, the highest point from `low` to `high` up to which `holds` is true."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        if holds(middle):
            low = middle
        else:
            high = middle
    return low


def common_prefix(left: Sequence[object], right: Sequence[object]) -> int:
    """The number of tokens or characters before two answers first differ."""
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))


def mean_prefix_kept(pairs: Iterable[tuple[str, str]]) -> float:
    """Common-prefix characters over reference characters. An empty reference counts as 1."""
    texts = list(pairs)
    kept = sum(common_prefix(reference, new) for reference, new in texts)
    return kept / sum(max(len(reference), 1) for reference, _ in texts)
