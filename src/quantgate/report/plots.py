"""The report's plots, as inline SVG that follows the page's theme."""

import io
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any, NamedTuple

import matplotlib
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter, PercentFormatter

from quantgate.config.throughput import SPEED
from quantgate.report.overview import FOLLOWED, Tradeoff, when
from quantgate.store.attribution import Attribution
from quantgate.store.history import Night
from quantgate.store.snapshots import changes
from quantgate.verdicts.check import BlockShift, Check
from quantgate.verdicts.suspects import layer_of

# Each has enough contrast on both the light and the dark page.
PALETTE = ("#2f7ed8", "#e08a00", "#1a9e77", "#c45cc0", "#8c7b3f", "#18a5bd", "#8468e0", "#8a8f98")
_FAIL = "#e5484d"
# Replaced by the page's own text colour.
_INK = "#010203"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "quantgate",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.12,
    **{f"{part}.color": _INK for part in ("text", "xtick", "ytick", "grid")},
    "axes.labelcolor": _INK,
    "axes.edgecolor": _INK,
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
# Beyond this, numbers on the marks would run into each other.
_NUMBERED_MARKS = 12
_SPANS = {"ttft": "first token", "tpot": "per token"}


def _axes(height: float) -> Any:
    figure = Figure(figsize=(4.8, height))
    # Fixed margins: a layout engine would draw every figure twice.
    figure.subplots_adjust(left=0.15, right=0.96, top=0.92, bottom=0.55 / height)
    return figure.add_subplot()


def _as_svg(axes: Any) -> str:
    buffer, blank = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        axes.figure.savefig(buffer, format="svg", transparent=True, metadata=blank)
    text = buffer.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :]).replace(_INK, "currentColor")


@matplotlib.rc_context(_STYLE)
def tradeoff_plot(tradeoff: Tradeoff) -> str:
    """Variants are numbered, as the list beside the plot is."""
    points, front = tradeoff.candidates, tradeoff.front
    largest = max(point.memory or 0 for point in points) or 1
    axes = _axes(3.6)
    steps = [p.kl for p in front], [p.speed for p in front]
    axes.step(*steps, "--", where="post", color=_INK, linewidth=1, alpha=0.6)
    for number, point in enumerate(points, 1):
        failed = point.verdict in ("fail", "invalid")
        colour = _FAIL if failed else PALETTE[0] if point in front else PALETTE[-1]
        area = max(1100 * (point.memory or 0) / largest, 120)
        axes.scatter(point.kl, point.speed, area, color=colour, alpha=0.45, zorder=3, clip_on=False)
        axes.text(point.kl, point.speed, str(number), ha="center", va="center", zorder=4)
    axes.set_xscale("symlog", linthresh=0.001, linscale=0.5)
    axes.set_xlim(-0.0005, max(2 * max(point.kl for point in points), 0.01))
    axes.set_xticks([x for x in (0, 0.001, 0.01, 0.1, 1, 10) if x <= axes.get_xlim()[1]])
    axes.set_ylim(0, 1.15 * max(point.speed for point in points))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.yaxis.set_major_formatter(_PLAIN)
    axes.set_xlabel("KL from the reference (less is better)")
    axes.set_ylabel("output tokens/s")
    return _as_svg(axes)


@matplotlib.rc_context(_STYLE)
def trace_plot(blocks: Sequence[BlockShift]) -> str:
    axes, places = _axes(2.7), range(len(blocks))
    distances, noises = [b.distance for b in blocks], [b.noise for b in blocks]
    axes.fill_between(places, noises, color=PALETTE[-1], alpha=0.3, linewidth=0)
    axes.plot(places, [b.noise * b.limit for b in blocks], "--", color=_INK, linewidth=0.8)
    axes.plot(places, distances, color=PALETTE[0], linewidth=1.2)
    if beyond := [(at, block.distance) for at, block in enumerate(blocks) if block.is_beyond]:
        axes.plot(*zip(*beyond, strict=True), ".", color=_FAIL)
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
    axes.set_ylim(0, 2 * max(*distances, *noises))
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0%}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(
        lambda x, _: str(layer_of(blocks[int(x)].name)) if 0 <= x < len(blocks) else ""
    )
    axes.set_xlabel("layer")
    return _as_svg(axes)


@matplotlib.rc_context(_STYLE)
def heat_map(found: Attribution) -> str:
    """The colours follow the square root of a share, so that one large module hides no other."""
    shares = found.shares(lambda module: (module.kind, module.layer))
    kinds = [*dict.fromkeys(kind for kind, _ in shares)]
    layers = range(max(layer for _, layer in shares) + 1)
    cells = [[shares.get((kind, layer), math.nan) for layer in layers] for kind in kinds]
    axes = _axes(1.5 + 0.22 * len(kinds))
    axes.figure.subplots_adjust(left=0.27, right=0.94, top=0.97)
    axes.grid(False)
    scale = PowerNorm(0.5, 0, max(shares.values()))
    image = axes.imshow(cells, "YlOrRd", scale, aspect="auto", interpolation="none")
    axes.set_yticks(range(len(kinds)), [kind.split(".", 1)[-1][-18:] for kind in kinds], fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("layer")
    bar = axes.figure.colorbar(image, format=PercentFormatter(1), ticks=MaxNLocator(4), pad=0.02)
    bar.set_label("share of the KL (root scale)", fontsize=8)
    return _as_svg(axes)


@dataclass(frozen=True)
class LoadCurves:
    """One kind of latency, as the load on each variant rises."""

    title: str
    label: str
    # By variant: output tokens a second, and the latency in milliseconds.
    lines: dict[str, list[tuple[float, float]]]
    slo: float | None


def load_curves(checks: Sequence[Check]) -> Iterator[LoadCurves]:
    """For each model and serving workload, over its levels or the rates of its sweep."""
    groups: dict[tuple[str, str], list[Check]] = defaultdict(list)
    for check in checks:
        if "level" in check.details:
            groups[check.model, check.details["level"][0]].append(check)
    for ((model, name), levels), (span, label) in product(groups.items(), _SPANS.items()):
        lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for check in sorted(levels, key=lambda check: check.details["level"]):
            for point in check.details.get("sweep") or [check.metrics]:
                if seconds := point.get(f"{span}_p90"):
                    lines[check.variant].append((point[SPEED], 1000 * seconds))
        slo = levels[0].timing and levels[0].timing.slo.get(span)
        # A single dot says less than the table does.
        for at in range(0, len(lines) if sum(map(len, lines.values())) > 1 else 0, len(PALETTE)):
            some = dict([*lines.items()][at : at + len(PALETTE)])
            yield LoadCurves(f"{model}: {name}", label, some, 1000 * slo if slo else None)


@matplotlib.rc_context(_STYLE)
def load_plot(curves: LoadCurves) -> str:
    axes = _axes(2.9)
    axes.figure.subplots_adjust(left=0.21)  # Milliseconds run to five digits.
    for line, colour in zip(curves.lines.values(), PALETTE, strict=False):
        axes.plot(*zip(*line, strict=True), "o-", color=colour, linewidth=1.2, markersize=4)
    if curves.slo:
        axes.axhline(curves.slo, linestyle="--", color=_INK, linewidth=0.8)
    speeds, latencies = zip(*chain(*curves.lines.values()), strict=True)
    axes.set_xlim(0, 1.08 * max(speeds))
    if max(latencies) > 30 * min(latencies):  # A saturated level would flatten all the others.
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.12 * max(*latencies, curves.slo or 0))
    axes.xaxis.set_major_formatter(_PLAIN)
    axes.yaxis.set_major_formatter(_PLAIN)
    axes.set_xlabel("output tokens/s")
    axes.set_ylabel(f"{curves.label}, p90 (ms)")
    return _as_svg(axes)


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
        for at in range(0, len(members), len(PALETTE)):
            found.append(Chart(title, dict(members[at : at + len(PALETTE)]), kind == "accuracy"))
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


@matplotlib.rc_context(_STYLE)
def trend_plot(chart: Chart, days: Sequence[str], marks: Sequence[Mark]) -> str:
    axes = _axes(2.7)
    for line, colour in zip(chart.lines.values(), PALETTE, strict=False):
        nights, values, _ = zip(*line, strict=True)
        marker = "." if len(line) < 40 else None
        axes.plot(nights, values, color=colour, linewidth=1.2, marker=marker)
    failures = [(p.night, p.value) for line in chart.lines.values() for p in line if p.failed]
    if failures:
        axes.plot(*zip(*failures, strict=True), "x", color=_FAIL, markeredgewidth=2)
    top = axes.get_xaxis_transform()
    axes.vlines([m.night for m in marks], 0, 1, _INK, ":", linewidth=0.8, alpha=0.6, transform=top)
    step = len(marks) // _NUMBERED_MARKS + 1
    for number, mark in list(enumerate(marks, 1))[::-step]:
        axes.text(mark.night, 1.02, f"v{number}", transform=top, ha="center", fontsize=8)
    _scale(axes, chart)
    axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.xaxis.set_major_formatter(lambda x, _: days[int(x)] if 0 <= x < len(days) else "")
    return _as_svg(axes)


def _scale(axes: Any, chart: Chart) -> None:
    """Logarithmic where the lines lie far apart, so that a change shows in the lowest too."""
    peaks = [peak for line in chart.lines.values() if (peak := max(p.value for p in line)) > 0]
    if chart.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        return
    if peaks and max(peaks) > 30 * min(peaks):
        axes.set_yscale("symlog", linthresh=max(min(peaks), 1e-4), linscale=0.5)
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_ylim(0, (max(peaks) if peaks else 1) * 1.12)
    axes.yaxis.set_major_formatter(_PLAIN)
