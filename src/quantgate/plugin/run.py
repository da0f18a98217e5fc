"""What the tests of one pytest process share."""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.matrix.variant import Variant
from quantgate.measure.accuracy import AccuracyProbe
from quantgate.measure.drift import DriftProbe
from quantgate.plugin.places import out_folder, project_folder
from quantgate.plugin.status import StatusLine
from quantgate.progress import ticking
from quantgate.settings import matrix_from
from quantgate.tasks.base import Item, Task
from quantgate.tasks.registry import make_task
from quantgate.workloads.prompts import Prompt, read_prompts
from quantgate.workloads.sources import is_file

_KEY = pytest.StashKey["Run"]()


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.matrix = matrix = matrix_from(
            config.option, config.invocation_params.dir, project_folder(config)
        )
        self.status = StatusLine(config)
        # Output tokens a second of each reference, by engine, model, build and workload.
        self.reference_speeds: dict[tuple[str, str, str, str], float] = {}
        self._tasks = {name: make_task(spec) for name, spec in matrix.tasks.items()}
        for task in self._tasks.values():
            config.add_cleanup(task.close)
        # Probes belong to the engine that is loaded. Its tests share them, to save passes.
        self._drift_probes: dict[str, DriftProbe] = {}
        self._accuracy_probes: dict[str, AccuracyProbe] = {}
        self._prompts: dict[str, list[Prompt]] = {}
        self._read_files()

    @contextmanager
    def load(self, variant: Variant) -> Iterator[Engine]:
        self._drift_probes.clear()
        self._accuracy_probes.clear()
        with Engine(variant, out_folder(self.config) / "logs", self.status) as engine:
            yield engine

    def prompts(self, workload: str) -> list[Prompt]:
        if workload not in self._prompts:
            if spec := self.matrix.drift_tasks.get(workload):
                found = [item.prompt for item in self._items(make_task(spec)) if item.prompt]
            else:
                found = read_prompts(self.matrix.drift[workload].prompts)
            self._prompts[workload] = found
        return self._prompts[workload]

    def drift_probe(self, engine: Engine, name: str) -> DriftProbe:
        if name not in self._drift_probes:
            workload = self.matrix.drift[name]
            prompts = self.prompts(name)[: workload.max_prompts]
            self._drift_probes[name] = DriftProbe(engine, prompts, workload.tokens)
        return self._drift_probes[name]

    def accuracy_probe(self, engine: Engine, name: str) -> AccuracyProbe:
        if name not in self._accuracy_probes:
            self._items(self._tasks[name])
            self._accuracy_probes[name] = AccuracyProbe(engine, self._tasks[name])
        return self._accuracy_probes[name]

    def _items(self, task: Task) -> list[Item]:
        with ticking(self.status, f"loading {task.spec.name}"):
            return task.items

    def _read_files(self) -> None:
        """A bad file stops the run before any model is loaded. The Hub is left for later."""
        for name in self.matrix.drift.keys() - self.matrix.drift_tasks.keys():
            self.prompts(name)
        for workload in self.matrix.throughput.values():
            if workload.prompts:
                read_prompts(workload.prompts)
        for task in self._tasks.values():
            if task.spec.kind == "greedy":
                raise InputError("greedy has no score to gate: use it with `quantgate generate`")
            if is_file(task.spec.data or ""):
                _ = task.items


def current_run(config: pytest.Config) -> Run:
    if _KEY not in config.stash:
        config.stash[_KEY] = Run(config)
    return config.stash[_KEY]
