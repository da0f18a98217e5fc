"""Narrows a matrix to the variants that the options and the shard select."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

from quantgate.config.quantizations import labelled
from quantgate.config.variant import Budget, Variant, checkpoint_name
from quantgate.errors import InputError


@dataclass(frozen=True)
class TaskOptions:
    """The tasks to run, and keys to set on each. Paths in the keys are relative to `cwd`."""

    names: Sequence[str] = ()
    keys: Mapping[str, Any] = field(default_factory=dict)
    cwd: Path = Path()


@dataclass(frozen=True)
class Selection:
    """The options that narrow or override a matrix, with resolved paths and canonical names."""

    engines: Sequence[str] = ()
    models: Sequence[str] = ()
    quantizations: Sequence[str] = ()
    presets: Sequence[str] = ()
    checkpoints: Mapping[str, str] = field(default_factory=dict)
    # The checkpoints that are named after their source, each with its given or detected label.
    unlabelled: Mapping[str, str] = field(default_factory=dict)
    args: Mapping[str, Any] = field(default_factory=dict)
    # Fields to set on every variant, and on every workload of each kind.
    variant: Mapping[str, Any] = field(default_factory=dict)
    drift: Mapping[str, Any] = field(default_factory=dict)
    throughput: Mapping[str, Any] = field(default_factory=dict)
    tasks: TaskOptions = field(default_factory=TaskOptions)
    history: str | None = None
    reference: str | None = None
    # For the variants that have no `recipe.python`.
    builder_python: str | None = None
    # If set, the file's variants count only where they have a selected model and such an engine.
    only_engines: Sequence[str] = ()

    @property
    def own_labels(self) -> set[str]:
        return {*self.checkpoints, *self.unlabelled.values()}


def select(
    listed: Sequence[Variant],
    selection: Selection,
    budget_of: Callable[[str], Budget],
    reference: str,
) -> list[Variant]:
    """Keep the variants that the options name, and derive the ones that the matrix lacks."""

    def derive(like: Variant, axis: str, value: Any) -> Variant:
        # Arguments suit one engine only, and a revision, a tokenizer or an adapter one model.
        resets: dict[str, dict[str, Any]] = {
            "engine": {"args": {}, "env": {}, "python": None, "gpus": None},
            "model": dict.fromkeys(("revision", "tokenizer", "adapter"))
            | {"trust_remote_code": False},
        }
        if axis in resets:
            like = replace(like, **{axis: value}, **resets[axis], reference=reference)
        quantization = value if axis == "quantization" else like.quantization
        new = rebuilt(like, quantization, budget_of(quantization))
        inherited = [variant.budget for variant in _nearest_listed(new, listed)]
        return replace(new, budget=reduce(Budget.tightest, inherited)) if inherited else new

    pool = list(listed)
    for axis, wanted in (("engine", selection.engines), ("model", selection.models)):
        pool = _along(pool, axis, wanted, derive) if wanted else pool
    wanted = selection.quantizations
    if selection.unlabelled and not wanted:
        # The checkpoints take the place of the matrix's quantizations.
        variants = _along(pool, "quantization", [*selection.checkpoints], derive)
    else:
        variants = _along(pool, "quantization", wanted, derive) if wanted else pool
    if unused := selection.checkpoints.keys() - {v.quantization for v in variants}:
        raise InputError(
            f"a checkpoint is given for {min(unused)}, which is not being run: add it with the "
            "quant option, or give the checkpoint no label"
        )
    variants = [adjusted(variant, selection) for variant in variants]
    ready_made = [
        adjusted(variant, replace(selection, checkpoints={}))
        for variant in _ready_made(pool, selection, derive)
    ]
    return [v for v in variants if all(v.id != own.id for own in ready_made)] + ready_made


def _ready_made(
    pool: Sequence[Variant], selection: Selection, derive: Callable[[Variant, str, str], Variant]
) -> Iterator[Variant]:
    """Each unlabelled checkpoint, on each engine, with the settings of the nearest variant."""
    models = dict.fromkeys(variant.model_name for variant in pool)
    if selection.unlabelled and len(models) > 1:
        raise InputError(
            f"a checkpoint is made from one model: name {' or '.join(models)} with the model option"
        )
    for source, label in selection.unlabelled.items():
        same_label = [other for other, its in selection.unlabelled.items() if its == label]
        name, candidates = _distinct_name(source, same_label), list(pool)
        if source.lower().endswith(".gguf") and not selection.engines:
            candidates = _along(candidates, "engine", ["llamacpp"], derive)
        elif not selection.engines:
            candidates = [v for v in pool if v.engine != "llamacpp"] or candidates
        for engine in dict.fromkeys(variant.engine for variant in candidates):
            like = max(
                (variant for variant in candidates if variant.engine == engine),
                key=lambda v: (v.build == f"{label}+{name}", v.build == label, v.is_reference),
            )
            if like.build != f"{label}+{name}":
                like = derive(like, "quantization", label)
            yield replace(like, name=name, checkpoint=source, checkpoint_revision=None)


def _distinct_name(source: str, sources: Iterable[str]) -> str:
    """The end of a checkpoint's path, with as many folders as tell it from the others."""
    parts, others = Path(source).parts, [Path(one).parts for one in sources if one != source]
    sizes = (n for n in range(1, len(parts)) if all(one[-n:] != parts[-n:] for one in others))
    return "-".join(map(checkpoint_name, parts[-next(sizes, len(parts)) :]))


def _nearest_listed(derived: Variant, listed: Sequence[Variant]) -> list[Variant]:
    """The listed variants that `derived` takes its budget from: those most like it."""
    found = [v for v in listed if v.model == derived.model] or listed
    found = [v for v in found if v.quantization == derived.quantization]
    found = [v for v in found if v.engine == derived.engine] or found
    return [v for v in found if not v.name] or found


def rebuilt(like: Variant, quantization: str, budget: Budget) -> Variant:
    """Another quantization of the same model, with the same engine settings."""
    return replace(
        like,
        quantization=quantization,
        name="",
        checkpoint=None,
        checkpoint_revision=None,
        speed_against=None,
        budget=budget,
    )


def plain_reference(variant: Variant) -> Variant:
    """The reference of a variant whose matrix lists none: the unquantized model."""
    budget = Budget(kl=labelled(variant.reference).max_kl)
    return rebuilt(variant.on_reference_engine, variant.reference, budget)


def _along(
    variants: list[Variant],
    axis: str,
    wanted: Sequence[str],
    derive: Callable[[Variant, str, str], Variant],
) -> list[Variant]:
    chosen: list[Variant] = []
    for value in dict.fromkeys(wanted):
        found = [variant for variant in variants if getattr(variant, axis) == value]
        if not found:
            derived: dict[tuple[str, str, str], Variant] = {}
            for new in (derive(variant, axis, value) for variant in variants):
                derived.setdefault((new.engine, new.model, new.quantization), new)
            found = list(derived.values())
        chosen += found
    return chosen


def adjusted(variant: Variant, selection: Selection) -> Variant:
    """Apply the options' checkpoint, engine arguments and other overrides to a variant."""
    if checkpoint := selection.checkpoints.get(variant.quantization):
        variant = replace(variant, checkpoint=checkpoint, checkpoint_revision=None)
    if selection.builder_python and not variant.recipe.python:
        variant = replace(variant, recipe=replace(variant.recipe, python=selection.builder_python))
    return replace(variant, args={**variant.args, **selection.args}, **selection.variant)


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"shard takes I/N with I from 1 to N, such as 1/4: not {text!r}")
    return int(match[1]), int(match[2])


def shard_of(variants: Sequence[Variant], index: int, count: int, recording: bool) -> list[str]:
    """The ids of shard `index`. While recording, a variant stays with its reference."""
    keys = [v.reference_id if recording else v.id for v in variants]
    groups = list(dict.fromkeys(keys))
    if count > len(groups):
        references = "references, and each build is recorded beside its own"
        what = references if recording else "variants"
        raise InputError(
            f"{count} shards are too many: the matrix has {len(groups)} {what}. "
            f"Use at most {len(groups)}."
        )
    mine = groups[index - 1 :: count]
    return [variant.id for variant, key in zip(variants, keys, strict=True) if key in mine]
