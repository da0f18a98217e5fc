"""One run of one task on one variant, to files."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from quantgate.accuracy.batch.journal import Journal, check_resumable, meta_path
from quantgate.accuracy.batch.layout import Layout, check_export_is_ours
from quantgate.accuracy.measure import Answerer
from quantgate.accuracy.tasks.base import TIME, Task
from quantgate.config.variant import Variant
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.files import digest


@dataclass(frozen=True)
class PlannedRun:
    task: Task
    number: int
    path: Path
    # Those that are known before the engine loads.
    settings: dict[str, Any]


def plan_runs(task: Task, variant: Variant, layout: Layout, offset: int) -> Iterator[PlannedRun]:
    """Refuses what it can before a model is loaded."""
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
        path = layout.rows_path(task, variant.model_name, number)
        check_export_is_ours(task, path)
        check_resumable(path, settings)
        if number and TIME not in task.file_stem(layout.name, variant.model_name):
            _refuse_mixing(layout.rows_path(task, variant.model_name, 0), settings)
        yield PlannedRun(task, number, path, settings)


def _refuse_mixing(first_run: Path, settings: dict[str, Any]) -> None:
    """Runs in one folder are averaged, so they must be of one build on the same items."""
    if meta_path(first_run).exists():
        same = ("engine", "model", "quantization", "items", "data")
        check_resumable(first_run, {key: settings[key] for key in same})


def generate(run: PlannedRun, engine: Engine, layout: Layout, say: Callable[[str], None]) -> None:
    task, facts = run.task, engine.provenance
    answerer = Answerer(engine, task)
    capacity = engine_spec(engine.variant.engine).capacity_arguments
    deciding = {
        key: value
        for key, value in facts.items()
        if key.startswith(("arg.", "config.")) and key.removeprefix("arg.") not in capacity
    }
    settings = run.settings | {
        "prompts": digest(answerer.prompts),
        "weights": facts.get("weights") or facts.get("setting.served_model"),
        "model config and engine arguments": digest(deciding),
    }
    with closing(Journal(run.path, list(answerer.prompts), settings, facts)) as journal:
        if journal.done:
            say(f"{run.path.name}: {journal.done} of {len(task.items)} rows are there already.")
        layout.update_export(task, journal, None)
        for rows in answerer.batches(task.sampling(run.number), task.items, journal.done):
            journal.append(rows)
            layout.update_export(task, journal, rows)
        layout.finish_export(task, journal)
        journal.finish()
