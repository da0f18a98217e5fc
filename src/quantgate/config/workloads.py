"""From a matrix file's tables and the options to its drift and throughput workloads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs

from quantgate.config.parse import (
    convert,
    resolve_path,
)
from quantgate.config.schema import (
    DriftWorkload,
    ThroughputWorkload,
)
from quantgate.config.selection import Selection
from quantgate.config.variant import check_template_kwargs
from quantgate.errors import InputError

W = TypeVar("W", DriftWorkload, ThroughputWorkload)


def named_workloads(
    listed: list[W], changes: Mapping[str, Any], base: Path, kind: str
) -> dict[str, W]:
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


def drift_tables(listed: list[DriftWorkload], presets: Sequence[str]) -> list[DriftWorkload]:
    """The file's drift tables, and a new one for each preset option that the file lacks."""
    lacking = [preset for preset in presets if all(table.preset != preset for table in listed)]
    tables = [*listed, *(convert({"preset": preset}, DriftWorkload) for preset in lacking)]
    return [
        structs.replace(t, name=t.preset) if t.preset and t.name == "default" else t for t in tables
    ]


def default_images(
    drift: Mapping[str, DriftWorkload], selection: Selection
) -> DriftWorkload | None:
    is_listed = any("images" in (table.preset, table.name.casefold()) for table in drift.values())
    if is_listed or selection.presets or not drift:
        return None
    sizes = {k: v for k, v in selection.drift.items() if k in ("max_prompts", "max_tokens")}
    return convert({"name": "images", "preset": "images", **sizes}, DriftWorkload)


def drift_workloads(
    tables: list[DriftWorkload], selection: Selection, base: Path
) -> dict[str, DriftWorkload]:
    chosen = [t for t in tables if t.preset in selection.presets or not selection.presets]
    if "prompts" in selection.drift:
        # The option is for the workloads that read prompts, if there are any.
        chosen = [table for table in chosen if not table.has_generated_prompts] or chosen
    workloads = named_workloads(chosen, selection.drift, base, "drift")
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
