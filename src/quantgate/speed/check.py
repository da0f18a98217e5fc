"""A timing, held to its limits, to its history and to other variants."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from quantgate.config.schema import Latency, SpeedRule, ThroughputWorkload
from quantgate.config.variant import Variant
from quantgate.errors import InputError
from quantgate.speed.gates import judge_history, judge_pairs, judge_speedup
from quantgate.store.history import Past
from quantgate.store.results import Timing
from quantgate.verdicts.gate import Judgement, combine

Metrics = dict[str, float | None]
SPEED = "output_tokens_per_second"
# More than two runs differ by chance, even on a noisy machine.
_AMPLE = 1.5


def cost(metrics: Metrics, name: str) -> float | None:
    """On a scale where more is worse, and where equal ratios are equal steps."""
    value = metrics.get(name)
    if value is None or value <= 0:
        return None
    return -math.log(value) if name.endswith("_per_second") else math.log(value)


@dataclass
class SpeedCheck:
    """Measures again, in fresh processes, for as long as a gate is undecided."""

    variant: Variant
    workload: ThroughputWorkload
    rule: SpeedRule
    level: float
    # Loads a variant anew and times it.
    fresh_run: Callable[[Variant], Metrics]
    # The run that pytest-benchmark timed, then those made to confirm it.
    runs: list[Metrics]
    # By the other variant's id: its metrics and this one's, pair by pair.
    pairs: dict[str, list[tuple[Metrics, Metrics]]] = field(default_factory=dict)

    def limits(self) -> Iterator[Judgement]:
        gib = self.variant.budget.peak_memory_gib
        limits = {str(name): limit for name, limit in self.workload.max_seconds.items()}
        if gib is not None:
            limits["peak_memory_bytes"] = gib * 2**30
        for name, limit in limits.items():
            yield self._confirmed(partial(self._within, name, limit))

    def against_history(self, past: Sequence[Past], now: Timing) -> Iterator[Judgement]:
        same_work = [run for run in past if run.timing.work == now.work]
        here = [run for run in same_work if run.timing.hardware == now.hardware]
        unused = {
            "did other work": len(past) - len(same_work),
            "ran on other hardware": len(same_work) - len(here),
        }
        for name in self._metrics():
            self._require(name)
            epochs: list[list[float]] = [[]]
            for run in here:
                if (value := cost(run.metrics, name)) is not None:
                    epochs += [[]] if run.timing.accepted else []
                    epochs[-1].append(value)
            found = self._confirmed(partial(self._held, name, epochs))
            if found.verdict == "inconclusive":
                notes = (f"{count} earlier runs {why}" for why, count in unused.items() if count)
                found = Judgement(found.verdict, "; ".join([found.reason, *notes]))
            yield found

    def against(self, other: Variant) -> Judgement:
        def judge() -> Judgement:
            return combine(
                _named(
                    f"against {other.build}, {_label(name)}",
                    judge_pairs(self._costs(other, name), self.rule, self.level),
                )
                for name in self._metrics()
            )

        return self._interleaved(other, judge)

    def speedup(self, reference: Variant, seen: float | None) -> Judgement:
        """`seen` is from the one run of each. Unless it is ample, pairs decide."""
        required = self.variant.budget.min_speedup or 0.0
        if seen is not None and seen >= required * _AMPLE:
            reason = f"{seen:.2f}x the reference's speed, where {required:g}x is required"
            return Judgement("pass", reason, f"a speed-up under {required:g}x")
        return self._interleaved(
            reference,
            lambda: judge_speedup(self._costs(reference, SPEED), required, self.rule, self.level),
        )

    def _metrics(self) -> list[str]:
        """Latency is for serving workloads alone."""
        names = [
            n for n in self.rule.metrics if n not in get_args(Latency) or self.workload.streams
        ]
        return [*names] or [SPEED]

    def _require(self, name: str) -> None:
        if cost(self.runs[0], name) is None:
            raise InputError(f"{name} is gated, but {self.variant.id} does not report it")

    def _within(self, name: str, limit: float) -> Judgement:
        self._require(name)
        best = min(run[name] or math.inf for run in self.runs)
        unit, scale = ("GiB", 2**30) if name == "peak_memory_bytes" else ("s", 1)
        allowed = f"{limit / scale:g} {unit}"
        reason = f"{_label(name)} is {best / scale:.3g} {unit} (the limit is {allowed})"
        reason += f", in the best of {len(self.runs)} runs" if len(self.runs) > 1 else ""
        return Judgement("fail" if best > limit else "pass", reason, f"{name} over {allowed}")

    def _held(self, name: str, epochs: list[list[float]]) -> Judgement:
        costs = [value for run in self.runs if (value := cost(run, name)) is not None]
        return _named(_label(name), judge_history(epochs, costs, self.rule, self.level))

    def _confirmed(self, judge: Callable[[], Judgement]) -> Judgement:
        while (found := judge()).verdict == "fail" and len(self.runs) <= self.rule.confirmations:
            self.runs.append(self.fresh_run(self.variant))
        return found

    def _interleaved(self, other: Variant, judge: Callable[[], Judgement]) -> Judgement:
        pairs = self.pairs.setdefault(other.id, [])
        while len(pairs) < self.rule.pairs or (
            judge().verdict == "inconclusive" and len(pairs) < self.rule.max_pairs
        ):
            # AB, BA, AB: a machine that warms up or slows down then favours neither.
            order = 1 if len(pairs) % 2 == 0 else -1
            old, new = [self.fresh_run(v) for v in (other, self.variant)[::order]][::order]
            pairs.append((old, new))
        return judge()

    def _costs(self, other: Variant, name: str) -> list[float]:
        both = [(cost(old, name), cost(new, name)) for old, new in self.pairs[other.id]]
        costs = [new - old for old, new in both if old is not None and new is not None]
        if len(costs) < len(both):
            raise InputError(f"{name} is gated, but the engine does not report it")
        return costs


def _label(name: str) -> str:
    return {SPEED: "speed", "peak_memory_bytes": "peak memory"}.get(name, name)


def _named(label: str, found: Judgement) -> Judgement:
    could_see = found.could_see and f"{label.rpartition(', ')[2]} worse by {found.could_see}"
    return Judgement(found.verdict, f"{label}: {found.reason}", could_see)
