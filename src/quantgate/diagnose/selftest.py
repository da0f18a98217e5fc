"""One variant on the bench: its snapshots recorded in a scratch folder, then each trial judged."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantgate.accuracy.check import AccuracyCheck
from quantgate.accuracy.measure import AccuracyProbe
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.checkpoints.fetch import fetch_weights
from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.data.prompts import read_prompts
from quantgate.diagnose.plant import CannotPlant, ModelCopy
from quantgate.diagnose.trials import Trial
from quantgate.drift.check import DriftCheck, DriftOutcome
from quantgate.drift.measure import DriftProbe
from quantgate.drift.metrics import PromptDrift, drift_metrics
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, QuantgateError, Unsupported
from quantgate.files import write_atomic
from quantgate.progress import Progress
from quantgate.speed.check import Metrics, SpeedCheck
from quantgate.speed.measure import ThroughputProbe
from quantgate.store.snapshots import Outcome, ReferenceUnusable, Slot
from quantgate.verdicts.gate import Judgement, combine
from quantgate.verdicts.thresholds import count_tests, levels


@dataclass
class Finding:
    trial: Trial
    # "caught" or "missed" for a fault; "quiet" or "false alarm"; else "not applicable" or "error".
    outcome: str
    judgement: Judgement
    # Of the first drift workload.
    figures: Metrics = field(default_factory=dict)
    prompts: Sequence[PromptDrift] = ()


class Bench:
    def __init__(
        self, matrix: Matrix, variant: Variant, scratch: Path, logs: Path, progress: Progress
    ) -> None:
        self._matrix, self._variant = matrix, variant
        self._scratch, self._logs, self._progress = scratch, logs, progress
        self._snapshots = scratch / "snapshots"
        self._tasks = matrix_tasks(matrix)
        for task in self._tasks.selected.values():
            task.check_gateable()
        self._levels = levels(count_tests(matrix, self._tasks.count), matrix.false_alarms)
        self._tokenizer, self._weights = Path(), Path()
        self.baseline: Sequence[PromptDrift] = ()

    def record(self) -> None:
        """The reference, unless an earlier bench has recorded it here, and then the variant."""
        variant = self._variant
        marker = self._snapshots / variant.folder / variant.reference
        if not variant.is_reference and not marker.exists():
            self._record(self._matrix.reference_of(variant))
            write_atomic(marker, "")
        self._record(variant)

    def run(self, trial: Trial) -> Finding:
        finding = Finding(trial, "error", Judgement("invalid", ""))
        try:
            with self._changed(trial) as variant:
                if trial.timed:
                    finding.judgement = self._time(trial)
                else:
                    with trial.engine(variant, self._logs / trial.name, self._progress) as engine:
                        self._judge(engine, finding)
        except Unsupported as error:
            return Finding(trial, "not applicable", Judgement("skipped", str(error)))
        except ReferenceUnusable as error:
            finding.judgement = Judgement(
                "invalid", f"not comparable{str(error).partition('.json')[2]}"
            )
        except QuantgateError as error:
            # A trial that broke proves nothing about the gates.
            return Finding(trial, "error", Judgement("invalid", str(error).partition("\n")[0]))
        flagged = finding.judgement.verdict in ("fail", "invalid")
        words = ("quiet", "false alarm") if trial.harmless else ("missed", "caught")
        finding.outcome = words[flagged]
        return finding

    def _record(self, variant: Variant) -> None:
        with Engine(variant, self._logs, self._progress) as engine:
            self._tokenizer, self._weights = engine.tokenizer.folder, engine.weights or Path()
            for number, (slot, outcome) in enumerate(self._checks(engine, update=True)):
                if not outcome.write:
                    raise EngineError(f"{variant.id}, unchanged: {outcome.judgement.reason}")
                write_atomic(slot.own, outcome.snapshot)
                if number == 0 and isinstance(outcome, DriftOutcome):
                    self.baseline = outcome.prompts

    def _judge(self, engine: Engine, finding: Finding) -> None:
        outcomes = [outcome for _, outcome in self._checks(engine, update=False)]
        if not outcomes:
            raise Unsupported("the matrix has no drift workload and no task")
        finding.judgement = combine(outcome.judgement for outcome in outcomes)
        if isinstance(first := outcomes[0], DriftOutcome):
            finding.prompts, finding.figures = first.prompts, drift_metrics(first.prompts)
            finding.figures["accepted_kl"] = first.accepted.kl if first.accepted else None
            finding.figures["own_logprob_shift"] = first.own_shift

    def _checks(self, engine: Engine, update: bool) -> Iterator[tuple[Slot, Outcome]]:
        matrix, root = self._matrix, self._snapshots
        for name, workload in matrix.drift.items():
            source = self._tasks.for_drift.get(name)
            prompts = source.prompts(self._progress) if source else read_prompts(workload.prompts)
            probe = DriftProbe(engine, prompts[: workload.max_prompts], workload.tokens)
            drift = DriftCheck(probe, root, name, matrix.regression, self._levels["drift"])
            yield drift.slot, drift.run(update)
        for task in self._tasks.selected.values():
            with closing(task):
                scores = AccuracyProbe(engine, task)
                accuracy = AccuracyCheck(scores, root, matrix.accuracy, self._levels["accuracy"])
                yield accuracy.slot, accuracy.run(update)

    def _time(self, trial: Trial) -> Judgement:
        kind = engine_spec(self._variant.engine)
        workloads = [w for w in self._matrix.throughput.values() if kind.streams or not w.streams]
        if not workloads:
            raise Unsupported("the matrix has no throughput workload for this engine")
        if not trial.harmless and kind.weights is None:
            raise Unsupported("quantgate cannot slow down a server that it did not start")
        changed = replace(self._variant, name=trial.name)

        def fresh_run(variant: Variant) -> Metrics:
            load = trial.engine if variant is changed else Engine
            with load(variant, self._logs / trial.name, self._progress) as engine:
                return ThroughputProbe(engine, workloads[0]).measure()

        level = self._levels["speed"]
        return SpeedCheck(changed, workloads[0], self._matrix.speed, level, fresh_run, []).against(
            self._variant
        )

    @contextmanager
    def _changed(self, trial: Trial) -> Iterator[Variant]:
        variant, folder = self._variant, self._scratch / "trial"
        if trial.changes_args:
            change = engine_spec(variant.engine).harmless_changes.get(trial.name)
            if change is None:
                raise Unsupported(f"{variant.engine} has no such setting")
            changes = change(variant.args)
            if "dtype" in changes and variant.scheme.dtype:
                raise Unsupported(f"that would no longer be {variant.quantization}")
            variant = replace(variant, args={**variant.args, **changes})
        try:
            if trial.edit_tokenizer:
                trial.edit_tokenizer(ModelCopy(self._tokenizer, folder / "tokenizer"))
                variant = replace(variant, tokenizer=str(folder / "tokenizer"))
            if trial.edit:
                with _cache_in(folder / "cache"):
                    yield self._planted(trial, folder)
            else:
                yield variant
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _planted(self, trial: Trial, folder: Path) -> Variant:
        """In the loaded checkpoint if its form allows; else in the model, which is built again."""
        assert trial.edit
        variant = self._variant
        if engine_spec(variant.engine).weights is None:
            raise CannotPlant("a server's weights are out of reach")
        try:
            if not self._weights.is_dir():
                raise CannotPlant("a GGUF file cannot be edited")
            trial.edit(ModelCopy(self._weights, folder / "checkpoint"))
            return replace(variant, checkpoint=str(folder / "checkpoint"), checkpoint_revision=None)
        except CannotPlant:
            if variant.checkpoint or variant.tokenizer:
                raise
        source = fetch_weights(variant.model, variant.revision, self._progress)
        # Under a name that gives the same snapshot folder.
        copy = ModelCopy(source, folder / variant.folder.name)
        trial.edit(copy)
        return replace(variant, model=str(copy.folder), revision=None)


@contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    """Faulty builds must never reach the user's cache."""
    before = os.environ.get("QUANTGATE_CACHE")
    os.environ["QUANTGATE_CACHE"] = str(folder)
    try:
        yield
    finally:
        del os.environ["QUANTGATE_CACHE"]
        os.environ.update({"QUANTGATE_CACHE": before} if before else {})
