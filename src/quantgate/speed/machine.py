"""Takes the machine's own speed out of a timing, by a fit of its history to the yardstick.

A cost is the logarithm of a time or a size, so that more is worse.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quantgate.engines.logprobs import Floats

# How closely an engine follows each part of the yardstick is assumed at first, with the weight of
# one night on which that was 15% slower. A quiet history shows only noise, and cannot outweigh it.
_ASSUMED_WEIGHT = 0.02
# Those slopes, and their standard error: on a CPU, and where the host only drives a GPU.
_ON_CPU, _ELSEWHERE = ((1.0, 0.6, 0.4), 0.3), ((0.0, 0.0, 0.0), 1.0)
# The standard errors in the one-sided 95% bound that a pass rests on.
_UPPER_DEVIATIONS = 1.645


class RunCosts(NamedTuple):
    """The costs in one run: of a metric, and of each part of the yardstick."""

    own: float
    yardstick: Sequence[float] = ()


class Adjusted(NamedTuple):
    """A run's cost on a usual night, with bounds for a night unlike any before."""

    cost: float
    at_best: float
    at_worst: float


class MachineFit:
    """A ridge regression of a metric's cost on the yardstick's. A plain ratio has slopes of 1."""

    def __init__(self, epochs: Sequence[Sequence[RunCosts]], on_cpu: bool, window: int) -> None:
        recent = [
            np.array([(run.own, *run.yardstick) for run in epoch[-2 * window :]])
            for epoch in epochs
            if epoch
        ]
        while sum(map(len, recent[1:])) >= window:
            del recent[0]
        self._usual = recent[-1][:, 1:].mean(0)
        seen = np.concatenate(recent)[:, 1:] - self._usual
        self._fastest, self._slowest = seen.min(0), seen.max(0)
        centred = np.concatenate([runs - runs.mean(0) for runs in recent])
        y, x = centred[:, 0], centred[:, 1:]
        assumed, assumed_error = _ON_CPU if on_cpu else _ELSEWHERE
        prior = _ASSUMED_WEIGHT * np.eye(len(assumed))
        inverse = np.linalg.inv(x.T @ x + prior)
        self._slopes = (inverse @ (x.T @ y + prior @ assumed)).clip(0)
        residual = float(np.mean((y - x @ self._slopes) ** 2))
        self._covariance = inverse @ ((assumed_error * prior) ** 2 + residual * x.T @ x) @ inverse
        # Over the speeds that have been seen, a yardstick that only adds noise is left out.
        helps = residual <= np.mean(y**2)
        self._seen_slopes = self._slopes if helps else np.zeros_like(self._slopes)
        self.explains_noise = bool(residual <= np.mean(y**2) / 2)
        # A fit is closer to its own runs than to the next, by about this factor.
        used = np.trace(inverse @ x.T @ x) if helps else 0.0
        freedom = len(y) - len(recent)
        self.optimism = math.sqrt((freedom + used) / max(freedom - used, 1))

    def machine_slowdown(self, run: RunCosts) -> float:
        """How much longer than usual the machine took for the work of a typical engine."""
        return math.expm1((run.yardstick - self._usual) @ _ON_CPU[0])

    def adjusted(self, run: RunCosts) -> Adjusted:
        """The run's cost, less what the machine's speed explains."""
        offset = run.yardstick - self._usual
        within = offset.clip(self._fastest, self._slowest)
        # How far the machine was outside all the nights so far.
        faster, slower = (offset - within).clip(max=0), (offset - within).clip(min=0)
        cost = float(run.own - self._seen_slopes @ within - self._slopes @ (faster + slower))
        # At best, a faster machine did not speed the engine up at all.
        at_best = cost + float(self._slopes @ faster) - self._standard_error(slower)
        # At worst, a slower machine slowed the engine less than the fit says, or not at all.
        unfelt = min(_UPPER_DEVIATIONS * self._standard_error(slower), float(self._slopes @ slower))
        at_worst = cost + unfelt + _UPPER_DEVIATIONS * self._standard_error(faster)
        return Adjusted(cost, at_best, at_worst)

    def _standard_error(self, offset: Floats) -> float:
        return math.sqrt(offset @ self._covariance @ offset)
