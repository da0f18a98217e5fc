"""Works out the Python packages that a matrix needs beside quantgate, for a runner to install."""

import re
from collections.abc import Iterable
from importlib.metadata import requires

from quantgate.config.variant import Variant
from quantgate.engines.registry import engine_spec

DISTRIBUTION = "pytest-quantgate"
# Pruning, and llama.cpp's converter, need torch.
_BUILDER_EXTRAS = {"compressor": "quantize", "sparse": "transformers", "gguf": "transformers"}


def extras_for(variants: Iterable[Variant]) -> list[str]:
    """The extras that these variants need. Whatever has its own interpreter needs none."""
    found = set()
    for variant in variants:
        spec = engine_spec(variant.engine)
        if spec.extra and not variant.python:
            found.add(spec.extra)
        builder = "gguf" if spec.weights == "gguf" else variant.scheme.builder
        if builder and spec.weights and not variant.checkpoint and not variant.recipe.python:
            found.add(_BUILDER_EXTRAS[builder])
    return sorted(found)


def requirements_for(variants: Iterable[Variant], more_extras: Iterable[str] = ()) -> list[str]:
    """The lines of a requirements file: the packages of those extras, and the engines' plugins."""
    variants = list(variants)
    extras = [*extras_for(variants), *more_extras]
    of_an_extra = re.compile(r"(.+?); extra == .([\w-]+).")
    declared = map(of_an_extra.fullmatch, requires(DISTRIBUTION) or ())
    lines = [found[1] for found in declared if found and found[2] in extras]
    for variant in (variant for variant in variants if not variant.python):
        lines += engine_spec(variant.engine).plugins(variant)
    return sorted(set(lines))
