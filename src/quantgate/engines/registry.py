"""The engines by name: the built-in ones, and those of the `quantgate.engines` entry point."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import entry_points
from typing import Any, Literal

from quantgate.config.variant import Variant
from quantgate.engines.openai.settings import Settings, check_servers
from quantgate.errors import InputError, nearest

_MAY_BE_ZERO = ("gpu_layers", "retries")


@dataclass(frozen=True)
class EngineKind:
    # "module:Class", imported in the child process only.
    adapter: str
    # The extra that installs what the adapter imports.
    extra: str | None = None
    # What it loads: a model folder, a GGUF file, or nothing.
    weights: Literal["folder", "gguf"] | None = "folder"
    # Whether it streams, so that it can run a workload with a `concurrency`.
    serves: bool = False
    # The type of each argument. None if the engine checks its own.
    arguments: Mapping[str, Any] | None = None
    # More checks, over all its variants.
    check: Callable[[Sequence[Variant]], None] | None = None


_BUILT_IN = {
    "transformers": EngineKind(
        "quantgate.engines.transformers.adapter:TransformersAdapter",
        extra="transformers",
        arguments={
            "device": str,
            "batch_size": int,
            "threads": int,
            "dtype": str,
            "attn_implementation": str,
            "sparse_kernels": bool,
            "upcast": bool,
            "model_args": dict,
        },
    ),
    "vllm": EngineKind("quantgate.engines.vllm.adapter:VllmAdapter", extra="vllm"),
    "llamacpp": EngineKind(
        "quantgate.engines.llamacpp.adapter:LlamaCppAdapter",
        weights="gguf",
        serves=True,
        arguments={
            "server": str,
            "threads": int,
            "context": int,
            "gpu_layers": int,
            "slots": int,
            "extra_args": list,
        },
    ),
    "openai": EngineKind(
        "quantgate.engines.openai.adapter:OpenAiAdapter",
        weights=None,
        serves=True,
        arguments={field.name: field.type for field in fields(Settings)},
        check=check_servers,
    ),
}


def engine_kind(name: str) -> EngineKind:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    added = {point.name.lower(): point.value for point in entry_points(group="quantgate.engines")}
    if name not in added:
        raise InputError(f"unknown engine {name!r}. {nearest(name, [*_BUILT_IN, *added])}")
    return EngineKind(added[name])


def check_variants(variants: Collection[Variant]) -> None:
    """Refuse an unknown engine or argument before anything is loaded."""
    for name in dict.fromkeys(variant.engine for variant in variants):
        kind = engine_kind(name)
        own = [variant for variant in variants if variant.engine == name]
        if kind.arguments is not None:
            for variant in own:
                _check_arguments(variant, kind.arguments)
        if kind.check:
            kind.check(own)


def _check_arguments(variant: Variant, known: Mapping[str, Any]) -> None:
    for name, value in variant.args.items():
        if name not in known:
            raise InputError(
                f"{variant.id}: unknown engine argument {name!r}. {nearest(name, known)}"
            )
        wrong = f"{variant.id}: the argument {name} must be"
        if type(value) is not known[name] and (type(value), known[name]) != (int, float):
            raise InputError(f"{wrong} {known[name].__name__}, not {value!r}")
        if known[name] in (int, float) and not (
            0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO)
        ):
            raise InputError(f"{wrong} positive, not {value}")
