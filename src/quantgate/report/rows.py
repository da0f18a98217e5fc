"""A run's checks, gathered into one row for each variant and workload."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from quantgate.gates.verdict import Verdict, worst
from quantgate.report.figures import nats, percent, rate, size, times
from quantgate.results.checks import Check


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
