"""What is not green: one alert for each build and cause, with when it began and what to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from quantgate.core.results import Check, Invocation, NextStep
from quantgate.core.rule import GREEN, RED, WORST_FIRST, Verdict
from quantgate.errors import some
from quantgate.report.failure import no_suspects, not_seen
from quantgate.report.figures import count, when
from quantgate.store.history import CheckSummary, Night
from quantgate.store.snapshots import changes

# By the verdict before an alert began, the most telling first.
_LAST_JUDGED = {
    "fail": "It was failing when it was last judged,",
    "pass": "It last passed",
    "inconclusive": "Before that it was inconclusive,",
    "measured": "Before that it was measured with no gate,",
}


@dataclass(frozen=True)
class Alert:
    """The checks of one build that did not pass, for one cause."""

    checks: list[Check]
    # When it began, and what changed then.
    onset: str
    changed: list[str]

    @property
    def variant(self) -> str:
        return self.checks[0].variant

    @property
    def verdict(self) -> Verdict:
        return self.checks[0].verdict

    @property
    def is_red(self) -> bool:
        return self.verdict in RED

    @property
    def reasons(self) -> list[tuple[str, str]]:
        """Each reason once, after the checks that have it."""
        subjects: dict[str, list[str]] = {}
        for check in self.checks:
            subjects.setdefault(check.reason, []).append(check.subject)
        return [(some(names, most=6), reason) for reason, names in subjects.items()]

    @property
    def suspects(self) -> list[str]:
        """The ranked suspects, or if there are none, what changed since the baseline."""
        ranked = [str(one) for check in self.checks for one in check.suspects]
        listed = [change for check in self.checks for change in check.changes or ()]
        return [one for one in dict.fromkeys(ranked or listed) if one not in self.changed]

    @property
    def no_suspects(self) -> str:
        return "" if self.suspects or self.changed else no_suspects(self.checks[0])

    @property
    def log(self) -> list[str]:
        return next((c.problem.log for c in self.checks if c.problem and c.problem.log), [])

    @property
    def steps(self) -> list[NextStep]:
        """The checks' next steps. Those that differ only in their tests become one."""
        found: dict[tuple[str, str], list[str]] = {}
        # An engine that is down fails all its checks alike, and one shows whether it is back.
        checks = self.checks[:1] if self.checks[0].cause == "engine" else self.checks
        for step in (step for check in checks for step in check.next_steps):
            tests = found.setdefault((step.text, step.run.command), [])
            tests += [test for test in step.run.tests if test not in tests]
        return [NextStep(text, Invocation(run, tests)) for (text, run), tests in found.items()]


def alerts(checks: Sequence[Check], nights: Sequence[Night]) -> list[Alert]:
    """The alerts of a run, the worst first. `nights` end with the run of these checks."""
    groups: dict[tuple[str, str, object], list[Check]] = {}
    for check in sorted(checks, key=lambda check: WORST_FIRST.index(check.verdict)):
        if check.verdict not in GREEN:
            groups.setdefault((check.variant, check.verdict, _cause(check)), []).append(check)
    wanted = {check.key for check in checks if check.verdict in (*RED, "skipped")}
    past: dict[tuple[str, str, str], list[_NightsCheck]] = {key: [] for key in wanted}
    for night in nights if wanted else ():
        for summary in night.checks:
            if summary.key in wanted:
                past[summary.key].append(_NightsCheck(night.started, summary))
    found = []
    for members in groups.values():
        onsets = [_onset(past[c.key]) for c in members if len(past.get(c.key, ())) > 1]
        onset = min(onsets, default=_Onset("", 0, "", []))
        found.append(Alert(members, onset.text, onset.changed))
    return found


def _cause(check: Check) -> object:
    """What groups a build's checks. Worse outputs show in drift and tasks alike, but not speed."""
    if check.verdict == "fail":
        return check.kind == "speed"
    return check.verdict == "invalid" and check.cause


class _NightsCheck(NamedTuple):
    started: str
    check: CheckSummary


class _Onset(NamedTuple):
    """How an alert began. The least is the earliest, and then the most telling."""

    started: str
    rank: int
    text: str
    changed: list[str]


def _onset(runs: Sequence[_NightsCheck]) -> _Onset:
    """When a check began to fail, or ceased to be judged, as it is in its last run.

    A run in which it was not judged neither ends a failure nor begins one.
    """
    is_failing = runs[-1].check.verdict == "fail"
    ends = [verdict for verdict in _LAST_JUDGED if not (is_failing and verdict == "fail")]
    start = max((at + 1 for at, run in enumerate(runs) if run.check.verdict in ends), default=0)
    first, *later = [run for run in runs[start:] if run.check.verdict == "fail" or not is_failing]
    state = "Failing" if is_failing else "Not judged"
    text = f"{state} since {when(first.started)}, in {len(later) + 1} runs."
    parts, rank, changed = [text if later else "New in this run."], 0, []
    if start:
        last = runs[start - 1]
        rank, changed = [*_LAST_JUDGED].index(last.check.verdict), _changes(last, first)
        parts.append(f"{_LAST_JUDGED[last.check.verdict]} on {when(last.started)}.")
        if gap := runs[start:].index(first):
            parts.append(f"Between those two, it was not judged in {count(gap, 'run')}.")
        if last.check.provenance and first.check.provenance and not changed:
            parts += ["Nothing that was recorded changed between those two."]
            parts += [not_seen(last.check.provenance)]
    else:
        parts.append("No earlier run here passed.")
    if again := [now for was, now in pairwise([first, *later]) if _changes(was, now)]:
        parts.append(
            f"It changed again on {when(again[-1].started)}, so a suspect may be from then and not "
            "from the start."
        )
    return _Onset(first.started, rank, " ".join(filter(None, parts)), changed)


def _changes(old: _NightsCheck, new: _NightsCheck) -> list[str]:
    """What changed between two runs of a check. One that ended early has no provenance."""
    before, after = old.check.provenance, new.check.provenance
    return changes(before, after) if before and after else []
