"""The data behind the plots: speed against drift for each model, and trends across nights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantgate.report.figures import nats, rate, size, times
from quantgate.report.overview import FOLLOWED, when
from quantgate.store.history import Night
from quantgate.store.snapshots import changes
from quantgate.verdicts.check import Check, Verdict, worst


@dataclass(frozen=True)
class Candidate:
    label: str
    speed: float
    relative_speed: float | None
    kl: float
    # The peak where every variant reports one, and otherwise the weights.
    memory: float | None
    # The worst of all its checks.
    verdict: Verdict


@dataclass(frozen=True)
class Tradeoff:
    model: str
    candidates: list[Candidate]
    memory_label: str

    @property
    def front(self) -> list[Candidate]:
        """Those that no other beats in both speed and drift, by rising drift."""
        front: list[Candidate] = []
        for one in sorted(self.candidates, key=lambda c: (c.kl, -c.speed)):
            if not front or one.speed > front[-1].speed:
                front.append(one)
        return front

    @property
    def advice(self) -> str:
        sound = [c for c in self.candidates if c.verdict not in ("fail", "invalid")]
        if not sound:
            return "No variant is within budget."
        best = max(sound, key=lambda candidate: candidate.speed)
        relative = f" ({times(best.relative_speed)} its reference)" if best.relative_speed else ""
        memory = f", {self.memory_label} {size(best.memory)}" if best.memory else ""
        doubt = " One of its checks is inconclusive." if best.verdict == "inconclusive" else ""
        return (
            f"Fastest within budget: {best.label}, at {rate(best.speed)} tokens/s{relative}, "
            f"KL {nats(best.kl)}{memory}.{doubt}"
        )


def tradeoffs(checks: Sequence[Check]) -> list[Tradeoff]:
    """On each model's first drift workload and first throughput workload."""
    found = []
    for model in dict.fromkeys(check.model for check in checks):
        own = [check for check in checks if check.model == model]
        drifts, speeds = _first(own, "kl"), _first(own, "output_tokens_per_second")
        both = [speeds[variant] for variant in speeds if variant in drifts]
        has_peak = all(check.metrics.get("peak_memory_bytes") for check in both)
        candidates = [
            Candidate(
                label=f"{check.engine} {check.build}",
                speed=check.metrics["output_tokens_per_second"] or 0.0,
                relative_speed=check.metrics.get("relative_speed"),
                kl=drifts[check.variant].metrics["kl"] or 0.0,
                memory=check.metrics.get("peak_memory_bytes" if has_peak else "weight_bytes"),
                verdict=worst(other.verdict for other in own if other.variant == check.variant),
            )
            for check in both
        ]
        if candidates:
            found.append(Tradeoff(model, candidates, "peak memory" if has_peak else "weights"))
    return found


def _first(checks: Sequence[Check], metric: str) -> dict[str, Check]:
    measured = [check for check in checks if check.metrics.get(metric) is not None]
    return {c.variant: c for c in measured if c.workload == measured[0].workload}


LINES_A_CHART = 8


class Point(NamedTuple):
    # A position in the list of nights.
    night: int
    value: float
    failed: bool


@dataclass(frozen=True)
class Chart:
    title: str
    # By variant.
    lines: dict[str, list[Point]]
    is_share: bool


@dataclass(frozen=True)
class Mark:
    night: int
    when: str
    changes: list[str]


def charts(nights: Sequence[Night]) -> list[Chart]:
    """The leading figure of each check that the last run has."""
    current = {(c.kind, c.workload, c.variant) for c in nights[-1].checks}
    groups: dict[tuple[str, str], dict[str, list[Point]]] = defaultdict(dict)
    leading = {kind: next(iter(figures)) for kind, figures in FOLLOWED.items()}
    for index, night in enumerate(nights):
        for check in night.checks:
            value = check.metrics.get(leading[check.kind])
            if value is not None and (check.kind, check.workload, check.variant) in current:
                lines = groups[check.kind, check.workload]
                point = Point(index, value, failed=check.verdict == "fail")
                lines.setdefault(check.variant, []).append(point)
    found = []
    for (kind, workload), by_variant in groups.items():
        title, members = f"{FOLLOWED[kind][leading[kind]][0]}: {workload}", [*by_variant.items()]
        for at in range(0, len(members), LINES_A_CHART):
            found.append(Chart(title, dict(members[at : at + LINES_A_CHART]), kind == "accuracy"))
    return found


def version_marks(nights: Sequence[Night]) -> list[Mark]:
    last: dict[str, dict[str, str]] = {}
    marks = []
    for index, night in enumerate(nights):
        found: dict[str, None] = {}
        for check in night.checks:
            if check.ran and (before := last.get(check.variant)) != check.ran.versions:
                found |= dict.fromkeys(changes(before, check.ran.versions) if before else ())
                last[check.variant] = check.ran.versions
        if found:
            marks.append(Mark(index, when(night.started), list(found)))
    return marks
