"""What the tests of one pytest process share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from quantgate.accuracy.measure import AccuracyProbe
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.config.selection import parse_shard, shard_of
from quantgate.config.settings import matrix_from
from quantgate.config.variant import Variant
from quantgate.data.prompts import Prompt, read_prompts
from quantgate.drift.measure import DriftProbe
from quantgate.engines.engine import Engine
from quantgate.files import digest
from quantgate.plugin.parallel.worker import Alone, Worker
from quantgate.plugin.places import out_folder, project_folder
from quantgate.plugin.status import StatusLine
from quantgate.progress import ticking
from quantgate.store.results import Shard
from quantgate.verdicts.thresholds import count_tests, levels, refuse_idle_limits

_KEY = pytest.StashKey["Run"]()


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.matrix = matrix = matrix_from(
            config.option, config.invocation_params.dir, project_folder(config)
        )
        self.tasks = matrix_tasks(matrix)
        self.levels = levels(count_tests(matrix, self.tasks.count), matrix.false_alarms)
        self.peers = Worker(config) if hasattr(config, "workerinput") else Alone(config)
        self.snapshots = self.peers.snapshots
        self.is_recording = bool(
            config.getoption("--snapshot-update", False)
            or config.getoption("--snapshot-update-new-only", False)
        )
        self.shard: Shard | None = None
        self.variant_ids = list(matrix.variants)
        if config.option.qg_shard:
            self._take_shard(*parse_shard(config.option.qg_shard))
        self.status = StatusLine(config)
        # Output tokens a second of each reference, by engine, model, build and workload.
        self.reference_speeds: dict[tuple[str, str, str, str], float] = {}
        self._tasks = self.tasks.selected
        for task in self._tasks.values():
            config.add_cleanup(task.close)
        # Probes belong to the engine that is loaded. Its tests share them, to save passes.
        self._drift_probes: dict[str, DriftProbe] = {}
        self._accuracy_probes: dict[str, AccuracyProbe] = {}
        self._prompts: dict[str, list[Prompt]] = {}
        self._read_files()
        refuse_idle_limits(matrix)

    @contextmanager
    def load(self, variant: Variant) -> Iterator[Engine]:
        self._drift_probes.clear()
        self._accuracy_probes.clear()
        with self.start(variant, out_folder(self.config) / "logs") as engine:
            yield engine

    @contextmanager
    def start(self, variant: Variant, logs: Path) -> Iterator[Engine]:
        with Engine(self.peers.placed(variant), logs, self.status) as engine:
            try:
                yield engine
            finally:
                self.peers.return_outputs([engine.log])

    def prompts(self, workload: str) -> list[Prompt]:
        if workload not in self._prompts:
            if task := self.tasks.for_drift.get(workload):
                self._prompts[workload] = task.prompts(self.status)
            else:
                self._prompts[workload] = read_prompts(self.matrix.drift[workload].prompts)
        return self._prompts[workload]

    def drift_probe(self, engine: Engine, name: str) -> DriftProbe:
        if name not in self._drift_probes:
            workload = self.matrix.drift[name]
            prompts = self.prompts(name)[: workload.max_prompts]
            self._drift_probes[name] = DriftProbe(engine, prompts, workload.tokens)
        return self._drift_probes[name]

    def accuracy_probe(self, engine: Engine, name: str) -> AccuracyProbe:
        if name not in self._accuracy_probes:
            with ticking(self.status, f"loading {name}"):
                _ = self._tasks[name].items
            self._accuracy_probes[name] = AccuracyProbe(engine, self._tasks[name])
        return self._accuracy_probes[name]

    def _take_shard(self, index: int, count: int) -> None:
        matrix, everything = self.matrix, self.variant_ids
        work = [everything, *map(list, (matrix.drift, matrix.throughput, self._tasks))]
        self.shard = Shard(index, count, digest([work, self.is_recording]), everything)
        self.variant_ids = shard_of([*matrix.variants.values()], index, count, self.is_recording)

    def _read_files(self) -> None:
        """A bad file stops the run before any model is loaded. The Hub is left for later."""
        if not isinstance(self.peers, Worker):
            _ = self.peers.history
        for name in self.matrix.drift.keys() - self.tasks.for_drift.keys():
            self.prompts(name)
        for workload in self.matrix.throughput.values():
            if workload.prompts:
                read_prompts(workload.prompts)
        for task in self._tasks.values():
            task.check_gateable()
            if task.has_local_data:
                _ = task.items


def current_run(config: pytest.Config) -> Run:
    if _KEY not in config.stash:
        config.stash[_KEY] = Run(config)
    return config.stash[_KEY]
