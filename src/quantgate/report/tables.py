"""The tables that every report format shows: labels first, then figures, then the verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from quantgate.report.figures import milliseconds, nats, percent, rate, size, times
from quantgate.speed.metrics import PERCENTILES
from quantgate.verdicts.check import Check, Verdict, worst


@dataclass
class Row:
    checks: list[Check] = field(default_factory=list)

    @property
    def first(self) -> Check:
        return self.checks[0]

    @property
    def label(self) -> str:
        workload = "" if self.first.workload == "default" else f" ({self.first.workload})"
        return f"{self.first.engine} {self.first.build}{workload}"

    @property
    def verdict(self) -> Verdict:
        return worst(check.verdict for check in self.checks)

    def metric(self, name: str) -> float | None:
        return next((c.metrics[name] for c in self.checks if c.metrics.get(name) is not None), None)

    def cells(self) -> list[str]:
        return [
            self.label,
            rate(self.metric("output_tokens_per_second")),
            times(self.metric("relative_speed")),
            size(self.metric("weight_bytes")),
            size(self.metric("peak_memory_bytes")),
            nats(self.metric("kl")),
            percent(self.metric("top1_agreement")),
            percent(self.metric("exact_match")),
            self.verdict,
        ]


def headings(rows: Sequence[Row]) -> list[str]:
    against = rows[0].first.reference.partition("+")[0]
    return [
        "variant",
        "tokens/s",
        f"vs {against}",
        "weights",
        "peak",
        "KL",
        "top-1",
        "exact",
        "verdict",
    ]


def rows_by_model(checks: Sequence[Check]) -> dict[str, list[Row]]:
    models: dict[str, dict[tuple[str, str], Row]] = {}
    for check in (check for check in checks if check.kind != "accuracy"):
        rows = models.setdefault(check.model, {})
        rows.setdefault((check.variant, check.workload), Row()).checks.append(check)
    return {model: list(rows.values()) for model, rows in models.items()}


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
