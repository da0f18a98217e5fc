"""Statistics for two sets of scores on the same items. Scores run from 0 to 1."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.optimize import brentq
from scipy.special import betainc, ndtri, stdtr, stdtrit

_Z = float(ndtri(0.975))


@dataclass(frozen=True)
class Paired:
    n: int
    reference: float
    new: float
    # Reference minus new, with its 95% interval.
    drop: float
    interval: tuple[float, float]
    # One-sided: the chance of a drop this clear if nothing had changed.
    p_value: float
    # For scores that are not all 0 or 1, the items that fell and rose.
    right_to_wrong: int
    wrong_to_right: int
    is_binary: bool

    @property
    def test(self) -> str:
        return "exact McNemar" if self.is_binary else "paired t"


def paired(reference: Sequence[float], new: Sequence[float]) -> Paired:
    falls = [before - after for before, after in zip(reference, new, strict=True)]
    n, down, up = len(falls), sum(f > 0 for f in falls), sum(f < 0 for f in falls)
    binary = {*reference, *new} <= {0, 1}
    p_value, interval = (
        (mcnemar(down, up), tango_interval(down, up, n)) if binary else _paired_t(falls)
    )
    means = statistics.fmean(reference), statistics.fmean(new)
    return Paired(n, *means, statistics.fmean(falls), interval, p_value, down, up, binary)


def mcnemar(down: int, up: int) -> float:
    """The chance that a fair coin puts at least `down` of the flips on one side."""
    return float(betainc(down, up + 1, 0.5)) if down else 1.0


def tango_interval(down: int, up: int, n: int) -> tuple[float, float]:
    """Tango's (1998) score interval for a difference of paired proportions.

    Unlike a t interval it stays wide when there are few items and no flips.
    """

    def score(drop: float) -> float:
        # The likeliest share of upward flips, given this drop.
        b = -down - up + (2 * n - down + up) * drop
        rises = (math.sqrt(max(b * b + 8 * n * up * drop * (1 - drop), 0)) - b) / (4 * n)
        return (down - up - n * drop) / math.sqrt(max(n * (2 * rises + drop * (1 - drop)), 1e-300))

    seen = (down - up) / n
    lower = -1.0 if up == n else brentq(lambda d: score(d) - _Z, -1 + 1e-12, seen)
    upper = 1.0 if down == n else brentq(lambda d: score(d) + _Z, seen, 1 - 1e-12)
    return float(lower), float(upper)


def _paired_t(falls: Sequence[float]) -> tuple[float, tuple[float, float]]:
    n, mean = len(falls), statistics.fmean(falls)
    if n < 2:
        return 1.0, (-1.0, 1.0)
    error = statistics.stdev(falls) / math.sqrt(n)
    # Equal falls have no spread to test against, which leaves the sign test.
    p_value = float(stdtr(n - 1, -mean / error)) if error > 1e-12 else 0.5**n if mean > 0 else 1.0
    # Never narrower than Tango's with no flips: a few steady items cannot rule out that some
    # other item falls all the way.
    margin = max(float(stdtrit(n - 1, 0.975)) * error, _Z**2 / (n + _Z**2))
    return p_value, (max(mean - margin, -1.0), min(mean + margin, 1.0))
