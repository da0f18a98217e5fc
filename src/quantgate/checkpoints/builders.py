"""Quantizes and prunes weights. Builds run in a child process, perhaps of another interpreter."""

import gc
import math
import shutil
from collections.abc import Sequence
from importlib import metadata
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from quantgate.config.formats import bits_of
from quantgate.config.variant import Recipe, Variant
from quantgate.errors import InputError

GROUP_SIZES = (128, 64, 32)
_ROUNDING_GROUP = 64
# Tokens of the model's own text, for each input of its widest layer. GPTQ estimates the covariance
# of those inputs, and overfits to fewer. The other methods need only the size of each input.
_GPTQ_TOKENS, _OTHER_TOKENS = 4, 1
_SHORTEST_ANSWER, _BATCH = 128, 64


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

        if samples and variant.recipe.calibration is None:
            samples = _with_own_answers(kind, source, variant, samples)
        # Fused experts become linear layers, which is all that llm-compressor quantizes.
        with load_quantizable_moe(kind):
            model = kind.from_pretrained(source, dtype="auto", trust_remote_code=trust)
        _quantize(model, variant, recipe or _modifiers(model, variant, ignored), samples)
        _restore_fp32(model, Path(source))
        model.save_pretrained(target, save_compressed=True)
    # The tokenizer goes with it, so that the folder can be served as it is.
    for file in Path(source).iterdir():
        small = file.suffix in (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
        if small and ".index" not in file.suffixes and not Path(target, file.name).exists():
            shutil.copyfile(file, Path(target, file.name))


def _with_own_answers(
    kind: Any, source: str, variant: Variant, prompts: Sequence[Sequence[int]]
) -> list[list[int]]:
    """Calibration text like that which the model will see: prompts, and its sampled answers."""
    import psutil
    import torch
    from transformers import GenerationConfig

    from quantgate.checkpoints import structure

    recipe, trust = variant.recipe, variant.trust_remote_code
    model = kind.from_pretrained(source, dtype="auto", device_map="auto", trust_remote_code=trust)
    is_small = 4 * model.num_parameters() < psutil.virtual_memory().available / 2
    if is_small and all(parameter.is_cpu for parameter in model.parameters()):
        model.to(torch.float32)  # Most CPUs emulate 16-bit arithmetic, slowly.
    widest = max(
        structure.as_rows(module, matrix).shape[-1]
        for module in map(model.get_submodule, structure.block_weights(model))
        for matrix in module.parameters(recurse=False)
        if matrix.ndim > 1
    )
    per_input = _GPTQ_TOKENS if variant.quantization == "gptq" else _OTHER_TOKENS
    length = min(recipe.sample_tokens, max(_SHORTEST_ANSWER, per_input * widest // recipe.samples))
    count = min(recipe.samples, math.ceil(per_input * widest / length))
    rows = sorted(islice(cycle(prompts), count), key=len)
    # An answer runs on past its end token, into what the model expects of a next turn.
    sampling = GenerationConfig(do_sample=True, top_k=50, max_new_tokens=length, pad_token_id=0)
    model.generation_config, texts = sampling, []
    device = "cpu" if model.device.type == "meta" else model.device
    for batch in (rows[at : at + _BATCH] for at in range(0, count, _BATCH)):
        width = len(batch[-1])
        ids = torch.tensor([[*[0] * (width - len(row)), *row] for row in batch], device=device)
        starts = ids.new_tensor([[width - len(row)] for row in batch])
        mask = (torch.arange(width, device=device) >= starts).long()
        answers = model.generate(input_ids=ids, attention_mask=mask)[:, width:].tolist()
        texts += [[*row, *answer] for row, answer in zip(batch, answers, strict=True)]
    del model
    gc.collect()
    # The first token of a row has activations thousands of times the usual size. With many short
    # rows, GPTQ fits those tokens at the cost of all others, and does worse than plain rounding.
    joined = [texts[0]]
    for text in texts[1:]:
        has_room = len(joined[-1]) + len(text) <= recipe.sample_tokens
        joined[-1:] = [joined[-1] + text] if has_room else [joined[-1], text]
    return [row[: recipe.sample_tokens] for row in joined]


def gptq_options(recipe: Recipe) -> dict[str, float]:
    """The model's own text is little beside a data set, so GPTQ is damped more than usual."""
    return {} if recipe.calibration else {"dampening_frac": 0.1}


def _quantize(
    model: Any, variant: Variant, recipe: str | list[Any], samples: Sequence[Sequence[int]]
) -> None:
    import torch
    from llmcompressor import oneshot
    from llmcompressor.pipelines.cache import IntermediatesCache
    from transformers import PreTrainedTokenizerBase

    stored, types = model.dtype, {name: one.dtype for name, one in model.named_parameters()}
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
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float32 and samples and "global_scale" not in name:
            parameter.data = parameter.data.to(types.get(name, stored))
    model.config.dtype = stored


def _restore_fp32(model: Any, source: Path) -> None:
    """Put back what the model stores in fp32 and transformers has narrowed, such as a router."""
    import torch
    from safetensors import safe_open

    own = dict(model.named_parameters())
    for file in source.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in own.keys() & tensors.keys():
                parameter = own[name]
                if (
                    parameter.itemsize == 2
                    and tensors.get_slice(name).get_dtype() == "F32"
                    and not parameter.is_meta
                ):
                    whole = tensors.get_tensor(name).to(parameter.device)
                    is_quantized = f"{name}_scale" in own
                    if not is_quantized and torch.equal(whole.to(parameter.dtype), parameter):
                        parameter.data = whole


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
        return [GPTQModifier(**scheme, **gptq_options(recipe))]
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
