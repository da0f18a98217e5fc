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
from quantgate.core.payloads import (
    BlockShift,
    DriftPayload,
    Level,
    Metrics,
    SpeedPayload,
    decoder_blocks,
    layer_of,
)
from quantgate.core.results import Check
from quantgate.core.rule import GREEN
from quantgate.report.tradeoff import Tradeoff
from quantgate.store.attribution import Attribution

# Each has enough contrast on both the light and the dark page.
PALETTE = ("#2f7ed8", "#e08a00", "#1a9e77", "#c45cc0", "#8c7b3f", "#18a5bd", "#8468e0", "#8a8f98")
FAIL = "#e5484d"
# Replaced by the page's own text colour.
INK = "#010203"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "quantgate",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.12,
    **{f"{part}.color": INK for part in ("text", "xtick", "ytick", "grid")},
    "axes.labelcolor": INK,
    "axes.edgecolor": INK,
}
PLAIN = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
styled = matplotlib.rc_context(_STYLE)
_LEAST_PLOTTED_KL = 1e-4
_SPANS = {"ttft": "first token", "tpot": "per token"}


def new_axes(height: float) -> Any:
    # So narrow that its text can still be read when it is scaled down to a phone's width.
    figure = Figure(figsize=(3.9, height))
    # Fixed margins: a layout engine would draw every figure twice.
    figure.subplots_adjust(left=0.2, right=0.96, top=0.9, bottom=0.55 / height)
    return figure.add_subplot()


def as_svg(axes: Any) -> str:
    buffer, blank = io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        axes.figure.savefig(buffer, format="svg", transparent=True, metadata=blank)
    text = buffer.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", text[text.index("<svg") :]).replace(INK, "currentColor")


@styled
def tradeoff_plot(tradeoff: Tradeoff) -> str:
    """Plot speed or cost against KL. Builds are numbered, as the list beside the plot is."""
    points, front = tradeoff.candidates, tradeoff.front
    axes = new_axes(3.0)
    steps = [p.kl for p in front], [p.figure.value for p in front]
    axes.step(*steps, "--", where="post", color=INK, linewidth=1, alpha=0.6)
    for number, point in enumerate(points, 1):
        value, *bounds = point.figure
        colour = PALETTE[0] if point in front else PALETTE[-1]
        colour = colour if point.is_sound else FAIL
        axes.scatter(point.kl, value, 260, color=colour, alpha=0.45, zorder=3, clip_on=False)
        axes.text(point.kl, value, str(number), ha="center", va="center", zorder=4)
        if point.figure.is_bounded:
            axes.plot([point.kl] * 2, bounds, "_-", color=colour, linewidth=1)
    axes.set_xscale("symlog", linthresh=0.001, linscale=0.5)
    axes.set_xlim(-0.0005, max(2 * max(point.kl for point in points), 0.01))
    axes.set_xticks([x for x in (0, 0.001, 0.01, 0.1, 1, 10) if x <= axes.get_xlim()[1]])
    tops = (p.figure.high if p.figure.is_bounded else p.figure.value for p in points)
    axes.set_ylim(0, 1.12 * max(tops))
    axes.xaxis.set_major_formatter(PLAIN)
    axes.yaxis.set_major_formatter(PLAIN)
    axes.set_xlabel("KL (log scale; less is better)")
    axes.set_ylabel("cost of 1M output tokens" if tradeoff.is_cost else "output tokens/s")
    return as_svg(axes)


class LadderPlot(NamedTuple):
    """A model's ladder on one workload, and the builds that are placed on it."""

    title: str
    # The KL of plain rounding, by its bits.
    rungs: dict[int, float]
    checks: list[Check]


def ladders(checks: Sequence[Check]) -> list[LadderPlot]:
    """The ladders of a run. Builds with the same reference and workload share one."""
    found: dict[tuple[str, str], LadderPlot] = {}
    for check in checks:
        payload = check.payload_as(DriftPayload)
        if payload and payload.ladder and check.metrics.get("equivalent_bits") is not None:
            title = check.model if check.subject == "drift" else f"{check.model}, {check.workload}"
            ladder = LadderPlot(title, payload.ladder, [])
            found.setdefault((title, repr(payload.ladder)), ladder).checks.append(check)
    return [*found.values()]


@styled
def ladder_plot(ladder: LadderPlot) -> str:
    """Plot plain rounding's KL against its bits, and each build at its equivalent bits."""
    axes, rungs = new_axes(3.0), sorted(ladder.rungs.items())
    axes.plot(*zip(*rungs, strict=True), ".-", color=PALETTE[-1])
    for number, check in enumerate(ladder.checks, 1):
        place = check.metrics["equivalent_bits"], max(check.metrics["kl"] or 0, _LEAST_PLOTTED_KL)
        colour = PALETTE[0] if check.verdict in GREEN else FAIL
        axes.scatter(*place, 260, color=colour, alpha=0.45, zorder=3, clip_on=False)
        axes.text(*place, str(number), ha="center", va="center", zorder=4)
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter(PLAIN)
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.figure.subplots_adjust(left=0.23)
    axes.set_xlabel("bits of plain rounding")
    axes.set_ylabel("KL (log scale)")
    return as_svg(axes)


@styled
def trace_plot(blocks: Sequence[BlockShift]) -> str:
    axes, places = new_axes(2.7), range(len(blocks))
    distances, noises = [b.distance for b in blocks], [b.noise for b in blocks]
    axes.fill_between(places, noises, color=PALETTE[-1], alpha=0.3, linewidth=0)
    axes.plot(places, [b.noise * b.limit for b in blocks], "--", color=INK, linewidth=0.8)
    axes.plot(places, distances, color=PALETTE[0], linewidth=1.2)
    if beyond := [(at, block.distance) for at, block in enumerate(blocks) if block.is_beyond]:
        axes.plot(*zip(*beyond, strict=True), ".", color=FAIL)
    axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
    axes.set_ylim(0, 2 * max(*distances, *noises))
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0%}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    decoder = decoder_blocks([block.name for block in blocks])
    labels = [str(layer_of(b.name)) if b.name in decoder else "tower" for b in blocks]
    starts = sorted({labels[at]: at for at in reversed(places)}.values())
    ticks = starts[:: len(starts) // 7 + 1]
    axes.set_xticks(ticks, [labels[at] for at in ticks])
    axes.set_xlabel("layer (attention, then MLP)")
    axes.set_ylabel("change (log scale)")
    axes.figure.subplots_adjust(left=0.22)
    return as_svg(axes)


@styled
def heat_map(found: Attribution) -> str:
    """Plot each module's share of the KL, on a root scale so that no large one hides the rest."""
    shares = found.shares(lambda module: (module.kind, module.layer))
    kinds = [*dict.fromkeys(kind for kind, _ in shares)]
    layers = range(max(layer for _, layer in shares) + 1)
    cells = [[shares.get((kind, layer), math.nan) for layer in layers] for kind in kinds]
    axes = new_axes(1.5 + 0.22 * len(kinds))
    axes.figure.subplots_adjust(left=0.33, right=0.86, top=0.97)
    axes.grid(False)
    scale = PowerNorm(0.5, 0, max(shares.values()))
    image = axes.imshow(cells, "YlOrRd", scale, aspect="auto", interpolation="none")
    axes.set_yticks(range(len(kinds)), [kind.split(".", 1)[-1][-13:] for kind in kinds])
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel("layer")
    bar = axes.figure.colorbar(image, format=PercentFormatter(1), ticks=MaxNLocator(4), pad=0.02)
    bar.set_label("share of the KL")
    return as_svg(axes)


@dataclass(frozen=True)
class LoadCurves:
    """One kind of latency, as the load on each variant rises."""

    title: str
    label: str
    # By variant: output tokens a second, and the latency in milliseconds.
    lines: dict[str, list[tuple[float, float]]]
    slo: float | None

    @property
    def frontier(self) -> list[tuple[float, float]]:
        """The points that no other beats in both throughput and latency, the fastest first."""
        found: list[tuple[float, float]] = []
        for speed, latency in sorted(chain(*self.lines.values()), key=lambda p: (-p[0], p[1])):
            if not found or latency < found[-1][1]:
                found.append((speed, latency))
        return found


def load_curves(checks: Sequence[Check]) -> Iterator[LoadCurves]:
    """The curves of each model and serving workload, over its levels or the rates of its sweep."""
    groups: dict[tuple[str, str], list[tuple[Level, list[Metrics], Check]]] = defaultdict(list)
    for check in checks:
        payload = check.payload_as(SpeedPayload)
        if payload and payload.level:
            points = payload.sweep or [check.metrics]
            groups[check.model, payload.level.table].append((payload.level, points, check))
    for ((model, name), levels), (span, label) in product(groups.items(), _SPANS.items()):
        lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for _, points, check in sorted(levels, key=lambda entry: entry[0]):
            for point in points:
                if seconds := point.get(f"{span}_p90"):
                    lines[check.variant].append((point[SPEED] or 0.0, 1000 * seconds))
        slo = check.timing.slo.get(span) if check.timing else None
        if sum(map(len, lines.values())) < 2:  # A single dot says less than the table does.
            continue
        for at in range(0, len(lines), len(PALETTE)):
            some = dict([*lines.items()][at : at + len(PALETTE)])
            yield LoadCurves(f"{model}: {name}", label, some, 1000 * slo if slo else None)


@styled
def load_plot(curves: LoadCurves) -> str:
    axes = new_axes(2.9)
    axes.figure.subplots_adjust(left=0.25)  # Milliseconds run to five digits.
    for line, colour in zip(curves.lines.values(), PALETTE, strict=False):
        axes.plot(*zip(*line, strict=True), "o-", color=colour, linewidth=1.2, markersize=4)
    frontier = zip(*curves.frontier, strict=True)
    axes.plot(*frontier, color=INK, linewidth=7, alpha=0.15, solid_capstyle="round", zorder=1)
    if curves.slo:
        axes.axhline(curves.slo, linestyle="--", color=INK, linewidth=0.8)
    speeds, latencies = zip(*chain(*curves.lines.values()), strict=True)
    axes.set_xlim(0, 1.08 * max(speeds))
    if max(latencies) > 30 * min(latencies):  # A saturated level would flatten all the others.
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.12 * max(*latencies, curves.slo or 0))
    axes.xaxis.set_major_formatter(PLAIN)
    axes.yaxis.set_major_formatter(PLAIN)
    axes.set_xlabel("output tokens/s")
    scale = ", log scale" if axes.get_yscale() == "log" else ""
    axes.set_ylabel(f"{curves.label}, p90 (ms{scale})")
    return as_svg(axes)
