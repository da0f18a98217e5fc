"""Runs a task on one variant, and writes the answers to files that a rerun can resume."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from quantgate.accuracy.batch import outputs
from quantgate.accuracy.batch.outputs import (
    Meta,
    append_text,
    check_resumable,
    conflict,
    stored_settings,
)
from quantgate.accuracy.measure import answerer_for
from quantgate.accuracy.tasks.base import TIME, Export, Task
from quantgate.config.variant import Variant
from quantgate.data.stored import compact
from quantgate.engines.engine import Engine
from quantgate.engines.provenance import whole_arguments
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError, trying_to
from quantgate.files import digest, shown, write_atomic
from quantgate.ownership import locked

_ANY_TIME = "[0-9]" * 8 + "_" + "[0-9]" * 6


@dataclass(frozen=True)
class PlannedRun:
    task: Task
    number: int
    path: Path
    # The settings that are known before the engine loads.
    settings: dict[str, Any]
    # The runs that were there before, with which this one will be averaged.
    earlier: list[Path]

    @property
    def export_path(self) -> Path:
        """The task's export, or the rows themselves if it has none."""
        return self.path.with_suffix(self.task.export.suffix) if self.task.export else self.path


def plan_runs(
    task: Task, variant: Variant, out: Path, name: str | None, offset: int
) -> Iterator[PlannedRun]:
    """Choose each run's file, and refuse conflicts with existing files before a model is loaded."""
    stem = task.file_stem(name, variant.model_name)
    earlier = _existing_runs(out / stem)
    for number in range(offset, offset + task.spec.runs):
        settings = {
            "task": task.spec.name,
            "engine": variant.engine,
            "model": variant.model_name,
            "quantization": variant.quantization,
            "run": number,
            "items": len(task.items),
            "data": digest([[item.id, repr(item.fields)] for item in task.items]),
            **asdict(task.sampling(number)),
        }
        path = _rows_path(task, out, stem, number)
        run = PlannedRun(task, number, path, settings, [p for p in earlier if p != path])
        if run.export_path.exists() and not run.path.exists():
            raise InputError(
                f"{shown(run.export_path)} exists and is not overwritten. {outputs.ELSEWHERE}"
            )
        check_resumable(run.path, settings)
        _refuse_to_mix(run, settings)
        yield run


def _existing_runs(stem: Path) -> list[Path]:
    name = re.compile(rf"{re.escape(stem.name)}(_run\d+)?\.jsonl")
    files = sorted(stem.parent.glob("*.jsonl"))
    return [file for file in files if name.fullmatch(file.name) and file.stat().st_size]


def _refuse_to_mix(run: PlannedRun, settings: dict[str, Any]) -> None:
    for path in run.earlier:
        if problem := conflict(stored_settings(path), settings):
            raise InputError(
                f"run {run.number} cannot be added to {shown(path)}: {problem}. Give the same "
                "options as for that run, --seed included, or choose another --out."
            )


def _rows_path(task: Task, out: Path, stem: str, run: int) -> Path:
    file = f"{stem}_run{run}.jsonl" if run or task.numbers_run_zero else f"{stem}.jsonl"
    if TIME in file:
        # The time differs on each start, so look for an interrupted run to resume.
        for path in sorted(out.glob(file.replace(TIME, _ANY_TIME)), reverse=True):
            with suppress(InputError):
                if Meta.read(path).finished is None:
                    return path
    return out / file.replace(TIME, f"{datetime.now():%Y%m%d_%H%M%S}")


def generate(run: PlannedRun, engine: Engine, raw_cells: bool, say: Callable[[str], None]) -> None:
    """Answer the items that the run's file lacks, and append each batch as it is finished."""
    task, path, export = run.task, run.path, run.task.export
    answerer = answerer_for(engine, task)
    answerer.require_engine()
    settings = run.settings | {"prompts": digest(answerer.requests)} | _engine_settings(engine)
    _refuse_to_mix(run, settings)
    with locked(path):
        meta = check_resumable(path, settings) or Meta(
            quantgate=version("pytest-quantgate"),
            started=_now(),
            rows=len(task.items),
            settings=settings,
            provenance=engine.provenance,
        )
        if done := outputs.keep_whole_rows(path, list(answerer.requests)):
            say(f"{path.name}: {done} of {len(task.items)} rows are there already.")
        is_finished = bool(meta.finished) and done == len(task.items)
        if export and not _is_as_written(run, export, is_finished):
            if done < len(task.items):
                raise InputError(
                    f"{shown(run.export_path)} differs from its rows, as after an edit, and is "
                    "not overwritten. Move it away to resume."
                )
            say(f"{run.export_path.name} has been edited, and is left as it is.")
            return
        if done < len(task.items):
            meta.finished = None
        meta.write(path)
        if export and export.header:
            write_atomic(run.export_path, _export_text(run, export, raw_cells))
        for rows in answerer.batches(task.sampling(run.number), task.items, done):
            append_text(path, "".join(compact(row) + "\n" for row in rows))
            if export and export.header:
                append_text(run.export_path, export.text(rows, raw_cells))
        if export and not export.header:
            write_atomic(run.export_path, _export_text(run, export, raw_cells))
        meta.finished = meta.finished or _now()
        meta.write(path)


def _engine_settings(engine: Engine) -> dict[str, str | None]:
    """The weights, config and arguments that affect answers. Capacity arguments do not."""
    facts = engine.provenance | whole_arguments(engine.variant)
    capacity = engine_spec(engine.variant.engine).capacity_arguments
    relevant = {
        key: value
        for key, value in facts.items()
        if key.startswith(("arg.", "config.")) and key.removeprefix("arg.") not in capacity
    }
    return {
        "weights": facts.get("weights") or facts.get("setting.served_model"),
        "model config and engine arguments": digest(relevant),
    }


def _export_text(run: PlannedRun, export: Export, raw_cells: bool) -> str:
    with run.path.open("rb") as file:
        return export.header + export.text(map(msgspec.json.decode, file), raw_cells)


def _is_as_written(run: PlannedRun, export: Export, is_finished: bool) -> bool:
    """Whether the export is what its rows give, or for an unfinished run, the start of that."""
    if not run.export_path.exists():
        return True
    with trying_to(f"read {run.export_path}"):
        found = run.export_path.read_bytes()
    texts = (_export_text(run, export, raw_cells).encode() for raw_cells in (False, True))
    return any(text == found if is_finished else text.startswith(found) for text in texts)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
