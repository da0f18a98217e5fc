"""The engines by name: the built-in ones, and those of the `quantgate.engines` entry point."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points

from quantgate.errors import InputError, nearest
from quantgate.matrix.variant import Variant


@dataclass(frozen=True)
class EngineKind:
    # "module:Class", imported in the child process only.
    adapter: str
    # The extra that installs what the adapter imports.
    extra: str | None = None
    # The type of each argument. None if the engine checks its own.
    arguments: Mapping[str, type] | None = None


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
            "model_args": dict,
        },
    ),
    "vllm": EngineKind("quantgate.engines.vllm.adapter:VllmAdapter", extra="vllm"),
}


def engine_kind(name: str) -> EngineKind:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    added = {point.name.lower(): point.value for point in entry_points(group="quantgate.engines")}
    if name not in added:
        raise InputError(f"unknown engine {name!r}. {nearest(name, [*_BUILT_IN, *added])}")
    return EngineKind(added[name])


def check_variant(variant: Variant) -> None:
    """Refuse an unknown engine or argument before anything is loaded."""
    known = engine_kind(variant.engine).arguments
    if known is None:
        return
    for name, value in variant.args.items():
        if name not in known:
            raise InputError(
                f"{variant.id}: unknown engine argument {name!r}. {nearest(name, known)}"
            )
        if type(value) is not known[name]:
            raise InputError(
                f"{variant.id}: the argument {name} must be {known[name].__name__}, not {value!r}"
            )
        if known[name] is int and value < 1:
            raise InputError(f"{variant.id}: the argument {name} must be at least 1, not {value}")
