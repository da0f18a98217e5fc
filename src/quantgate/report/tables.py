"""The tables that every format shows. Words go first, figures next, and a verdict last."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantgate.gates.speed_metrics import PERCENTILES
from quantgate.report.figures import milliseconds, percent
from quantgate.report.rows import headings, rows_by_model
from quantgate.results.checks import Check


@dataclass(frozen=True)
class Table:
    title: str
    heads: list[str]
    rows: list[list[str]]


def matrix_tables(checks: Sequence[Check]) -> Iterator[Table]:
    for model, rows in rows_by_model(checks).items():
        yield Table(model, headings(rows), [row.cells() for row in rows])


def serving_table(checks: Sequence[Check]) -> Table:
    spans = {"ttft": "first token", "tpot": "per token", "latency": "whole request"}
    rows = [
        [
            f"{check.variant} ({check.workload})",
            *(
                " / ".join(milliseconds(check.metrics.get(f"{s}_p{p}")) for p in PERCENTILES)
                for s in spans
            ),
            f"{check.metrics['errors']:.0f}",
            check.verdict,
        ]
        for check in checks
        if check.kind == "speed" and "errors" in check.metrics
    ]
    return Table("Serving", ["ms: median / p90 / p99", *spans.values(), "errors", "verdict"], rows)


def accuracy_table(checks: Sequence[Check]) -> Table:
    rows = []
    for check in (check for check in checks if check.kind == "accuracy"):
        get = check.metrics.get
        drop = flips = "-"
        if get("drop") is not None:
            middle, low, high = (
                100 * (get(name) or 0) for name in ("drop", "drop_low", "drop_high")
            )
            drop = f"{middle:.1f} [{low:.1f}, {high:.1f}]"
            flips = f"{get('right_to_wrong'):.0f}/{get('wrong_to_right'):.0f}"
        shares = map(percent, (get("score"), get("reference_score")))
        label = f"{check.variant} ({check.workload})"
        rows.append([label, f"{get('items') or 0:.0f}", *shares, drop, flips, check.verdict])
    heads = ["task", "items", "score", "against", "drop [95%]", "down/up", "verdict"]
    return Table("Accuracy", heads, rows)
