"""The steps of a speed check: one timing, then more while a gate is undecided."""

import time
from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from quantgate.config.matrix import Matrix
from quantgate.config.throughput import MAX_RATE, SPEED, gated_metrics, table_name
from quantgate.core.payloads import HistoryBasis, HistoryUse, Level, PairedSpeeds, SpeedPayload
from quantgate.core.results import Check, Problem, Timing
from quantgate.core.speeds import Timed, speed_ratio
from quantgate.engines import host
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.files import shown
from quantgate.progress import wait
from quantgate.speed.gates import (
    SpeedBaseline,
    SpeedMeasurement,
    comparable,
    compare,
    is_gpu_slowed,
    next_pair,
)
from quantgate.speed.history_gates import wants_another_run
from quantgate.speed.interleave import Interleaver
from quantgate.speed.machine import Yardstick
from quantgate.speed.measure import ThroughputProbe, Timer
from quantgate.speed.metrics import token_cost
from quantgate.steps import Comparison, Context, Reload, Steps
from quantgate.store.history import EarlierRuns, Past
from quantgate.store.snapshots import changes

_HISTORY_GATES = ("speed_step", "speed_creep")


class SpeedSteps(Steps[SpeedBaseline, SpeedMeasurement]):
    """Times a build. `reference` is its reference's timing in this same run, if there is one.

    `may_begin` says that the run records the build afresh, and so may begin its history.
    """

    def __init__(
        self,
        context: Context,
        matrix: Matrix,
        timer: Timer,
        reload: Reload,
        reference: Timed | None,
        may_begin: bool = False,
    ) -> None:
        super().__init__(context)
        # Speed is compared on the build's own engine, whichever its drift is compared with.
        self.variant = replace(self.variant, reference_engine=None)
        self._matrix, self._timer, self._reload = matrix, timer, reload
        self._reference, self._may_begin = reference, may_begin
        self._workload = matrix.throughput[context.workload]
        self._probe = self._probe_of(self.engine)
        # The other build that is being timed in turn, and what keeps the two loaded.
        self._interleaver: tuple[str, Interleaver] | None = None

    def load(self) -> SpeedBaseline:
        matrix, variant, workload = self._matrix, self.variant, self._workload
        earlier = self._earlier
        is_gated = matrix.history and not self.context.update
        # Some rate has to meet a sweep's SLO.
        at_least: dict[str, float] = {MAX_RATE: 0.0} if workload.is_sweep else {}
        if workload.slo and workload.slo.attainment and not workload.is_sweep:
            at_least["slo_attainment"] = workload.slo.attainment
        return SpeedBaseline(
            metrics=gated_metrics(workload, matrix.speed_metrics),
            at_most={str(name): limit for name, limit in workload.max_seconds.items()},
            at_least=at_least | {str(name): limit for name, limit in workload.at_least.items()},
            history=earlier.runs if is_gated else None,
            provenance=earlier.provenance,
            disturbed_runs=earlier.disturbed,
            usual_gpu=earlier.baseline_gpu,
            against=variant.speed_against,
            reference=None if variant.is_reference or workload.is_paced else variant.reference,
        )

    def measure(self, baseline: SpeedBaseline) -> SpeedMeasurement:
        workload, info = self._workload, self.engine.info
        metrics = self._probe.measure(self._timer)
        timing = Timing(
            self._probe.requests.work,
            host.hardware(info.device),
            yardstick=Yardstick(self.engine).name,
            slo=structs.asdict(workload.slo) if workload.slo else {},
            gpu=self._probe.gpu.conditions,
        )
        metrics["relative_speed"] = None
        if self.variant.is_reference and not workload.is_paced:
            metrics["relative_speed"] = 1.0
        elif self._reference and not workload.is_paced:
            metrics |= speed_ratio(Past(timing, metrics), self._reference).as_metrics(
                "relative_speed"
            )
        if price := self.variant.price_per_hour:
            metrics |= token_cost(metrics, price, workload)
        if workload.is_paced:
            metrics["request_rate"] = self._probe.requests.rate
        if info.max_in_flight and not workload.is_served:
            metrics["requests_in_flight"] = min(info.max_in_flight, workload.requests)
        return SpeedMeasurement([metrics], timing, on_cpu=info.device_type == "cpu")

    def compare(self, measurement: SpeedMeasurement, baseline: SpeedBaseline) -> Comparison:
        found = compare(measurement, baseline, self.context.thresholds)
        if baseline.history is None:
            return found
        return found.joined(
            Comparison([], self._lost_history(baseline.history, measurement.timing))
        )

    def measure_more(
        self, check: Check, measurement: SpeedMeasurement, baseline: SpeedBaseline
    ) -> SpeedMeasurement | None:
        """A fresh run to confirm one that looks slow, or else one more interleaved pair."""
        thresholds = self.context.thresholds
        single = [gate for gate in check.gates if gate.name in ("speed_limit", *_HISTORY_GATES)]
        if wants_another_run(single, len(measurement.runs), thresholds):
            due = time.monotonic() + thresholds.repeats.confirm_after
            self.engine.unload()
            with self._reload(self.variant) as engine:
                probe = self._probe_of(engine)
                status = f"{self.variant.id} looks slow: waiting to time it again"
                wait(engine.progress, due - time.monotonic(), status)
                runs = [*measurement.runs, probe.measure()]
            gpu = sorted({*measurement.timing.gpu, *probe.gpu.conditions})
            return replace(
                measurement, runs=runs, timing=structs.replace(measurement.timing, gpu=gpu)
            )
        wanted = next_pair(measurement, baseline, thresholds)
        if wanted is None:
            return None
        other, need = wanted
        pairs = {other: self._interleaver_for(other, baseline).provide(need)}
        return replace(measurement, interleavings={**measurement.interleavings, **pairs})

    def close(self) -> None:
        if self._interleaver:
            self._interleaver[1].close()

    def describe(
        self, check: Check, measurement: SpeedMeasurement, baseline: SpeedBaseline
    ) -> Check:
        probe, workload = self._probe, self._workload
        swept = probe.searches[0].tried if probe.searches else {}
        level = Level(table_name(workload), workload.streams or 0, workload.rate or 0)
        payload = SpeedPayload(
            round_seconds=[one.seconds for one in probe.rounds],
            level=level if workload.is_served else None,
            slo_share=workload.slo.share if workload.slo else None,
            sweep=[{"request_rate": rate, **swept[rate]} for rate in sorted(swept)],
            interleaved={
                build: PairedSpeeds(
                    one.mode,
                    one.fell_back,
                    self.context.thresholds.repeats.keep_loaded,
                    [[(old[SPEED], new[SPEED]) for old, new in pairs] for pairs in one.loads],
                )
                for build, one in measurement.interleavings.items()
            },
            outputs=self._outputs() if self.context.options.show_outputs else [],
        )
        timing = measurement.timing
        check = structs.replace(check, metrics=measurement.runs[0], timing=timing, payload=payload)
        return self._with_history(check, measurement, baseline)

    @property
    def _earlier(self) -> EarlierRuns:
        variant = self.variant
        return self.context.store.history.of((variant.id, variant.model_name, self._workload.name))

    def _accepted_change(self, measurement: SpeedMeasurement) -> str:
        """The speed that this timing replaces as the baseline, and its own."""
        runs = comparable(self._earlier.runs, measurement.timing)
        if not (runs and self.context.update):
            return ""
        before, now = (one.get(SPEED) or 0.0 for one in (runs[-1].metrics, measurement.runs[0]))
        return f"tokens/s {before:,.1f} -> {now:,.1f}"

    def _lost_history(self, runs: Sequence[Past], now: Timing) -> Problem | None:
        """A history that is too short is excused only while it is being built up."""
        assert self._matrix.history
        folder, unread = shown(self._matrix.history), self.context.store.history.problems
        if unread and len(runs) < self.context.thresholds.repeats.min_runs:
            message = f"the history in {folder} is too short without a file that cannot be read"
            return Problem("input", f"{message}: restore that file, or delete it")
        if comparable(runs, now) or self._may_begin:
            return None
        message = f"the history in {folder} holds no run of this build"
        if runs:
            is_same_work = any(past.timing.work == now.work for past in runs)
            message += " on this hardware" if is_same_work else " with the same workload"
        return Problem("lost_history", message)

    def _with_history(
        self, check: Check, measurement: SpeedMeasurement, baseline: SpeedBaseline
    ) -> Check:
        history, timing = baseline.history, measurement.timing
        if history is None:
            return structs.replace(check, updated=self._accepted_change(measurement))
        other_work = sum(past.timing.work != timing.work for past in history)
        other_hardware = len(history) - other_work - len(comparable(history, timing))
        problems = self.context.store.history.problems
        undecided = [gate for gate in check.gates if gate.verdict in ("inconclusive", "measured")]
        bases = [gate.basis for gate in undecided if isinstance(gate.basis, HistoryBasis)]
        disturbed = any(basis.is_disturbed for basis in bases)
        in_a_row = baseline.disturbed_runs + 1 if disturbed else 0
        used = HistoryUse(problems, other_work, other_hardware, in_a_row)
        check, changed = (
            check.with_payload(history=used),
            changes(baseline.provenance, self.engine.provenance),
        )
        check = structs.replace(check, changes=changed if baseline.provenance else None)
        if check.failed_gates & {*_HISTORY_GATES}:
            return structs.replace(check, remedy="accept_speed")
        if check.cause == "lost_history":
            return structs.replace(check, remedy="begin_history")
        # The history would learn a slower build as the effect of a slow machine, and a slowed GPU
        # as the usual speed.
        left_out = (disturbed and bool(changed)) or is_gpu_slowed(timing, baseline)
        timing = structs.replace(timing, left_out=left_out and bool(history), disturbed=disturbed)
        return structs.replace(check, timing=timing)

    def _outputs(self) -> list[tuple[str, str]]:
        """The prompts and answers of the last round."""
        last, decode = self._probe.rounds[-1], self.engine.tokenizer.decode
        answers = zip(last.prompts, last.served.completions, strict=True)
        return [(decode(prompt), answer.text) for prompt, answer in answers]

    def _probe_of(self, engine: Engine) -> ThroughputProbe:
        has_history = bool(self._matrix.history)
        return ThroughputProbe(engine, self._workload, Yardstick(engine), adds_rounds=has_history)

    def _interleaver_for(self, build: str, baseline: SpeedBaseline) -> Interleaver:
        if self._interleaver and self._interleaver[0] == build:
            return self._interleaver[1]
        self.close()
        if build == self.variant.reference:
            is_server = engine_spec(self.variant.engine).weights is None
            other = self._matrix.reference_of(self.variant, must_be_listed=is_server)
        else:
            other = self._matrix.sibling(self.variant, build)
        metrics = baseline.metrics if build == baseline.against else ()
        keep_loaded = self.context.thresholds.repeats.keep_loaded
        turns = Interleaver(self.engine, other, self._reload, self._workload, metrics, keep_loaded)
        self._interleaver = build, turns
        return turns
