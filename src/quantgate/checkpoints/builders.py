"""Quantizes and prunes weights. Builds run in a child process, perhaps of another interpreter."""

import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from quantgate.config.variant import Recipe, Variant
from quantgate.errors import InputError

_PRESETS = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC"}
_GROUP_SIZES = (128, 64, 32)
_ROUNDING_GROUP = 64
# The head, and the routers of mixture-of-experts models, are too sensitive to quantize.
_IGNORED = ["lm_head", r"re:.*\.(gate|router|shared_expert_gate)$"]


def tool_versions(quantization: str) -> dict[str, str]:
    """Read without importing the tools, which takes seconds that a cache hit can save."""
    try:
        names = ["torch"] if quantization == "sparse24" else ["llmcompressor", "compressed-tensors"]
        return {name: metadata.version(name) for name in names}
    except metadata.PackageNotFoundError as error:
        raise ModuleNotFoundError(str(error), name=error.name) from None


def build(variant: Variant, source: str, target: str, samples: Sequence[Sequence[int]]) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype="auto", trust_remote_code=variant.trust_remote_code
    )
    if variant.quantization == "sparse24":
        _prune(model)
        model.save_pretrained(target)
    else:
        _quantize(model, variant, samples)
        model.save_pretrained(target, save_compressed=True)
    # The tokenizer goes with it, so that the folder can be served as it is.
    for file in Path(source).iterdir():
        small = file.suffix in (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
        if small and ".index" not in file.suffixes and not Path(target, file.name).exists():
            shutil.copyfile(file, Path(target, file.name))


def _quantize(model: Any, variant: Variant, samples: Sequence[Sequence[int]]) -> None:
    import torch
    from llmcompressor import oneshot
    from llmcompressor.pipelines.cache import IntermediatesCache

    stored = model.dtype
    if not torch.accelerator.is_available():
        # llm-compressor 0.15's AWQ pins memory, which fails without an accelerator.
        IntermediatesCache.pin_memory = lambda *_: None
        if samples:
            model.to(torch.float32)  # Most CPUs emulate 16-bit arithmetic, slowly.
    rows: Any = [
        {
            "input_ids": torch.tensor([ids]),
            "attention_mask": torch.ones(1, len(ids), dtype=torch.long),
        }
        for ids in samples
    ]
    loader = torch.utils.data.DataLoader(rows, batch_size=None) if rows else None
    oneshot(
        model=model,
        recipe=_modifiers(model, variant.quantization, variant.recipe),
        dataset=loader,
        trust_remote_code_model=variant.trust_remote_code,
    )
    for parameter in model.parameters():
        if parameter.dtype == torch.float32 and samples:
            parameter.data = parameter.data.to(stored)
    model.config.dtype = stored


def _modifiers(model: Any, name: str, recipe: Recipe) -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    if name in _PRESETS:
        return [QuantizationModifier(targets="Linear", scheme=_PRESETS[name], ignore=_IGNORED)]
    weights = {
        "num_bits": 4 if name == "w4a16" else recipe.bits,
        "type": "int",
        "symmetric": name != "awq",
        "strategy": "group",
        "group_size": _group_size(model, recipe.group_size),
    }
    scheme = {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": _IGNORED,
    }
    if name == "gptq":
        return [GPTQModifier(**scheme)]
    return [*([AWQModifier()] if name == "awq" else []), QuantizationModifier(**scheme)]


def _linear_layers(model: Any) -> dict[str, Any]:
    import torch

    head = model.get_output_embeddings()
    found = {
        n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m is not head
    }
    if not found:
        raise InputError(f"{type(model).__name__} has no torch.nn.Linear layers to compress")
    return found


def _group_size(model: Any, chosen: int | None) -> int:
    widths = sorted({layer.in_features for layer in _linear_layers(model).values()})
    fitting = [size for size in _GROUP_SIZES if not any(width % size for width in widths)]
    size = chosen or next(iter(fitting), _GROUP_SIZES[-1])
    if any(width % size for width in widths):
        raise InputError(
            f"group_size {size} does not divide the layer widths {widths}"
            + (f": use {fitting[0]}" if fitting else "")
        )
    return size


def _prune(model: Any) -> None:
    """Zero the two smallest of every four neighbouring weights."""
    for name, layer in _linear_layers(model).items():
        if layer.in_features % 4:
            raise InputError(f"{name} is {layer.in_features} wide, and 2:4 needs a multiple of 4")
        fours = layer.weight.data.view(-1, 4)
        fours.scatter_(1, fours.abs().topk(2, largest=False).indices, 0)


def rounded(tensor: Any, bits: int) -> Any:
    """Symmetric round-to-nearest quantization in groups along each row, dequantized again."""
    width = tensor.shape[-1]
    groups = tensor.reshape(-1, _ROUNDING_GROUP if width % _ROUNDING_GROUP == 0 else width)
    step = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).reshape(tensor.shape)
