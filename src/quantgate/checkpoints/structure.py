"""Finds the parts of a transformers model by their shape: decoder blocks, experts and routers.

Names differ from one family to the next, so none is relied on. It runs in child processes.

# Architectures

Blocks, experts, routers and vision towers are found from a model's structure. Mixtures of experts,
hybrids with state-space or linear attention, and vision-language models all load, build and gate.
On text, that is tested on transformers with 13 tiny random architectures. Mistral's `tekken.json`
needs `mistral-common`. A repository with only `consolidated*` weights is for vLLM, on which that
layout has not been run.
"""

import copy
from collections.abc import Iterable, Iterator
from re import fullmatch
from typing import Any

import torch
import transformers

from quantgate.errors import InputError

# In a state-space or linear-attention mixer, a projection this many times narrower than the hidden
# size makes a decay rate or a gate.
_NARROW = 4


def model_class(config: Any) -> Any:
    """The class that holds all of a checkpoint's weights, its vision tower included."""
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return transformers.AutoModelForCausalLM
    for name in getattr(config, "architectures", None) or ():
        found = getattr(transformers, name, None)
        if found and found.can_generate() and isinstance(config, found.config_class):
            return found
    is_multimodal = config.get_text_config() is not config
    if is_multimodal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def skeleton(config: Any, trust_remote_code: bool) -> Any:
    """The unquantized model on the meta device: its shapes, and no memory."""
    kind, config = model_class(config), copy.deepcopy(config)
    with torch.device("meta"):
        if hasattr(kind, "from_config"):
            return kind.from_config(config, trust_remote_code=trust_remote_code)
        return kind(config)


def block_weights(model: Any) -> dict[str, int]:
    """Count the matrix weights of each module in the decoder's blocks, by the module's name."""
    found = {}
    for name, module in _block_modules(model):
        matrices = [
            parameter
            for key, parameter in module.named_parameters(recurse=False)
            if parameter.ndim > 1 and "bias" not in key
        ]
        if matrices and not isinstance(module, torch.nn.Embedding):
            found[name] = sum(matrix.numel() for matrix in matrices)
    return found


def left_alone(model: Any, patterns: Iterable[str] = ()) -> list[str]:
    """The names of the layers that a recipe must not quantize.

    They are all that is outside the decoder's blocks (the head, towers and projectors), the
    routers, and the gates of recurrent mixers. `patterns` are the user's `ignore`, which add more.
    """
    inside = dict(_block_modules(model))
    linear = [n for n, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    found = [name for name in linear if name not in inside]
    hidden = model.config.get_text_config().hidden_size
    for name, module in inside.items():
        found += [f"{name}.{child}" for child in _sensitive_children(module, hidden)]
    for pattern in patterns:
        matching = [name for name in (*linear, *inside) if matches(pattern, name)]
        if not matching:
            raise InputError(
                f"ignore: {pattern!r} matches no layer. They have names such as "
                f"{next((name for name in linear if name in inside), linear[0])!r}."
            )
        found += [name for name in matching if name in linear or is_expert_bank(inside[name])]
    return list(dict.fromkeys(found))


def matches(pattern: str, name: str) -> bool:
    """Whether `pattern` names this module or one above it, in full or by a regular expression."""
    expression = pattern.removeprefix("re:")
    parts = name.split(".")
    names = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
    return any(
        one == pattern or (expression != pattern and fullmatch(expression, one)) for one in names
    )


def is_expert_bank(module: Any) -> bool:
    """Whether a module holds the experts of one layer, as fused tensors or as a list."""
    if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
        return len(module) > 1 and any(isinstance(m, torch.nn.Linear) for m in module.modules())
    is_convolution = hasattr(module, "kernel_size")
    fused = (p.ndim == 3 and min(p.shape) > 1 for p in module.parameters(recurse=False))
    return not is_convolution and any(fused)


def is_matrix(module: Any, key: str) -> bool:
    """Whether this parameter is that of a linear layer, or of a fused bank of experts."""
    if is_expert_bank(module):
        return bool(getattr(module, key).ndim == 3)
    return key == "weight" and (isinstance(module, torch.nn.Linear) or _is_gpt2_linear(module))


def _is_gpt2_linear(module: Any) -> bool:
    return type(module).__name__ == "Conv1D"


def as_rows(module: Any, tensor: Any) -> Any:
    """View a module's weight as [..., outputs, inputs]. A second call undoes the first."""
    is_transposed = getattr(module, "is_transposed", False) or _is_gpt2_linear(module)
    return tensor.mT if is_transposed else tensor


def _block_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """The modules of the decoder's blocks, which are the items of its outermost lists."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    root = next((name for name, module in model.named_modules() if module is decoder), "")
    lists: list[str] = []
    for name, module in decoder.named_modules(prefix=root):
        if name.startswith(tuple(lists)):
            if module is not head:
                yield name, module
        elif isinstance(module, torch.nn.ModuleList):
            lists.append(f"{name}.")


def _sensitive_children(module: Any, hidden: int) -> Iterator[str]:
    children = dict(module.named_children())
    if any(map(is_expert_bank, children.values())):
        # Whatever else is beside the experts, a router is what adds nothing to the hidden state.
        for name, child in children.items():
            matrices = {
                key: layer.weight
                for key, layer in child.named_modules(prefix=name)
                if getattr(getattr(layer, "weight", None), "ndim", 0) == 2
            }
            writes = len(matrices) > 1 and any(len(w) == hidden for w in matrices.values())
            if not is_expert_bank(child) and not writes:
                yield from matrices
    if any(isinstance(child, torch.nn.Conv1d) for child in children.values()):
        for name, child in children.items():
            if isinstance(child, torch.nn.Linear) and min(child.weight.shape) * _NARROW <= hidden:
                yield name
