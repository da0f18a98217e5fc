"""The value of the `throughput` fixture."""

from collections.abc import Iterator
from typing import Any

import pytest

from quantgate.config.variant import Variant
from quantgate.engines import host
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Tokens
from quantgate.errors import QuantgateError, Unsupported
from quantgate.plugin.benchmark_hooks import benchmark_hooks
from quantgate.plugin.items import checks_of, conclude, note_engine
from quantgate.plugin.places import command_with
from quantgate.plugin.run import Run
from quantgate.report.figures import rate
from quantgate.speed.check import SPEED, Metrics, SpeedCheck
from quantgate.speed.measure import RequestsFailed, ThroughputProbe
from quantgate.speed.metrics import BUSY_CLIENT
from quantgate.store.results import Timing
from quantgate.store.snapshots import changes
from quantgate.verdicts.gate import Judgement, combine


class _EngineClock:
    """A timer for pytest-benchmark that moves only by the time taken inside the engine."""

    __name__ = "engine_clock"

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self) -> float:
        return self.seconds


_CLOCK = pytest.StashKey[_EngineClock]()


def timing_is_off(config: pytest.Config) -> bool:
    option = config.option
    return bool(option.benchmark_skip or (option.benchmark_disable and not option.benchmark_enable))


def use_engine_clock(item: pytest.Item) -> None:
    clock = item.stash[_CLOCK] = _EngineClock()
    theirs = item.get_closest_marker("benchmark")
    settings = {**(theirs.kwargs if theirs else {}), "timer": clock}
    item.add_marker(pytest.mark.benchmark(**settings), append=False)


class Throughput:
    """Public: `measure()`."""

    def __init__(
        self, run: Run, item: pytest.Item, engine: Engine, workload: str, benchmark: Any
    ) -> None:
        self._run, self._item, self._engine, self._benchmark = run, item, engine, benchmark
        self._workload = run.matrix.throughput[workload]
        self._check = checks_of(item)["speed"]

    def measure(self) -> dict[str, float | None]:
        """Run the rounds, and return the figures that `results.json` holds."""
        __tracebackhide__ = True
        if timing_is_off(self._run.config):
            raise Unsupported("timing is switched off (--benchmark-disable)")
        # pytest-benchmark switches itself off under xdist. Here each worker has its own devices.
        self._benchmark.disabled = False
        probe = ThroughputProbe(self._engine, self._workload)
        check = self._check
        try:
            with probe.warmed_up():
                self._time(probe)
                check.metrics.update(probe.metrics())
        except RequestsFailed as error:
            check.metrics["errors"] = error.count
            raise
        if (busy := check.metrics.get("client_cpu") or 0) > BUSY_CLIENT:
            check.notes.append(
                f"{check.variant}, {check.workload}: the client was busy for {busy:.0%} of the "
                "time, so it may be the bottleneck and the server faster than shown."
            )
        note_engine(check, self._engine)
        speed = check.metrics["output_tokens_per_second"] or 0.0
        check.metrics["relative_speed"] = self._relative(speed)
        check.timing = Timing(probe.work, host.hardware(self._engine.info.device))
        check.details["round_seconds"] = [r.seconds for r in probe.rounds]
        if self._run.config.option.qg_show_outputs:
            last = probe.rounds[-1]
            check.details["outputs"] = [
                {"prompt": self._engine.tokenizer.decode(prompt), "output": answer.text}
                for prompt, answer in zip(last.prompts, last.completions, strict=True)
            ]
        self._benchmark.extra_info.update(check.metrics, work=probe.work)
        hooks = benchmark_hooks(self._run.config)
        hooks.note_timing(self._item, self._benchmark, self._engine)
        timed = Judgement("pass", f"{rate(speed)} output tokens/s")
        judgement = combine([timed, *hooks.compare(self._benchmark), *self._judged(check.timing)])
        conclude(self._item, check, judgement)
        return dict(check.metrics)

    def _judged(self, timing: Timing) -> Iterator[Judgement]:
        """A gate that cannot run must neither hide an earlier one's failure nor be a skip."""
        try:
            yield from self._gates(timing)
        except QuantgateError as error:
            reason, *self._check.details["error"] = str(error).splitlines()
            yield Judgement("invalid", reason)

    def _gates(self, timing: Timing) -> Iterator[Judgement]:
        matrix, check, variant = self._run.matrix, self._check, self._engine.variant
        level = self._run.levels["speed"]
        gate = SpeedCheck(
            variant, self._workload, matrix.speed, level, self._fresh_run, [dict(check.metrics)]
        )
        yield from gate.limits()
        if matrix.speed.history:
            yield from self._against_history(gate, timing)
        if variant.speed_against:
            yield gate.against(matrix.sibling(variant, variant.speed_against))
        if variant.budget.min_speedup and not variant.is_reference:
            reference = matrix.reference_of(variant)
            yield gate.speedup(reference, check.metrics["relative_speed"])
        if len(gate.runs) > 1:
            check.details["confirmations"] = [run[SPEED] for run in gate.runs[1:]]
        if gate.pairs:
            check.details["pairs"] = {
                other: [[old[SPEED], new[SPEED]] for old, new in pairs]
                for other, pairs in gate.pairs.items()
            }

    def _against_history(self, gate: SpeedCheck, timing: Timing) -> list[Judgement]:
        check, config, history = self._check, self._run.config, self._run.peers.history
        check.notes += history.problems
        if config.option.qg_accept_speed:
            timing.accepted = True
            return [Judgement("pass", "accepted as the new normal")]
        past, last = history.of((check.variant, check.model, check.workload))
        found = list(gate.against_history(past, timing))
        if any(judgement.verdict == "fail" for judgement in found):
            check.changes = changes(last, check.provenance)
            accept = command_with(config, "--qg-accept-speed", "-k", self._item.name)
            check.details["next"] = ["If the change is intended:", f"  {accept}"]
        return found

    def _fresh_run(self, variant: Variant) -> Metrics:
        self._engine.unload()
        with self._run.start(
            variant, self._engine.log.parent / "again" / self._check.variant
        ) as engine:
            return ThroughputProbe(engine, self._workload).measure()

    def _time(self, probe: ThroughputProbe) -> None:
        clock = self._item.stash[_CLOCK]

        def one_round(prompts: list[Tokens]) -> None:
            clock.seconds += probe.timed_round(prompts).seconds

        benchmark = self._benchmark
        benchmark.group = benchmark.group or f"{self._check.model} {self._workload.name}"
        benchmark.pedantic(
            one_round, setup=lambda: ((probe.fresh_prompts(),), {}), rounds=self._workload.rounds
        )

    def _relative(self, speed: float) -> float | None:
        variant = self._engine.variant
        key = (variant.engine, variant.model, variant.reference, self._workload.name)
        if variant.is_reference:
            self._run.reference_speeds[key] = speed
        reference = self._run.reference_speeds.get(key)
        return speed / reference if reference else None
