"""The path of a check: load its baseline, measure, compare, decide, put it in words, and store."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from msgspec import structs

from quantgate.accuracy.check import CompareScores, RecordScores
from quantgate.accuracy.pooled import with_pooled_check
from quantgate.checkpoints.fetch import weight_files
from quantgate.checkpoints.hub import forget_commits
from quantgate.config.matrix import Matrix
from quantgate.config.selection import parse_shard, shard_of
from quantgate.config.settings import RunOptions
from quantgate.config.variant import Variant
from quantgate.core.results import Check, CheckSpec, Kind, Problem
from quantgate.core.rule import decide
from quantgate.drift.chat.check import ChatDrift
from quantgate.drift.check import ReferenceDrift, read_reference
from quantgate.drift.probe import HarmlessLoad, with_harmless_changes
from quantgate.drift.production.check import ProductionDrift
from quantgate.drift.variant_check import VariantDrift
from quantgate.engines.engine import Engine
from quantgate.errors import InputError, QuantgateError
from quantgate.files import digest
from quantgate.progress import Progress, silent
from quantgate.report.accepted import read_summary, summary_changes
from quantgate.report.commands import Command
from quantgate.report.wording import worded
from quantgate.runner.build import Build
from quantgate.runner.suspects import diagnosed
from quantgate.runner.workloads import Workloads
from quantgate.speed.check import SpeedSteps
from quantgate.speed.measure import RequestsFailed, Timer, run_rounds
from quantgate.steps import Context, Steps
from quantgate.store.results import Shard
from quantgate.store.shards import shared_run_id
from quantgate.store.snapshots import SnapshotFile, Store

# Makes an engine from a variant, a folder for its log and a progress callback.
EngineFactory = Callable[[Variant, Path, Progress], Engine]


class _Pending(NamedTuple):
    """A snapshot that is stored once its build has finished, and the check that it is from."""

    file: SnapshotFile
    # None if the file would not change.
    text: Iterable[str] | None
    check: Check


class Runner(AbstractContextManager["Runner"]):
    """Makes the checks of a matrix: `load` a variant, `run` each of its checks, and `finish` it.

    Constructing it raises `InputError` for whatever can be refused before a model is loaded.
    """

    def __init__(
        self,
        matrix: Matrix,
        store: Store,
        progress: Progress = silent,
        options: RunOptions | None = None,
        engine_factory: EngineFactory = Engine,
    ) -> None:
        self.store, self.options = store, options or RunOptions()
        self.workloads = Workloads(matrix, self.options, progress)
        self.matrix = self.workloads.matrix
        self._progress, self._engine_factory = progress, engine_factory
        variants = [*matrix.variants, *(variant.id for variant in matrix.standby)]
        self._command = Command(self.options.command, variants)
        # By variant and workload.
        self._timings: dict[tuple[str, str], Check] = {}
        self._pending: dict[tuple[str, str, str], _Pending] = {}

    def run(
        self, spec: CheckSpec, build: Build, update: bool = False, timer: Timer = run_rounds
    ) -> Check:
        """Make one check. An error becomes its verdict. On an update, `finish` stores it.

        An update does not accept a timing, which `accept_speed` does, but it begins the history of
        a build that is new.
        """
        check, baseline = Check.begin(spec), None
        try:
            with closing(self._steps(spec, build, update, timer)) as steps:
                update = steps.context.update
                baseline = steps.load()
                measurement = steps.measure(baseline)
                while True:
                    gates, problem = steps.compare(measurement, baseline)
                    problem = problem or self._idle_template_variable(build.engine)
                    check = Check.begin(spec).judged(map(decide, gates), problem)
                    check = steps.describe(check, measurement, baseline)
                    check = self._with_engine(check, build.engine)
                    more = steps.measure_more(check, measurement, baseline)
                    if more is None:
                        break
                    measurement = more
            if update and self._is_red(check):
                check = structs.replace(check, update="refused", updated="")
            elif update:
                text = steps.snapshot(measurement, baseline)
                self._pending[spec.key] = _Pending(steps.context.file, text, check)
                check = structs.replace(check, update="pending")
        except QuantgateError as error:
            check = _stopped_by(check, error)
        setups = build.recorded_setups(self.store, spec.workload)
        check = diagnosed(check, build.engine, baseline.provenance if baseline else {}, setups)
        return self.worded(check)

    def finish(
        self, variant: Variant, checks: Sequence[Check], excused: Collection[str] = ()
    ) -> list[Check]:
        """Pool a build's tasks, and then store its snapshots unless one of its checks is red.

        Returns the final results. `excused` has the ids of checks that are expected to fail.
        """
        thresholds, tasks = self.workloads.thresholds(variant), self.workloads.tasks.count
        checks = with_pooled_check(checks, excused, tasks, thresholds)
        is_red = any(self._is_red(check) and check.id not in excused for check in checks)
        finished = [self._stored(check, is_red) for check in checks]
        self._pending.clear()
        for check in finished:
            if check.kind != "speed":
                self.store.withheld[variant.id, check.workload] = check.update == "refused"
        return [*map(self.worded, finished)]

    def run_build(
        self,
        variant: Variant,
        specs: Sequence[CheckSpec],
        update: bool = False,
        on_progress: Callable[[Sequence[Check]], None] = lambda _: None,
    ) -> list[Check]:
        """Load a variant, make these checks and finish it. `on_progress` gets those made so far."""
        to_record = [spec.workload for spec in specs if update and spec.kind == "drift"]
        checks = []
        with self.load(variant, to_record) as build:
            for spec in specs:
                checks.append(self.run(spec, build, update))
                on_progress(checks)
        return self.finish(variant, checks)

    def observe(self, spec: CheckSpec, build: Build) -> Check:
        """Measure with no verdict, for a caller that judges the metrics. Errors are raised."""
        if spec.key in self._pending:  # Its baseline may not be stored yet.
            found = self._pending[spec.key].check
            check = structs.replace(Check.begin(spec), metrics=found.metrics, payload=found.payload)
        else:
            check = self._steps(spec, build, False, run_rounds).observe(Check.begin(spec))
        return self._with_engine(check, build.engine)

    def worded(self, check: Check) -> Check:
        """`check`, with its reason, its notes and the commands to run next."""
        return worded(check, self._command)

    def plan(self, variant: Variant, kinds: Iterable[Kind]) -> list[CheckSpec]:
        """The checks of these kinds that a variant has."""
        return [
            CheckSpec.of(kind, variant, name)
            for kind in kinds
            for name in self.workloads.names(kind, variant)
        ]

    def shard(self, update: bool, selected: object = None) -> tuple[Shard | None, list[str]]:
        """The shard that the options name, if any, and the ids of the variants to run.

        On an update, the references that have to be recorded join `matrix`. `selected` is whatever
        else narrows the checks, and so must be the same in every shard.
        """
        options, standby = self.options, self.matrix.standby
        if self.matrix.idle_limits:
            raise InputError(" ".join(self.matrix.idle_limits))
        if (options.accept_files or options.accept_regression) and not update:
            name = "accept-files" if options.accept_files else "accept-regression"
            raise InputError(f"{name} is a part of recording: add --snapshot-update")
        if options.quick and update:
            raise InputError("a quick run measures too little to be recorded: leave out --quick")
        if update and not options.shard:
            # Shards must all arrive at the same variants, whichever has recorded by then.
            standby = [v for v in standby if self.workloads.needs_recording(v, self.store)]
        if update:
            self.matrix = self.matrix.joined_by(standby)
        everything = list(self.matrix.variants)
        if not options.shard:
            return None, everything
        index, count = parse_shard(options.shard)
        work = [everything, *map(self.workloads.names, get_args(Kind))]
        mine = shard_of([*self.matrix.variants.values()], index, count, update)
        same = digest([work, update, selected])
        return Shard(index, count, same, everything, shared_run_id()), mine

    @contextmanager
    def load(self, variant: Variant, to_record: Sequence[str] = ()) -> Iterator[Build]:
        """Start a variant's engine. `to_record` names the drift workloads that will be updated."""
        harmless = self._measure_harmless_change(variant, to_record)
        with self._start(variant, self.store.out / "logs") as engine:
            yield Build(engine, self.workloads, self._start, self._progress, harmless)

    def context(self, build: Build, workload: str, update: bool = False) -> Context:
        """What the steps of a check on this workload work with."""
        reference = self.matrix.all_variants.get(build.variant.reference_id)
        thresholds, options = build.thresholds, self.options
        return Context(build.engine, workload, self.store, thresholds, update, options, reference)

    def close(self) -> None:
        self.workloads.close()
        forget_commits()

    def __exit__(self, *error: object) -> None:
        self.close()

    def _steps(self, spec: CheckSpec, build: Build, update: bool, timer: Timer) -> Steps[Any, Any]:
        # This asks the engine first, so that a variant that cannot run here is always a skip.
        context, name = self.context(build, spec.workload, update), spec.workload
        if spec.kind == "drift" and self.workloads.is_production(name):
            return ProductionDrift(
                context, self.workloads.traffic(name, build.engine), build.reload
            )
        if spec.kind == "drift" and build.engine.takes_messages:
            return ChatDrift(context, build.drift_probe(name))
        if spec.kind == "drift":
            drift = ReferenceDrift if spec.is_reference else VariantDrift
            return drift(context, build.drift_probe(name))
        if spec.kind == "accuracy":
            accuracy = RecordScores if update and spec.is_reference else CompareScores
            return accuracy(context, build.accuracy_probe(name))
        own_reference = replace(build.variant, reference_engine=None).reference_id
        reference = self._timings.get((own_reference, name))
        context = replace(context, update=self.options.accept_speed)
        starts_over = self.options.accept_regression
        may_begin = update and (starts_over or not self.store.was_recorded(build.variant))
        return SpeedSteps(context, self.matrix, timer, build.reload, reference, may_begin)

    def _idle_template_variable(self, engine: Engine) -> Problem | None:
        """The problem if the matrix sets a variable for this model alone, to no effect."""
        variant, matrix = engine.variant, self.matrix
        given = {*variant.chat_template_kwargs}
        # A workload's variables may be meant for another model of the matrix.
        if len({one.model for one in matrix.all_variants.values()}) == 1:
            tasks = (task.spec for task in self.workloads.tasks.selected.values())
            tables = (*matrix.drift.values(), *matrix.throughput.values(), *tasks)
            given.update(name for table in tables for name in table.chat_template_kwargs)
        if not (idle := sorted(given & engine.tokenizer.template.unused_kwargs)):
            return None
        message = (
            f"the chat template of {variant.model_name} has no variable {' or '.join(idle)}, so "
            "that part of `chat_template_kwargs` changes nothing: correct it, or remove it"
        )
        return Problem("input", message)

    def _is_red(self, check: Check) -> bool:
        return check.verdict in self.options.failing_verdicts

    def _with_engine(self, check: Check, engine: Engine) -> Check:
        info = engine.info
        if check.kind == "speed":
            self._timings[check.variant, check.workload] = check
        sizes = {"weight_bytes": info.weight_bytes, "bits_per_weight": info.bits_per_weight}
        if self.options.is_standalone and engine.weights and info.kernels == "expanded":
            # A check is about the checkpoint, and not about this engine's way of loading it.
            sizes["weight_bytes"] = sum(f.stat().st_size for f in weight_files(engine.weights))
        return structs.replace(
            check,
            ran=info,
            provenance=engine.provenance,
            metrics=check.metrics | sizes,
            unused_template_kwargs=sorted(engine.tokenizer.template.unused_kwargs),
        )

    def _stored(self, check: Check, is_build_red: bool) -> Check:
        if check.update != "pending":
            return check
        if is_build_red or self._is_red(check):
            # A timing that was to be accepted has not been compared with the history.
            timing = check.timing and structs.replace(check.timing, left_out=True)
            return structs.replace(check, update="refused", updated="", timing=timing)
        # Two tests of one workload share a snapshot.
        pending = self._pending.pop(check.key, None)
        try:
            if pending and pending.text:
                check = structs.replace(check, updated=self._write(pending.file, pending.text))
        except QuantgateError as error:
            return structs.replace(_stopped_by(check, error), update="refused")
        # The results file is what joins the history, so accepting a timing only marks it.
        timing = check.timing and structs.replace(check.timing, accepted=True)
        return structs.replace(check, update="stored", timing=timing)

    def _write(self, file: SnapshotFile, text: Iterable[str]) -> str:
        """Store a snapshot, and say how it differs from any that it replaces."""
        before = file.read_before_update(read_summary)
        is_new = not (file.is_lost or file.own.exists())
        self.store.write_snapshot(file, text)
        if before is None:
            return "" if is_new else "recorded afresh, in place of a lost or damaged snapshot"
        return summary_changes(before, read_summary(file.own))

    def _measure_harmless_change(
        self, variant: Variant, workloads: Sequence[str]
    ) -> dict[str, HarmlessLoad]:
        """Measure noise on other kernels, first, as two loads may not fit on the device."""
        workloads = [name for name in workloads if not self.workloads.is_production(name)]
        changed = with_harmless_changes(variant) if workloads and not variant.is_reference else None
        if changed is None:
            return {}
        change, changed_variant = changed
        found = {}
        with self._start(changed_variant, self.store.out / "logs" / "noise") as engine:
            build = Build(engine, self.workloads, self._start, self._progress)
            for name in workloads:
                try:
                    context, probe = self.context(build, name), build.drift_probe(name)
                    found[name] = probe.as_harmless_load(change, read_reference(context, probe))
                except QuantgateError as error:
                    found[name] = HarmlessLoad(error=error.headline)
        return found

    @contextmanager
    def _start(self, variant: Variant, logs: Path) -> Iterator[Engine]:
        engine = self._engine_factory(variant, logs, self._progress)
        try:
            with engine:
                yield engine
        finally:
            self.store.publish(engine.log)


def _stopped_by(check: Check, error: QuantgateError) -> Check:
    if isinstance(error, RequestsFailed):
        check = structs.replace(check, metrics=check.metrics | {"errors": error.count})
    return check.stopped_by(Problem.of(error))
