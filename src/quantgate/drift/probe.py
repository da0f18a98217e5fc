"""Takes the measurements of one drift workload on one build, with any further loads they need."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

from quantgate.checkpoints.served_files import Difference, compare_files
from quantgate.config.variant import Variant
from quantgate.core.payloads import Behaviour
from quantgate.drift.behaviour import behaviours_of
from quantgate.drift.measure import (
    Measurement,
    measure,
    record_reference,
    score_reference,
    trace_sample,
)
from quantgate.drift.noise import CALIBRATING_CHANGES
from quantgate.drift.plain import PlainModel
from quantgate.drift.reference import Reference
from quantgate.drift.trace import Traced
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.registry import ArgsChange, engine_spec
from quantgate.errors import QuantgateError
from quantgate.steps import Reload

_NEEDS_LOAD = (
    "on this engine it takes one more load, in eager mode. Set `trace = true` on this build to "
    "ask for that, or `trace = false` to do without"
)


def with_harmless_changes(variant: Variant) -> tuple[str, Variant] | None:
    """The build as it is loaded to measure its noise, and a name for what differs."""
    declared, args = engine_spec(variant.engine).harmless_changes, dict(variant.args)
    names = []
    for name in CALIBRATING_CHANGES:
        changed = {**args, **declared[name](args)} if name in declared else args
        if changed != args:
            args = changed
            names.append(name)
    return ("+".join(names), replace(variant, args=args)) if names else None


@dataclass(frozen=True)
class HarmlessLoad:
    """What a build gave on a load with a harmless change. Recording takes its noise from this."""

    change: str = ""
    # The teacher-forced logprobs of the reference's answers, by prompt id.
    logprobs: dict[str, Logprobs] = field(default_factory=dict)
    traced: Traced = field(default_factory=Traced)
    # What ended it early. The check goes on, with the noise that is left.
    error: str | None = None


class DriftProbe:
    """Measures once, so that several tests of one workload share the result."""

    def __init__(
        self,
        engine: Engine,
        workload: Workload,
        reload: Reload,
        harmless: HarmlessLoad | None = None,
    ) -> None:
        self.engine, self.workload, self.harmless = engine, workload, harmless or HarmlessLoad()
        self._reload, self._spec = reload, engine_spec(engine.variant.engine)
        # By the reference's hash, and whether the noise was measured too.
        self._measured: dict[tuple[str, bool], Measurement] = {}
        self._traced: dict[tuple[str, bool], Traced] = {}

    @property
    def wants_trace(self) -> bool:
        """Whether the workload has a layer trace, and the user has not turned it off."""
        return self.workload.is_traced and self.engine.variant.trace is not False

    @property
    def can_trace(self) -> bool:
        """Whether the engine gives a trace, or the user has asked for a further load that does."""
        may_reload = self._spec.tracing_changes and self.engine.variant.trace
        return self.engine.info.traces or bool(may_reload)

    @cached_property
    def differences(self) -> list[Difference]:
        """How a checkpoint's own tokenizer, template and configs differ from the model's."""
        engine, variant = self.engine, self.engine.variant
        if not (variant.checkpoint and engine.weights):
            return []
        found = compare_files(
            engine.tokenizer, engine.weights, self.workload.prompts, engine.own_tokens
        )
        # The config beside a `tokenizer` need not be the model's.
        return [
            one
            for one in found
            if not (variant.tokenizer and one.subject in ("constant", "setting"))
        ]

    def measure(self, reference: Reference, calibrate: bool) -> Measurement:
        """The build's drift from `reference`. With `calibrate`, its noise too."""
        for key in ((reference.hash, True), (reference.hash, calibrate)):
            if key in self._measured:
                return replace(self._measured[key], reference=reference)
        other_loads = {self.harmless.change: self.harmless.logprobs} if calibrate else None
        with self._running() as engine:
            found = measure(engine, self.workload, reference, other_loads)
        self._measured[reference.hash, calibrate] = found
        return self._measured[reference.hash, calibrate]

    def record(self) -> Measurement:
        """The build's own answers as a new reference."""
        provenance = self.engine.provenance
        with self._running() as engine:
            recorded = record_reference(engine, self.workload, provenance)
        self._measured[recorded.reference.hash, True] = recorded
        return replace(recorded, is_new_reference=True)

    def trace(self, reference: Reference, calibrate: bool) -> Traced:
        """The layer trace on the reference's answers. It is empty if none is wanted."""
        if not self.wants_trace:
            return Traced()
        if not self.can_trace and self._spec.tracing_changes:
            return Traced(error=_NEEDS_LOAD)
        if not self.can_trace:
            is_expected = self.engine.variant.trace or not calibrate
            return Traced(error="its engine gives none" if is_expected else None)
        if (reference.hash, calibrate) not in self._traced:
            sample = trace_sample(self.engine, self.workload, reference)
            change = None if self.engine.info.traces else self._spec.tracing_changes
            with self._changed(change) as loaded:
                traced = Traced.of(loaded, sample, calibrate)
            repeats = [*traced.repeats, self.harmless.traced.values]
            self._traced[reference.hash, calibrate] = replace(traced, repeats=repeats)
        return self._traced[reference.hash, calibrate]

    @cached_property
    def behaviours(self) -> list[Behaviour]:
        """Those of a server. A preset's would only repeat a plain workload's."""
        is_wanted = self.workload.is_traced and self.workload.tries_behaviours
        return behaviours_of(self.engine) if is_wanted and self.engine.info.replies else []

    def plain_model(self, reference: Variant) -> PlainModel:
        return PlainModel(self.engine, reference, self.workload, self._reload)

    def as_harmless_load(self, change: str, reference: Reference) -> HarmlessLoad:
        """Score and trace the reference's answers, on an engine that has this harmless change.

        What was scored before an error is kept: other kernels may run out of memory on the
        longest prompts alone.
        """
        load = HarmlessLoad(change)
        try:
            load.logprobs.update(score_reference(self.engine, self.workload, reference))
            if self.engine.info.traces:
                return replace(load, traced=self.trace(reference, calibrate=False))
        except QuantgateError as error:
            return replace(load, error=error.headline)
        return load

    def _running(self) -> AbstractContextManager[Engine]:
        """The engine, or for a workload that needs it, a fresh load of it as it is served."""
        return self._changed(self._spec.serving_changes if self.workload.is_served else None)

    def _changed(self, change: ArgsChange | None) -> AbstractContextManager[Engine]:
        if change is None:
            return nullcontext(self.engine)
        self.engine.unload()
        variant = self.engine.variant
        return self._reload(replace(variant, args={**variant.args, **change(variant.args)}))
