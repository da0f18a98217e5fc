"""The steps of a speed check: one timing, then more while a gate is undecided."""

from collections.abc import Sequence
from typing import get_args

from msgspec import structs

from quantgate.config.matrix import Matrix
from quantgate.config.throughput import MAX_RATE, SPEED, gated_metrics, table_name
from quantgate.config.variant import Variant
from quantgate.engines import host
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.speed.gates import Baseline, Measurement, is_comparable, judge
from quantgate.speed.interleave import Interleaver, Reload
from quantgate.speed.measure import ThroughputProbe, Timer
from quantgate.speed.metrics import REVISIONS
from quantgate.speed.paired_gates import Need
from quantgate.speed.yardstick import Yardstick
from quantgate.store.history import Past
from quantgate.store.snapshots import changes
from quantgate.verdicts.check import Check, GateResult, Timing, overall
from quantgate.verdicts.steps import Context, Steps

_HISTORY_GATES = ("speed_step", "speed_creep")
# The gates whose failure must be confirmed by fresh runs.
_CONFIRMED_GATES = ("speed_limit", "speed_floor", *_HISTORY_GATES)


class SpeedSteps(Steps):
    """`reload` starts a variant in a new process. `reference_speed` is from this same session."""

    _measurement: Measurement
    # The one that may have engines loaded.
    _interleaver: Interleaver | None = None

    def __init__(
        self,
        context: Context,
        matrix: Matrix,
        timer: Timer,
        reload: Reload,
        reference_speed: float | None,
    ) -> None:
        super().__init__(context)
        self._matrix, self._timer, self._reload = matrix, timer, reload
        self._reference_speed = reference_speed
        self._workload = workload = matrix.throughput[context.workload]
        self._metrics = gated_metrics(workload, matrix.speed_metrics)
        self._probe = self._probe_of(self.engine)
        self._timing = Timing(
            self._probe.requests.work,
            host.hardware(self.engine.info.device),
            revisions=REVISIONS,
            yardstick=Yardstick(self.engine).name if matrix.history else "",
            slo=structs.asdict(workload.slo) if workload.slo else {},
        )
        self._past: list[Past] = []

    def read_baseline(self) -> None:
        series = (self.variant.id, self.variant.model_name, self._workload.name)
        self._past, self.baseline_provenance = self.context.store.history.of(series)

    def measure(self) -> None:
        metrics = self._probe.measure(self._timer)
        speed = metrics[SPEED] or 0.0
        reference = speed if self.variant.is_reference else self._reference_speed
        is_paced = self._workload.rate is not None
        metrics["relative_speed"] = speed / reference if reference and not is_paced else None
        on_cpu = self.engine.info.device_type == "cpu"
        self._measurement = Measurement([metrics], self._timing, on_cpu=on_cpu)

    def judge(self) -> list[GateResult]:
        matrix, variant, workload = self._matrix, self.variant, self._workload
        at_least: dict[str, float] = {MAX_RATE: 0.0} if workload.is_sweep else {}
        if workload.slo and workload.slo.attainment and not workload.is_sweep:
            at_least["slo_attainment"] = workload.slo.attainment
        baseline = Baseline(
            metrics=self._metrics,
            at_most={str(name): limit for name, limit in workload.max_seconds.items()},
            at_least=at_least | {str(name): limit for name, limit in workload.at_least.items()},
            history=self._comparable_runs if matrix.history and not self.context.update else None,
            against=variant.speed_against,
            reference=None if variant.is_reference or workload.rate else variant.reference,
        )
        return judge(self._measurement, baseline, self.context.thresholds)

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        runs, thresholds = self._measurement.runs, self.context.thresholds
        has_failed = overall(g for g in gates if g.name in _CONFIRMED_GATES) == "fail"
        if has_failed and len(runs) <= thresholds.confirmations:
            self.engine.unload()
            with self._reload(self.variant) as engine:
                runs.append(self._probe_of(engine).measure())
            return True
        for name in ("slowdown", "speedup"):
            paired = [gate for gate in gates if gate.name == name]
            needs = [gate.details.get("needs") for gate in paired]
            # The least step that any of its metrics needs.
            need = next((one for one in get_args(Need) if one in needs), None)
            if need and overall(paired) == "inconclusive":
                self._interleaver_for(paired[0].details["against"]).provide(need)
                return True
        return False

    def close(self) -> None:
        if self._interleaver:
            self._interleaver.close()

    def store(self) -> None:
        """The results file is what joins the history, so this only marks the timing."""
        self._timing.accepted = True

    def describe(self, check: Check) -> None:
        first, *confirmations = self._measurement.runs
        probe, workload = self._probe, self._workload
        check.metrics |= first
        check.timing = self._timing
        check.details["round_seconds"] = [r.seconds for r in probe.rounds]
        if (most := self.engine.info.max_in_flight) and not workload.is_served:
            check.metrics["requests_in_flight"] = min(most, workload.requests)
            check.details["requests"] = workload.requests
        if workload.is_served:
            check.details["level"] = [
                table_name(workload),
                workload.streams or 0,
                workload.rate or 0,
            ]
        if workload.rate:
            check.metrics["request_rate"] = workload.rate
        if workload.slo:
            check.details["slo_share"] = workload.slo.share
        if probe.swept:
            check.details["sweep"] = [
                {"request_rate": rate, **probe.swept[rate]} for rate in sorted(probe.swept)
            ]
        if confirmations:
            check.details["confirmations"] = [run[SPEED] for run in confirmations]
        for build, comparison in self._measurement.comparisons.items():
            check.details.setdefault("interleaved", {})[build] = {
                "mode": comparison.mode,
                "fell_back": comparison.fell_back,
                "keep_loaded": self.context.thresholds.keep_loaded,
                "loads": [[[a[SPEED], b[SPEED]] for a, b in pairs] for pairs in comparison.loads],
            }
        if self._matrix.history:
            self._describe_history(check)

    def outputs(self) -> list[dict[str, str]]:
        """The prompts and answers of the last round."""
        last = self._probe.rounds[-1]
        return [
            {"prompt": self.engine.tokenizer.decode(prompt), "output": answer.text}
            for prompt, answer in zip(last.prompts, last.served.completions, strict=True)
        ]

    @property
    def _comparable_runs(self) -> list[Past]:
        now = (self._timing.work, self._timing.hardware)
        return [run for run in self._past if (run.timing.work, run.timing.hardware) == now]

    def _probe_of(self, engine: Engine) -> ThroughputProbe:
        yardstick = Yardstick(engine) if self._matrix.history else None
        return ThroughputProbe(engine, self._workload, yardstick)

    def _describe_history(self, check: Check) -> None:
        comparable = self._comparable_runs
        other_work = sum(run.timing.work != self._timing.work for run in self._past)
        check.details["yardstick"] = [[*reading] for reading in self._probe.readings]
        check.details["history"] = {
            "problems": self.context.store.history.problems,
            "other_work": other_work,
            "other_hardware": len(self._past) - other_work - len(comparable),
            "redefined": {
                metric: sum(not is_comparable(metric, p.timing, self._timing) for p in comparable)
                for metric in self._metrics
            },
        }
        gates = [gate for gate in check.gates if gate.name in _HISTORY_GATES]
        changed = changes(self.baseline_provenance, self.engine.provenance)
        # The history would learn a slower build as the effect of a slow machine.
        is_in_doubt = any(g.verdict == "inconclusive" and g.value is not None for g in gates)
        self._timing.left_out = is_in_doubt and bool(changed)
        if overall(gates) == "fail":
            check.changes = changed
            check.details["remedy"] = "accept_speed"

    def _interleaver_for(self, build: str) -> Interleaver:
        comparisons = self._measurement.comparisons
        if not self._interleaver or self._interleaver.comparison is not comparisons.get(build):
            self.close()
            self._interleaver = Interleaver(
                self.engine,
                self._other(build),
                self._reload,
                self._workload,
                self._metrics if build == self.variant.speed_against else (),
                self.context.thresholds.keep_loaded,
            )
            comparisons[build] = self._interleaver.comparison
        return self._interleaver

    def _other(self, build: str) -> Variant:
        if build != self.variant.reference:
            return self._matrix.sibling(self.variant, build)
        is_server = engine_spec(self.variant.engine).weights is None
        return self._matrix.reference_of(self.variant, must_be_listed=is_server)
