"""The builds that did not pass: what is wrong with each, since when, and what to do."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from quantgate.core.results import Check, Invocation, NextStep
from quantgate.core.rule import GREEN, WORST_FIRST, Verdict
from quantgate.errors import some
from quantgate.report.causes import likely_cause
from quantgate.report.figures import count, sentence, when
from quantgate.store.history import CheckSummary, Night
from quantgate.store.results import Results
from quantgate.store.snapshots import changes

# By a check's last verdict before its alert began.
_LAST_JUDGED = {
    "fail": "It was failing when it was last judged,",
    "pass": "It last passed",
    "inconclusive": "Before that it was inconclusive,",
    "measured": "Before that it was measured with no gate,",
}
_STATES = {"fail": "Failing", "inconclusive": "Inconclusive"}


class Onset(NamedTuple):
    """When a check got the verdict that it has now."""

    started: str
    # A short sentence with the date, and then more sentences on the runs around it.
    since: str
    background: str
    # What changed between the last good run and the first bad one.
    changed: list[str]


@dataclass(frozen=True)
class Alert:
    """The checks of one build that did not pass, for one cause."""

    checks: list[Check]
    # By subject, for the checks that an earlier run has too.
    onsets: dict[str, Onset]
    # Whether its verdict fails the run.
    is_red: bool

    @property
    def variant(self) -> str:
        return self.checks[0].variant

    @property
    def verdict(self) -> Verdict:
        return self.checks[0].verdict

    @property
    def leading(self) -> list[Check]:
        """The check that went wrong first, and any that did so then for the same reason."""

        def start(check: Check) -> tuple[bool, str]:
            onset = self.onsets.get(check.subject)
            return onset is None, onset.started if onset else ""

        first = min(self.checks, key=start)
        return [c for c in self.checks if (start(c), c.reason) == (start(first), first.reason)]

    @property
    def headline(self) -> str:
        """What is wrong with the leading checks. With no command, it includes any advice."""
        first, subjects = self.leading[0], some([check.subject for check in self.leading])
        text = first.headline if first.headline and self.steps else sentence(first.reason)
        return text if text.startswith(f"{subjects} ") else f"{subjects}: {text}"

    @property
    def since(self) -> str:
        """When the leading checks went wrong. Empty with no earlier run."""
        onset = self.onsets.get(self.leading[0].subject)
        return onset.since if onset else ""

    @property
    def history(self) -> list[str]:
        """Each account of how it began once, after the checks that it is true of."""
        texts = {name: f"{one.since} {one.background}" for name, one in self.onsets.items()}
        if len(texts) == len(self.checks) and len({*texts.values()}) == 1:
            return [*{*texts.values()}]
        return [f"{subjects}: {text}" for subjects, text in _shared(texts)]

    @property
    def changed(self) -> list[str]:
        return min(self.onsets.values()).changed if self.onsets else []

    @property
    def reasons(self) -> list[tuple[str, str]]:
        """Each reason once, after the checks that have it."""
        return _shared({check.subject: sentence(check.reason) for check in self.checks})

    @property
    def suspects(self) -> list[str]:
        """The ranked suspects, or if there are none, what changed since the baseline."""
        ranked = [str(one) for check in self.checks for one in check.suspects]
        listed = [change for check in self.checks for change in check.changes or ()]
        return [one for one in dict.fromkeys(ranked or listed) if one not in self.changed]

    @property
    def cause(self) -> str:
        """What can be said of the cause, where there is no suspect to list."""
        return "" if self.suspects or self.changed else likely_cause(self.checks[0])

    @property
    def log(self) -> list[str]:
        return next((c.problem.log for c in self.checks if c.problem and c.problem.log), [])

    @property
    def steps(self) -> list[NextStep]:
        """The checks' next steps. Those that differ only in their tests become one."""
        steps = [step for check in self.checks for step in check.next_steps]
        # After an outage one command reruns every check. The longest is a timing's, which also
        # names the history.
        is_outage = self.checks[0].cause == "engine"
        longest = {s.text: s.run.command for s in sorted(steps, key=lambda s: len(s.run.command))}
        found: dict[tuple[str, str], list[str]] = {}
        for step in steps:
            command = longest[step.text] if is_outage else step.run.command
            tests = found.setdefault((step.text, command), [])
            tests += [test for test in step.run.tests if test not in tests]
        return [NextStep(text, Invocation(run, tests)) for (text, run), tests in found.items()]


def _shared(texts: dict[str, str]) -> list[tuple[str, str]]:
    """Each different text, after the subjects that have it."""
    subjects: dict[str, list[str]] = {}
    for subject, text in texts.items():
        subjects.setdefault(text, []).append(subject)
    return [(some(names, most=6), text) for text, names in subjects.items()]


def alerts(latest: Results, nights: Sequence[Night]) -> dict[str, list[Alert]]:
    """The alerts of a run by build, the worst first. `nights` end with that run."""
    groups: dict[tuple[str, str, object], list[Check]] = {}
    for check in sorted(latest.checks, key=lambda check: WORST_FIRST.index(check.verdict)):
        if check.verdict not in GREEN:
            groups.setdefault((check.variant, check.verdict, _cause(check)), []).append(check)
    past: dict[tuple[str, str, str], list[_NightsCheck]] = {
        check.key: [] for members in groups.values() for check in members
    }
    for night in nights if past else ():
        for summary in night.checks:
            if summary.key in past:
                past[summary.key].append(_NightsCheck(night.started, summary))
    found = [
        Alert(
            members,
            {one.subject: _onset(past[one.key]) for one in members if len(past[one.key]) > 1},
            latest.is_red(members[0]),
        )
        for members in groups.values()
    ]
    builds: dict[str, list[Alert]] = {}
    for alert in sorted(found, key=lambda alert: not alert.is_red):
        builds.setdefault(alert.variant, []).append(alert)
    return builds


def _cause(check: Check) -> object:
    """What groups a build's checks. Worse outputs show in drift and tasks alike, but not speed."""
    if check.verdict == "fail":
        return check.kind == "speed"
    return check.verdict == "invalid" and check.cause


class _NightsCheck(NamedTuple):
    started: str
    check: CheckSummary


def _onset(runs: Sequence[_NightsCheck]) -> Onset:
    """When a check got the verdict of its last run.

    A run in which it was not judged neither ends a failure nor begins one.
    """
    verdict = runs[-1].check.verdict
    ends = [one for one in _LAST_JUDGED if one != verdict]
    start = max((at + 1 for at, run in enumerate(runs) if run.check.verdict in ends), default=0)
    first, *later = [
        run for run in runs[start:] if run.check.verdict == verdict or verdict not in _STATES
    ]
    state = _STATES.get(verdict, "Not judged")
    since = f"{state} since {when(first.started)} ({len(later) + 1} runs)."
    parts, changed = [], []
    if start:
        last = runs[start - 1]
        changed = _changes(last, first)
        parts.append(f"{_LAST_JUDGED[last.check.verdict]} on {when(last.started)}.")
        if gap := runs[start:].index(first):
            parts.append(f"In between, it was not judged in {count(gap, 'run')}.")
    else:
        parts.append("No earlier run in this report passed.")
    if again := [now for was, now in pairwise([first, *later]) if _changes(was, now)]:
        parts.append(
            f"The build changed again on {when(again[-1].started)}, so a suspect may date from "
            "then."
        )
    return Onset(first.started, since if later else "New in this run.", " ".join(parts), changed)


def _changes(old: _NightsCheck, new: _NightsCheck) -> list[str]:
    """What changed between two runs of a check. One that ended early has no provenance."""
    before, after = old.check.provenance, new.check.provenance
    return changes(before, after) if before and after else []
