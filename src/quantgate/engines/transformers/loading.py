"""Loads a variant with transformers, and detects the quantization of the loaded weights."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig

from quantgate.config.quantizations import quantization_named
from quantgate.engines.protocol import Launch
from quantgate.engines.torch_facts import DTYPE_NAMES, Layer, dtype_name, tensor_bytes
from quantgate.errors import InputError, Unsupported

_LIBRARIES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors"}


def load_model(launch: Launch) -> Any:
    variant, args = launch.variant, launch.variant.args
    import_module("accelerate")
    trust = variant.trust_remote_code
    config = AutoConfig.from_pretrained(launch.weights, trust_remote_code=trust)
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    if method in _LIBRARIES:
        import_module(_LIBRARIES[method])
    dtype = _dtype(args.get("dtype") or variant.scheme.dtype or "bfloat16")
    options = {"dtype": dtype, "device_map": _device(args.get("device"))}
    if method is None and variant.quantization in ("nf4", "int8"):
        import_module("bitsandbytes")
        options["quantization_config"] = (
            BitsAndBytesConfig(load_in_8bit=True)
            if variant.quantization == "int8"
            else BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        )
    if "attn_implementation" in args:
        options["attn_implementation"] = args["attn_implementation"]
    options |= args.get("model_args", {})
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            launch.weights, trust_remote_code=trust, output_loading_info=True, **options
        )
    except ImportError as error:  # A checkpoint whose format needs one more package.
        raise Unsupported(" ".join(str(error).split())) from None
    if missing := sorted(report["missing_keys"]):
        # transformers fills these with random numbers, and only warns.
        raise InputError(f"{launch.weights} lacks {len(missing)} weights, such as {missing[0]}")
    # Drop the checkpoint's sampling defaults, which would fill any field left unset.
    model.generation_config = GenerationConfig()
    return model.eval()


def _dtype(name: str) -> torch.dtype:
    torch_name = quantization_named(name).dtype
    if torch_name is None:
        raise InputError(f"dtype must be bf16, fp16 or fp32, not {name!r}")
    dtype: torch.dtype = getattr(torch, torch_name)
    return dtype


def _device(chosen: str | None) -> str:
    if chosen is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if chosen == "auto":
        return chosen
    try:
        device = torch.device(chosen)
    except RuntimeError:
        raise InputError(f"device must be cpu, cuda, cuda:N or auto, not {chosen!r}") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise Unsupported(
            f"device {chosen} is not there: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA devices"
        )
    return chosen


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
