"""From a matrix file's `[[variants]]` entries to variants, with their budgets and references."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from msgspec import structs

from quantgate.config.parse import (
    resolve_program,
    resolve_source,
)
from quantgate.config.quantizations import (
    canonical,
    is_label,
    labelled,
    names_a_format,
    quantization_named,
)
from quantgate.config.schema import (
    BudgetTable,
    Entry,
    MatrixFile,
    as_list,
)
from quantgate.config.variant import Budget, Recipe, Variant, checkpoint_name
from quantgate.errors import InputError, located

# Gives the label of a checkpoint, from its source and its revision.
Detect = Callable[[str, str | None], str]


def listed_variants(
    file: MatrixFile, budgets: Mapping[str, BudgetTable], base: Path, detect: Detect | None
) -> Iterator[tuple[Variant, bool]]:
    """Each variant, and whether its label was detected."""
    for number, entry in enumerate(file.variants, 1):
        with located(f"variants #{number}"):
            whole = entry if entry.quantization else _detected(entry, base, detect)
            for variant in _expand(whole, budgets, base):
                yield variant, not entry.quantization


def _detected(entry: Entry, base: Path, detect: Detect | None) -> Entry:
    if not entry.checkpoint or not detect:
        raise InputError("it needs a `quantization`, or a `checkpoint` in which to detect one")
    source = resolve_source(entry.checkpoint, base, "checkpoint")
    return structs.replace(
        entry,
        quantization=detect(source, entry.checkpoint_revision),
        name=entry.name or checkpoint_name(source),
        engine=entry.engine or ("llamacpp" if source.lower().endswith(".gguf") else None),
    )


def _expand(entry: Entry, budgets: Mapping[str, BudgetTable], base: Path) -> Iterator[Variant]:
    engines = as_list(entry.engine or "transformers")
    models, names = as_list(entry.model), as_list(entry.quantization or [])
    if entry.checkpoint and len(models) * len(names) > 1:
        raise InputError("a checkpoint is one model in one quantization: give it its own entry")

    def source(text: str | None, key: str) -> str | None:
        return resolve_source(text, base, key) if text else None

    for engine, model, name in product(engines, models, names):
        quantization = canonical(name)
        if not is_label(name):
            raise InputError(f"the label {name!r} takes up to 64 letters, digits and ._-")
        if not entry.checkpoint and not names_a_format(quantization):
            quantization_named(name)
        resolved: dict[str, Any] = {
            "engine": engine.lower(),
            "reference_engine": entry.reference_engine and entry.reference_engine.lower(),
            "model": resolve_source(model, base, "model"),
            "quantization": quantization,
            "name": entry.name or "",
            "checkpoint": source(entry.checkpoint, "checkpoint"),
            "adapter": source(entry.adapter, "adapter"),
            "tokenizer": source(entry.tokenizer, "tokenizer"),
            "python": resolve_program(entry.python, base) if entry.python else None,
            "recipe": _resolved(entry.recipe, base),
            "budget": budget_of(quantization, budgets).with_limits(entry.budget.given()),
            "speed_against": _build_named(entry.speed_against) if entry.speed_against else None,
        }
        # Each key of an entry is a field of the variant.
        yield Variant(**structs.asdict(entry) | resolved)


def _build_named(text: str) -> str:
    quantization, plus, name = text.partition("+")
    return canonical(quantization) + plus + name


def _resolved(recipe: Recipe, base: Path) -> Recipe:
    text = recipe.calibration
    return replace(
        recipe,
        calibration=resolve_source(text, base, "calibration") if text else text,
        python=resolve_program(recipe.python, base) if recipe.python else None,
        converter=resolve_program(recipe.converter, base),
        quantizer=resolve_program(recipe.quantizer, base),
    )


def budget_of(quantization: str, budgets: Mapping[str, BudgetTable]) -> Budget:
    default = Budget(kl=labelled(quantization).max_kl)
    return default.with_limits(budgets.get(quantization, BudgetTable()).given())


def with_references(entries: list[tuple[Variant, bool]], reference: str) -> list[Variant]:
    """Each variant gets the unnamed reference of its engine and model, or else its namesake.

    A checkpoint that merely turns out to be unquantized is no reference. If a build has an adapter
    and its reference has none, a copy of the reference with that adapter joins them.
    """
    present = {(v.engine, v.model, v.build): v for v, is_detected in entries if not is_detected}
    variants = []
    for variant, _ in entries:
        family = variant.reference_engine or variant.engine, variant.model
        builds = (reference, replace(variant, quantization=reference).build)
        listed = [present[*family, build] for build in builds if (*family, build) in present]
        fitting = [one for one in listed if one.adapter or not variant.adapter]
        fitting.sort(key=lambda one: one.adapter != variant.adapter)
        if listed and not fitting:
            variant = replace(variant, name=variant.name or checkpoint_name(variant.adapter or ""))
            added = replace(listed[0], name=variant.name, adapter=variant.adapter)
            fitting = [replace(added, reference=added.build)]
            variants += [] if fitting[0] in variants else fitting
        variants.append(replace(variant, reference=fitting[0].build if fitting else reference))
    return variants
