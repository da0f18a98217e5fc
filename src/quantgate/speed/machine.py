"""Measures how fast the machine is during a timing.

The yardstick is a fixed piece of work, timed between the engine's rounds in quantgate's own
process. It uses no BLAS, no OpenMP and nothing of an engine, so no change to the build under test
can slow it down and cancel out.

# The machine

Between rounds, quantgate stops the engine and times a fixed CPU workload, the *yardstick*. It gives
`yardstick_waiting`, `yardstick_memory` and `yardstick_arithmetic`: how long the work waited for a
core, and how fast memory and arithmetic were. `yardstick_error` is their uncertainty. Another
number of threads or another minor release of numpy makes another yardstick. Until five runs have
the new one, only the wait for a core is allowed for.

During rounds, quantgate reads the engine's NVIDIA GPUs through NVML. That includes those of a
server on `localhost`, if you own its processes. A GPU is named if it is throttled by heat or by its
hardware, set to lower clocks or a lower power limit, or shared with another process. Unless the
baseline's GPU was in the same state, such a timing can pass but cannot fail, and stays out of the
history. A GPU at its default power limit is not throttled. Nothing is read where NVML lists no
process of the engine, as in some containers and on MIG.
"""

import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantgate.core.payloads import Metrics
from quantgate.core.speeds import YARDSTICK_METRICS
from quantgate.core.statistics import standard_error
from quantgate.engines.devices import visible_devices
from quantgate.engines.engine import Engine

# Change the first word whenever the work changes, so that histories do not mix the two.
_NAME = "products-1 on numpy {numpy}, {threads} threads"
# 64 MiB, which no core's share of a cache holds, and a corner of it that does fit.
_SHAPE, _CORNER = (16_384, 1024), 512
# A reading takes this share of the round before it, within these seconds.
_SHARE, _SHORTEST, _LONGEST = 0.25, 0.08, 2.0


class Reading(NamedTuple):
    """One timing of the yardstick, split into three ways for a machine to be slow."""

    # Elapsed time over processor time. It rises when another process takes the core.
    waiting: float
    # The processor seconds of work that is bound by memory, and of work that is not. They rise
    # when another process shares the memory bus, or the core's other hardware thread.
    memory: float
    arithmetic: float

    @property
    def seconds(self) -> float:
        return self.waiting * (self.memory + self.arithmetic)


def as_metrics(readings: Sequence[Reading]) -> Metrics:
    means = map(statistics.geometric_mean, zip(*readings, strict=True))
    metrics: Metrics = dict(zip(YARDSTICK_METRICS, means, strict=True))
    return metrics | {"yardstick_error": standard_error(np.log([one.seconds for one in readings]))}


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
