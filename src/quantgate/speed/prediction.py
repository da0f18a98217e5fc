"""Predicts a build's time from its history, for a machine that is as fast as it is tonight.

The prediction is a linear regression of the build's time on the three parts of the yardstick, all
as logarithms. Runs scatter about it more, the further the machine is from its usual speed.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from quantgate.core.speeds import TYPICAL_SLOPES
from quantgate.core.thresholds import Thresholds
from quantgate.engines.logprobs import Floats

_OUTLIER_DEVIATIONS = 5
_MAD_TO_DEVIATION = 1.4826
# Within this much of its usual speed, the machine is having a usual night.
_USUAL = 0.15
# The slopes are assumed at first, with the weight of one night that far from usual. A quiet history
# shows only noise, and cannot outweigh it.
_ASSUMED_WEIGHT = _USUAL**2
# How much the slopes are assumed to vary from night to night, with the weight of one night.
_ASSUMED_VARIATION = 0.05
# The regression is trusted this many times as far from the usual speed as the history has been.
_TRUSTED = 2
# Beyond that, a slope may be anything from 0 to this. Threads that wait for each other lose far
# more time to a neighbour than the yardstick does.
MOST_SENSITIVE = 3.0


class RunCost(NamedTuple):
    """The logarithms of a run's time or size, and of its yardstick's parts. More is worse."""

    own: float
    machine: Sequence[float] = (0.0, 0.0, 0.0)


class Predictor:
    """The regression on the last `window` runs. Each epoch has a level of its own."""

    def __init__(
        self, epochs: Sequence[Sequence[RunCost]], on_cpu: bool, thresholds: Thresholds
    ) -> None:
        recent = _recent(epochs, thresholds.repeats.window)
        machines = np.array([run.machine for epoch in recent for run in epoch])
        self._machine = np.percentile(machines, 50, axis=0, method="lower")
        offsets = machines - self._machine
        self._trusted = (
            np.minimum(_TRUSTED * offsets.min(0), -_USUAL),
            np.maximum(_TRUSTED * offsets.max(0), _USUAL),
        )
        self._near = max(_USUAL, float(np.median(np.abs(offsets) @ TYPICAL_SLOPES)))
        # Where the host only drives a GPU, its speed is assumed not to matter.
        self._slopes = on_cpu * np.array(TYPICAL_SLOPES)
        recent = [self._without_freaks(epoch, thresholds) for epoch in recent]
        self._slopes, fitted = _slopes(recent, assumed=self._slopes)

        usual_nights = [[*filter(self._is_usual, epoch)] or epoch for epoch in recent]
        if sum(len(epoch) - 1 for epoch in usual_nights) < 2:  # Too few to tell two kinds apart.
            usual_nights, self._near = recent, math.inf
        costs = [[*map(self.adjusted, epoch)] for epoch in usual_nights]
        # The cost on a usual night since the last accepted change, and the runs behind it.
        self.usual, self.runs = statistics.fmean(costs[-1]), len(recent[-1])
        self._level_runs = len(costs[-1])
        self._level_offset = np.mean([*map(self._offset, usual_nights[-1])], 0)
        self._freedom = max(sum(len(epoch) - 1 for epoch in costs), 1)
        # The standard deviation of a run on a usual night. A fit is closer to its own runs.
        spare = max(sum(len(epoch) - 1 for epoch in recent), 1)
        self.noise = pooled_deviation(costs) * math.sqrt(spare / max(spare - fitted, 1))
        # The variance of the slopes from night to night: what the other nights have besides.
        excess = [
            (
                (self.adjusted(run) - statistics.fmean(level)) ** 2 - self.noise**2,
                self._distance(run) ** 2,
            )
            for epoch, level in zip(recent, costs, strict=True)
            for run in epoch
            if not self._is_usual(run)
        ]
        self._other_nights = max(len(excess), 1)
        seen = sum(one for one, _ in excess) / (sum(weight for _, weight in excess) or 1)
        self._variation = max(seen, 0.0) + _ASSUMED_VARIATION**2 / self._other_nights

    def machine_slowdown(self, run: RunCost) -> float:
        """How much slower than usual the machine was, for a typical engine on a CPU."""
        return float(self._offset(run) @ TYPICAL_SLOPES)

    def adjusted(self, run: RunCost) -> float:
        """The run's cost, less what the machine's speed explains."""
        return run.own - float(self._slopes @ self._offset(run))

    def margin(self, level: float, run: RunCost | None = None) -> float:
        """How far above its prediction an unchanged build lies, with a probability of `level`.

        That is on the machine of `run`, or else on a usual night.
        """
        offset = self._offset(run).clip(*self._trusted) - self._level_offset if run else np.zeros(3)
        distance, nights = float(np.abs(offset) @ TYPICAL_SLOPES), self._other_nights
        usual = self.noise**2 * (1 + 1 / self._level_runs)
        machine = self._variation * distance**2 * (1 + 1 / nights)
        if not usual + machine:
            return 0.0
        # Welch and Satterthwaite's degrees of freedom, for a sum of two estimated variances.
        freedom = (usual + machine) ** 2 / (usual**2 / self._freedom + machine**2 / nights)
        return float(stdtrit(freedom, 1 - level)) * math.sqrt(usual + machine)

    def unseen_slowdown(self, run: RunCost) -> tuple[float, float]:
        """The least and the most that the machine may explain besides, on a night like no other."""
        beyond = self._offset(run) - self._offset(run).clip(*self._trusted)
        steepest = np.maximum(MOST_SENSITIVE * np.array(TYPICAL_SLOPES), self._slopes)
        ends = np.array([-self._slopes, steepest - self._slopes]) * beyond
        return float(ends.min(0).sum()), float(ends.max(0).sum())

    def _offset(self, run: RunCost) -> Floats:
        return np.array(run.machine - self._machine)

    def _distance(self, run: RunCost) -> float:
        return float(np.abs(self._offset(run)) @ TYPICAL_SLOPES)

    def _is_usual(self, run: RunCost) -> bool:
        return self._distance(run) <= self._near

    def _without_freaks(self, epoch: Sequence[RunCost], thresholds: Thresholds) -> list[RunCost]:
        usual = [self.adjusted(run) for run in epoch if self._is_usual(run)]
        kept = without_outliers(usual, thresholds) if usual else []
        return [run for run in epoch if not self._is_usual(run) or self.adjusted(run) in kept]


def _recent(epochs: Sequence[Sequence[RunCost]], window: int) -> list[list[RunCost]]:
    """The last `window` runs. Those before an accepted change still show how noisy runs are."""
    found: list[list[RunCost]] = []
    for epoch in reversed(epochs):
        if epoch and window > 0:
            found.insert(0, [*epoch[-window:]])
            window -= len(epoch) - 1 if len(epoch) < window else window
    return found


def _slopes(epochs: Sequence[Sequence[RunCost]], assumed: Floats) -> tuple[Floats, float]:
    """The slopes by ridge regression, and how many degrees of freedom they have used."""
    tables = (np.array([(run.own, *run.machine) for run in epoch]) for epoch in epochs)
    centred = np.concatenate([table - table.mean(0) for table in tables])
    y, x = centred[:, 0], centred[:, 1:]
    inverse = np.linalg.inv(x.T @ x + _ASSUMED_WEIGHT * np.eye(len(assumed)))
    slopes = inverse @ (x.T @ y + _ASSUMED_WEIGHT * assumed)
    return slopes.clip(0), float(np.trace(inverse @ x.T @ x))


def without_outliers(costs: Sequence[float], thresholds: Thresholds) -> list[float]:
    """One freak run would otherwise widen the interval until nothing could fail."""
    middle = statistics.median(costs)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(cost - middle) for cost in costs)
    reach = max(_OUTLIER_DEVIATIONS * deviation, 2 * math.log1p(thresholds.min_change))
    return [cost for cost in costs if abs(cost - middle) <= reach]


def pooled_deviation(blocks: Sequence[Sequence[float]]) -> float:
    squares = sum(len(block) * statistics.pvariance(block) for block in blocks)
    return math.sqrt(squares / max(sum(len(block) - 1 for block in blocks), 1))
