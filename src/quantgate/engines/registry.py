"""The engines by name: the built-in ones, and those that other packages add."""

import pkgutil
from importlib.metadata import entry_points

from quantgate.config.matrix import Matrix
from quantgate.engines.spec import EngineSpec
from quantgate.errors import InputError, nearest

# Each is a folder beside this file, whose `__init__.py` defines `SPEC`.
_BUILT_IN = ("transformers", "vllm", "llamacpp", "openai")


def engine_spec(name: str) -> EngineSpec:
    if name in _BUILT_IN:
        return _import_spec(name, f"quantgate.engines.{name}:SPEC")
    specs = _entry_points("quantgate.engine_specs")
    if name in specs:
        return _import_spec(name, specs[name])
    adapters = _entry_points("quantgate.engines")
    if name in adapters:
        return EngineSpec(adapter=adapters[name])
    raise InputError(f"unknown engine {name!r}. {nearest(name, [*_BUILT_IN, *specs, *adapters])}")


def check_engines(matrix: Matrix) -> None:
    """Refuse an unknown engine or argument before anything is loaded."""
    variants = matrix.variants.values()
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
