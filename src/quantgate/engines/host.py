"""Facts about the process and the machine that an adapter runs on."""

import os
import platform
import re
import resource
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

DEVICES = Path("/dev")


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1].strip()
    return platform.processor() or platform.machine()


def hardware(device: str) -> str:
    """Describe the device and the CPU that drives it. Only timings on the same hardware compare.

    Histories are filed under this text, so it must not be reworded.
    """
    return f"{device}; {allotted_cores() or os.cpu_count()} cores of {cpu_name()}"


def has_gpu() -> bool:
    """Whether NVIDIA's or AMD's driver offers a GPU, and the environment does not hide them all."""
    masks = (os.environ.get(f"{vendor}_VISIBLE_DEVICES") for vendor in ("CUDA", "HIP"))
    is_hidden = any(mask in ("", "-1") for mask in masks)
    return not is_hidden and (any(DEVICES.glob("nvidia[0-9]*")) or (DEVICES / "kfd").exists())


def allotted_cores() -> int | None:
    """How many cores this process may use, if that is fewer than the machine has."""
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    return usable if usable != os.cpu_count() else None


def versions(*distributions: str) -> dict[str, str]:
    """The installed version of each distribution. Those that are missing are left out."""
    found = {}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def take_peak_resident(pid: int | None = None) -> int | None:
    """A process's peak resident bytes. On Linux, reading it resets it."""
    process = Path("/proc", str(pid or os.getpid()))
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", (process / "status").read_text()):
            with suppress(OSError):
                (process / "clear_refs").write_text("5")
            return int(match[1]) * 1024
    if pid is None and sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
