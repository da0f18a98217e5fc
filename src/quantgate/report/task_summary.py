"""Formats a task's metrics, and the flips of a paired comparison."""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from quantgate.core.payloads import Flips
from quantgate.errors import some
from quantgate.report.figures import percent, printable

Figures = Mapping[str, float | None]
_LABELS = {"chrf": "chrF++", "bleu": "BLEU", "valid_json_rate": "valid JSON rate"}
_HEADLINES = ("accuracy", "chrf", "mean_score")
_SHARES = ("accuracy", "coverage", "mean_score")
# These metrics keep their names, and the four digits of lm-eval's own tables.
_LM_EVAL = "lm_eval:"


def summary_lines(title: str, figures: Figures, notes: Sequence[str]) -> list[str]:
    shown = {_label(k): _figure(k, v) for k, v in figures.items()}
    width = max(map(len, shown))
    rows = [f"  {label:<{width}}  {value}" for label, value in shown.items()]
    return [printable(title), *rows, *(f"  {printable(note)}" for note in notes)]


def spread_line(name: str, runs: Sequence[Figures]) -> str | None:
    """The mean and the standard deviation of the headline figure, over several runs."""
    known = [key for key in _HEADLINES if all(run.get(key) is not None for run in runs)]
    if not known or len(runs) < 2:
        return None
    key = known[0]
    values = [run[key] or 0.0 for run in runs]
    mean, spread, low, high = (
        _figure(key, v)
        for v in (statistics.fmean(values), statistics.stdev(values), min(values), max(values))
    )
    spread_text = f"{mean} ± {spread} (standard deviation), {low} to {high}"
    return f"{name}, {len(runs)} runs: {_label(key)} {spread_text}"


def flip_lines(flips: Flips) -> list[str]:
    """How many items changed each way, why, and the first few that got worse."""
    labels = ("items that fell", "items that rose")
    if flips.is_binary:
        labels = ("right to wrong", "wrong to right")
    lines = []
    for label, counts in zip(labels, (flips.right_to_wrong, flips.wrong_to_right), strict=True):
        why = ", ".join(f"{count} {outcome}" for outcome, count in Counter(counts).most_common())
        lines.append(f"  {label}: {sum(counts.values())}" + (f" ({why})" if why else ""))
    if flips.fallen:
        lines.append(f"  worse now: {some(flips.fallen, most=8)}")
    return [printable(line) for line in lines]


def _label(name: str) -> str:
    return name if name.startswith(_LM_EVAL) else _LABELS.get(name, name.replace("_", " "))


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name.startswith(_LM_EVAL):
        return f"{value:.4f}"
    if name in _SHARES or name.endswith("_rate"):
        return percent(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
