"""A ratio of two totals, with the uncertainty that comes from the choice of prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy.special import stdtrit


@dataclass(frozen=True)
class Ratio:
    value: float
    standard_error: float
    # Each unit's numerator and denominator.
    parts: Sequence[tuple[float, float]]

    @property
    def units(self) -> int:
        return len(self.parts)

    def margin(self, confidence: float = 0.95) -> float:
        """The distance to a one-sided confidence bound."""
        if self.units < 2:
            return math.inf
        return float(stdtrit(self.units - 1, confidence)) * self.standard_error

    def units_to_exceed(self, limit: float, confidence: float = 0.95) -> int:
        """How many units would put the lower bound over `limit`, if the ratio stayed as it is."""
        needed = self.units * (self.margin(confidence) / (self.value - limit)) ** 2
        return math.floor(min(needed, 1e6)) + 1


def ratio_of_totals(above: Sequence[float], below: Sequence[float]) -> Ratio:
    """sum(above) / sum(below) over paired units, with the linearized standard error."""
    units, total = len(above), math.fsum(below)
    value = math.fsum(above) / total
    squares = math.fsum((a - value * b) ** 2 for a, b in zip(above, below, strict=True))
    error = math.sqrt(squares * units / (units - 1)) / total if units > 1 else math.inf
    return Ratio(value, error, list(zip(above, below, strict=True)))
