"""Checks for other programs: CSV, and properties for JUnit."""

import csv
import io
from collections.abc import Sequence

from quantgate.data.cells import guarded
from quantgate.report.figures import printable
from quantgate.store.runs import Night
from quantgate.verdicts.check import Check

_COLUMNS = (
    "id",
    "kind",
    "variant",
    "engine",
    "model",
    "quantization",
    "workload",
    "verdict",
    "reason",
)


def properties(check: Check) -> list[tuple[str, object]]:
    values = {"verdict": check.verdict, "reason": printable(check.reason), **check.metrics}
    return [(f"{check.kind}.{name}", value) for name, value in values.items() if value is not None]


def as_csv(nights: Sequence[Night]) -> str:
    """One row for each check of each run, and one column for each metric."""
    metrics = list(
        dict.fromkeys(name for n in nights for check in n.checks for name in check.metrics)
    )
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(guarded, ["run", "started", *_COLUMNS, *metrics]))
    for night in nights:
        for check in night.checks:
            words = [night.run, night.started, *(getattr(check, name) for name in _COLUMNS)]
            writer.writerow([*map(guarded, words), *map(check.metrics.get, metrics)])
    return buffer.getvalue()
