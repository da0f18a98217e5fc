"""What an engine declares about itself, and the built-in and installed engines by name.

An engine's own process imports this module too, so it uses the standard library alone.
"""

import math
import pkgutil
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, Literal

from quantgate.config.variant import Variant
from quantgate.errors import InputError, nearest

if TYPE_CHECKING:
    from quantgate.config.matrix import Matrix

Args = Mapping[str, Any]
# Given the arguments in use, returns the ones to change.
ArgsChange = Callable[[Args], Args]

# Each is a folder beside this file, whose `__init__.py` defines `SPEC`.
_BUILT_IN = ("transformers", "vllm", "llamacpp", "openai", "chat")

# The defaults below follow the names that most engines share.
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_CAPACITY_ARGUMENTS = (
    *("batch_size", "threads", "slots", "workers", "retries", "request_timeout", "device"),
    *("base_url", "api_key_env", "server", "gpu_memory_utilization", "kv_cache_memory_bytes"),
    *("max_num_seqs", "max_num_batched_tokens"),
)


def gpus_by_parallel_sizes(args: Args) -> int:
    if args.get("device") == "cpu" or args.get("gpu_layers") == 0:
        return 0
    sizes = [args.get(name, 1) for name in _PARALLEL_SIZES]
    return math.prod(size for size in sizes if isinstance(size, int))


def toggle(name: str, value: object, alternative: object) -> ArgsChange:
    """Sets an argument to `value`, or to `alternative` if it has that value already."""
    return lambda args: {name: alternative if args.get(name) == value else value}


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """What an engine declares, so that its arguments are checked before anything loads.

    Put it in a module that imports quickly, since quantgate's own process reads it.
    """

    #: The adapter, as `"module:Class"`. Only the engine's own process imports it.
    adapter: str
    #: The type of each argument. None if the adapter checks its own.
    arguments: Mapping[str, Any] | None = None
    #: The numeric arguments that may be 0. All others must be positive.
    zero_allowed: Collection[str] = ()
    #: Those that set only capacity or placement, and so may differ when `generate` resumes.
    capacity_arguments: Collection[str] = _CAPACITY_ARGUMENTS
    #: What it loads: a `"folder"`, a `"gguf"` file, or None for a server that is already running.
    weights: Literal["folder", "gguf"] | None = "folder"
    #: A function from the arguments to the number of GPUs that they need.
    gpus: Callable[[Args], int] = gpus_by_parallel_sizes
    #: By name, functions that return changed arguments which only reorder or re-round the
    #: arithmetic. Recording measures noise with those named `batch` and `kernel`.
    harmless_changes: Mapping[str, ArgsChange] = field(default_factory=dict)

    # The extra of this package that installs what the adapter imports.
    extra: str | None = None
    #: A function from a build to the packages that it needs, for `quantgate prepare
    #: --requirements`.
    plugins: Callable[[Variant], Sequence[str]] = lambda _: ()
    # Whether it streams, so that it can run a serving workload.
    streams: bool = False
    # Whether it is sent messages and not token ids, and so applies a chat template of its own.
    takes_messages: bool = False
    # Whether it applies a variant's LoRA `adapter`.
    takes_lora: bool = False
    # Whether it gives the model the images that a prompt's tokens carry.
    takes_images: bool = False
    # The URL of the server that these arguments name. Variants on one server take turns.
    server_url: Callable[[Args], str] | None = None
    # Further checks, over all the matrix's variants on this engine.
    check: Callable[[Sequence[Variant]], None] | None = None
    #: A function that returns the arguments which batch requests and switch the prefix cache on,
    #: for the presets `production` and `under-load`.
    serving_changes: ArgsChange | None = None
    # The argument that sets its longest context, if `serving_changes` shortens that.
    length_argument: str = ""
    # The arguments under which it gives a layer trace, if it does not give one under all.
    tracing_changes: ArgsChange | None = None
    # On a type of device, the arguments under which it can sleep, or None if it cannot there.
    sleeping_changes: Callable[[str], Args | None] = lambda _: None
    # For the self-test, by trial: adapters with a fault that only affects decoding.
    faulty_adapters: Mapping[str, str] = field(default_factory=dict)

    def check_variants(self, variants: Sequence[Variant]) -> None:
        for variant in variants:
            if variant.adapter and not self.takes_lora:
                raise InputError(
                    f"{variant.id}: {variant.engine} cannot apply an `adapter`. Merge that into "
                    "the checkpoint, and set `adapter` on the reference alone."
                )
            for name, value in variant.args.items():
                if problem := self._argument_problem(name, value):
                    raise InputError(f"{variant.id}: {problem}")
        if self.check:
            self.check(variants)

    def _argument_problem(self, name: str, value: Any) -> str | None:
        if self.arguments is None:
            return None
        if name not in self.arguments:
            return f"unknown engine argument {name!r}. {nearest(name, self.arguments)}"
        expected = self.arguments[name]
        if type(value) is not expected and (type(value), expected) != (int, float):
            return f"the argument {name} must be {expected.__name__}, not {value!r}"
        is_allowed_zero = value == 0 and name in self.zero_allowed
        if expected in (int, float) and not (0 < value < math.inf or is_allowed_zero):
            return f"the argument {name} must be positive, not {value}"
        return None


def engine_spec(name: str) -> EngineSpec:
    """Look up a built-in or installed engine by name."""
    if name in _BUILT_IN:
        return _import_spec(name, f"quantgate.engines.{name}:SPEC")
    return _installed_spec(name, tuple(sys.path))


@cache
def _installed_spec(name: str, search_path: tuple[str, ...]) -> EngineSpec:
    """Cached for each `sys.path`, because reading entry points opens every installed package."""
    specs = _entry_points("quantgate.engine_specs")
    if name in specs:
        return _import_spec(name, specs[name])
    adapters = _entry_points("quantgate.engines")
    if name in adapters:
        return EngineSpec(adapter=adapters[name])
    raise InputError(f"unknown engine {name!r}. {nearest(name, [*_BUILT_IN, *specs, *adapters])}")


def check_engines(matrix: "Matrix") -> None:
    """Refuse an unknown engine or argument before anything is loaded."""
    variants = matrix.variants.values()
    for variant in variants:
        engine_spec(variant.on_reference_engine.engine)
    for name in dict.fromkeys(variant.engine for variant in variants):
        engine_spec(name).check_variants([v for v in variants if v.engine == name])


def _entry_points(group: str) -> dict[str, str]:
    return {point.name.lower(): point.value for point in entry_points(group=group)}


def _import_spec(name: str, target: str) -> EngineSpec:
    try:
        spec = pkgutil.resolve_name(target)
    except Exception as error:  # Another package's module may raise anything.
        raise InputError(f"cannot import {target} for the engine {name!r}: {error!r}") from None
    if not isinstance(spec, EngineSpec):
        raise InputError(f"the engine {name!r} names {target}, which is not a quantgate.EngineSpec")
    return spec
