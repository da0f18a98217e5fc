"""Quantizes and prunes weights. Builds run in a child process, perhaps of another interpreter."""

import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from quantgate.config.formats import bits_of
from quantgate.config.variant import Variant
from quantgate.errors import InputError

GROUP_SIZES = (128, 64, 32)
_ROUNDING_GROUP = 64


def tool_versions(quantization: str) -> dict[str, str]:
    """The versions of a builder's packages, read without importing them, which takes seconds."""
    try:
        names = ["torch"] if quantization == "sparse24" else ["llmcompressor", "compressed-tensors"]
        return {name: metadata.version(name) for name in names}
    except metadata.PackageNotFoundError as error:
        raise ModuleNotFoundError(str(error), name=error.name) from None


def build(
    variant: Variant, source: str, target: str, samples: Sequence[Sequence[int]], recipe: str | None
) -> None:
    """Quantize or prune a model. `recipe` is llm-compressor's file, or None for the variant's."""
    import torch
    from transformers import AutoConfig

    from quantgate.checkpoints import structure

    torch.manual_seed(0)
    trust = variant.trust_remote_code
    config = AutoConfig.from_pretrained(source, trust_remote_code=trust)
    ignored = structure.left_alone(structure.skeleton(config, trust), variant.recipe.ignore)
    kind = structure.model_class(config)
    if variant.quantization == "sparse24":
        model = kind.from_pretrained(source, dtype="auto", trust_remote_code=trust)
        _prune(model, ignored)
        model.save_pretrained(target)
    else:
        from llmcompressor.modeling.moe.linearize import load_quantizable_moe

        # Fused experts become linear layers, which is all that llm-compressor quantizes.
        with load_quantizable_moe(kind):
            model = kind.from_pretrained(source, dtype="auto", trust_remote_code=trust)
        _quantize(model, variant, recipe or _modifiers(model, variant, ignored), samples)
        model.save_pretrained(target, save_compressed=True)
    # The tokenizer goes with it, so that the folder can be served as it is.
    for file in Path(source).iterdir():
        small = file.suffix in (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
        if small and ".index" not in file.suffixes and not Path(target, file.name).exists():
            shutil.copyfile(file, Path(target, file.name))


def _quantize(
    model: Any, variant: Variant, recipe: str | list[Any], samples: Sequence[Sequence[int]]
) -> None:
    import torch
    from llmcompressor import oneshot
    from llmcompressor.pipelines.cache import IntermediatesCache
    from transformers import PreTrainedTokenizerBase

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
        recipe=recipe,
        dataset=loader,
        # It has the token ids already, and a vision-language model's processor may not load.
        processor=PreTrainedTokenizerBase() if loader else None,
        trust_remote_code_model=variant.trust_remote_code,
    )
    for parameter in model.parameters():
        if parameter.dtype == torch.float32 and samples:
            parameter.data = parameter.data.to(stored)
    model.config.dtype = stored


def _modifiers(model: Any, variant: Variant, ignored: list[str]) -> list[Any]:
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier

    name, recipe = variant.quantization, variant.recipe
    layers = _linear_layers(model, ignored)
    # By now a bank of experts that is ignored has layers of its own.
    ignored = [*ignored, *(n for n in _linear_layers(model, []) if n not in layers)]
    ignored = list(dict.fromkeys(ignored))
    if preset := variant.scheme.preset:
        return [QuantizationModifier(targets="Linear", scheme=preset, ignore=ignored)]
    weights = {
        "num_bits": recipe.bits if variant.scheme.takes_bits else bits_of(name),
        "type": "int",
        "symmetric": name != "awq",
        "strategy": "group",
        "group_size": _group_size(layers, recipe.group_size),
    }
    scheme = {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ignored,
    }
    if name == "gptq":
        return [GPTQModifier(**scheme)]
    if name == "awq":
        return [AWQModifier(), QuantizationModifier(**scheme)]
    return [QuantizationModifier(**scheme)]


def _linear_layers(model: Any, ignored: Sequence[str]) -> dict[str, Any]:
    import torch

    skipped = tuple(f"{name}." for name in ignored)
    found = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not f"{name}.".startswith(skipped)
    }
    if not found:
        raise InputError(f"{type(model).__name__} has no torch.nn.Linear layers to compress")
    return found


def _group_size(layers: dict[str, Any], chosen: int | None) -> int:
    widths = sorted({layer.in_features for layer in layers.values()})
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    size = chosen or next(iter(fitting), GROUP_SIZES[-1])
    if any(width % size for width in widths):
        advice = f"use {fitting[0]}" if fitting else "put the odd ones in `ignore`"
        raise InputError(f"group_size {size} does not divide the layer widths {widths}: {advice}")
    return size


def _prune(model: Any, ignored: Sequence[str]) -> None:
    """Zero the two smallest of every four neighbouring weights."""
    for name, layer in _linear_layers(model, ignored).items():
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
