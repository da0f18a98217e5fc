"""Statistics for paired data: scores on the same items, totals and texts on the same prompts."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, ndtr, ndtri, stdtr, stdtrit

_Z = float(ndtri(0.975))
_BISECTIONS = 40


@dataclass(frozen=True)
class Paired:
    n: int
    reference: float
    new: float
    # Reference minus new, with its 95% interval.
    drop: float
    interval: tuple[float, float]
    # One-sided: the chance of a drop this clear if the true drop were only the tolerated one.
    p_value: float
    # For scores that are not all 0 or 1, the items that fell and rose.
    right_to_wrong: int
    wrong_to_right: int
    is_binary: bool
    test: str
    standard_error: float


def paired(reference: Sequence[float], new: Sequence[float], tolerated: float = 0.0) -> Paired:
    falls = [before - after for before, after in zip(reference, new, strict=True)]
    n, down, up = len(falls), sum(f > 0 for f in falls), sum(f < 0 for f in falls)
    binary = {*reference, *new} <= {0, 1}
    error = statistics.stdev(falls) / math.sqrt(n) if n > 1 else 0.0
    if not binary:
        test, (p_value, interval) = "paired t", _paired_t(falls, error, tolerated)
        if {*reference} <= {0, 1}:
            # Between the scores rounded down and up, or lowering one could switch to a laxer test.
            low, high = (_flips_p_value(reference, f(new), tolerated) for f in (np.floor, np.ceil))
            p_value = min(max(p_value, low), high)
    else:
        test = "Tango score" if tolerated else "exact McNemar"
        p_value, interval = _flips_p_value(reference, new, tolerated), tango_interval(down, up, n)
    means = statistics.fmean(reference), statistics.fmean(new)
    return Paired(
        n, *means, statistics.fmean(falls), interval, p_value, down, up, binary, test, error
    )


def _flips_p_value(reference: ArrayLike, new: ArrayLike, tolerated: float) -> float:
    falls = np.subtract(reference, new, dtype=float)
    down, up = int((falls > 0).sum()), int((falls < 0).sum())
    if tolerated:
        return float(ndtr(-_tango_score(down, up, len(falls), tolerated)))
    return mcnemar(down, up)


def mcnemar(down: int, up: int) -> float:
    """The chance that a fair coin puts at least `down` of the flips on one side."""
    return float(betainc(down, up + 1, 0.5)) if down else 1.0


def tango_interval(down: int, up: int, n: int) -> tuple[float, float]:
    """Tango's (1998) score interval for a difference of paired proportions.

    Unlike a t interval it stays wide when there are few items and no flips.
    """
    from scipy.optimize import brentq  # Slow to import, and only accuracy checks use it.

    score = partial(_tango_score, down, up, n)
    seen = (down - up) / n
    lower = -1.0 if up == n else brentq(lambda d: score(d) - _Z, -1 + 1e-12, seen)
    upper = 1.0 if down == n else brentq(lambda d: score(d) + _Z, seen, 1 - 1e-12)
    return float(lower), float(upper)


def _tango_score(down: int, up: int, n: int, drop: float) -> float:
    # The likeliest share of upward flips, given this drop.
    b = -down - up + (2 * n - down + up) * drop
    rises = (math.sqrt(max(b * b + 8 * n * up * drop * (1 - drop), 0)) - b) / (4 * n)
    return (down - up - n * drop) / math.sqrt(max(n * (2 * rises + drop * (1 - drop)), 1e-300))


def _paired_t(
    falls: Sequence[float], error: float, tolerated: float
) -> tuple[float, tuple[float, float]]:
    n, mean = len(falls), statistics.fmean(falls)
    if n < 2:
        return 1.0, (-1.0, 1.0)
    t = monotone_t(np.asarray(falls) - tolerated)
    # No result is rarer than every item falling, which chance does once in 2^n.
    p_value = max(float(stdtr(n - 1, -t)), 0.5**n)
    # Never narrower than Tango's with no flips: a few steady items cannot rule out that some
    # other item falls all the way.
    margin = max(float(stdtrit(n - 1, 0.975)) * error, _Z**2 / (n + _Z**2))
    return p_value, (max(mean - margin, -1.0), min(mean + margin, 1.0))


def monotone_t(values: NDArray[np.float64]) -> float:
    """A one-sample t statistic that cannot fall when one of the values rises.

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


@dataclass(frozen=True, eq=False)
class Ratio:
    """A ratio of two totals over the same units, such as KL / accepted KL over prompts."""

    numerators: NDArray[np.float64]
    denominators: NDArray[np.float64]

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
        """By linearization."""
        residuals = self.numerators - self.value * self.denominators
        return float(residuals.std(ddof=1) / math.sqrt(self.units) / self.denominators.mean())

    def margin(self, confidence: float = 0.95) -> float:
        """The distance to a one-sided bound by the plain t test. For planning, not for verdicts."""
        if self.units < 2:
            return math.inf
        return float(stdtrit(self.units - 1, confidence)) * self.standard_error

    def lower_bound(self, confidence: float = 0.95) -> float:
        """A one-sided bound that cannot fall when a numerator rises."""
        ratios = self.numerators / self.denominators
        low, high = float(ratios.min()), float(ratios.max())
        if self.units < 2:
            return -math.inf
        needed = stdtrit(self.units - 1, confidence)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_below = monotone_t(self.numerators - middle * self.denominators) >= needed
            low, high = (middle, high) if is_below else (low, middle)
        return low

    def upper_bound(self, confidence: float = 0.95) -> float:
        return -Ratio(-self.numerators, self.denominators).lower_bound(confidence)

    def units_to_exceed(self, limit: float, confidence: float = 0.95) -> int:
        """How many units would put the lower bound over `limit`, if the ratio stayed as it is."""
        needed = self.units * (self.margin(confidence) / (self.value - limit)) ** 2
        return math.floor(min(needed, 1e6)) + 1


def common_prefix(left: Sequence[object], right: Sequence[object]) -> int:
    """The number of tokens or characters before two answers first differ."""
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))


def mean_prefix_kept(pairs: Iterable[tuple[str, str]]) -> float:
    """Common-prefix characters over reference characters. An empty reference counts as 1."""
    texts = list(pairs)
    kept = sum(common_prefix(reference, new) for reference, new in texts)
    return kept / sum(max(len(reference), 1) for reference, _ in texts)
