"""Runs in vLLM's workers: detects each layer's quantization, reads memory and takes the trace.

Each vendor has method classes of its own, but they all hand the work to a few families of kernels,
which say what they take. So no vendor's class is listed here.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

import torch

from quantgate.config.formats import UNKNOWN, Scheme, bits_of
from quantgate.engines.blocks import Blocks
from quantgate.engines.protocol import RawTrace
from quantgate.engines.torch_facts import (
    Layer,
    device_name,
    dtype_name,
    gpu_memory,
    narrow_type,
    take_peak_memory,
    tensor_bytes,
    wrapped_scheme,
)

# The attributes through which a quantization method passes its work on.
_DELEGATES = re.compile(r"scheme|(\w+_)?(kernel|linear|method)|experts_cls")
_DENSE_METHODS = ("Unquantized", "Dequant", "_Gate")
# What a kernel of each family is asked to do to its inputs, by its name in vLLM's `quant_utils`.
_ACTIVATION_KEYS = {
    "fp8": "kFp8DynamicTokenSym",
    "nvfp4": "kNvfp4Dynamic",
    "mxfp4": "kMxfp4Dynamic",
    "mxfp8": "kMxfp8Dynamic",
}


class Probe:
    """A worker extension. It returns plain lists and dicts, as vLLM's RPC carries nothing else."""

    # These come from the worker that this class is mixed into.
    device: Any
    get_model: Any
    model_runner: Any
    vllm_config: Any

    def quantgate_survey(self) -> dict[str, Any]:
        model = self.get_model()
        decoder = _blocks(model).decoder
        layers = list(survey(decoder))
        surveyed = {id(p) for module, _ in layers for p in module.parameters()}
        others = tensor_bytes(p for p in model.parameters() if id(p) not in surveyed)
        caches = {str(getattr(module, "kv_cache_dtype", "auto")) for module in decoder.modules()}
        return {
            "layers": [astuple(layer) for _, layer in layers],
            "weight_bytes": others + sum(layer.stored_bytes for _, layer in layers),
            "kv_cache_types": sorted(caches),
            "device": device_name([self.device]),
        }

    def quantgate_peak_memory(self) -> int | None:
        peak = take_peak_memory([self.device])
        # From 0.35 the KV cache may be mapped outside torch's allocator, where it used to count.
        outside = getattr(self.model_runner, "extensible_kv_cache", None)
        return peak + getattr(outside, "physical_bytes", 0) if peak else peak

    def quantgate_gpu_memory(self) -> list[list[int]]:
        return [[*memory] for memory in gpu_memory([self.device])]

    def quantgate_start_trace(self, dither: int, with_towers: bool) -> None:
        width = self.vllm_config.model_config.get_hidden_size()
        self._quantgate_hooks = ExitStack()
        recording = _blocks(self.get_model()).recording(width, dither, with_towers)
        self._quantgate_outputs = self._quantgate_hooks.enter_context(recording)

    def quantgate_take_trace(self, length: int, places: list[int]) -> RawTrace:
        """The layer trace of the one request, of `length` tokens, since the last call."""
        trace = _blocks(self.get_model()).take_tower_rows(self._quantgate_outputs, len(places))
        # A prompt may run in chunks, and a block that layers share runs several times.
        whole = {name: torch.cat(runs) for name, runs in self._quantgate_outputs.items()}
        self._quantgate_outputs.clear()
        return trace | {
            n: t[-length:][places].tolist() for n, t in whole.items() if len(t) % length == 0
        }

    def quantgate_stop_trace(self) -> None:
        self._quantgate_hooks.close()

    def quantgate_blocks(self) -> list[str]:
        return [*_blocks(self.get_model()).by_name]

    def quantgate_scale_block(self, name: str, factor: float) -> None:
        if name in self.quantgate_blocks():  # It may be in another pipeline stage.
            _blocks(self.get_model()).scale(name, factor)


def _blocks(model: Any) -> Blocks:
    decoder = model.get_language_model() if hasattr(model, "get_language_model") else model
    return Blocks(model, decoder)


def survey(model: Any) -> Iterator[tuple[Any, Layer]]:
    """Detect the quantization of each linear layer and each bank of experts."""
    for module in model.modules():
        count = _weight_count(module) if hasattr(module, "quant_method") else 0
        if count:
            yield module, _layer(module, count)


def _weight_count(module: Any) -> int:
    if hasattr(module, "num_embeddings"):  # The embeddings and the head are in no block.
        return 0
    if hasattr(module, "input_size") and hasattr(module, "output_size"):
        columns = getattr(module, "input_size_per_partition", module.input_size)
        return int(columns * sum(getattr(module, "output_partition_sizes", [module.output_size])))
    # A wrapper of the experts forwards their attributes, and holds them as a child.
    is_wrapper = any(hasattr(child, "local_num_experts") for child in module.children())
    if not hasattr(module, "local_num_experts") or is_wrapper:
        return 0
    matrices = 3 if getattr(module.moe_config, "is_act_and_mul", True) else 2
    size = module.hidden_size * module.intermediate_size_per_partition
    return int(matrices * module.local_num_experts * size)


def _layer(module: Any, count: int) -> Layer:
    delegates = list(_delegates(getattr(module, "scheme", None) or module.quant_method))
    stored = tensor_bytes(module.parameters())
    if _name(delegates[0]).startswith(_DENSE_METHODS):
        dtype = getattr(module, "params_dtype", None) or next(module.parameters()).dtype
        scheme = Scheme(dtype_name(dtype))
    else:
        scheme = wrapped_scheme(getattr(module, "weight", None)) or _scheme(module, delegates)
    least = count * (bits_of(scheme.weights) or 0) // 8
    if max((tensor_bytes([p]) for p in module.parameters()), default=0) * 4 < least:
        # oneDNN and Triton take the weights over, and leave the parameters empty.
        stored += least
    return Layer(scheme, "dense" if scheme.is_dense else "quantized", count, stored)


def _delegates(method: Any, depth: int = 4) -> Iterator[Any]:
    """The method, and then whatever it delegates to."""
    yield method
    if not depth or isinstance(method, type):
        return
    for key, value in vars(method).items():
        if _DELEGATES.fullmatch(key) and re.search("Kernel|Method|Scheme|Experts", _name(value)):
            yield from _delegates(value, depth - 1)


def _name(thing: Any) -> str:
    return thing.__name__ if isinstance(thing, type) else type(thing).__name__


def _first(delegates: list[Any], *names: str) -> Any:
    """An attribute of a delegate or of its config, from the delegate nearest the kernel."""
    holders = [one for w in reversed(delegates) for one in (getattr(w, "config", None), w)]
    values = (getattr(holder, name, None) for name in names for holder in holders)
    return next((value for value in values if value is not None), None)


def _scheme(module: Any, delegates: list[Any]) -> Scheme:
    if "BitsAndBytes" in _name(delegates[0]):
        config = delegates[0].quant_config
        if config.load_in_8bit:
            return Scheme("llm.int8", "int8")
        return Scheme("nf4")  # vLLM's config says fp4 even where its loader makes nf4.
    weights = _weight_type(delegates)
    kernel = _first(delegates, "experts_cls") or delegates[-1]
    inputs = None if weights == UNKNOWN else _activation_type(module, delegates, kernel, weights)
    return Scheme(weights, inputs, kernel=_name(kernel))


def _weight_type(delegates: list[Any]) -> str:
    scalar = _first(delegates, "weight_type", "quant_type")
    if hasattr(scalar, "size_bits") and scalar.is_integer():
        return f"int{scalar.size_bits}"
    # The innermost delegate is the most specific, and a kernel's family is its base class.
    for delegate in reversed([w for w in delegates if not isinstance(w, type)]):
        names = " ".join(kind.__name__ for kind in type(delegate).__mro__).lower()
        stated = f"{_key_type(getattr(delegate, 'weight_quant_key', None))} {names}"
        if found := re.search(r"nvfp4|mxfp[468]|w4a8|fp8|int[48]|gguf", stated):
            if found[0] == "fp8" and _is_by_block(delegates):
                return "fp8_block"
            return "int4" if found[0] == "w4a8" else found[0]
    config = _first(delegates, "quant_config")
    bits = _first(delegates, "num_bits") or getattr(config, "weight_bits", None)
    return f"int{bits}" if isinstance(bits, int) else UNKNOWN


def _is_by_block(delegates: list[Any]) -> bool:
    key = _first(delegates, "weight_quant_key")
    return bool(_first(delegates, "block_quant") or (key and min(key.scale.group_shape) > 1))


def _key_type(key: Any) -> str | None:
    """The data type that one of vLLM's `QuantKey`s describes."""
    if key is None:
        return None
    group, name = key.scale.group_shape.col, str(key.dtype)
    if name == "torch.uint8" or name.startswith("float4"):
        return "nvfp4" if group == 16 else "mxfp4"
    if found := re.match(r"u?int(\d)|float6", name):
        return f"int{found[1]}" if found[1] else "mxfp6"
    return "mxfp8" if group == 32 and narrow_type(name) == "fp8" else narrow_type(name)


def _activation_type(module: Any, delegates: list[Any], kernel: Any, weights: str) -> str | None:
    """What the kernel really does to the inputs. A fallback leaves them at 16 bits."""
    from vllm.model_executor.layers.quantization.utils import quant_utils

    given = _first(delegates, "act_type")
    if given is not None:
        return narrow_type(given)
    names = " ".join(map(_name, delegates))
    if "Marlin" in _name(kernel) or _first(delegates, "use_a16") or re.search("A16|Wna16", names):
        return narrow_type(_first(delegates, "input_dtype", "marlin_input_dtype"))
    if experts := getattr(module.quant_method, "moe_quant_config", None):
        chosen = experts.quant_dtype
        return chosen if isinstance(chosen, str) else narrow_type(chosen)
    if weights == "int4":
        eight_bits = "fp8" if "Fp8" in names else "int8"
        return eight_bits if "A8" in names else None
    family = weights.removesuffix("_block")
    usual = getattr(quant_utils, _ACTIVATION_KEYS.get(family, ""), None)
    asked = getattr(getattr(kernel, "config", None), "activation_quant_key", usual)
    if isinstance(kernel, type) or not hasattr(kernel, "executed_activation_key") or not usual:
        return family if family != "gguf" else None
    return _key_type(kernel.executed_activation_key(asked))
