"""The report as one HTML file, which loads nothing and runs no script."""

import operator
import re
from collections import defaultdict

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from quantgate.core.payloads import AccuracyPayload
from quantgate.core.results import Check
from quantgate.core.rule import RED, WORST_FIRST
from quantgate.report import exhibits, figures, plots, trends
from quantgate.report.accuracy import flip_lines
from quantgate.report.drift import attribution_sentences, block_change
from quantgate.report.overview import overview
from quantgate.report.tables import (
    accuracy_table,
    kl_legend,
    matrix_tables,
    serving_table,
    speed_legend,
)
from quantgate.report.terms import Glossary
from quantgate.report.tradeoff import tradeoffs
from quantgate.store.history import Runs

# Of builds that are not red, this many get a plot of their own.
_PLOTTED = 8


class _Anchors:
    """Gives each piece of evidence an id, so that the alerts of its checks can link to it."""

    def __init__(self) -> None:
        self._links: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
        self._count = 0

    def anchor(self, title: str, *keys: tuple[str, str, str]) -> str:
        self._count += 1
        for key in keys:
            self._links[key][f"e{self._count}"] = title
        return f"e{self._count}"

    def links(self, checks: list[Check]) -> dict[str, str]:
        found = ((id_, title, c) for c in checks for id_, title in self._links[c.key].items())
        return {id_: f"{check.subject}: {title}" for id_, title, check in found}


def as_html(runs: Runs) -> str:
    """The report on the latest run, with trends over all of them."""
    nights, in_order, evidence = runs.nights, runs.latest.checks, _Anchors()
    checks = sorted(in_order, key=lambda check: WORST_FIRST.index(check.verdict))
    marks, days = trends.version_marks(nights), trends.run_labels(nights)
    charts = trends.charts(nights) if len(nights) > 2 else []
    traced = sorted(
        (check for check in checks if any(block.has_moved for block in check.blocks)),
        key=lambda c: (WORST_FIRST.index(c.verdict), -(c.metrics.get("layer_trace") or 0)),
    )
    glossary = Glossary()
    environment = Environment(
        loader=PackageLoader("quantgate.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        when=figures.when,
        nats=figures.nats,
        equivalent_bits=figures.equivalent_bits,
        typed=_typed,
        text_of=exhibits.text_of,
        block_change=block_change,
        new_terms=lambda html: glossary.new_terms(_shown_text(html)),
    )
    environment.tests.update(contains=operator.contains)
    return environment.get_template("report.html").render(
        runs=runs,
        overview=overview(runs),
        matrix=list(matrix_tables(in_order)),
        kl_legend=kl_legend(in_order),
        speed_legend=speed_legend(in_order),
        serving=serving_table(in_order),
        accuracy=accuracy_table(in_order),
        notes=list(dict.fromkeys(note for check in in_order for note in check.notes)),
        tradeoffs=[(one, Markup(plots.tradeoff_plot(one))) for one in tradeoffs(in_order, nights)],
        ladders=[(one, Markup(plots.ladder_plot(one))) for one in plots.ladders(in_order)],
        servers=[check for check in in_order if check.behaviours],
        load_curves=[(c, Markup(plots.load_plot(c))) for c in plots.load_curves(in_order)],
        exhibits=[
            (evidence.anchor("worst prompts", c.key), c, exhibits.ordering(c), exhibits.exhibits(c))
            for c in checks
            if c.worst_prompts and (c.verdict != "pass" or not c.is_reference)
        ],
        flips=[
            (
                evidence.anchor("items that changed", check.key),
                check,
                flip_lines(check.payload.flips),
            )
            for check in checks
            if isinstance(check.payload, AccuracyPayload)
            and check.payload.flips
            and check.payload.flips.fallen
        ],
        traces=[
            (evidence.anchor("layer trace", c.key), c, Markup(plots.trace_plot(c.blocks)))
            for number, c in enumerate(traced)
            if number < _PLOTTED or c.verdict in RED
        ],
        attributions=[
            (
                evidence.anchor("drift by module", c.key),
                c,
                attribution_sentences(found),
                Markup(plots.heat_map(found)),
            )
            for c, found in runs.attributions
        ],
        trends=[
            (
                evidence.anchor("trend", *((v, chart.kind, chart.workload) for v in chart.lines)),
                chart,
                Markup(trends.trend_plot(chart, days, marks)),
            )
            for chart in charts
        ],
        trend_verdicts={p.verdict for c in charts for line in c.lines.values() for p in line},
        links=evidence.links,
        marks=marks,
        palette=plots.PALETTE,
    )


def _shown_text(html: str) -> str:
    """The words of a part of the page, without its plots, commands and quoted prompts."""
    return re.sub(r"(?s)<(svg|pre)\b.*?</\1>|<[^>]*>", " ", html)


def _typed(text: str) -> str:
    """`text` with its control characters spelled out, which a browser would drop or act on."""
    return "".join(c if c in "\n\t" else figures.printable(c) for c in text)
