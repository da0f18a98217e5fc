"""Which tasks a run has: those of the matrix file, changed by the options."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from quantgate.config.parse import convert
from quantgate.config.paths import resolve_path, resolve_source
from quantgate.config.schema import DriftWorkload, MatrixFile
from quantgate.config.selection import Selection
from quantgate.config.task_spec import BUILT_IN, TaskSpec, expand_task
from quantgate.errors import InputError, nearest


def select_tasks(file: MatrixFile, path: Path, selection: Selection) -> dict[str, TaskSpec]:
    listed = {spec.name: spec for spec in file.tasks}
    if len({name.casefold() for name in listed}) < len(file.tasks):
        raise InputError(f"{path}: two tasks have one name. Rename one, and set `task` on it.")
    chosen = [named_task(name, file) for name in dict.fromkeys(selection.tasks)] or file.tasks
    if selection.task and not chosen:
        raise InputError(f"{min(selection.task)} is a setting of a task, and none is being run")
    if "data" in selection.task and len(chosen) > 1:
        raise InputError("data is for one task: choose which with the task option")
    tasks: dict[str, TaskSpec] = {}
    for spec in chosen:
        try:
            changed = convert({**structs.asdict(spec), **selection.task}, TaskSpec)
            tasks |= {task.name: task for task in expand_task(changed, path.parent)}
        except InputError as error:
            raise InputError(f"{path}: {error}" if spec.name in listed else str(error)) from None
    return tasks


def from_command_line(keys: Mapping[str, Any], cwd: Path) -> dict[str, Any]:
    """Paths in options are relative to where the command was typed, not to the matrix file."""
    found = dict(keys)
    for key in keys.keys() & {"templates", "template_file"}:
        found[key] = str(resolve_path(keys[key], cwd))
    for key in keys.keys() & {"data", "shots_data", "references"}:
        is_pattern = "{" in keys[key]
        found[key] = (
            str(resolve_path(keys[key], cwd)) if is_pattern else resolve_source(keys[key], cwd, key)
        )
    if "template_file" in keys:
        found["template"] = None
    return found


def named_task(name: str, file: MatrixFile) -> TaskSpec:
    known = {**{kind: TaskSpec(name=kind) for kind in BUILT_IN}, **{t.name: t for t in file.tasks}}
    spec = known.get(name) or known.get(name.lower().replace("-", "_"))
    if spec is None:
        raise InputError(f"unknown task {name!r}. {nearest(name, known)}")
    return spec


def task_for_drift(workload: DriftWorkload, file: MatrixFile, base: Path) -> TaskSpec:
    """A translation task's pairs are named NAME-SRC-TGT."""
    if workload.prompts:
        raise InputError(f"drift {workload.name!r}: give `prompts` or `task`, not both")
    pairs = {
        task.name: task
        for spec in file.tasks
        if spec.kind == "translation"
        for task in expand_task(spec, base)
    }
    name = str(workload.task)
    tasks = [pairs[name]] if name in pairs else list(expand_task(named_task(name, file), base))
    if len(tasks) > 1:
        raise InputError(
            f"drift {workload.name!r}: name one language pair, such as {tasks[0].name!r}"
        )
    if tasks[0].kind == "gpqa":
        raise InputError(
            f"drift {workload.name!r}: GPQA's questions must not be published, and a drift "
            "snapshot holds answers that quote them"
        )
    return tasks[0]
