"""Describes the weights and devices of the engines that run on torch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from quantgate.engines.host import cpu_name, take_peak_resident
from quantgate.engines.protocol import Kernels

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Layer:
    """One linear layer, or a bank of experts."""

    format: str
    kernels: Kernels
    weights: int
    stored_bytes: int


def summarize(layers: Sequence[Layer]) -> tuple[str | None, Kernels | None, float | None]:
    """The format, the kernels and the bits per weight of a model's linear layers.

    Checkpoints leave some layers unquantized, so the commonest quantized format names the whole.
    """
    sizes: Counter[tuple[str, Kernels]] = Counter()
    for layer in layers:
        sizes[layer.format, layer.kernels] += layer.weights
    if not sizes.total():
        return None, None, None
    found, kernels = max(sizes, key=lambda key: (key[1] != "dense", sizes[key]))
    bits = 8 * sum(layer.stored_bytes for layer in layers) / sizes.total()
    return found, kernels, round(bits, 2)


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Their total size. Tied weights count once."""
    return sum({(t.device, t.data_ptr()): t.numel() * t.element_size() for t in tensors}.values())


def device_name(devices: Sequence[torch.device]) -> str:
    if devices[0].type == "cuda":
        name = torch.cuda.get_device_name(devices[0])
        return name if len(devices) == 1 else f"{len(devices)} x {name}"
    if devices[0].type == "cpu":
        return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    return devices[0].type


def take_peak_memory(devices: Sequence[torch.device]) -> int | None:
    if devices[0].type != "cuda":
        return take_peak_resident()
    peak = sum(torch.cuda.max_memory_allocated(device) for device in devices)
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    return peak
