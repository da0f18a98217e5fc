"""Figures across nights, and the nights on which a version changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantgate.report.overview import FOLLOWED, when
from quantgate.store.runs import Night
from quantgate.store.snapshots import changes

LINES_A_CHART = 8


@dataclass
class Line:
    label: str
    # Positions in the list of nights.
    nights: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    failed: list[bool] = field(default_factory=list)


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    is_share: bool


@dataclass(frozen=True)
class Mark:
    night: int
    when: str
    changes: list[str]


def charts(nights: Sequence[Night]) -> list[Chart]:
    """The leading figure of each check that the last run has."""
    current = {(c.kind, c.workload, c.variant) for c in nights[-1].checks}
    groups: dict[tuple[str, str], dict[str, Line]] = defaultdict(dict)
    leading = {kind: next(iter(figures)) for kind, figures in FOLLOWED.items()}
    for index, night in enumerate(nights):
        for check in night.checks:
            value = check.metrics.get(leading[check.kind])
            if value is not None and (check.kind, check.workload, check.variant) in current:
                lines = groups[check.kind, check.workload]
                line = lines.get(check.variant) or lines.setdefault(
                    check.variant, Line(check.variant)
                )
                line.nights.append(index)
                line.values.append(value)
                line.failed.append(check.verdict == "fail")
    found = []
    for (kind, workload), by_variant in groups.items():
        title, members = f"{FOLLOWED[kind][leading[kind]][0]}: {workload}", [*by_variant.values()]
        for at in range(0, len(members), LINES_A_CHART):
            found.append(Chart(title, members[at : at + LINES_A_CHART], kind == "accuracy"))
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
