"""Applies a LoRA adapter to a model on transformers, through PEFT."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

from safetensors import safe_open

from quantgate.checkpoints.declared import LORA_WEIGHTS
from quantgate.errors import InputError


def add_lora(model: Any, folder: str) -> None:
    """PEFT only warns of weights that it cannot place, and then runs without them."""
    import_module("peft")
    try:
        report = model.load_adapter(folder)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"the adapter {folder} does not fit this model: {error}") from None
    with safe_open(f"{folder}/{LORA_WEIGHTS}", "pt") as file:
        weights = [key for key in file.keys() if "lora_A" not in key]  # noqa: SIM118
        if not any(file.get_tensor(key).any() for key in weights):
            raise InputError(f"the adapter {folder} changes nothing: its weights are all zero")
    if unplaced := [*report.missing_keys, *report.unexpected_keys]:
        raise InputError(
            f"the adapter {folder} does not fit this model: {len(unplaced)} of its weights are "
            f"missing or have no place, such as {min(unplaced)}"
        )
    model.eval()


@contextmanager
def without_lora_layers(model: Any) -> Iterator[None]:
    """While this is open, the model's own layers are back in place of PEFT's wrappers."""
    with ExitStack() as changes:
        for parent in [*model.modules()]:
            wrapped = {
                name: child.get_base_layer()
                for name, child in parent.named_children()
                if hasattr(child, "get_base_layer")
            }
            if wrapped:
                changes.enter_context(patch.dict(parent._modules, wrapped))
        yield
