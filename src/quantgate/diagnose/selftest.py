"""The self-test of one variant: records its snapshots in a scratch folder, then runs trials."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

from msgspec import structs

from quantgate.checkpoints.fetch import fetch_weights
from quantgate.config.matrix import Matrix
from quantgate.config.schema import ThroughputWorkload
from quantgate.config.settings import RunOptions
from quantgate.config.variant import Budget, Variant
from quantgate.core.payloads import DriftPayload, Metrics, layer_of
from quantgate.core.results import Check, CheckSpec, Kind, Suspect
from quantgate.core.rule import RED, Verdict, worst
from quantgate.diagnose.plant import CannotPlant, ModelCopy
from quantgate.diagnose.trials import ScaledBlock, Trial
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, QuantgateError, Unsupported
from quantgate.files import write_atomic
from quantgate.progress import Progress
from quantgate.runner.runner import EngineFactory, Runner
from quantgate.store.snapshots import Store

_GATED: tuple[Kind, ...] = ("drift", "accuracy")
_EXPERT = re.compile(r"(?<=experts)\.(\d+|\*)")


@dataclass(frozen=True)
class Finding:
    trial: Trial
    # "caught" or "missed" for a fault; "quiet" or "false alarm"; else "not applicable" or "error".
    outcome: str
    verdict: Verdict
    reason: str
    could_see: str = ""
    # Of the first drift workload.
    metrics: Metrics = field(default_factory=dict)
    # Of a fault that was caught: where it was planted, the first suspect, and whether that names
    # the place. The last is None if the fault has no place and no suspect was named.
    planted_in: str = ""
    suspect: str = ""
    suspect_is_right: bool | None = None


class SelfTest:
    """Runs trials on one variant, against snapshots of its own in `scratch`.

    A change is flagged if its verdict is among `failing`, and so would fail a run.
    """

    def __init__(
        self,
        matrix: Matrix,
        variant: Variant,
        scratch: Path,
        out: Path,
        progress: Progress,
        failing: frozenset[str] = RunOptions.failing_verdicts,
    ) -> None:
        self._failing = failing
        self._matrix, self._variant = matrix, variant
        self._scratch, self._out, self._progress = scratch, out, progress
        self._snapshots = scratch / "snapshots"
        self._tokenizer, self._weights = Path(), Path()
        # The variant's blocks, and the places that the current trial has changed.
        self._blocks: list[str] = []
        self._planted_in: list[str] = []
        # Refuses a bad matrix before anything is loaded.
        self._runner(out).close()

    def record(self) -> None:
        """Record the reference, unless an earlier self-test did, and then the variant."""
        variant = self._variant
        marker = self._snapshots / variant.on_reference_engine.folder / variant.reference
        if not variant.is_reference and not marker.exists():
            self._record(self._matrix.reference_of(variant))
            write_atomic(marker, "")
        self._record(variant)

    def run(self, trial: Trial) -> Finding:
        self._planted_in = []
        try:
            checks = self._time(trial) if trial.timed else self._judge(trial)
        except Unsupported as error:
            return Finding(trial, "not applicable", "skipped", str(error))
        except QuantgateError as error:
            # A trial that broke proves nothing about the gates.
            return Finding(trial, "error", "invalid", error.headline)
        verdict = worst(check.verdict for check in checks)
        outcomes = ("quiet", "false alarm") if trial.harmless else ("missed", "caught")
        first = next((one for check in checks for one in check.suspects), None)
        is_judged = not trial.harmless and not trial.timed and verdict in RED
        is_right = first is not None and any(_points_to(first, place) for place in self._planted_in)
        return Finding(
            trial,
            outcomes[verdict in self._failing],
            verdict,
            "; ".join(check.reason for check in checks if check.verdict == verdict),
            "; ".join(check.could_see for check in checks if check.could_see),
            checks[0].metrics if checks[0].kind == "drift" else {},
            planted_in=", ".join(self._planted_in[:3]),
            suspect=str(first or ""),
            suspect_is_right=is_right if is_judged and (first or self._planted_in) else None,
        )

    def _record(self, variant: Variant) -> None:
        with self._runner(self._out) as runner:
            specs = _planned(runner, variant)
            with runner.load(variant, to_record=runner.workloads.names("drift", variant)) as build:
                engine = build.engine
                self._tokenizer, self._weights = engine.tokenizer.folder, engine.weights or Path()
                checks = [runner.run(spec, build, update=True) for spec in specs]
            checks = _judged(runner.finish(variant, checks))
        for check in checks:
            if check.verdict in self._failing:
                raise EngineError(f"{variant.id}, unchanged: {check.reason}")
        payloads = [check.payload for check in checks if isinstance(check.payload, DriftPayload)]
        self._blocks = next((one.traced_blocks for one in payloads if one.traced_blocks), [])

    def _judge(self, trial: Trial) -> list[Check]:
        with (
            self._changed(trial) as variant,
            self._runner(self._out / trial.name, self._engine_for(trial)) as runner,
        ):
            if specs := _planned(runner, variant):
                return _judged(runner.run_build(variant, specs))
        raise Unsupported("the matrix has no drift workload and no task")

    def _engine_for(self, trial: Trial) -> EngineFactory:
        if trial.scaled_block is None:
            return trial.engine
        if not self._blocks:
            raise Unsupported(f"{self._variant.id} has no layer trace, and so no known blocks")
        turn, factor = trial.scaled_block
        layers = [[*blocks] for _, blocks in groupby(self._blocks, layer_of)]
        block = layers[int((trial.depth or 0) * len(layers))][turn]
        self._planted_in.append(block)
        return partial(ScaledBlock, block=block, factor=factor)

    def _time(self, trial: Trial) -> list[Check]:
        """Interleaves the variant with a changed copy of itself, with no other speed gate."""
        if not trial.harmless and engine_spec(self._variant.engine).weights is None:
            raise Unsupported("quantgate cannot slow down a server that it did not start")
        budget = Budget(kl=self._variant.budget.kl)
        changed = replace(
            self._variant, name=trial.name, speed_against=self._variant.build, budget=budget
        )
        workloads = self._matrix.throughput.items()
        unlimited = {name: _without_limits(workload) for name, workload in workloads}
        matrix = replace(self._matrix, variants={}, throughput=unlimited, history=None)

        def start(variant: Variant, logs: Path, progress: Progress) -> Engine:
            return (trial.engine if variant.id == changed.id else Engine)(variant, logs, progress)

        store = Store(self._snapshots, self._out / trial.name)
        with Runner(matrix, store, self._progress, engine_factory=start) as runner:
            if specs := runner.plan(changed, ["speed"]):
                return _judged(runner.run_build(changed, specs[:1]))
        raise Unsupported("the matrix has no throughput workload for this engine")

    def _runner(self, out: Path, engine_factory: EngineFactory = Engine) -> Runner:
        # What is tested is the gates' response to a change, whatever the checkpoint's files are.
        options = RunOptions(accept_files=True, failing_verdicts=self._failing)
        return Runner(
            self._matrix, Store(self._snapshots, out), self._progress, options, engine_factory
        )

    @contextmanager
    def _changed(self, trial: Trial) -> Iterator[Variant]:
        variant, folder = self._variant, self._scratch / "trial"
        if trial.changes_args:
            change = engine_spec(variant.engine).harmless_changes.get(trial.name)
            if change is None:
                raise Unsupported(f"{variant.engine} has no such setting")
            changes = change(variant.args)
            if {**variant.args, **changes} == variant.args:
                raise Unsupported(f"{variant.id} already runs that way")
            if "dtype" in changes and variant.scheme.dtype:
                raise Unsupported(f"that would no longer be {variant.quantization}")
            variant = replace(variant, args={**variant.args, **changes})
        try:
            if trial.edit_tokenizer:
                self._edit(trial.edit_tokenizer, self._tokenizer, folder / "tokenizer", trial)
                variant = replace(variant, tokenizer=str(folder / "tokenizer"))
            if trial.edit:
                # Faulty builds must never reach the user's cache.
                with patch.dict(os.environ, QUANTGATE_CACHE=str(folder / "cache")):
                    yield self._planted(trial, folder)
            else:
                yield variant
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _planted(self, trial: Trial, folder: Path) -> Variant:
        """The variant with the fault in its checkpoint, or else in its model, to be built again."""
        assert trial.edit
        variant = self._variant
        if engine_spec(variant.engine).weights is None:
            raise CannotPlant("a server's weights cannot be changed")
        try:
            if not self._weights.is_dir():
                raise CannotPlant("a GGUF file cannot be edited")
            self._edit(trial.edit, self._weights, folder / "checkpoint", trial)
            return replace(variant, checkpoint=str(folder / "checkpoint"), checkpoint_revision=None)
        except CannotPlant:
            if variant.checkpoint or variant.tokenizer:
                raise
        source = fetch_weights(variant.model, variant.revision, self._progress)
        # Under a name that gives the same snapshot folder.
        self._edit(trial.edit, source, folder / variant.folder.name, trial)
        return replace(variant, model=str(folder / variant.folder.name), revision=None)

    def _edit(
        self, edit: Callable[[ModelCopy], None], source: Path, folder: Path, trial: Trial
    ) -> None:
        copy = ModelCopy(source, folder, trial.depth or 0)
        edit(copy)
        self._planted_in += copy.changed


def _without_limits(workload: ThroughputWorkload) -> ThroughputWorkload:
    slo = workload.slo
    if slo and not workload.is_sweep:
        slo = structs.replace(slo, attainment=None)
    return structs.replace(workload, max_seconds={}, at_least={}, slo=slo)


def _points_to(suspect: Suspect, place: str) -> bool:
    """Whether `suspect` is the tensor's own module, the block, the config key or the file."""
    if suspect.kind == "weights":
        ours, theirs = (_EXPERT.sub("", name).rpartition(".")[0] for name in (suspect.where, place))
        return bool(theirs) and f"{ours}.".startswith(f"{theirs}.")
    if suspect.kind == "layer":
        return f"{place}.".startswith(f"{suspect.where}.")
    return f".{place}." in f".{suspect.where}."


def _planned(runner: Runner, variant: Variant) -> list[CheckSpec]:
    """The production preset compares a build with itself, so no change of the weights shows."""
    specs = runner.plan(variant, _GATED)
    return [spec for spec in specs if not runner.workloads.is_production(spec.workload)]


def _judged(checks: list[Check]) -> list[Check]:
    """These checks, unless an error stopped one. A run that is no longer comparable is a catch."""
    for check in checks:
        if check.problem and check.cause in ("engine", "input", "skipped"):
            error = Unsupported if check.cause == "skipped" else EngineError
            raise error(check.problem.message)
    return checks
