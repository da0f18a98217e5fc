"""A host's GPUs, cores and memory, and how parallel workers divide them."""

import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations, cycle, islice, takewhile
from pathlib import Path

import psutil

from quantgate.config.variant import Variant
from quantgate.engines.registry import engine_spec

# AMD's runtime reads both, and prefers the first. They index what ROCR_VISIBLE_DEVICES leaves.
GPU_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_CGROUP = Path("/sys/fs/cgroup")
# The limit and the use, in each version of Linux's control groups.
_CONTAINER_MEMORY = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


@dataclass(frozen=True)
class Devices:
    """What a process may use. GPUs are named as in CUDA_VISIBLE_DEVICES: by index or UUID."""

    host: str
    gpus: tuple[str, ...]
    cores: tuple[int, ...]


def visible_devices() -> Devices:
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
    return Devices(socket.gethostname(), _visible_gpus(), tuple(sorted(cores)))


def free_host_memory() -> int:
    """Free memory in bytes, within any container's limit, where cached files count as used."""
    free = [int(psutil.virtual_memory().available)]
    for limit, used in _CONTAINER_MEMORY:
        with suppress(OSError, ValueError):  # No such file, or "max".
            free.append(int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text()))
    return min(free)


def gpus_needed(variant: Variant) -> int:
    """How many GPUs a variant needs, on a host that has any."""
    if variant.gpus is not None:
        return variant.gpus
    spec = engine_spec(variant.engine)
    return spec.gpus(variant.args) if spec.weights else 0


def confined_to(gpus: Sequence[str]) -> dict[str, str]:
    """The environment variables under which a process sees only these GPUs."""
    names = [name for name in GPU_VARIABLES if name in os.environ or name.startswith("CUDA")]
    return dict.fromkeys(names, ",".join(gpus))


def share_out(workers: Sequence[Devices], needs: Sequence[int]) -> list[Devices]:
    """Assign GPUs and cores to each worker. `needs` are the variants' numbers of GPUs.

    Workers that see the same devices divide them. If there are too few, some are shared.
    """
    shares = []
    for index, seen in enumerate(workers):
        neighbours = [n for n, other in enumerate(workers) if other.host == seen.host]
        on_gpus = [n for n in neighbours if workers[n].gpus == seen.gpus]
        on_cores = [n for n in neighbours if workers[n].cores == seen.cores]
        gpus = _gpu_slices(seen.gpus, len(on_gpus), needs)[on_gpus.index(index)]
        cores = _core_slices(seen.cores, len(on_cores))[on_cores.index(index)]
        shares.append(Devices(seen.host, gpus, cores))
    return shares


def contended(shares: Sequence[Devices], on_cpu: bool) -> str | None:
    """Name a device that two workers share, if any. Cores count only if `on_cpu`."""
    for left, right in combinations(shares, 2):
        if left.host != right.host:
            continue
        if both := set(left.gpus) & set(right.gpus):
            return f"GPU {min(both)} of {left.host}"
        cores = set(left.cores) & set(right.cores)
        if cores and on_cpu:
            return f"core {min(cores)} of {left.host}"
    return None


def _gpu_slices(gpus: tuple[str, ...], workers: int, needs: Sequence[int]) -> list[tuple[str, ...]]:
    """The variant that needs most GPUs is served first, even if a worker is left with none."""
    # A variant that spans hosts through Ray takes all of this one's.
    wanted = sorted((min(need, len(gpus)) for need in needs if need), reverse=True)
    if not gpus or not wanted:
        return [()] * workers
    if workers == 1:
        return [gpus]
    if workers > len(gpus):
        ring = cycle(gpus)
        return [tuple(islice(ring, wanted[0])) for _ in range(workers)]
    slices, at = [], 0
    for worker in range(workers):
        # Leave the later workers enough for the smallest variant, where possible.
        room = len(gpus) - at - (workers - worker - 1) * wanted[-1]
        fitting = [need for need in wanted[worker:] if need <= room]
        size = wanted[0] if worker == 0 else next(iter(fitting), wanted[-1])
        size = size if at + size <= len(gpus) else 0
        slices.append(gpus[at : at + size])
        at += size
    return slices


def _core_slices(cores: tuple[int, ...], workers: int) -> list[tuple[int, ...]]:
    """Divide the cores equally, so that a timing does not depend on which worker made it."""
    size = len(cores) // workers
    return [cores[n * size : (n + 1) * size] or (cores[n % len(cores)],) for n in range(workers)]


def _visible_gpus() -> tuple[str, ...]:
    listed = next((os.environ[name] for name in GPU_VARIABLES if name in os.environ), None)
    if listed is None:
        return _nvidia_gpus() or _amd_gpus()
    names = (name.strip() for name in listed.split(","))
    # CUDA reads the list as far as the first entry that is no device, such as -1.
    valid = takewhile(lambda name: name.isdecimal() or name.startswith(("GPU-", "MIG-")), names)
    return tuple(dict.fromkeys(valid))


def _nvidia_gpus() -> tuple[str, ...]:
    """List NVIDIA's GPUs by UUID, as CUDA and nvidia-smi number them in different orders.

    A card that is divided with MIG can be used only through its slices.
    """
    found = []
    for card in re.split(r"^(?=GPU )", _output_of("nvidia-smi", "-L"), flags=re.MULTILINE):
        uuids = re.findall(r"\(UUID: ([^)]+)\)", card)
        found += uuids[1:] or uuids
    return tuple(found)


def _amd_gpus() -> tuple[str, ...]:
    """List AMD's GPUs by index. rocminfo, like HIP, sees only those in ROCR_VISIBLE_DEVICES."""
    count = len(re.findall(r"Device Type:\s+GPU", _output_of("rocminfo")))
    if mask := os.environ.get("ROCR_VISIBLE_DEVICES"):
        count = count or len(mask.split(","))
    return tuple(map(str, range(count)))


def _output_of(program: str, *arguments: str) -> str:
    if not shutil.which(program):
        return ""
    return subprocess.run([program, *arguments], capture_output=True, text=True).stdout
