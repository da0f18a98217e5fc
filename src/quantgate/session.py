"""`Session` runs the checks of a matrix. pytest, the commands and `quantgate.run` all call it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, get_args

from quantgate.accuracy.check import CompareScores, RecordScores
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.config.matrix import Matrix
from quantgate.config.quantizations import default_kl
from quantgate.config.selection import parse_shard, shard_of
from quantgate.config.throughput import SPEED
from quantgate.config.variant import Variant
from quantgate.data.prompts import PromptSample, sample_prompts
from quantgate.drift.check import ReferenceDrift, VariantDrift, with_harmless_changes
from quantgate.drift.measure import Measurement
from quantgate.drift.presets import build_workload, count_groups, plain_workload
from quantgate.drift.snapshot import Reference, read_setup, under_another_label
from quantgate.drift.trace import Traced
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.registry import check_engines, engine_spec
from quantgate.errors import EngineError, InputError, QuantgateError
from quantgate.files import digest
from quantgate.progress import Progress, silent, ticking
from quantgate.speed.check import SpeedSteps
from quantgate.speed.measure import RequestsFailed, Timer, run_rounds
from quantgate.speed.requests import check_files
from quantgate.store.results import Shard
from quantgate.store.snapshots import ReferenceUnusable, Setup, Store
from quantgate.verdicts.check import ACCEPTABLE, RED, Check, GateResult, Kind
from quantgate.verdicts.steps import Context, Steps
from quantgate.verdicts.suspects import name_suspects, note_changed_tensors
from quantgate.verdicts.thresholds import Thresholds, count_tests, share_false_alarms

# Makes an engine from a variant, a folder for its log and a progress callback.
EngineFactory = Callable[[Variant, Path, Progress], Engine]


class Session:
    """A matrix, a store and engines in; checks out.

    Constructing it raises `InputError` for whatever can be refused before a model is loaded.
    `options` are the run's. It reads those that are not a part of the matrix, such as `quick`.
    """

    def __init__(
        self,
        matrix: Matrix,
        store: Store,
        progress: Progress = silent,
        options: Mapping[str, Any] | None = None,
        engine_factory: EngineFactory = Engine,
    ) -> None:
        check_engines(matrix)
        self.matrix, self.store = matrix, store
        self._progress, self._options, self._engine_factory = (
            progress,
            options or {},
            engine_factory,
        )
        self._tasks = matrix_tasks(matrix)
        tests = count_tests(matrix, sum(map(count_groups, matrix.all_drift)), self._tasks.count)
        self._levels = share_false_alarms(tests, matrix.false_alarms)
        self._prompts: dict[str, PromptSample] = {}
        # Output tokens a second of each reference, by folder, build and workload.
        self._reference_speeds: dict[tuple[Path, str, str], float | None] = {}
        # The measurements of the variant that is loaded.
        self._cache: dict[Any, Any] = {}
        self._validate()

    def workloads(self, kind: Kind, variant: Variant | None = None) -> list[str]:
        """The names of one kind's workloads, or only of those that `variant` can run."""
        if kind == "speed":
            streams = variant is None or engine_spec(variant.engine).streams
            return [n for n, w in self.matrix.throughput.items() if streams or not w.is_served]
        return list(self.matrix.drift if kind == "drift" else self._tasks.selected)

    def shard(self, text: str | None, update: bool) -> tuple[Shard | None, list[str]]:
        """The shard that the option names as I/N, and the ids of the variants to run.

        On an update, the references that have to be recorded join `matrix`.
        """
        if self._options.get("accept_files") and not update:
            raise InputError("accept-files is a part of recording: add --snapshot-update")
        if self._options.get("quick") and update:
            raise InputError("a quick run sees too little to be recorded: leave out --quick")
        if update:
            # Every shard must arrive at the same variants, whichever has recorded by then.
            needed = [v for v in self.matrix.standby if text or self._needs_recording(v)]
            self.matrix = self.matrix.joined_by(needed)
        everything = list(self.matrix.variants)
        if not text:
            return None, everything
        index, count = parse_shard(text)
        work = [everything, *map(self.workloads, get_args(Kind))]
        mine = shard_of([*self.matrix.variants.values()], index, count, update)
        return Shard(index, count, digest([work, update]), everything), mine

    @contextmanager
    def load(self, variant: Variant, to_record: Sequence[str] = ()) -> Iterator[Engine]:
        """The engine for `variant`'s checks. `to_record` names the drift workloads to update."""
        try:
            if to_record and not variant.is_reference:
                self._measure_harmless_change(variant, to_record)
            with self._start(variant, self.store.out / "logs") as engine:
                yield engine
        finally:
            self._cache.clear()

    def run_check(
        self, check: Check, engine: Engine, update: bool = False, timer: Timer = run_rounds
    ) -> None:
        """Measure, judge and store one check, and fill in `check`. An error becomes its verdict."""
        steps = None
        try:
            steps = self._steps(check, engine, update, timer)
            steps.read_baseline()
            steps.measure()
            check.set_gates(self._decide(steps))
            steps.describe(check)
            self._describe_engine(check, steps)
            if update and check.verdict in ACCEPTABLE:
                steps.store()
            if update:
                check.details["update"] = "stored" if check.verdict in ACCEPTABLE else "refused"
        except QuantgateError as error:
            record_error(check, error)
        before = steps.baseline_provenance if steps else {}
        setups = self._setups(engine.variant, check.workload)
        with suppress(QuantgateError):  # The verdict stands without them.
            if check.verdict in RED:
                name_suspects(check, engine, before, setups)
            elif check.kind == "drift" and check.verdict in ACCEPTABLE and not update:
                note_changed_tensors(check, engine, before, setups)

    def measure(self, check: Check, engine: Engine) -> None:
        """Fill in the metrics of `check`, with no verdict. Errors are raised."""
        steps = self._steps(check, engine, False, run_rounds)
        steps.observe(check)
        self._describe_engine(check, steps)

    def measure_drift(self, engine: Engine, name: str) -> tuple[Workload, Measurement, Traced]:
        """What a drift check of `engine` measures. One that has run is not measured again."""
        drift = ReferenceDrift if engine.variant.is_reference else VariantDrift
        context, workload = self._context(engine, name, False), self._drift_workload(name, engine)
        steps = drift(context, workload, self._reloader(engine))
        steps.read_baseline()
        steps.measure()
        return steps.measured

    def thresholds(self, variant: Variant) -> Thresholds:
        return Thresholds.of(variant, self.matrix, self._levels)

    def close(self) -> None:
        for task in self._tasks.selected.values():
            task.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _steps(self, check: Check, engine: Engine, update: bool, timer: Timer) -> Steps:
        _ = engine.info  # First, so that a variant that cannot run here is always a skip.
        variant, name = engine.variant, check.workload
        context, reload = self._context(engine, name, update), self._reloader(engine)
        if check.kind == "drift":
            drift = ReferenceDrift if variant.is_reference else VariantDrift
            return drift(context, self._drift_workload(name, engine), reload)
        if check.kind == "accuracy":
            task = self._tasks.selected[name]
            with ticking(self._progress, f"loading {name}"):
                _ = task.items
            steps = RecordScores if update and variant.is_reference else CompareScores
            return steps(context, task, self._tasks.count)
        return SpeedSteps(
            context,
            self.matrix,
            timer,
            reload=reload,
            reference_speed=self._reference_speeds.get((variant.folder, variant.reference, name)),
        )

    def _context(self, engine: Engine, workload: str, update: bool) -> Context:
        thresholds, variant, found = (
            self.thresholds(engine.variant),
            engine.variant,
            engine.info.format,
        )
        # A GGUF type's own budget stands: its label names a mix of tensor types.
        is_by_label = variant.is_reference or variant.scheme.builder == "gguf"
        if found and thresholds.source("kl") == "default" and not is_by_label:
            thresholds = replace(thresholds, kl=default_kl(found))
        accepts_files = bool(self._options.get("accept_files"))
        return Context(engine, workload, self.store, thresholds, update, self._cache, accepts_files)

    def _setups(self, variant: Variant, first: str) -> Iterator[Setup]:
        """What each of the variant's drift snapshots was recorded on."""
        for name in sorted(self.matrix.drift, key=lambda name: name != first):
            own = self.store.snapshot(variant, name, variant.build).existing
            if path := own or under_another_label(self.store, variant, name):
                with suppress(InputError):
                    yield read_setup(path, variant.is_reference)

    def _needs_recording(self, reference: Variant) -> bool:
        """Whether a snapshot of `reference` is missing, or is of other prompts than this run's."""
        names = [*self.matrix.drift, *self._tasks.selected]
        files = {name: self.store.snapshot(reference, name, reference.build) for name in names}
        if not all(file.existing for file in files.values()):
            return True
        try:
            tokenizer = load_tokenizer(reference, self._progress)
            for name, table in self.matrix.drift.items():
                # A preset's lengths follow the engine, which is not loaded yet.
                if not table.preset:
                    now = plain_workload(table, self._drift_prompts(name)).fingerprint(tokenizer)
                    if files[name].read_reference(Reference.read)[1].fingerprint != now:
                        return True
        except InputError:
            return True
        return False

    def _reloader(self, engine: Engine) -> Callable[[Variant], AbstractContextManager[Engine]]:
        """Starts further engines for one of `engine`'s checks."""
        return lambda other: self._start(other, engine.log.parent / "again" / engine.variant.id)

    def _measure_harmless_change(self, variant: Variant, workloads: Sequence[str]) -> None:
        """Done before the variant's own load, as the two may not fit on the device together."""
        if not (found := with_harmless_changes(variant)):
            return
        change, changed = found
        with self._start(changed, self.store.out / "logs" / "noise") as engine:
            for name in workloads:
                try:
                    context, workload = (
                        self._context(engine, name, True),
                        self._drift_workload(name, engine),
                    )
                    steps = VariantDrift(context, workload, self._reloader(engine))
                    steps.measure_harmless_change(change)
                except QuantgateError as error:
                    # The check goes on, with the noise that its own load shows.
                    self._cache[name, "calibration error"] = str(error).partition("\n")[0]

    def _decide(self, steps: Steps) -> list[GateResult]:
        """Judge, and measure more for as long as that could settle a gate."""
        gates = steps.judge()
        try:
            while steps.measure_more(gates):
                gates = steps.judge()
        except QuantgateError as error:
            # This must not hide a failure, and is no reason to skip a check that has begun.
            gates.append(GateResult.of_error(EngineError(str(error))))
        finally:
            steps.close()
        return gates

    def _describe_engine(self, check: Check, steps: Steps) -> None:
        engine, variant = steps.engine, steps.variant
        check.ran, check.provenance = engine.info, engine.provenance
        check.metrics["weight_bytes"] = engine.info.weight_bytes
        check.metrics["bits_per_weight"] = engine.info.bits_per_weight
        if unused := engine.tokenizer.template.unused_kwargs:
            check.details["unused_template_kwargs"] = sorted(unused)
        if isinstance(steps, SpeedSteps):
            key = (variant.folder, variant.build, check.workload)
            self._reference_speeds[key] = check.metrics[SPEED]
            if self._options.get("show_outputs"):
                check.details["outputs"] = steps.outputs()

    @contextmanager
    def _start(self, variant: Variant, logs: Path) -> Iterator[Engine]:
        engine = self._engine_factory(variant, logs, self._progress)
        try:
            with engine:
                yield engine
        finally:
            self.store.publish(engine.log)

    def _drift_workload(self, name: str, engine: Engine) -> Workload:
        workload = build_workload(self.matrix.drift[name], self._drift_prompts(name), engine)
        return replace(workload, is_quick=bool(self._options.get("quick")))

    def _drift_prompts(self, workload: str) -> PromptSample:
        if workload not in self._prompts:
            table, task = self.matrix.drift[workload], self._tasks.for_drift.get(workload)
            choice = table.prompt_count, table.random_seed
            self._prompts[workload] = (
                PromptSample.of(task.prompts(self._progress), *choice)
                if task
                else sample_prompts(table.prompts, *choice)
            )
        return self._prompts[workload]

    def _validate(self) -> None:
        """Reads the local files. Data sets on the Hub are left until they are needed."""
        for name in self.matrix.drift.keys() - self._tasks.for_drift.keys():
            self._drift_prompts(name)
        for workload in self.matrix.throughput.values():
            check_files(workload)
        for task in self._tasks.selected.values():
            task.check_gateable()
            if task.has_local_data:
                _ = task.items
        for variant in self.matrix.variants.values():
            self._validate_limits(variant)

    def _validate_limits(self, variant: Variant) -> None:
        try:
            limits = self.thresholds(variant)
        except InputError as error:
            raise InputError(f"{self.matrix.path}: {error}") from None
        for option in ("concurrency", "request_rate"):
            if self._options.get(option) and not engine_spec(variant.engine).streams:
                raise InputError(f"{option} is for servers, and {variant.engine} does not stream")
        workloads = [self.matrix.throughput[name] for name in self.workloads("speed", variant)]
        is_limited = variant.speed_against or limits.min_speedup or limits.peak_memory_gib
        if is_limited and not workloads:
            raise InputError(
                f"{variant.id} has a limit on speed or memory, but no throughput workload runs on "
                "it. Add one with neither `concurrency` nor `request_rate`."
            )
        if limits.min_speedup and all(workload.rate for workload in workloads):
            raise InputError(
                f"{variant.id} has a `min_speedup`, but at a fixed `request_rate` every build has "
                "the same throughput. Add a throughput workload without one."
            )


def record_error(check: Check, error: QuantgateError) -> None:
    """Make `error` the check's verdict, beside any gate that has already failed."""
    check.set_gates([*(g for g in check.gates if g.verdict == "fail"), GateResult.of_error(error)])
    check.details["remedy"] = "record_reference" if isinstance(error, ReferenceUnusable) else None
    check.details["is_engine_error"] = isinstance(error, EngineError)
    if isinstance(error, RequestsFailed):
        check.metrics["errors"] = error.count
