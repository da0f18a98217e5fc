"""What a report says first, whatever its format: the verdict, the alerts, and what changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import GREEN, Verdict
from quantgate.errors import some
from quantgate.report.alerts import Alert, alerts
from quantgate.report.failure import unseen_facts
from quantgate.report.figures import count, nats, percent, rate, size
from quantgate.store.history import Runs
from quantgate.store.results import Results
from quantgate.store.snapshots import changes

# For each kind of check: the figures that are followed, and the least change worth a mention.
FOLLOWED: dict[str, dict[str, tuple[str, Callable[[float | None], str], float]]] = {
    "drift": {"kl": ("KL", nats, 0.05)},
    "speed": {
        "output_tokens_per_second": ("tokens/s", rate, 0.05),
        "peak_memory_bytes": ("peak memory", size, 0.05),
    },
    "accuracy": {"score": ("score", percent, 0.01)},
}
_STATES = {
    "fail": "Failed",
    "invalid": "Could not be judged",
    "inconclusive": "Inconclusive",
    "skipped": "Skipped, wholly or in part",
}


@dataclass(frozen=True)
class Overview:
    verdict: Verdict
    # Sentences that name the builds which did not pass.
    headline: list[str]
    problems: list[str]
    alerts: list[Alert]
    # Since the run before: of what ran, what could not be compared, and the figures.
    changed: list[str]
    not_compared: list[str]
    moved: list[str]


def overview(runs: Runs) -> Overview:
    """Sum up the latest run, against the one before it."""
    latest, previous = runs.latest, runs.previous
    earlier = {check.key: check for check in previous.checks} if previous else {}
    pairs = [(earlier[c.key], c) for c in latest.checks if c.key in earlier]
    moved = [
        f"{new.variant}, {new.subject}: {'; '.join(_movements(old, new))}"
        for old, new in pairs
        if new.verdict in GREEN and any(_movements(old, new))
    ]
    verdict, headline = latest.verdict, [*_headline(latest)]
    # A rerun of one check must not pass for the whole night.
    left = earlier.keys() - {check.key for check in latest.checks}
    was_red = filter(previous.is_red, previous.checks) if previous else ()
    red = dict.fromkeys(check.variant for check in was_red if check.key in left)
    unanswered = f"Red in the run before, and not run again: {some([*red], most=5)}."
    if red and verdict in GREEN:
        verdict, headline = "inconclusive", [unanswered, *headline]
    elif red:
        headline.append(unanswered)
    warnings = [f"Warning: {warning}" for warning in latest.warnings]
    return Overview(
        verdict=verdict,
        headline=headline,
        problems=[*latest.all_problems(), *runs.problems, *warnings],
        alerts=alerts(latest.checks, runs.nights),
        changed=[*_membership(latest, previous), *_provenance(pairs)] if previous else [],
        not_compared=[*_not_compared(pairs)],
        moved=moved,
    )


def _headline(results: Results) -> Iterator[str]:
    if all(check.verdict == "skipped" for check in results.checks):
        yield "Nothing was judged."
        return
    verdicts = build_verdicts(results.checks)
    for verdict, state in _STATES.items():
        if names := [name for name in verdicts if verdicts[name] == verdict]:
            yield f"{state}: {some(names, most=5)}."
    passed = sum(verdict == "pass" for verdict in verdicts.values())
    quick = ", in a quick run" if any(check.is_quick for check in results.checks) else ""
    measured = sum(check.verdict == "measured" for check in results.checks)
    gated = "gated " if measured else ""
    if measured < len(results.checks):
        yield f"{passed} of {count(len(verdicts), 'build')} passed every {gated}check{quick}."
    if measured:
        yield f"Measured with no gate: {count(measured, 'check')}."
    if results.all_problems():
        yield "The run as a whole has a problem."


def _movements(old: Check, new: Check) -> Iterator[str]:
    if old.verdict != new.verdict:
        yield f"{old.verdict} -> {new.verdict}"
    for name, (label, shown, least) in FOLLOWED[new.kind].items():
        was, now = old.metrics.get(name), new.metrics.get(name)
        if was is None or now is None or shown(was) == shown(now):
            continue
        if abs(now - was) >= least * was:
            ratio = f" ({now / was:.2f}x)" if was and new.kind != "accuracy" else ""
            yield f"{label} {shown(was)} -> {shown(now)}{ratio}"


def _membership(latest: Results, previous: Results) -> Iterator[str]:
    """The checks that have come or gone."""
    for words, ours, theirs in (("No longer run", previous, latest), ("New", latest, previous)):
        known = {check.key for check in theirs.checks}
        if only := [f"{c.variant}, {c.subject}" for c in ours.checks if c.key not in known]:
            yield f"{words}: {some(only, '; ')}"


def _provenance(pairs: Sequence[tuple[Check, Check]]) -> Iterator[str]:
    affected: dict[str, dict[str, None]] = {}
    for old, new in (pair for pair in pairs if all(check.provenance for check in pair)):
        for change in changes(old.provenance, new.provenance):
            affected.setdefault(change, {})[new.variant] = None
    for change, variants in affected.items():
        yield f"{change} ({some([*variants])})"


def _not_compared(pairs: Sequence[tuple[Check, Check]]) -> Iterator[str]:
    seen = {new.variant: new.provenance for old, new in pairs if old.provenance and new.provenance}
    hidden: dict[str, list[str]] = {}
    for variant, provenance in seen.items():
        hidden.setdefault(unseen_facts(provenance), []).append(variant)
    yield from (f"Not seen: {facts} of {some(names)}." for facts, names in hidden.items() if facts)
    if down := [*dict.fromkeys(new.variant for _, new in pairs if new.variant not in seen)]:
        yield f"Not compared, for want of a finished check in both runs: {some(down)}."
