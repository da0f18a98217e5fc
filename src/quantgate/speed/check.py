"""The steps of a speed check: one timing, then fresh runs while a gate is undecided."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import get_args

from quantgate.config.matrix import Matrix
from quantgate.config.schema import Latency
from quantgate.config.variant import Variant
from quantgate.engines import host
from quantgate.engines.engine import Engine
from quantgate.engines.registry import engine_spec
from quantgate.speed.gates import Baseline, Measurement, judge
from quantgate.speed.measure import ThroughputProbe, Timer
from quantgate.speed.metrics import SPEED
from quantgate.store.history import Past
from quantgate.store.snapshots import changes
from quantgate.verdicts.check import Check, GateResult, Metrics, Timing, overall
from quantgate.verdicts.steps import Context, Steps

_HISTORY_GATES = ("speed_step", "speed_creep")
# The gates whose failure must be confirmed by fresh runs.
_CONFIRMED_GATES = ("speed_limit", *_HISTORY_GATES)


class SpeedSteps(Steps):
    """`reload` starts a variant in a new process. `reference_speed` is from this same session."""

    _measurement: Measurement
    _timing: Timing

    def __init__(
        self,
        context: Context,
        matrix: Matrix,
        timer: Timer,
        reload: Callable[[Variant], AbstractContextManager[Engine]],
        reference_speed: float | None,
    ) -> None:
        super().__init__(context)
        self._matrix, self._timer, self._reload = matrix, timer, reload
        self._reference_speed = reference_speed
        self._workload = matrix.throughput[context.workload]
        self._probe = ThroughputProbe(self.engine, self._workload)
        self._timing = Timing(self._probe.work, host.hardware(self.engine.info.device))
        self._past: list[Past] = []

    def read_baseline(self) -> None:
        series = (self.variant.id, self.variant.model_name, self._workload.name)
        self._past, self.baseline_provenance = self.context.store.history.of(series)

    def measure(self) -> None:
        metrics = self._probe.measure(self._timer)
        speed = metrics[SPEED] or 0.0
        reference = speed if self.variant.is_reference else self._reference_speed
        metrics["relative_speed"] = speed / reference if reference else None
        self._measurement = Measurement([metrics])

    def judge(self) -> list[GateResult]:
        matrix, variant, workload = self._matrix, self.variant, self._workload
        # Latency is only measured by serving workloads.
        metrics = [
            m for m in matrix.speed_metrics if workload.streams or m not in get_args(Latency)
        ]
        baseline = Baseline(
            metrics=metrics or [SPEED],
            max_seconds={str(name): limit for name, limit in workload.max_seconds.items()},
            history=self._comparable_runs if matrix.history and not self.context.update else None,
            against=variant.speed_against,
            reference=None if variant.is_reference else variant.reference,
        )
        return judge(self._measurement, baseline, self.context.thresholds)

    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        runs, thresholds = self._measurement.runs, self.context.thresholds
        has_failed = overall(g for g in gates if g.name in _CONFIRMED_GATES) == "fail"
        if has_failed and len(runs) <= thresholds.confirmations:
            runs.append(self._fresh_run(self.variant))
            return True
        for name in ("slowdown", "speedup"):
            paired = [gate for gate in gates if gate.name == name]
            if overall(paired) == "inconclusive" and self._add_pair(paired[0].details["against"]):
                return True
        return False

    def store(self) -> None:
        """The results file is what joins the history, so this only marks the timing."""
        self._timing.accepted = True

    def describe(self, check: Check) -> None:
        first, *confirmations = self._measurement.runs
        check.metrics |= first
        check.timing = self._timing
        check.details["round_seconds"] = [r.seconds for r in self._probe.rounds]
        if (most := self.engine.info.max_in_flight) and not self._workload.streams:
            check.metrics["requests_in_flight"] = min(most, self._workload.requests)
            check.details["requests"] = self._workload.requests
        if confirmations:
            check.details["confirmations"] = [run[SPEED] for run in confirmations]
        if self._measurement.pairs:
            check.details["pairs"] = {
                self._other(build).id: [[old[SPEED], new[SPEED]] for old, new in pairs]
                for build, pairs in self._measurement.pairs.items()
            }
        if self._matrix.history:
            self._describe_history(check)

    def outputs(self) -> list[dict[str, str]]:
        """The prompts and answers of the last round."""
        last = self._probe.rounds[-1]
        return [
            {"prompt": self.engine.tokenizer.decode(prompt), "output": answer.text}
            for prompt, answer in zip(last.prompts, last.completions, strict=True)
        ]

    @property
    def _comparable_runs(self) -> list[Past]:
        now = (self._timing.work, self._timing.hardware)
        return [run for run in self._past if (run.timing.work, run.timing.hardware) == now]

    def _describe_history(self, check: Check) -> None:
        other_work = sum(run.timing.work != self._timing.work for run in self._past)
        check.details["history"] = {
            "problems": self.context.store.history.problems,
            "other_work": other_work,
            "other_hardware": len(self._past) - other_work - len(self._comparable_runs),
        }
        if overall(gate for gate in check.gates if gate.name in _HISTORY_GATES) == "fail":
            check.changes = changes(self.baseline_provenance, self.engine.provenance)
            check.details["remedy"] = "accept_speed"

    def _add_pair(self, build: str) -> bool:
        other = self._other(build)
        pairs = self._measurement.pairs.setdefault(build, [])
        if len(pairs) >= self.context.thresholds.max_pairs:
            return False
        # AB, BA, AB: a machine that warms up or slows down then favours neither.
        order = 1 if len(pairs) % 2 == 0 else -1
        old, new = [self._fresh_run(v) for v in (other, self.variant)[::order]][::order]
        pairs.append((old, new))
        return True

    def _other(self, build: str) -> Variant:
        if build != self.variant.reference:
            return self._matrix.sibling(self.variant, build)
        is_server = engine_spec(self.variant.engine).weights is None
        return self._matrix.reference_of(self.variant, must_be_listed=is_server)

    def _fresh_run(self, variant: Variant) -> Metrics:
        self.engine.unload()
        with self._reload(variant) as engine:
            return ThroughputProbe(engine, self._workload).measure()
