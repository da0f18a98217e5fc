"""What a report says first, whatever its format: the verdict, the alerts, and what changed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import GREEN, RED, Verdict
from quantgate.errors import some
from quantgate.report.alerts import Alert, alerts
from quantgate.report.causes import hidden_facts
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
# By verdict, what is said of one build and of several.
_STATES: dict[Verdict, tuple[str, str]] = {
    "fail": ("failed", "failed"),
    "invalid": ("could not be judged", "could not be judged"),
    "inconclusive": ("was inconclusive", "were inconclusive"),
    "skipped": ("had a skipped check", "had skipped checks"),
    "pass": ("passed", "passed"),
    "measured": ("was only measured", "were only measured"),
}


@dataclass(frozen=True)
class Overview:
    """The facts at the top of a report."""

    verdict: Verdict
    # Sentences that count the builds by their verdicts.
    headline: list[str]
    problems: list[str]
    # By build, the worst first.
    alerts: dict[str, list[Alert]]
    # Since the run before: what changed, what is known not to have or cannot be seen, and the
    # figures that moved.
    changed: list[str]
    compared: list[str]
    moved: list[str]


def overview(runs: Runs) -> Overview:
    """Sum up the latest run, against the one before it."""
    latest, previous = runs.latest, runs.previous
    earlier = {check.key: check for check in previous.checks} if previous else {}
    pairs = [(earlier[c.key], c) for c in latest.checks if c.key in earlier]
    moved = [
        f"{new.variant}, {new.subject}: {'; '.join(_movements(old, new))}"
        for old, new in pairs
        if new.verdict not in RED and any(_movements(old, new))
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
        alerts=alerts(latest, runs.nights),
        changed=[*_membership(latest, previous), *_provenance(pairs)] if previous else [],
        compared=[*_compared(pairs)],
        moved=moved,
    )


def _headline(results: Results) -> Iterator[str]:
    if all(check.verdict == "skipped" for check in results.checks):
        yield "Nothing was judged."
        return
    if results.all_problems():
        yield "The run as a whole has a problem."
    builds = Counter(build_verdicts(results.checks).values())
    counts = [
        f"{builds[verdict]} {words[builds[verdict] > 1]}"
        for verdict, words in _STATES.items()
        if verdict in builds
    ]
    listed = " and ".join(filter(None, [", ".join(counts[:-1]), counts[-1]]))
    quick = ", in a quick run" if any(check.is_quick for check in results.checks) else ""
    if len(builds) == 1:
        [(verdict, total)] = builds.items()
        subject = {1: "The build", 2: "Both builds"}.get(total, f"All {total} builds")
        yield f"{subject} {_STATES[verdict][total > 1]}{quick}."
    else:
        yield f"Of {builds.total()} builds, {listed}{quick}."
    if measured := sum(check.verdict == "measured" for check in results.checks):
        yield f"Only measured, and not gated: {count(measured, 'check')}."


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


def _compared(pairs: Sequence[tuple[Check, Check]]) -> Iterator[str]:
    """Says which builds are known to be unchanged, and of which that cannot be known."""
    both = {new.variant: (old, new) for old, new in pairs if old.provenance and new.provenance}
    unchanged, hidden = [], defaultdict(list)
    for variant, (old, new) in both.items():
        if facts := hidden_facts(new.provenance):
            hidden[facts].append(variant)
        elif not changes(old.provenance, new.provenance):
            unchanged.append(variant)
    if unchanged:
        yield f"The weights, settings, versions and device are unchanged for: {some(unchanged)}."
    for facts, names in hidden.items():
        yield f"A change may be hidden where the engine does not reveal its {facts}: {some(names)}."
    if down := [*dict.fromkeys(new.variant for _, new in pairs if new.variant not in both)]:
        yield f"Not compared, since no check finished in both runs: {some(down)}."
