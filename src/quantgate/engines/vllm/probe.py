"""Inspects the loaded weights and the memory use inside each vLLM worker.

It is a worker extension, which needs no pickled code. It returns plain lists and dicts, as
vLLM's RPC carries nothing else.
"""

import re
from dataclasses import astuple
from typing import Any

from quantgate.engines.torch_facts import (
    Layer,
    device_name,
    dtype_name,
    take_peak_memory,
    tensor_bytes,
)


class Probe:
    # Both come from the worker that this class is mixed into.
    device: Any
    get_model: Any

    def quantgate_survey(self) -> dict[str, Any]:
        from vllm.model_executor.layers.linear import LinearBase

        model = self.get_model()
        layers, hidden = [], 0
        for module in model.modules():
            linear = isinstance(module, LinearBase)
            if linear or hasattr(module, "w13_weight") or hasattr(module, "w13_weight_packed"):
                layer = _layer(module, linear)
                layers.append(list(astuple(layer)))
                hidden += layer.stored_bytes - tensor_bytes(module.parameters())
        return {
            "layers": layers,
            "weight_bytes": tensor_bytes(model.parameters()) + hidden,
            "device": device_name([self.device]),
        }

    def quantgate_peak_memory(self) -> int | None:
        return take_peak_memory([self.device])


def _layer(module: Any, linear: bool) -> Layer:
    found, bits = _format(module)
    largest = max(module.parameters(), key=lambda p: p.numel(), default=None)
    stored = tensor_bytes(module.parameters())
    if linear:
        columns = getattr(module, "input_size_per_partition", module.input_size)
        count = columns * sum(getattr(module, "output_partition_sizes", [module.output_size]))
        if largest is None or largest.numel() * largest.element_size() * 16 < count * bits:
            # On CPU the weight has been handed to oneDNN, and its parameter emptied.
            stored += count * bits // 8
    else:
        count = stored * 8 // bits
    return Layer(found, "dense" if _is_plain(module) else "quantized", count, stored)


def _method_name(module: Any) -> str:
    return type(getattr(module, "scheme", None) or module.quant_method).__name__


def _is_plain(module: Any) -> bool:
    return _method_name(module).startswith(("Unquantized", "Dequant", "_Gate"))


def _format(module: Any) -> tuple[str, int]:
    """The format and its bits per weight, from the method that vLLM chose for the layer."""
    if _is_plain(module):
        dtype = getattr(module, "params_dtype", None) or next(module.parameters()).dtype
        return dtype_name(dtype), dtype.itemsize * 8
    name = _method_name(module).lower()
    method = getattr(module, "scheme", None) or module.quant_method
    config = getattr(method, "quant_config", None)
    if "bitsandbytes" in name:
        if getattr(config, "load_in_8bit", False):
            return "int8", 8
        return "nf4", 4
    if floating := re.search(r"fp([468])", name):
        return f"fp{floating[1]}", int(floating[1])
    shape = re.search(r"w(\d|n)a(\d+)", name)
    bits = getattr(method, "num_bits", None) or getattr(config, "weight_bits", None)
    if shape and shape[1] != "n":
        bits = int(shape[1])
    if bits:
        return f"w{bits}a{shape[2] if shape else 16}", bits
    return name, 8
