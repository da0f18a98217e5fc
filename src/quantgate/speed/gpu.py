"""Watches an engine's GPUs during its timed rounds: for throttling, neighbours and energy."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pynvml

from quantgate.core.payloads import GpuCondition
from quantgate.engines import nvml

# NVML's reasons for a lower clock. Reaching the power limit is left out: a busy GPU normally does.
_THROTTLING: dict[GpuCondition, int] = {
    "hot": pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "slowed": pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "clocks_set": pynvml.nvmlClocksEventReasonApplicationsClocksSetting,
}
_SAMPLE_SECONDS = 0.1
# A condition counts if it is in this share of the samples. A change of clock alone can set a flag.
_LASTING = 0.1
# The energy counter moves in steps up to 0.1 s apart, so a shorter round cannot be measured.
_SHORTEST_FOR_ENERGY = 1.0


@dataclass
class Energy:
    # None if it could not be measured.
    joules: float | None = None


class GpuMonitor:
    """Samples the GPUs on which `own`, an engine's processes, run."""

    def __init__(self, own: Collection[nvml.GpuProcess]) -> None:
        self._own, self._gpus = {*own}, {one.gpu for one in own}
        self._samples = 0
        self._seen: Counter[GpuCondition] = Counter()

    @property
    def conditions(self) -> list[GpuCondition]:
        """What has slowed the GPUs in the rounds so far, or may have."""
        return sorted(name for name, n in self._seen.items() if n >= _LASTING * self._samples)

    @contextmanager
    def watching(self) -> Iterator[Energy]:
        """Watch one round. Its energy is filled in when it ends."""
        energy, done = Energy(), threading.Event()
        if not self._gpus:
            yield energy
            return
        sampler = threading.Thread(target=self._sample_until, args=(done,), daemon=True)
        shared, start, before = self._seen["shared"], time.monotonic(), self._millijoules()
        sampler.start()
        try:
            yield energy
        finally:
            after, seconds = self._millijoules(), time.monotonic() - start
            done.set()
            sampler.join()
        # The counter is the whole card's, so a neighbour's energy would be in it.
        is_own = self._seen["shared"] == shared
        if before is not None and after and is_own and seconds >= _SHORTEST_FOR_ENERGY:
            energy.joules = (after - before) / 1000

    def _millijoules(self) -> int | None:
        each = [nvml.read("TotalEnergyConsumption", gpu) for gpu in self._gpus]
        return None if None in each else sum(each)

    def _sample_until(self, done: threading.Event) -> None:
        while True:
            self._seen.update({*self._sample()})
            self._samples += 1
            if done.wait(_SAMPLE_SECONDS):
                return

    def _sample(self) -> Iterator[GpuCondition]:
        for gpu in self._gpus:
            reasons = nvml.read("CurrentClocksEventReasons", gpu)
            if reasons is None:  # Its name in drivers before 535.
                reasons = nvml.read("CurrentClocksThrottleReasons", gpu) or 0
            yield from (name for name, flags in _THROTTLING.items() if reasons & flags)
            limit = nvml.read("EnforcedPowerLimit", gpu)
            if limit and limit < (nvml.read("PowerManagementDefaultLimit", gpu) or 0):
                yield "power_limited"
            listed = nvml.read("ComputeRunningProcesses", gpu) or ()
            if any((gpu, process.pid) not in self._own for process in listed):
                yield "shared"
