"""What a report says, whatever its format: the verdict, what changed, and the best variant."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from quantgate.report.failure import no_suspects
from quantgate.report.figures import nats, percent, rate, size, times
from quantgate.store.history import Runs
from quantgate.store.results import Results
from quantgate.store.snapshots import changes
from quantgate.verdicts.check import WORST_FIRST, Check, Verdict, worst

# For each kind of check: the figures that are followed, and the least change worth a mention.
FOLLOWED: dict[str, dict[str, tuple[str, Callable[[float | None], str], float]]] = {
    "drift": {"kl": ("KL", nats, 0.05)},
    "speed": {
        "output_tokens_per_second": ("tokens/s", rate, 0.05),
        "peak_memory_bytes": ("peak memory", size, 0.05),
    },
    "accuracy": {"score": ("score", percent, 0.01)},
}


@dataclass(frozen=True)
class Alert:
    """A check that did not pass."""

    check: Check
    # Its verdict and figures in the run before.
    before: str
    # The check's own suspects, or else what differs from the snapshot or from the run before.
    suspects: list[str]

    @property
    def suspects_title(self) -> str:
        return "Suspect" if self.check.suspects else "Changed"

    @property
    def no_suspects(self) -> str:
        return "" if self.suspects else no_suspects(self.check)


@dataclass(frozen=True)
class Overview:
    verdict: Verdict
    headline: str
    problems: list[str]
    alerts: list[Alert]
    # Since the run before: of what ran, and of the figures.
    changed: list[str]
    moved: list[str]


def overview(runs: Runs) -> Overview:
    latest, previous = runs.latest, runs.previous
    earlier = {_key(check): check for check in previous.checks} if previous else {}
    troubled = sorted(
        (check for check in latest.checks if check.verdict != "pass"),
        key=lambda check: WORST_FIRST.index(check.verdict),
    )
    alerts = [_alert(check, earlier.get(_key(check))) for check in troubled]
    pairs = [(earlier[_key(c)], c) for c in latest.checks if _key(c) in earlier]
    moved = []
    for old, new in pairs:
        found = [f"{old.verdict} -> pass"] * (old.verdict != "pass") + [*_movements(old, new)]
        if new.verdict == "pass" and found:
            moved.append(f"{new.variant}, {new.subject}: {'; '.join(found)}")
    changed = [*_membership(latest, previous), *_provenance(pairs)]
    problems = [*latest.all_problems(), *runs.problems]
    problems += [f"Warning: {warning}" for warning in latest.warnings]
    return Overview(latest.verdict, _headline(latest), problems, alerts, changed, moved)


def _alert(check: Check, old: Check | None) -> Alert:
    suspects = [*map(str, check.suspects)] or check.changes or []
    if old is None:
        return Alert(check, "", suspects)
    before = "; ".join([old.verdict, *_movements(old, check)])
    return Alert(check, before, suspects or _changes(old, check))


def _changes(old: Check, new: Check) -> list[str]:
    """A check that ended early has no provenance."""
    return changes(old.provenance, new.provenance) if old.provenance and new.provenance else []


def when(started: str) -> str:
    return f"{started[:10]} {started[11:16]} UTC"


def _key(check: Check) -> tuple[str, str, str]:
    return check.variant, check.kind, check.workload


def _headline(results: Results) -> str:
    counts = Counter(check.verdict for check in results.checks)
    if not counts.keys() - {"skipped"}:
        return "nothing was judged"
    told = ", ".join(f"{counts[verdict]} {verdict}" for verdict in WORST_FIRST if counts[verdict])
    told += " (a quick run)" * any("quick" in check.details for check in results.checks)
    return told + (", and the run as a whole has a problem" if results.all_problems() else "")


def _movements(old: Check, new: Check) -> Iterator[str]:
    for name, (label, shown, least) in FOLLOWED[new.kind].items():
        was, now = old.metrics.get(name), new.metrics.get(name)
        if was is None or now is None or shown(was) == shown(now):
            continue
        if abs(now - was) >= least * was:
            share = f" ({now / was - 1:+.0%})" if was and new.kind != "accuracy" else ""
            yield f"{label} {shown(was)} -> {shown(now)}{share}"


def _membership(latest: Results, previous: Results | None) -> Iterator[str]:
    """A check that has quietly gone is a change too."""
    if previous:
        for words, ours, theirs in (("No longer run", previous, latest), ("New", latest, previous)):
            known = set(map(_key, theirs.checks))
            only = [f"{c.variant}, {c.subject}" for c in ours.checks if _key(c) not in known]
            if only:
                yield f"{words}: {_some(only, '; ')}"


def _provenance(pairs: Sequence[tuple[Check, Check]]) -> Iterator[str]:
    affected: dict[str, dict[str, None]] = {}
    for old, new in pairs:
        for change in _changes(old, new):
            affected.setdefault(change, {})[new.variant] = None
    for change, variants in affected.items():
        yield f"{change} ({_some(list(variants), ', ')})"


def _some(names: Sequence[str], separator: str) -> str:
    return separator.join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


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
    # At a fixed request rate, every variant has the same throughput.
    unpaced = [check for check in checks if "request_rate" not in check.metrics]
    measured = [check for check in unpaced if check.metrics.get(metric) is not None]
    return {c.variant: c for c in measured if c.workload == measured[0].workload}
