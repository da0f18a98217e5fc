"""A task's figures, and a paired comparison, in words."""

import statistics
from collections.abc import Mapping, Sequence

from quantgate.report.figures import percent, printable

Figures = Mapping[str, float | None]
_LABELS = {"chrf": "chrF++", "bleu": "BLEU", "valid_json_rate": "valid JSON rate"}
_SHARES = ("accuracy", "coverage", "mean_score")


def summary_lines(title: str, figures: Figures, notes: Sequence[str]) -> list[str]:
    shown = {_LABELS.get(k, k.replace("_", " ")): _figure(k, v) for k, v in figures.items()}
    width = max(map(len, shown))
    rows = [f"  {label:<{width}}  {value}" for label, value in shown.items()]
    return [printable(title), *rows, *(f"  {printable(note)}" for note in notes)]


def spread_line(name: str, runs: Sequence[Figures]) -> str | None:
    """The mean and the standard deviation of the headline figure, over several runs."""
    key = next(
        (k for k in ("accuracy", "chrf", "mean_score") if all(r.get(k) is not None for r in runs)),
        None,
    )
    if key is None or len(runs) < 2:
        return None
    values = [run[key] or 0.0 for run in runs]
    mean, spread, low, high = (
        _figure(key, v)
        for v in (statistics.fmean(values), statistics.stdev(values), min(values), max(values))
    )
    label = _LABELS.get(key, key.replace("_", " "))
    return (
        f"{name}, {len(runs)} runs: {label} {mean} ± {spread} (standard deviation), {low} to {high}"
    )


def flip_lines(
    causes: Mapping[str, Mapping[str, int]], fallen: Sequence[str], binary: bool
) -> list[str]:
    labels = (
        ("right to wrong", "wrong to right") if binary else ("items that fell", "items that rose")
    )
    lines = []
    for label, counts in zip(labels, causes.values(), strict=True):
        why = ", ".join(
            f"{count} {outcome}" for outcome, count in sorted(counts.items(), key=lambda e: -e[1])
        )
        lines.append(printable(f"  {label}: {sum(counts.values())}" + (f" ({why})" if why else "")))
    if fallen:
        lines.append(
            printable(f"  worse now: {', '.join(fallen[:8])}{', ...' * (len(fallen) > 8)}")
        )
    return lines


def _figure(name: str, value: float | None) -> str:
    if name in _SHARES or name.endswith("_rate"):
        return percent(value)
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
