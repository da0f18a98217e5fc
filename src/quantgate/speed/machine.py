"""Measures how fast the machine is tonight, and takes that out of an engine's timing.

The yardstick is a fixed piece of work, timed between the engine's rounds in quantgate's own
process. It uses no BLAS, no OpenMP and nothing of an engine, so no change to the build under test
can slow it down and cancel out. A cost is the logarithm of a time or a size: more is worse.
"""

import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantgate.core.payloads import Metrics
from quantgate.engines.devices import visible_devices
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Floats

# Change the first word whenever the work changes, so that histories do not mix the two.
_NAME = "products-1 on numpy {numpy}, {threads} threads"
# 64 MiB, which no core's share of a cache holds, and a corner of it that does fit.
_SHAPE, _CORNER = (16_384, 1024), 512
# A reading takes this share of the round before it, within these seconds.
_SHARE, _SHORTEST, _LONGEST = 0.25, 0.08, 2.0
# How closely an engine follows each part of the yardstick is assumed at first, with the weight of
# one night on which that was 15% slower. A quiet history shows only noise, and cannot outweigh it.
_ASSUMED_WEIGHT = 0.02
# Those slopes, and their standard error: on a CPU, and where the host only drives a GPU.
_ON_CPU, _ELSEWHERE = ((1.0, 0.6, 0.4), 0.3), ((0.0, 0.0, 0.0), 1.0)
# The standard errors in the one-sided 95% bound that a pass rests on.
_UPPER_DEVIATIONS = 1.645


class Reading(NamedTuple):
    """Three ways for a machine to be slow. Each engine feels them in its own proportions."""

    # Elapsed time over processor time. It rises when another process takes the core.
    waiting: float
    # The processor seconds of work that is bound by memory, and of work that is not. They rise
    # when another process shares the memory bus, or the core's other hardware thread.
    memory: float
    arithmetic: float

    @property
    def seconds(self) -> float:
        return self.waiting * (self.memory + self.arithmetic)


YARDSTICK_METRICS = tuple(f"yardstick_{name}" for name in Reading._fields)


def as_metrics(readings: Sequence[Reading]) -> Metrics:
    means = map(statistics.geometric_mean, zip(*readings, strict=True))
    return dict(zip(YARDSTICK_METRICS, means, strict=True))


class Yardstick:
    """Times the machine, on as many threads as a CPU engine has, or on one beside a GPU."""

    def __init__(self, engine: Engine) -> None:
        self._engine, info = engine, engine.info
        chosen = str(engine.variant.args.get("threads") or info.settings.get("threads"))
        threads = int(chosen) if chosen.isdecimal() else len(visible_devices().cores)
        self._threads = threads if info.device_type == "cpu" else 1

    @property
    def name(self) -> str:
        """Two readings are comparable only if this is equal."""
        return _NAME.format(numpy=np.__version__.rsplit(".", 1)[0], threads=self._threads)

    def read(self, round_seconds: float) -> Reading:
        """Take a reading. The engine is stopped meanwhile, as it may spin while idle."""
        matrix, seconds = self._matrix, min(max(_SHARE * round_seconds, _SHORTEST), _LONGEST)
        with self._engine.paused(), ThreadPoolExecutor(self._threads) as pool:
            each = [*pool.map(lambda _: _work(matrix, seconds), range(self._threads))]
        return Reading._make(map(statistics.fmean, zip(*each, strict=True)))

    @cached_property
    def _matrix(self) -> NDArray[np.float32]:
        return np.ones(_SHAPE, np.float32)


def _work(matrix: NDArray[np.float32], seconds: float) -> Reading:
    """Passes of a product with a vector, as in decoding, and with a matrix, as in prefill."""
    corner = matrix[:_CORNER, :_CORNER]
    scratch = corner.copy()
    passes, memory, arithmetic, start = 0, 0.0, 0.0, time.perf_counter()
    while not passes or time.perf_counter() - start < seconds:
        began = time.thread_time()
        np.einsum("ij,j->i", matrix, matrix[0])
        halfway = time.thread_time()
        np.einsum("ij,jk->ik", corner[:64], corner)
        for _ in range(8):
            np.exp(corner, out=scratch)
        passes, memory = passes + 1, memory + halfway - began
        arithmetic += time.thread_time() - halfway
    elapsed = time.perf_counter() - start
    # Some sandboxes count processor time in coarse ticks.
    memory, arithmetic = max(memory, 1e-3), max(arithmetic, 1e-3)
    return Reading(elapsed / (memory + arithmetic), memory / passes, arithmetic / passes)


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
