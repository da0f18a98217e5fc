"""Loading a variant with transformers."""

from importlib import import_module
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig

from quantgate.engines.protocol import Launch
from quantgate.errors import InputError, Unsupported
from quantgate.matrix.quantizations import quantization_named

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
