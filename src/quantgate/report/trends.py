"""Each check's leading figure from run to run, and its plot."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.ticker import NullFormatter, PercentFormatter

from quantgate.errors import some
from quantgate.report import plots
from quantgate.report.figures import when
from quantgate.report.overview import FOLLOWED
from quantgate.store.history import Night
from quantgate.store.snapshots import changes

# Beyond this, numbers on the marks would run into each other.
_NUMBERED_MARKS = 8
# With more runs than this, only a point with no neighbour gets a dot.
_DOTTED_RUNS = 40


class Point(NamedTuple):
    # NaN where the run has no figure, which breaks the line.
    value: float
    verdict: str


_NOT_RUN = Point(math.nan, "")


@dataclass(frozen=True)
class Chart:
    kind: str
    workload: str
    models: list[str]
    # By variant, a point for each run.
    lines: dict[str, list[Point]]

    @property
    def title(self) -> str:
        label, *_ = next(iter(FOLLOWED[self.kind].values()))
        workload = "" if self.workload == "default" else f", {self.workload}"
        return f"{label}{workload}: {some(self.models)}"

    def last_onset(self, variant: str) -> int | None:
        """The run in which the build began to fail. None if it has not failed, or has recovered."""
        onset = None
        for at, point in enumerate(self.lines[variant]):
            if point.verdict in ("pass", "measured", "inconclusive"):
                onset = None
            elif point.verdict == "fail" and onset is None:
                onset = at
        return onset


@dataclass(frozen=True)
class Mark:
    night: int
    when: str
    changes: list[str]


def charts(nights: Sequence[Night]) -> list[Chart]:
    """The trend charts of the checks that the last run has."""
    points = {check.key: [_NOT_RUN] * len(nights) for check in nights[-1].checks}
    leading = {kind: next(iter(figures)) for kind, figures in FOLLOWED.items()}
    for index, night in enumerate(nights):
        for check in night.checks:
            if line := points.get(check.key):
                value = check.metrics.get(leading[check.kind])
                line[index] = Point(math.nan if value is None else value, check.verdict)
    groups = defaultdict(list)
    for check in nights[-1].checks:
        if not all(math.isnan(point.value) for point in points[check.key]):
            groups[check.kind, check.workload, check.model].append(check)
    # A model's builds stay together, and models share a chart while its colours last.
    found: dict[tuple[str, str], list[Chart]] = defaultdict(list)
    size = len(plots.PALETTE)
    for (kind, workload, model), members in groups.items():
        row = found[kind, workload]
        for at in range(0, len(members), size):
            lines = {check.variant: points[check.key] for check in members[at : at + size]}
            if not row or len(row[-1].lines) + len(lines) > size:
                row.append(Chart(kind, workload, [], {}))
            row[-1].models.append(model)
            row[-1].lines.update(lines)
    return [chart for row in found.values() for chart in row]


def version_marks(nights: Sequence[Night]) -> list[Mark]:
    last: dict[str, dict[str, str]] = {}
    marks = []
    for index, night in enumerate(nights):
        found: dict[str, None] = {}
        for check in night.checks:
            before = last.get(check.variant)
            if check.ran and before != check.ran.versions:
                found |= dict.fromkeys(changes(before, check.ran.versions) if before else ())
                last[check.variant] = check.ran.versions
        if found:
            marks.append(Mark(index, when(night.started), list(found)))
    return marks


def run_labels(nights: Sequence[Night]) -> list[str]:
    """The runs' dates, with the time where most days have several runs."""
    days = [night.started[:10] for night in nights]
    if days[0] == days[-1]:
        return [night.started[11:19] for night in nights]
    if len(set(days)) * 2 < len(days):
        return [night.started[5:16].replace("T", " ") for night in nights]
    return days


@plots.styled
def trend_plot(chart: Chart, days: Sequence[str], marks: Sequence[Mark]) -> str:
    return plots.as_svg(draw_trend(chart, days, marks))


def draw_trend(chart: Chart, days: Sequence[str], marks: Sequence[Mark]) -> Any:
    axes, last = plots.new_axes(2.4), len(days) - 1
    frame = axes.get_xaxis_transform()
    for line, colour in zip(chart.lines.values(), plots.PALETTE, strict=False):
        values = [point.value for point in line]
        known = [False, *(not math.isnan(value) for value in values), False]
        dots = [
            at for at in range(len(line)) if last < _DOTTED_RUNS or not (known[at] or known[at + 2])
        ]
        axes.plot(values, color=colour, linewidth=1.2, marker=".", markevery=dots)
        if down := [at for at, point in enumerate(line) if point.verdict == "invalid"]:
            ring = {"markerfacecolor": "none", "markersize": 5, "clip_on": False}
            axes.plot(down, [0] * len(down), "o", color=colour, transform=frame, **ring)
    points = ((at, point) for line in chart.lines.values() for at, point in enumerate(line))
    if failures := [(at, point.value) for at, point in points if point.verdict == "fail"]:
        axes.plot(*zip(*failures, strict=True), "x", color=plots.FAIL, markeredgewidth=2)
    axes.vlines(
        [m.night for m in marks], 0, 1, plots.INK, ":", linewidth=0.8, alpha=0.6, transform=frame
    )
    step = len(marks) // _NUMBERED_MARKS + 1
    for number, mark in list(enumerate(marks, 1))[::-step]:
        axes.text(mark.night, 1.02, f"v{number}", transform=frame, ha="center")
    _scale(axes, chart)
    axes.set_xlim(-0.03 * last, 1.03 * last)
    ticks = [0, *([last // 2] if last > 5 or last % 2 == 0 else []), last]
    axes.set_xticks(ticks, [days[at] for at in ticks])
    axes.get_xticklabels()[-1].set_horizontalalignment("right")
    return axes


def _scale(axes: Any, chart: Chart) -> None:
    """Logarithmic where the lines lie far apart, so that a change shows in the lowest too."""
    lines = [[p.value for p in line if not math.isnan(p.value)] for line in chart.lines.values()]
    peaks = [peak for peak in map(max, lines) if peak > 0] or [1.0]
    if chart.kind == "accuracy":
        low, high = min(map(min, lines)), max(map(max, lines))
        margin = max(0.2 * (high - low), 0.01)
        axes.set_ylim(max(low - margin, 0), min(high + margin, 1))
        for line in axes.lines:
            line.set_clip_on(False)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    is_logarithmic = max(peaks) > 30 * min(peaks)
    if is_logarithmic:
        axes.set_yscale("symlog", linthresh=max(min(peaks), 1e-4), linscale=0.5)
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_ylabel("log scale")
    # The axis ends at a tick, so that the highest point lies between two.
    top = 10 ** math.ceil(math.log10(1.05 * max(peaks))) if is_logarithmic else 1.05 * max(peaks)
    axes.set_ylim(0, top)
    if not is_logarithmic:
        axes.set_ylim(0, axes.get_yticks()[-1])
    axes.yaxis.set_major_formatter(plots.PLAIN)
