"""Reading the quantization off a loaded transformers model."""

from collections.abc import Iterator
from typing import Any

import torch

from quantgate.engines.torch_facts import DTYPE_NAMES, Layer, dtype_name, tensor_bytes
from quantgate.errors import Unsupported


def linear_layers(model: Any) -> Iterator[Layer]:
    head = model.get_output_embeddings()
    for module in model.modules():
        if module is not head and (layer := _layer(module)):
            yield layer


def weight_bytes(model: Any) -> int:
    return tensor_bytes(tensor for module in model.modules() for tensor in _tensors(module))


def _tensors(module: Any) -> list[torch.Tensor]:
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    # bitsandbytes keeps its scales on the weight, outside the module's parameters.
    weight = getattr(module, "weight", None)
    state = getattr(weight, "quant_state", None)
    scales = (getattr(state, "absmax", None), getattr(weight, "SCB", None))
    return tensors + [scale for scale in scales if scale is not None]


def _layer(module: Any) -> Layer | None:
    kind = type(module).__name__
    weight = getattr(module, "weight", None)
    stored = tensor_bytes(_tensors(module))
    if not hasattr(module, "in_features"):
        # GPT-2's Conv1D is a linear layer.
        return _dense(weight, stored) if kind == "Conv1D" else None
    count = module.in_features * module.out_features
    if state := getattr(weight, "quant_state", None):
        return Layer(state.quant_type, "quantized", count, stored)
    if kind == "Linear8bitLt":
        return Layer("int8", "quantized", count, stored)
    scheme = getattr(module, "quantization_scheme", None)
    if scheme is not None and scheme.weights is not None:
        # compressed-tensors turns them back into dense weights on the first forward pass.
        return Layer(_scheme_format(scheme), "expanded", count, stored)
    if hasattr(module, "qweight"):
        return Layer(
            f"w{getattr(module, 'bits', None) or module.w_bit}a16", "quantized", count, stored
        )
    if weight is None:
        return None
    if weight.dtype not in DTYPE_NAMES:
        name = dtype_name(weight.dtype)
        return Layer("fp8" if name.startswith("float8") else name, "quantized", count, stored)
    return _dense(weight, stored)


def use_sparse_kernels(model: Any) -> None:
    """Swap each 2:4 weight for torch's semi-structured form, which needs Ampere or later."""
    if model.device.type != "cuda" or torch.cuda.get_device_capability(model.device) < (8, 0):
        raise Unsupported("sparse_kernels needs a CUDA device of compute capability 8.0 or more")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and _is_two_of_four(module.weight):
            packed = torch.sparse.to_sparse_semi_structured(module.weight.detach())
            module.weight = torch.nn.Parameter(packed, requires_grad=False)


def _is_two_of_four(weight: Any) -> bool:
    if weight.is_meta or weight.shape[-1] % 4:
        return False
    # The first row settles it for a dense weight, without a pass over the rest.
    return all(
        bool((rows.reshape(-1, 4) != 0).sum(1).max() <= 2) for rows in (weight[:1], weight)
    ) and bool(weight.any())


def _dense(weight: Any, stored: int) -> Layer:
    if _is_two_of_four(weight):
        return Layer("sparse24", "expanded", weight.numel(), stored)
    return Layer(dtype_name(weight.dtype), "dense", weight.numel(), stored)


def _scheme_format(scheme: Any) -> str:
    weights, inputs = scheme.weights, scheme.input_activations
    if weights.type == "float":
        return f"fp{weights.num_bits}"
    return f"w{weights.num_bits}a{inputs.num_bits if inputs else 16}"
