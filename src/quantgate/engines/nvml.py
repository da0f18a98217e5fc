"""Reads NVIDIA's GPUs through NVML: which processes use them, their throttling and their energy.

NVML is optional at every step. A machine may have no driver, and a card may lack a counter.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import psutil
import pynvml

T = TypeVar("T")


class GpuProcess(NamedTuple):
    # NVML's index of the GPU.
    gpu: int
    # In a container, this may be the process's id on the host.
    pid: int


def _optional(function: Callable[..., T], *arguments: object) -> T | None:
    with suppress(pynvml.NVMLError):
        return function(*arguments)
    return None


def read(query: str, gpu: int) -> Any:
    """The result of `nvmlDeviceGet<query>`, or None if this GPU or its driver does not give it."""
    handle = _optional(pynvml.nvmlDeviceGetHandleByIndex, gpu)
    return handle and _optional(getattr(pynvml, f"nvmlDeviceGet{query}"), handle)


def gpu_processes() -> set[GpuProcess]:
    """The compute processes on all the machine's GPUs."""
    if _optional(pynvml.nvmlDeviceGetCount) is None:
        _optional(pynvml.nvmlInit)
    return {
        GpuProcess(gpu, process.pid)
        for gpu in range(_optional(pynvml.nvmlDeviceGetCount) or 0)
        for process in read("ComputeRunningProcesses", gpu) or ()
    }


def started_since(before: Collection[GpuProcess], env: Mapping[str, str]) -> set[GpuProcess]:
    """The processes that are new on the GPUs which an engine with this environment can see."""
    new = gpu_processes().difference(before)
    listed = {**os.environ, **env}.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return new
    names = [name.strip() for name in listed.split(",") if name.strip()]
    return {
        one
        for one in new
        if str(one.gpu) in names or (read("UUID", one.gpu) or "").startswith(tuple(names))
    }


def server_pids(url: str) -> set[int]:
    """The processes of a server on this machine. None are found for another user's."""
    address = urlsplit(url)
    if address.hostname not in ("localhost", "127.0.0.1", "::1", "0.0.0.0"):
        return set()
    found: set[int] = set()
    with suppress(psutil.Error):
        for one in psutil.net_connections("tcp"):
            if one.pid and one.status == "LISTEN" and one.laddr and one.laddr.port == address.port:
                found |= {one.pid, *(p.pid for p in psutil.Process(one.pid).children(True))}
    return found
