"""Detects the quantization of each layer of a model that transformers has loaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from quantgate.checkpoints.declared import compressed_scheme, safetensors_header
from quantgate.config.formats import UNKNOWN, Format, Scheme, bits_of
from quantgate.engines.torch_facts import (
    DTYPE_NAMES,
    Layer,
    narrow_type,
    tensor_bytes,
    wrapped_scheme,
)

# The number of a block, and the name of a layer in it. All its experts are one layer.
Place = tuple[str, str]
_IN_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.+)")
_WIDE_TYPES = ("BF16", "F16", "F32", "F64", "I64", "BOOL")


def survey(
    model: Any, sizes: dict[str, int], declared: Format, on_disk: dict[Place, int]
) -> Iterator[Layer]:
    """Detect each layer's scheme. `sizes` counts weights; `on_disk` is from `quantized_bytes`."""
    modules = dict(model.named_modules())
    parents = {name[: dot.start()] for name in sizes for dot in re.finditer(r"\.", name)}
    for name, count in sizes.items():
        if name not in modules:  # A kernel has fused it with its neighbours.
            continue
        module = modules[name]
        # A quantizer may replace a layer with several, but a parent's size excludes its children.
        holders = [module] if name in parents else module.modules()
        layer = _layer(module, count, [t for one in holders for t in _tensors(one)], declared)
        packed = on_disk.get(place_of(name))
        if layer.kernels == "dense" and packed:
            scheme = nearest_scheme(declared, 8 * packed / count)
            layer = Layer(Scheme(scheme.weights), "expanded", count, packed)
        yield layer


def kv_cache_type(model: Any) -> str | None:
    """The data type of the KV cache, if compressed-tensors quantizes it."""
    for module in model.modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme and scheme.input_activations and hasattr(module, "kv_cache"):
            return compressed_scheme(scheme.input_activations.model_dump(), None).weights
    return None


def quantized_bytes(folder: Path) -> dict[Place, int]:
    """The size on disk of each quantized layer of the decoder, with its scales.

    transformers expands some formats as it loads them, after which the layers look dense.
    """
    sizes: defaultdict[str, Counter[Place]] = defaultdict(Counter)
    narrow = set()
    for file in folder.glob("*.safetensors"):
        for name, tensor in safetensors_header(file).items():
            if found := _IN_BLOCK.fullmatch(name.rpartition(".")[0]):
                sizes[found[1]][place_of(found[0])] += tensor.size
                if tensor.dtype not in _WIDE_TYPES:
                    narrow.add((found[1], place_of(found[0])))
    # Towers and draft heads have blocks too, and are smaller.
    decoder = max(sizes, key=lambda root: sizes[root].total(), default="")
    return {place: size for place, size in sizes[decoder].items() if (decoder, place) in narrow}


def has_quantized_head(folder: Path) -> bool:
    headers = map(safetensors_header, folder.glob("*.safetensors"))
    heads = (one for header in headers for name, one in header.items() if "lm_head." in name)
    return any(tensor.dtype not in _WIDE_TYPES for tensor in heads)


def weight_bytes(model: Any) -> int:
    return tensor_bytes(tensor for module in model.modules() for tensor in _tensors(module))


def is_two_of_four(weight: Any) -> bool:
    if weight.is_meta or weight.ndim != 2 or weight.shape[-1] % 4:
        return False
    # The first row settles it for a dense weight, without a pass over the rest.
    most_nonzero = ((rows.reshape(-1, 4) != 0).sum(1).max() for rows in (weight[:1], weight))
    return all(count <= 2 for count in most_nonzero) and bool(weight.any())


def place_of(name: str) -> Place:
    """transformers renames the modules between a block and its layers, so those are left out."""
    found = _IN_BLOCK.fullmatch(name)
    block, path = (found[2], found[3].split(".")) if found else ("", [name])
    if "experts" in path:
        return block, "experts"
    is_shared = any("shared" in part for part in path)
    return block, f"{path[-1]}*" if is_shared else path[-1]


def nearest_scheme(declared: Format, bits: float) -> Scheme:
    """The declared scheme that best explains so many stored bits a weight."""
    schemes = declared.quantized or [Scheme(UNKNOWN)]
    return min(schemes, key=lambda scheme: abs((bits_of(scheme.weights) or 0) + 0.3 - bits))


def _tensors(module: Any) -> list[torch.Tensor]:
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    # bitsandbytes keeps its scales on the weight, outside the module's parameters.
    weight = getattr(module, "weight", None)
    state = getattr(weight, "quant_state", None)
    scales = (getattr(state, "absmax", None), getattr(weight, "SCB", None))
    return tensors + [scale for scale in scales if scale is not None]


def _layer(module: Any, count: int, tensors: list[torch.Tensor], declared: Format) -> Layer:
    stored = tensor_bytes(tensors)

    def quantized(scheme: Scheme) -> Layer:
        return Layer(scheme, "quantized", count, stored)

    weight = getattr(module, "weight", None)
    if state := getattr(weight, "quant_state", None):
        return quantized(Scheme(state.quant_type))
    if type(module).__name__ == "Linear8bitLt":
        return quantized(Scheme("llm.int8", "int8"))
    if scheme := wrapped_scheme(weight):
        return quantized(scheme)
    group = getattr(module, "quantization_scheme", None)
    if group and group.weights:
        # compressed-tensors turns them back into dense weights on the first forward pass.
        inputs = group.input_activations.model_dump() if group.input_activations else None
        scheme = compressed_scheme(group.weights.model_dump(), inputs)
        return Layer(scheme, "expanded", count, stored)
    bits = getattr(module, "bits", getattr(module, "w_bit", 0)) if hasattr(module, "qweight") else 0
    if bits:
        return quantized(Scheme(f"int{bits}"))
    largest = max(tensors, key=torch.numel, default=None)
    if largest is not None and largest.dtype in DTYPE_NAMES and stored >= 2 * count:
        if is_two_of_four(largest):
            return Layer(Scheme("sparse24"), "expanded", count, stored)
        return Layer(Scheme(DTYPE_NAMES[largest.dtype]), "dense", count, stored)
    # Another library's layer. Its size shows that it is quantized, and the config says how.
    scheme = nearest_scheme(declared, 8 * stored / count)
    if scheme.weights == UNKNOWN and largest is not None and narrow_type(largest.dtype) == "fp8":
        scheme = Scheme("fp8")
    # Triton's MXFP4 kernels hold the weights outside the module's tensors.
    stored = max(stored, count * (bits_of(scheme.weights) or 0) // 8)
    return Layer(scheme, "quantized", count, stored)
