"""The built-in tasks, and which tasks a matrix and its options select."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantgate.accuracy.tasks.base import Task
from quantgate.accuracy.tasks.greedy import Greedy
from quantgate.accuracy.tasks.health_literacy import HealthLiteracy
from quantgate.accuracy.tasks.lm_eval import PREFIX, LmEvalTask
from quantgate.accuracy.tasks.own import OwnTask
from quantgate.accuracy.tasks.reasoning import Gpqa, Gsm8k, Math500
from quantgate.accuracy.tasks.spec import TaskSpec
from quantgate.accuracy.tasks.tool_calls import ToolCalls
from quantgate.accuracy.tasks.translation import Translation
from quantgate.config.matrix import Matrix
from quantgate.config.parse import convert
from quantgate.config.schema import DriftWorkload
from quantgate.config.selection import TaskOptions
from quantgate.errors import InputError, located, nearest

# List a new task here. Its module must import heavy libraries only where it uses them.
_CLASSES: list[type[Task]] = [Gsm8k, Math500, Gpqa, Translation, HealthLiteracy, ToolCalls, Greedy]
BUILT_IN = {task.kind: task for task in _CLASSES}
SPEC_TYPES: list[type[TaskSpec]] = [OwnTask.spec_type, LmEvalTask.spec_type]
SPEC_TYPES += [task.spec_type for task in _CLASSES]
_ALL_KEYS = {key for spec in SPEC_TYPES for key in spec.__struct_fields__}

# Before the default name of one of lm-eval's tasks, which may be a built-in task's too.
_NAME_PREFIX = "lm_eval-"

TaskTable = Mapping[str, Any]


@dataclass(frozen=True)
class MatrixTasks:
    # By name: those that the options select, or else all that are listed.
    selected: dict[str, Task]
    # How many tasks share the false-alarm rate, including those that the options left out.
    count: int
    # The task whose prompts a drift workload uses, by the workload's name.
    for_drift: dict[str, Task]


def matrix_tasks(matrix: Matrix) -> MatrixTasks:
    """Check the matrix's tasks and construct them. No data is read yet."""
    tables = TaskTables(matrix.task_tables, matrix.path)
    for_drift = {name: tables.for_drift(w) for name, w in matrix.drift.items() if w.task}
    selected = tables.select(matrix.task_options)
    if shared := {*map(str.casefold, matrix.drift)} & {*map(str.casefold, selected)}:
        raise InputError(
            f"{matrix.path}: a task and a drift workload are both named {min(shared)!r}"
        )
    return MatrixTasks(selected, max(len(selected), tables.count), for_drift)


class TaskTables:
    """The `[[tasks]]` of the matrix file at `path`.

    Keys and types are checked in every table, and the rest only in the tables that are used.
    """

    def __init__(self, tables: Sequence[TaskTable], path: Path) -> None:
        self._path = path
        tables = [_with_name(table) for table in tables]
        specs = [_parse(table, number, path) for number, table in enumerate(tables, 1)]
        if len({spec.name.casefold() for spec in specs}) < len(specs):
            raise InputError(f"{path}: two tasks have one name. Rename one, and set `task` on it.")
        self._listed = {table["name"]: table for table in tables}
        self.count = sum(spec.task_count for spec in specs)

    def select(self, options: TaskOptions) -> dict[str, Task]:
        chosen = [*map(self._named, dict.fromkeys(options.names))] or [*self._listed.values()]
        if options.keys and not chosen:
            raise InputError(f"{min(options.keys)} is a setting of a task, and none is being run")
        if "data" in options.keys and len(chosen) > 1:
            raise InputError("data is for one task: choose which with the task option")
        tasks: dict[str, Task] = {}
        for table in {table["name"]: table for table in chosen}.values():
            keys = _class_of(table).spec_type.keys_from_options(options.keys, options.cwd)
            made = self._construct({**table, **keys})
            if shared := {*map(str.casefold, made)} & {*map(str.casefold, tasks)}:
                raise InputError(f"{self._path}: two tasks are named {min(shared)!r}: rename one")
            tasks |= made
        return tasks

    def for_grading(self, name: str, file: Path, given: Mapping[str, Any]) -> Task:
        """The task that grades the output file `file`. `given` are keys set by options."""
        keys = _class_of(self._named(name)).spec_type.keys_for_grading(file, given)
        task, *others = self.select(TaskOptions([name], keys, Path.cwd())).values()
        if others:
            raise InputError(f"{file} holds the outputs of one task, and {name} stands for several")
        task.check_gateable()
        return task

    def for_drift(self, workload: DriftWorkload) -> Task:
        name, where = str(workload.task), f"{self._path}: drift {workload.name!r}"
        if workload.prompts:
            raise InputError(f"{where}: give `prompts` or `task`, not both")
        expanded: dict[str, Task] = {}
        for listed, table in self._listed.items():
            if name.startswith(f"{listed}-"):
                expanded |= self._construct(table)
        if name in expanded:
            task = expanded[name]
        else:
            task, *others = self._construct(self._named(name, f"{where}: ")).values()
            if others:
                raise InputError(f"{where}: name one of {name}'s tasks, such as {task.spec.name!r}")
        if task.private:
            raise InputError(
                f"{where}: GPQA's questions must not be published, and a drift "
                "snapshot holds answers that quote them"
            )
        return task

    def _named(self, name: str, where: str = "") -> TaskTable:
        if name.startswith(_NAME_PREFIX) and name not in self._listed:
            name = PREFIX + name.removeprefix(_NAME_PREFIX)
        if name.startswith(PREFIX):
            listed = (table for table in self._listed.values() if table.get("task") == name)
            return next(listed, _with_name({"task": name}))
        known = {kind: {"name": kind} for kind in BUILT_IN} | self._listed
        table = known.get(name) or known.get(name.lower().replace("-", "_"))
        if table is None:
            raise InputError(f"{where}unknown task {name!r}. {nearest(name, known)}")
        return table

    def _construct(self, table: TaskTable) -> dict[str, Task]:
        name, task_type = table["name"], _class_of(table)
        where = f"{self._path}: " if name in self._listed else ""
        with located(f"{where}task {name!r}"):
            spec = _spec_of(table)
            if task_type is OwnTask:
                _check_not_a_typo(table)
            for key, value in table.items():
                if value and key not in spec.__struct_fields__:
                    raise InputError(f"`{key}` does not apply to it")
            spec.check()
            return {s.name: task_type(s.resolve_paths(self._path.parent)) for s in spec.expand()}


def _with_name(table: TaskTable) -> TaskTable:
    """A table with only a `task` is named after it. `lm_eval:NAME` may be given as the `name`."""
    name, task = table.get("name"), table.get("task")
    if not task and str(name).startswith(PREFIX):
        name, task = None, name
    if name is not None or not isinstance(task, str):
        return table
    name = task
    if task.startswith(PREFIX):
        own = re.sub(r"\.ya?ml$", "", Path(task.removeprefix(PREFIX)).name)
        name = _NAME_PREFIX + re.sub(r"[^\w.-]", "_", own)
    return {**table, "task": task, "name": name[:64]}


def extras_for_tasks(tables: Sequence[TaskTable]) -> list[str]:
    """The extras of quantgate that these tasks need."""
    return ["lm-eval"] if any(_class_of(_with_name(t)) is LmEvalTask for t in tables) else []


def _class_of(table: TaskTable) -> type[Task]:
    if str(table.get("task")).startswith(PREFIX):
        return LmEvalTask
    return BUILT_IN.get(str(table.get("task") or table.get("name")), OwnTask)


def _spec_of(table: TaskTable) -> TaskSpec:
    """Convert a table, without the keys of other tasks: it may hold those as zero or empty."""
    spec_type = _class_of(table).spec_type
    return convert({k: v for k, v in table.items() if k in spec_type.__struct_fields__}, spec_type)


def _parse(table: TaskTable, number: int, path: Path) -> TaskSpec:
    for key in table:
        if key not in _ALL_KEYS:
            hint = nearest(key, _class_of(table).spec_type.__struct_fields__)
            raise InputError(f"{path}: unknown key {key!r} in tasks #{number}. {hint}")
    try:
        return _spec_of(table)
    except InputError as error:
        raise InputError(f"{path}: tasks #{number}, {error}") from None


def _check_not_a_typo(table: TaskTable) -> None:
    """A table that names no built-in task must define a task of its own."""
    if kind := table.get("task"):
        raise InputError(
            f"{kind!r} is not a built-in task. {nearest(kind, BUILT_IN)} "
            f"One of lm-eval's is {PREFIX}NAME."
        )
    has_template = table.get("template") or table.get("template_file")
    if not (table.get("data") and table.get("scorer") and has_template):
        raise InputError(
            f"it is not built in. {nearest(table['name'], BUILT_IN)} A task of your own needs "
            "`data`, `template` and `scorer` under [[tasks]] in the matrix file."
        )
