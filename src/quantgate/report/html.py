"""The report as one HTML file, which loads nothing and runs no script."""

import math
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from quantgate.report import figures, plots
from quantgate.report.attribution import sentences
from quantgate.report.overview import overview, tradeoffs, when
from quantgate.report.tables import accuracy_table, matrix_tables, serving_table
from quantgate.report.task_summary import flip_lines
from quantgate.store.history import Runs
from quantgate.verdicts.check import WORST_FIRST, Check, WorstPrompt
from quantgate.verdicts.statistics import common_prefix

_PROMPTS_OF_A_PASS = 2
_SHADES = 4
_TRACES = 8


class Exhibit(NamedTuple):
    prompt: WorstPrompt
    # The reference's tokens, each with its KL and a shade from 0 up.
    tokens: list[tuple[str, float, int]]
    # The variant's text, up to and from where it leaves the reference's.
    shared: str
    own: str


def as_html(runs: Runs) -> str:
    checks, nights = runs.latest.checks, runs.nights
    marks = plots.version_marks(nights)
    days = [night.started[:10] for night in nights]
    if len(set(days)) * 2 < len(days) or days[0] == days[-1]:
        days = [night.started[5:16].replace("T", " ") for night in nights]
    drifting = sorted(
        (c for c in checks if c.worst_prompts and (c.verdict != "pass" or c.build != c.reference)),
        key=lambda check: WORST_FIRST.index(check.verdict),
    )
    traced = sorted(
        (check for check in checks if any(block.has_moved for block in check.blocks)),
        key=lambda c: (WORST_FIRST.index(c.verdict), -(c.metrics.get("layer_trace") or 0)),
    )
    environment = Environment(
        loader=PackageLoader("quantgate.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        nats=figures.nats, rate=figures.rate, size=figures.size, when=when, typed=_typed
    )
    return environment.get_template("report.html").render(
        runs=runs,
        overview=overview(runs),
        matrix=list(matrix_tables(checks)),
        serving=serving_table(checks),
        accuracy=accuracy_table(checks),
        flips=[(check, _flips(check)) for check in checks if check.details.get("fallen")],
        notes=list(dict.fromkeys(note for check in checks for note in check.notes)),
        tradeoffs=[(found, Markup(plots.tradeoff_plot(found))) for found in tradeoffs(checks)],
        load_curves=[(c, Markup(plots.load_plot(c))) for c in plots.load_curves(checks)],
        trends=[
            (chart, Markup(plots.trend_plot(chart, days, marks)))
            for chart in (plots.charts(nights) if len(nights) > 2 else ())
        ],
        traces=[(check, Markup(plots.trace_plot(check.blocks))) for check in traced[:_TRACES]],
        attributions=[
            (check, sentences(found), Markup(plots.heat_map(found)))
            for check, found in runs.attributions[:_TRACES]
        ],
        marks=marks,
        palette=plots.PALETTE,
        exhibits=[(check, _exhibits(check)) for check in drifting],
    )


def _flips(check: Check) -> list[str]:
    return flip_lines(check.details["causes"], check.details["fallen"], check.details["binary"])


def _exhibits(check: Check) -> list[Exhibit]:
    found = []
    for prompt in check.worst_prompts[: _PROMPTS_OF_A_PASS if check.verdict == "pass" else None]:
        pieces = prompt.positions or [(prompt.reference_text, 0.0)]
        at = common_prefix(prompt.reference_text, prompt.text)
        tokens = [(piece, kl, _shade(kl)) for piece, kl in pieces]
        found.append(Exhibit(prompt, tokens, prompt.text[:at], prompt.text[at:]))
    return found


def _shade(kl: float) -> int:
    """One step for each half of a power of ten, from 0.03 nats to 1."""
    return min(max(math.floor(2 * math.log10(max(kl, 1e-9))) + _SHADES, 0), _SHADES)


def _typed(text: str) -> str:
    """A browser would drop or act on control characters, so they are spelled out."""
    return "".join(c if c in "\n\t" else figures.printable(c) for c in text)
