"""NVML's C library, scripted from its documentation. The real `pynvml` calls it.

Each function returns a status, and writes its result through a pointer.
"""

import ctypes
import time
from dataclasses import dataclass, field

import pynvml

SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 0, 1, 2, 3, 7


@dataclass
class Gpu:
    pids: list[int] = field(default_factory=list)
    # The bits of the reasons for a lower clock.
    reasons: int = 0
    limit_milliwatts: int = 700_000
    # None for a card before Volta, which does not count its energy.
    watts: float | None = 300.0


class Library:
    def __init__(self, gpus, is_old_driver=False):
        self.gpus, self._is_open = gpus, False
        name = "Throttle" if is_old_driver else "Event"
        readings = {
            f"CurrentClocks{name}Reasons": lambda gpu: gpu.reasons,
            "EnforcedPowerLimit": lambda gpu: gpu.limit_milliwatts,
            "PowerManagementDefaultLimit": lambda gpu: 700_000,
            "TotalEnergyConsumption": lambda g: g.watts and int(1000 * g.watts * time.monotonic()),
        }
        for query, reading in readings.items():
            setattr(self, f"nvmlDeviceGet{query}", self._getter(reading))

    def install(self, monkeypatch):
        monkeypatch.setattr(pynvml, "nvmlLib", self)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def nvmlInitWithFlags(self, flags):
        self._is_open = True
        return SUCCESS

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.gpus)
        return SUCCESS if self._is_open else UNINITIALIZED

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        if index.value >= len(self.gpus):
            return INVALID_ARGUMENT
        ctypes.c_void_p.from_buffer(handle._obj).value = index.value + 1
        return SUCCESS

    def nvmlDeviceGetUUID(self, handle, buffer, size):
        buffer.value = f"GPU-{self._index(handle):08}-0000".encode()
        return SUCCESS

    def nvmlDeviceGetComputeRunningProcesses_v3(self, handle, count, infos):
        pids = [*self.gpus[self._index(handle)].pids]
        room, count._obj.value = count._obj.value, len(pids)
        if room < len(pids):
            return INSUFFICIENT_SIZE
        for at, pid in enumerate(pids):
            infos[at].pid = pid
        return SUCCESS

    def _getter(self, reading):
        def get(handle, result):
            value = reading(self.gpus[self._index(handle)])
            if value is None:
                return NOT_SUPPORTED
            result._obj.value = value
            return SUCCESS

        return get

    def _index(self, handle):
        return ctypes.cast(handle, ctypes.c_void_p).value - 1
