"""From a matrix file and options to the variants and workloads of a run.

# The file

quantgate reads the file given as `--config`, or else the nearest `quantgate.toml` in the current
folder or above it, up to the top of the git repository. pytest tries the current folder and its
rootdir first. With no such file, the shipped matrix runs, with a warning unless `--model` is given.

`snapshots` and `quantgate-results` are beside the nearest `quantgate.toml`, even under `--config`,
or else in the current folder. Paths in the file are relative to the file.

These are errors: an unknown key, a `[budget]` table that matches no build, and two budgets, builds,
workloads or tasks whose names differ only by letter case or an alias.

Test ids, snapshots and the history are keyed by engine, model, quantization and `name`. A folder
counts by its own name. The revision, the checkpoint and the arguments are not in the key, because
changes to them are what the gates judge. A build's reference is the unnamed bf16 of the same engine
and model, or else the bf16 with the same `name`.

`--engine`, `--model`, `--quant` and `--preset` select what the file lists, and add what it does
not. The other options override keys. A build that an option adds keeps the `budget` of the entries
of its quantization: those of its own model if that is listed, and the strictest value of each key
if several apply. An entry's `budget` never passes to another quantization. A `--checkpoint` whose
format would lose it such a budget is refused.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from quantgate.config import throughput
from quantgate.config.entries import Detect, budget_of, listed_variants, with_references
from quantgate.config.parse import (
    parse_matrix,
    resolve_path,
)
from quantgate.config.quantizations import (
    by_quantization,
    canonical,
    names_a_format,
    quantization_named,
)
from quantgate.config.schema import (
    BudgetTable,
    DriftWorkload,
    Entry,
    MatrixFile,
    ThroughputWorkload,
    as_list,
)
from quantgate.config.selection import Selection, TaskOptions, adjusted, plain_reference, select
from quantgate.config.variant import Variant
from quantgate.config.workloads import (
    default_images,
    drift_tables,
    drift_workloads,
    named_workloads,
)
from quantgate.errors import InputError, located, nearest
from quantgate.files import shipped_root


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """Variants by id in running order (each reference first), and workloads by name."""

    variants: Mapping[str, Variant]
    drift: Mapping[str, DriftWorkload]
    throughput: Mapping[str, ThroughputWorkload] = field(default_factory=dict)
    # The limits that the user set for every variant, by key.
    limits: Mapping[str, float] = field(default_factory=dict)
    # What the user has the speed gates compare, and the folder of earlier runs.
    speed_metrics: Sequence[str] = ()
    history: Path | None = None
    false_alarms: float = 1.0
    # With those that the options left out. Error rates are shared among these, whatever runs.
    all_variants: Mapping[str, Variant]
    all_drift: Sequence[DriftWorkload]
    # What `accuracy.tasks.registry.matrix_tasks` resolves the tasks from.
    path: Path = Path()
    task_tables: Sequence[Mapping[str, Any]] = ()
    task_options: TaskOptions = field(default_factory=TaskOptions)
    # What the user should know, though it stops nothing.
    warnings: Sequence[str] = ()
    # Limits that the user set and that would have no effect. A run of the gates refuses them.
    idle_limits: Sequence[str] = ()
    # The references of unlabelled checkpoints, and those on another engine. They run only when
    # they have to be recorded.
    standby: Sequence[Variant] = ()
    # The workload that joins `drift` if a model turns out to take images.
    default_images: DriftWorkload | None = None

    @classmethod
    def of_drift(cls, variant: Variant, table: DriftWorkload) -> "Matrix":
        """A matrix of one variant and one drift workload, with the default limits."""
        variants, drift = {variant.id: variant}, {table.name: table}
        return cls(variants=variants, drift=drift, all_variants=variants, all_drift=[table])

    def joined_by(self, references: Iterable[Variant]) -> "Matrix":
        variants = _in_running_order([*self.variants.values(), *references])
        return replace(self, variants=variants, standby=())

    def family(self, variant: Variant) -> list[Variant]:
        """All the listed variants with the same engine and model as `variant`."""
        return [other for other in self.all_variants.values() if other.folder == variant.folder]

    def reference_of(self, variant: Variant, must_be_listed: bool = False) -> Variant:
        """The variant's reference: the listed one, or else the unquantized model on its engine."""
        variant = variant.on_reference_engine
        if must_be_listed or any(other.is_reference for other in self.family(variant)):
            return self.sibling(variant, variant.reference)
        return plain_reference(variant)

    def sibling(self, variant: Variant, build: str) -> Variant:
        builds = {other.build: other for other in self.family(variant)}
        if build not in builds:
            raise InputError(
                f"{variant.id} is compared with {build!r}, which the matrix does not list for its "
                f"engine and model. {nearest(build, builds)}"
            )
        return builds[build]


def default_matrix() -> Path:
    return shipped_root() / "fixtures" / "default.toml"


def load_matrix(path: Path | None, selection: Selection, detect: Detect | None = None) -> Matrix:
    """Read `path`, or the default matrix if it is None, and apply the options.

    `detect` labels the checkpoints of the entries that have no `quantization`.
    """
    path = path or default_matrix()
    file = parse_matrix(path)
    if selection.only_engines:
        file = structs.replace(file, variants=[*_own_entries(file, selection, path.parent)])
    is_pattern = path == default_matrix() or not file.variants
    if is_pattern and selection.unlabelled and not selection.models:
        raise InputError("name the model that the checkpoint was made from, with the model option")
    if not file.variants:
        if not selection.models:
            raise InputError(
                f"{path}: it lists no [[variants]]. Add one, or name a model as an option."
            )
        file = structs.replace(file, variants=parse_matrix(default_matrix()).variants)
    overridden = " (with the options given)" if selection.drift or selection.throughput else ""
    with located(f"{path}{overridden}"):
        reference = canonical(selection.reference or file.reference)
        budgets = by_quantization(file.budget.items(), "[budget]")
        entries = list(listed_variants(file, budgets, path.parent, detect))
        listed = with_references(entries, reference)
        # A ready-made checkpoint may have any label.
        labels = {*(v.quantization for v in listed), *selection.own_labels}
        for name in (*budgets, reference):
            if name not in labels and not names_a_format(name):
                quantization_named(name)  # Refuses a misspelling.
        _refuse_collisions(listed)
        all_drift = drift_tables(file.drift, selection.presets)
        drift = drift_workloads(all_drift, selection, path.parent)
        speed = named_workloads(file.throughput, selection.throughput, path.parent, "throughput")
        speed = throughput.expand(speed.values(), file.speed.metrics)
    for name in selection.quantizations:
        if name not in labels:
            quantization_named(name)
    variants = select(listed, selection, lambda name: budget_of(name, budgets), reference)
    _refuse_collisions(variants)
    by_id = _in_running_order(variants)
    detected = [variant.checkpoint for variant, is_detected in entries if is_detected]
    unlabelled = {*selection.unlabelled, *detected}
    # The shipped matrix is only a pattern for a model that is named as an option.
    listed = [] if is_pattern and selection.models else listed
    history = resolve_path(file.speed.history, path.parent) if file.speed.history else None
    idle = [
        *_unused_budgets(budgets, listed, variants),
        *throughput.idle_metrics([*speed.values()], file.speed.metrics),
    ]
    warnings = [*throughput.likely_milliseconds([*speed.values()])]
    for variant, text in _lost_budgets(budgets, listed, variants):
        # A checkpoint's label is detected, so its user may not know that it has changed.
        (idle if variant.checkpoint else warnings).append(text)
    matrix = Matrix(
        variants=by_id,
        drift=drift,
        throughput=speed,
        limits=file.limits,
        speed_metrics=file.speed.metrics,
        history=Path(selection.history) if selection.history else history,
        false_alarms=file.false_alarms,
        all_variants={v.id: _as_selected(v, selection) for v in listed} | by_id,
        all_drift=all_drift,
        default_images=default_images(drift, selection),
        path=path,
        task_tables=file.tasks,
        task_options=selection.tasks,
        warnings=[f"{path.name}: {text}" for text in warnings],
        idle_limits=[f"{path.name}: {text}" for text in idle],
    )
    for variant in variants:
        if variant.speed_against == variant.build:
            raise InputError(f"{path}: {variant.id} cannot be timed against itself")
        if variant.speed_against:
            matrix.sibling(variant, variant.speed_against)
    alone = [v for v in variants if v.reference_engine or v.checkpoint in unlabelled]
    alone = [variant for variant in alone if variant.reference_id not in by_id]
    references = {found.id: found for found in map(matrix.reference_of, alone)}
    all_variants = {**references, **matrix.all_variants}
    return replace(matrix, standby=[*references.values()], all_variants=all_variants)


def _own_entries(file: MatrixFile, selection: Selection, base: Path) -> Iterator[Entry]:
    """The entries of the selected model. Another's budget or server says nothing about it."""
    for entry in file.variants:
        if entry.args.get("base_url") != selection.args.get("base_url"):
            continue  # Nor may another server's key be sent to this one.
        names = as_list(entry.engine or "transformers")
        engines = [name for name in names if name.lower() in selection.only_engines]
        for model in as_list(entry.model) if engines else ():
            if {model, str(resolve_path(model, base))} & {*selection.models}:
                yield structs.replace(entry, model=model, engine=engines)


def _as_selected(listed: Variant, selection: Selection) -> Variant:
    """With the options applied. Arguments and interpreters are for the chosen engines alone."""
    is_chosen = not selection.engines or listed.engine in selection.engines
    return adjusted(listed, selection) if is_chosen else listed


def _in_running_order(variants: Sequence[Variant]) -> dict[str, Variant]:
    def group(variant: Variant) -> tuple[str, str]:
        return variant.reference_engine or variant.engine, variant.model

    groups = list(dict.fromkeys(map(group, variants)))
    ordered = sorted(variants, key=lambda v: (groups.index(group(v)), not v.is_reference))
    return {variant.id: variant for variant in ordered}


def _unused_budgets(
    budgets: Mapping[str, BudgetTable], listed: Sequence[Variant], selected: Sequence[Variant]
) -> Iterator[str]:
    """A sentence for each `[budget]` table that applies to no variant."""
    present = sorted({variant.quantization for variant in (*listed, *selected)})
    # A file that lists no variants may hold the budgets of several runs.
    if not listed and all(v.is_reference or v.quantization in budgets for v in selected):
        return
    for name in sorted(budgets.keys() - present):
        yield (
            f"[budget.{name}] matches no build, so it limits nothing. The builds are "
            f"{', '.join(present)}: correct its name, list such a variant, or remove it."
        )


def _lost_budgets(
    budgets: Mapping[str, BudgetTable], listed: Sequence[Variant], selected: Sequence[Variant]
) -> Iterator[tuple[Variant, str]]:
    """Each variant that the options brought in, and that a listed variant's own budget misses."""
    with_own = [v for v in listed if v.budget != budget_of(v.quantization, budgets)]
    for variant in selected:
        name = variant.quantization
        is_unlisted = all(other.quantization != name for other in listed)
        if with_own and is_unlisted and name not in budgets and not variant.is_reference:
            text = (
                f"{variant.id} has the default budget, since that of {with_own[0].id} is for "
                f"{with_own[0].quantization}. List it under [[variants]], with its own `budget`."
            )
            yield variant, text


def _refuse_collisions(variants: Sequence[Variant]) -> None:
    seen: set[str] = set()
    for variant in variants:
        # Letter case is ignored, as some file systems ignore it.
        if variant.id.casefold() in seen:
            raise InputError(
                f"two builds are both {variant.id}: give one a `name` in the matrix file"
            )
        seen.add(variant.id.casefold())
