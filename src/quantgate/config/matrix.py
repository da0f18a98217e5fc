"""From a matrix file and options to the variants and workloads of a run."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from quantgate.config import throughput
from quantgate.config.parse import (
    convert,
    parse_matrix,
    resolve_path,
    resolve_program,
    resolve_source,
)
from quantgate.config.quantizations import (
    by_quantization,
    canonical,
    is_label,
    labelled,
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
from quantgate.config.variant import Budget, Recipe, Variant, check_template_kwargs, checkpoint_name
from quantgate.errors import InputError, located, nearest
from quantgate.files import shipped_root

# Gives the label of a checkpoint, from its source and its revision.
Detect = Callable[[str, str | None], str]
W = TypeVar("W", DriftWorkload, ThroughputWorkload)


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
        reference = canonical(file.reference)
        budgets = by_quantization(file.budget.items(), "[budget]")
        entries = list(_listed(file, budgets, path.parent, detect))
        listed = _with_references(entries, reference)
        # A ready-made checkpoint may have any label.
        labels = {*(v.quantization for v in listed), *selection.own_labels}
        for name in (*budgets, reference):
            if name not in labels and not names_a_format(name):
                quantization_named(name)  # Refuses a misspelling.
        _refuse_collisions(listed)
        all_drift = _drift_tables(file.drift, selection.presets)
        drift = _drift_workloads(all_drift, selection, path.parent)
        speed = _workloads(file.throughput, selection.throughput, path.parent, "throughput")
        speed = throughput.expand(speed.values())
    for name in selection.quantizations:
        if name not in labels:
            quantization_named(name)
    variants = select(listed, selection, lambda name: _budget(name, budgets), reference)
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
        default_images=_default_images(drift, selection),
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


def _listed(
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
            "budget": _budget(quantization, budgets).with_limits(entry.budget.given()),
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


def _budget(quantization: str, budgets: Mapping[str, BudgetTable]) -> Budget:
    default = Budget(kl=labelled(quantization).max_kl)
    return default.with_limits(budgets.get(quantization, BudgetTable()).given())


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
            f"[budget.{name}] matches no variant, so it limits nothing. The variants are "
            f"{', '.join(present)}: correct its name, list such a variant, or remove it."
        )


def _lost_budgets(
    budgets: Mapping[str, BudgetTable], listed: Sequence[Variant], selected: Sequence[Variant]
) -> Iterator[tuple[Variant, str]]:
    """Each variant that the options brought in, and that a listed variant's own budget misses."""
    with_own = [v for v in listed if v.budget != _budget(v.quantization, budgets)]
    for variant in selected:
        name = variant.quantization
        is_unlisted = all(other.quantization != name for other in listed)
        if with_own and is_unlisted and name not in budgets and not variant.is_reference:
            text = (
                f"{variant.id} has the default budget, since that of {with_own[0].id} is for "
                f"{with_own[0].quantization}. List it under [[variants]], with its own `budget`."
            )
            yield variant, text


def _with_references(entries: list[tuple[Variant, bool]], reference: str) -> list[Variant]:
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


def _refuse_collisions(variants: Sequence[Variant]) -> None:
    seen: set[str] = set()
    for variant in variants:
        # Letter case is ignored, as some file systems ignore it.
        if variant.id.casefold() in seen:
            raise InputError(
                f"two variants are both {variant.id}: give one a `name` in the matrix file"
            )
        seen.add(variant.id.casefold())


def _workloads(listed: list[W], changes: Mapping[str, Any], base: Path, kind: str) -> dict[str, W]:
    named: dict[str, W] = {}
    for workload in listed:
        fields = structs.asdict(workload)
        for key in ("prompts", "lengths"):
            if fields.get(key):
                fields[key] = str(resolve_path(fields[key], base))
        given = {**fields, **changes}
        if fields.get("slo") and "slo" in changes:  # Each limit is a key of its own.
            given["slo"] = structs.asdict(fields["slo"]) | changes["slo"]
        changed = convert(given, type(workload))
        is_seeded = changed.random_seed is not None or fields.get("preset") == "production"
        if changed.subset_seed and not is_seeded:
            raise InputError(f'{kind} {changed.name!r}: `subset_seed` needs subset = "random"')
        check_template_kwargs(changed.chat_template_kwargs)
        if changed.name.casefold() in map(str.casefold, named):
            raise InputError(f"two {kind} workloads are named {changed.name!r}: set `name`")
        named[changed.name] = changed
    return named


def _drift_tables(listed: list[DriftWorkload], presets: Sequence[str]) -> list[DriftWorkload]:
    """The file's drift tables, and a new one for each preset option that the file lacks."""
    lacking = [preset for preset in presets if all(table.preset != preset for table in listed)]
    tables = [*listed, *(convert({"preset": preset}, DriftWorkload) for preset in lacking)]
    return [
        structs.replace(t, name=t.preset) if t.preset and t.name == "default" else t for t in tables
    ]


def _default_images(
    drift: Mapping[str, DriftWorkload], selection: Selection
) -> DriftWorkload | None:
    is_listed = any("images" in (table.preset, table.name.casefold()) for table in drift.values())
    if is_listed or selection.presets or not drift:
        return None
    sizes = {k: v for k, v in selection.drift.items() if k in ("max_prompts", "max_tokens")}
    return convert({"name": "images", "preset": "images", **sizes}, DriftWorkload)


def _drift_workloads(
    tables: list[DriftWorkload], selection: Selection, base: Path
) -> dict[str, DriftWorkload]:
    chosen = [t for t in tables if t.preset in selection.presets or not selection.presets]
    if "prompts" in selection.drift:
        # The option is for the workloads that read prompts, if there are any.
        chosen = [table for table in chosen if not table.has_generated_prompts] or chosen
    workloads = _workloads(chosen, selection.drift, base, "drift")
    for name, table in workloads.items():
        if table.has_generated_prompts and (table.prompts or table.task):
            raise InputError(
                f"drift {name!r}: {table.preset} writes its own prompts, so it takes neither "
                "`prompts` nor `task`"
            )
        if table.max_length and table.preset not in ("long-context", "production"):
            raise InputError(
                f'drift {name!r}: `max_length` is for preset = "long-context" or "production"'
            )
        if table.total_tokens and table.preset != "production":
            raise InputError(f'drift {name!r}: `total_tokens` is for preset = "production"')
    return workloads
