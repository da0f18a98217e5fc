"""Loads a variant with transformers."""

import atexit
import inspect
import shutil
import tempfile
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, BitsAndBytesConfig, GenerationConfig
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from quantgate.checkpoints import structure
from quantgate.checkpoints.declared import declared_format
from quantgate.config.formats import UNKNOWN, Format
from quantgate.config.quantizations import quantization_named
from quantgate.engines.host import has_gpu
from quantgate.engines.protocol import Launch
from quantgate.engines.torch_facts import Layer
from quantgate.engines.transformers.layers import is_two_of_four, quantized_bytes, survey
from quantgate.errors import InputError, Unsupported

_LIBRARIES = {"bitsandbytes": "bitsandbytes", "compressed-tensors": "compressed_tensors"}


def load_model(launch: Launch) -> tuple[Any, list[Layer]]:
    """Load the model, and detect the quantization of the layers in its decoder's blocks."""
    variant, args, folder = launch.variant, launch.variant.args, Path(launch.weights)
    import_module("accelerate")
    trust, declared = variant.trust_remote_code, declared_format(folder)
    _require_loader(folder, declared)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    dense = structure.skeleton(config, trust)
    dtype = _dtype(args.get("dtype") or variant.scheme.dtype or "bfloat16")
    options = {"dtype": dtype, **_placement(args)}
    compressed = None
    if declared.method == "compressed-tensors":
        from quantgate.engines.transformers.compressed import CompressedCheckpoint

        compressed = CompressedCheckpoint(folder, config, dense)
        options |= compressed.options
    elif declared.method is None and variant.quantization in ("nf4", "int8"):
        skipped = structure.left_alone(dense, variant.recipe.ignore)
        options["quantization_config"] = _bitsandbytes(variant.quantization, dtype, skipped)
    elif declared.method and variant.scheme.dtype:
        options |= _expanding(config)
    if "attn_implementation" in args:
        options["attn_implementation"] = args["attn_implementation"]
    options |= args.get("model_args", {})
    try:
        model, report = structure.model_class(config).from_pretrained(
            folder, trust_remote_code=trust, output_loading_info=True, **options
        )
    except ImportError as error:  # A checkpoint whose format needs one more package.
        raise Unsupported(" ".join(str(error).split())) from None
    # Drop the checkpoint's sampling defaults, which would fill any field left unset.
    model.generation_config = GenerationConfig()
    # A model that is only published quantized, and expands on load, is its own bf16 reference.
    on_disk = {} if variant.scheme.dtype or not declared.quantized else quantized_bytes(folder)
    layers = list(survey(model, structure.block_weights(dense), declared, on_disk))
    filled = compressed.complete(model) if compressed else []
    if missing := set(report["missing_keys"]) - set(filled):
        # transformers fills these with random numbers, and only warns.
        raise InputError(f"{folder} lacks {len(missing)} weights, such as {min(missing)}")
    _avoid_packing_odd_layers(model)
    return model.eval(), layers


def _expanding(config: Any) -> dict[str, Any]:
    """Options that expand FP8 or MXFP4 weights. Left to itself, transformers decides by the GPU."""
    holder = config if hasattr(config, "quantization_config") else config.get_text_config()
    stated = getattr(holder, "quantization_config", None) or {}
    kind = AUTO_QUANTIZATION_CONFIG_MAPPING.get(stated.get("quant_method"))
    if not (kind and "dequantize" in inspect.signature(kind).parameters):
        return {}
    holder.quantization_config = {**stated, "dequantize": True}
    return {"config": config}


def _avoid_packing_odd_layers(model: Any) -> None:
    """On a CPU with native bf16, bitsandbytes repacks 4-bit rows by 32, and fails on any others."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False) and module.out_features % 32:
            module.support_avx512bf16_for_cpu = False


def _bitsandbytes(name: str, dtype: torch.dtype, skipped: list[str]) -> Any:
    import_module("bitsandbytes")
    if name == "int8":
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=skipped)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=skipped,
    )


def _require_loader(folder: Path, declared: Format) -> None:
    weights = {file.name.startswith("consolidated") for file in folder.glob("*.safetensors")}
    if weights == {True} or not (folder / "config.json").is_file():
        raise InputError(f"{folder} is in Mistral's own layout: run it on the vllm engine")
    if declared.method in _LIBRARIES:
        import_module(_LIBRARIES[declared.method])
    loaders = {*_LIBRARIES, *(name.replace("_", "-") for name in AUTO_QUANTIZER_MAPPING)}
    # transformers would only warn, and load the weights without their scales.
    if declared.method and declared.method not in loaders and declared.label != UNKNOWN:
        raise InputError(
            f"transformers cannot load {declared.method}'s {declared.label}: run it on the vllm "
            "engine"
        )


def _dtype(name: str) -> torch.dtype:
    torch_name = quantization_named(name).dtype
    if torch_name is None:
        raise InputError(f"dtype must be bf16, fp16 or fp32, not {name!r}")
    dtype: torch.dtype = getattr(torch, torch_name)
    return dtype


def _placement(args: Mapping[str, Any]) -> dict[str, Any]:
    """Where the weights go. accelerate reads those that do not fit when their layer runs."""
    device, most = _device(args.get("device")), args.get("max_memory_gib")
    if device != "auto" and not most:
        return {"device_map": device}
    # Weights that it has to convert are written here. Others are read from their own files.
    scratch = tempfile.mkdtemp(prefix="quantgate-offload-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    options: dict[str, Any] = {"device_map": "auto", "offload_folder": scratch}
    if most:
        from accelerate.utils import get_max_memory

        free = get_max_memory()
        gpus = [key for key in free if key != "cpu" and device in ("auto", "cuda", f"cuda:{key}")]
        limited = {key: min(free[key], int(most * 2**30)) for key in gpus or ["cpu"]}
        options["max_memory"] = {"cpu": free["cpu"]} | limited
    return options


def _device(chosen: str | None) -> str:
    is_for_gpus = torch.version.cuda or torch.version.hip
    if chosen in (None, "auto") and is_for_gpus and not torch.cuda.is_available() and has_gpu():
        raise InputError(
            f"this machine has a GPU that torch {torch.__version__} cannot use, as when the driver "
            "is older than torch's CUDA. Update the driver, or install a torch that suits it. To "
            "run on the CPU, set the argument device=cpu."
        )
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


def use_sparse_kernels(model: Any) -> None:
    """Swap each 2:4 weight for torch's semi-structured form, which needs Ampere or later."""
    if model.device.type != "cuda" or torch.cuda.get_device_capability(model.device) < (8, 0):
        raise Unsupported("sparse_kernels needs a CUDA device of compute capability 8.0 or more")
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and is_two_of_four(module.weight):
            packed = torch.sparse.to_sparse_semi_structured(module.weight.detach())
            module.weight = torch.nn.Parameter(packed, requires_grad=False)
