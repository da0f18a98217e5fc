"""Describes the weights and devices of the engines that run on torch."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from quantgate.config.formats import UNKNOWN, Format, Scheme
from quantgate.engines.host import cpu_name, take_peak_resident
from quantgate.engines.protocol import Kernels, Memory

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


@dataclass(frozen=True)
class Layer:
    """One linear layer, or a bank of experts."""

    scheme: Scheme
    kernels: Kernels
    weights: int
    stored_bytes: int


def summarize(layers: Sequence[Layer], kv_cache: str | None) -> dict[str, Any]:
    """The fields of `EngineInfo` that follow from the layers of a model's blocks."""
    sizes: Counter[Kernels] = Counter()
    for layer in layers:
        sizes[layer.kernels] += layer.weights
    if not sizes.total():
        return {"quantization": None}
    found = Format.of(((layer.scheme, layer.weights) for layer in layers), kv_cache)
    return {
        "format": found,
        "quantization": found.main_label,
        "kernels": max(sizes, key=lambda kernels: (kernels != "dense", sizes[kernels])),
        "bits_per_weight": round(8 * sum(one.stored_bytes for one in layers) / sizes.total(), 2),
    }


def dtype_name(dtype: torch.dtype) -> str:
    return DTYPE_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def narrow_type(dtype: object) -> str | None:
    """The name of an 8-bit torch data type, and None for any other."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith("float8"):
        return "fp8"
    return name if name == "int8" else None


def tensor_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """The total size of these tensors in bytes. Tied weights count once."""
    plain = (inner for tensor in tensors for inner in _plain_tensors(tensor))
    sizes = {(t.device, t.data_ptr() or id(t)): t.numel() * t.element_size() for t in [*plain]}
    return sum(sizes.values())


def _plain_tensors(tensor: Any) -> list[torch.Tensor]:
    """torchao's tensors claim a dense shape and type, and wrap the ones that are stored."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    wrapped = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [plain for inner in wrapped if inner is not None for plain in _plain_tensors(inner)]


def wrapped_scheme(weight: Any) -> Scheme | None:
    """The scheme of a weight that torchao has quantized."""
    name = type(weight).__name__
    if not type(weight).__module__.startswith("torchao"):
        return None
    inputs = getattr(weight, "act_quant_kwargs", None)
    stated = f"{name} {getattr(weight, 'target_dtype', '')} {getattr(weight, 'elem_dtype', '')}"
    found = re.search(r"nvfp4|int\d|float\d", stated.lower())
    prefix = "mx" if name.startswith("MX") else ""
    weights = prefix + found[0].replace("float", "fp") if found else UNKNOWN
    activations = weights if inputs else None
    if getattr(weight, "activation_quantization", None):
        activations = "int8"
    return Scheme(weights, activations)


def device_name(devices: Sequence[torch.device]) -> str:
    if devices[0].type == "cuda":
        name = torch.cuda.get_device_name(devices[0])
        return name if len(devices) == 1 else f"{len(devices)} x {name}"
    if devices[0].type == "cpu":
        return f"{cpu_name()} ({torch.backends.cpu.get_cpu_capability()})"
    return devices[0].type


def gpu_memory(devices: Sequence[torch.device]) -> list[Memory]:
    found = (torch.cuda.mem_get_info(device) for device in devices if device.type == "cuda")
    return [Memory(total - free, free) for free, total in found]


def take_peak_memory(devices: Sequence[torch.device]) -> int | None:
    if devices[0].type != "cuda":
        return take_peak_resident()
    peak = sum(torch.cuda.max_memory_allocated(device) for device in devices)
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    return peak
