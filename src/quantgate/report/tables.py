"""Checks as tables: for people, with labels first and the verdict last, and as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantgate.data.tables import guarded
from quantgate.report.accuracy import with_interval
from quantgate.report.figures import milliseconds, nats, percent, rate, request_rate, size, times
from quantgate.speed.metrics import PERCENTILES
from quantgate.store.history import Runs
from quantgate.verdicts.check import Check, worst

# By metric: the heading, and how the figure is shown.
_MATRIX_COLUMNS = {
    "output_tokens_per_second": ("tokens/s", rate),
    "relative_speed": ("vs {}", times),
    "bits_per_weight": ("bits", lambda bits: "-" if bits is None else f"{bits:.2f}"),
    "weight_bytes": ("weights", size),
    "peak_memory_bytes": ("peak", size),
    "kl": ("KL", nats),
    "top1_agreement": ("top-1", percent),
    "exact_match": ("exact", percent),
}
_SLO_COLUMNS = {
    "max_request_rate": ("most req/s", request_rate),
    "goodput": ("good req/s", request_rate),
    "slo_attainment": ("in SLO", percent),
}
# By metric: the heading, the scale and the decimal places.
_ACCURACY_COLUMNS = {"recovery": ("recovery, %", 100, 1), "length_ratio": ("length, x", 1, 2)}
_CSV_COLUMNS = ("id", "kind", "variant", "engine", "model", "quantization", "workload")


@dataclass(frozen=True)
class Table:
    title: str
    heads: list[str]
    rows: list[list[str]]


def matrix_tables(checks: Sequence[Check]) -> Iterator[Table]:
    """One table for each model. A row joins a variant's drift and speed on one workload name."""
    models: dict[str, dict[tuple[str, str], list[Check]]] = {}
    for check in (check for check in checks if check.kind != "accuracy"):
        rows = models.setdefault(check.model, {})
        rows.setdefault((check.variant, check.workload), []).append(check)
    for model, rows in models.items():
        reference = next(iter(rows.values()))[0].reference.partition("+")[0]
        heads = [head.format(reference) for head, _ in _MATRIX_COLUMNS.values()]
        yield Table(model, ["variant", *heads, "verdict"], [*map(_matrix_row, rows.values())])


def _matrix_row(checks: Sequence[Check]) -> list[str]:
    first = checks[0]
    workload = "" if first.workload == "default" else f" ({first.workload})"
    metrics = {k: v for c in reversed(checks) for k, v in c.metrics.items() if v is not None}
    cells = [show(metrics.get(name)) for name, (_, show) in _MATRIX_COLUMNS.items()]
    return [f"{first.engine} {first.build}{workload}", *cells, worst(c.verdict for c in checks)]


def serving_table(checks: Sequence[Check]) -> Table:
    """A sweep's row is for the highest rate that met its SLO."""
    spans = {"ttft": "first token", "tpot": "per token", "latency": "whole request"}
    served = [check for check in checks if check.kind == "speed" and "errors" in check.metrics]
    more = {
        name: column
        for name, column in _SLO_COLUMNS.items()
        if any(name in check.metrics for check in served)
    }
    rows = [
        [
            f"{check.variant} ({check.workload})",
            *(
                " / ".join(milliseconds(check.metrics.get(f"{s}_p{p}")) for p in PERCENTILES)
                for s in spans
            ),
            *(show(check.metrics.get(name)) for name, (_, show) in more.items()),
            f"{check.metrics['errors']:.0f}",
            check.verdict,
        ]
        for check in served
    ]
    heads = [*spans.values(), *(head for head, _ in more.values())]
    return Table("Serving", ["ms: median / p90 / p99", *heads, "errors", "verdict"], rows)


def accuracy_table(checks: Sequence[Check]) -> Table:
    tasks = [check for check in checks if check.kind == "accuracy"]
    more = {
        name: column
        for name, column in _ACCURACY_COLUMNS.items()
        if any(name in check.metrics for check in tasks)
    }
    rows = []
    for check in tasks:
        get = check.metrics.get
        figures = [percent(get("score")), percent(get("reference_score"))]
        figures.append(with_interval(check.metrics, "drop", 100, 1))
        gates = [gate for gate in check.gates if gate.group == check.details.get("metric")]
        if get("relative_loss") is not None and gates:
            figures = [f"{gates[0].details[side]:.4g}" for side in ("score", "baseline_score")]
            figures.append(with_interval(check.metrics, "relative_loss", 100, 1) + "%")
        down, up = get("right_to_wrong"), get("wrong_to_right")
        figures.append("-" if down is None else f"{down:.0f}/{up:.0f}")
        figures += [
            with_interval(check.metrics, name, scale, digits)
            for name, (_, scale, digits) in more.items()
        ]
        about = ", ".join(filter(None, [check.workload, check.details.get("metric")]))
        rows.append(
            [f"{check.variant} ({about})", f"{get('items') or 0:.0f}", *figures, check.verdict]
        )
    heads = ["task", "items", "score", "against", "drop [95%]", "down/up"]
    return Table("Accuracy", [*heads, *(head for head, *_ in more.values()), "verdict"], rows)


def as_csv(runs: Runs) -> str:
    """One row for each check of each run, and one column for each metric."""
    nights = runs.nights
    metrics = dict.fromkeys(name for n in nights for check in n.checks for name in check.metrics)
    columns, buffer = (*_CSV_COLUMNS, "verdict", "reason"), io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(guarded, ["run", "started", *columns, *metrics]))
    for night in nights:
        for check in night.checks:
            words = [night.run, night.started, *(getattr(check, name) for name in columns)]
            writer.writerow([*map(guarded, words), *map(check.metrics.get, metrics)])
    return buffer.getvalue()
