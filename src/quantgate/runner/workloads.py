"""The work that a matrix asks for: its prompts, tasks and thresholds, checked before any load."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import filterfalse

from quantgate.accuracy.scores import REFERENCE, TaskScores
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.config.matrix import Matrix
from quantgate.config.schema import DriftWorkload
from quantgate.config.settings import RunOptions
from quantgate.config.variant import Variant
from quantgate.core.results import Kind
from quantgate.core.thresholds import Thresholds, count_tests, share_false_alarms
from quantgate.data.prompts import PromptSample, sample_prompts
from quantgate.drift.production.traffic import TrafficPlan
from quantgate.drift.reference import Reference
from quantgate.drift.workload import Workload, build_workload, count_groups, plain_workload
from quantgate.engines.engine import Engine
from quantgate.engines.registry import check_engines, engine_spec
from quantgate.errors import InputError, located
from quantgate.files import digest
from quantgate.progress import Progress
from quantgate.runner.images import ImagePlan
from quantgate.speed.requests import check_files
from quantgate.store.snapshots import Store


class Workloads:
    """The work of a matrix. Constructing it raises `InputError` for all that needs no model."""

    def __init__(self, matrix: Matrix, options: RunOptions, progress: Progress) -> None:
        check_engines(matrix)
        self._images = ImagePlan()
        matrix = self._images.added_to(matrix)
        self.matrix, self._options, self._progress = matrix, options, progress
        self.tasks = matrix_tasks(matrix)
        tests = count_tests(matrix, sum(map(count_groups, matrix.all_drift)), self.tasks.count)
        self._levels = share_false_alarms(tests, matrix.false_alarms)
        self._prompts: dict[str, PromptSample] = {}
        self._read_local_files()
        self._check_limits(matrix.variants.values())

    def names(self, kind: Kind, variant: Variant | None = None) -> list[str]:
        """The names of one kind's workloads, or only of those that `variant` can run."""
        if kind == "accuracy":
            return list(self.tasks.selected)
        if kind == "drift":
            return [name for name, table in self.matrix.drift.items() if self._runs(table, variant)]
        streams = variant is None or engine_spec(variant.engine).streams
        return [n for n, one in self.matrix.throughput.items() if streams or not one.is_served]

    def thresholds(self, variant: Variant) -> Thresholds:
        return Thresholds.of(self.matrix.limits, variant.budget, self._levels)

    def drift(self, name: str, engine: Engine) -> Workload:
        self._images.confirm(engine)
        workload = build_workload(self.matrix.drift[name], self._drift_prompts(name), engine)
        return replace(workload, is_quick=self._options.quick)

    def is_production(self, name: str) -> bool:
        return name in self.matrix.drift and self.matrix.drift[name].preset == "production"

    def traffic(self, name: str, engine: Engine) -> TrafficPlan:
        table = self.matrix.drift[name]
        questions = plain_workload(table, self._drift_prompts(name)).prompts
        return TrafficPlan.of(table, questions, engine.tokenizer, engine.info)

    def needs_recording(self, reference: Variant, store: Store) -> bool:
        """Whether a snapshot of `reference` is missing, or is of other prompts or graders."""
        try:
            for name, task in self.tasks.selected.items():
                file = store.snapshot(reference, name)
                _, scores = file.read_reference(partial(TaskScores.read, name=REFERENCE))
                if scores.fingerprint.scorer != task.scorer_identity:
                    return True
            for name in filterfalse(self.is_production, self.names("drift", reference)):
                table, file = self.matrix.drift[name], store.snapshot(reference, name)
                _, stored = file.read_reference(Reference.read)
                if table.preset:  # Its lengths follow the engine, which is not loaded yet.
                    continue
                workload = plain_workload(table, self._drift_prompts(name))
                tokenizer = load_tokenizer(reference, self._progress)
                if stored.fingerprint != workload.fingerprint(tokenizer):
                    return True
        except InputError:
            return True
        return False

    def identity(self, kind: Kind, name: str) -> str:
        """A hash of what a workload asks. A data set on the Hub goes by its name."""
        if kind == "drift":
            return digest([repr(self.matrix.drift[name]), repr(self._drift_prompts(name).prompts)])
        task = self.tasks.selected[name]
        items = task.items if task.has_local_data else []
        return digest([repr(task.spec), task.scorer_identity, [*map(repr, items)]])

    def close(self) -> None:
        for task in self.tasks.selected.values():
            task.close()

    def _runs(self, table: DriftWorkload, variant: Variant | None) -> bool:
        if table.preset == "production":
            return not self._options.quick
        return table.preset != "images" or variant is None or self._images.includes(variant)

    def _drift_prompts(self, name: str) -> PromptSample:
        if name not in self._prompts:
            table, task = self.matrix.drift[name], self.tasks.for_drift.get(name)
            # For production, `max_prompts` is how many requests are served at once.
            count = DriftWorkload().prompt_count if self.is_production(name) else table.prompt_count
            seed = table.random_seed
            if task:
                self._prompts[name] = PromptSample.of(task.prompts(self._progress), count, seed)
            else:
                self._prompts[name] = sample_prompts(table.prompts, count, seed)
        return self._prompts[name]

    def _read_local_files(self) -> None:
        """Read the local prompts and tasks. Data sets on the Hub are left until they are needed."""
        for name in self.matrix.drift.keys() - self.tasks.for_drift.keys():
            self._drift_prompts(name)
        for workload in self.matrix.throughput.values():
            check_files(workload)
        for task in self.tasks.selected.values():
            task.check_gateable()
            if task.has_local_data:
                _ = task.items

    def _check_limits(self, variants: Iterable[Variant]) -> None:
        for variant in variants:
            with located(self.matrix.path):
                budget = self.thresholds(variant).budget
            is_served = any(map(self.is_production, self.names("drift", variant)))
            if is_served and engine_spec(variant.engine).takes_messages:
                raise InputError(
                    f"{variant.id}: a chat server cannot score its own answers, as the preset "
                    '`production` needs. Use engine = "openai", or a matrix without that preset.'
                )
            option = self._options.serving_option
            if option and not engine_spec(variant.engine).streams:
                raise InputError(f"{option} is for servers, and {variant.engine} does not stream")
            timed = [self.matrix.throughput[name] for name in self.names("speed", variant)]
            is_limited = variant.speed_against or budget.min_speedup or budget.peak_memory_gib
            if is_limited and not timed:
                raise InputError(
                    f"{variant.id} has a limit on speed or memory, but no throughput workload runs "
                    "on it. Add one with neither `concurrency` nor `request_rate`."
                )
            if budget.min_speedup and all(workload.is_paced for workload in timed):
                raise InputError(
                    f"{variant.id} has a `min_speedup`, but at a fixed `request_rate` every build "
                    "has the same throughput. Add a throughput workload without one."
                )
