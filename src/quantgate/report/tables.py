"""Checks as tables: for people, with labels first and the verdict last, and as CSV."""

import csv
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantgate.config.throughput import COST, ENERGY, MAX_RATE, SPEED, percentile_of
from quantgate.core.payloads import AccuracyPayload, KlBasis, ScoreBasis, SpeedPayload
from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import GateResult, Verdict, overall
from quantgate.data.tables import guarded
from quantgate.errors import some
from quantgate.report import figures, speed
from quantgate.report.accuracy import with_interval
from quantgate.store.history import Runs

# By metric: the heading, and how the figure is shown.
_MATRIX_COLUMNS = {
    "output_tokens_per_second": ("tokens/s", figures.rate),
    "relative_speed": ("speed vs {}", figures.times),
    COST: ("cost / 1M tokens", figures.price),
    ENERGY: ("J / token", figures.price),
    "bits_per_weight": ("bits", figures.hundredths),
    "equivalent_bits": ("equiv. bits", figures.equivalent_bits),
    "weight_bytes": ("weights", figures.size),
    "peak_memory_bytes": ("peak memory", figures.size),
    "kl": ("KL", figures.nats),
    "top1_agreement": ("top-1", figures.percent),
    "exact_match": ("exact match", figures.percent),
}
# By gate, the column whose figure it judges. Speed gates and a server's name their own metric.
_JUDGED = {
    "kl_budget": "kl",
    "kl_regression": "kl",
    "top1_budget": "top1_agreement",
    "speedup": "relative_speed",
}
# The gates whose limit is a fixed value of that figure.
_BUDGETS = ("kl_budget", "identity", "top1_budget", "speedup", "speed_limit")
_PERCENTILES = (50, 90, 99)
_SPANS = {"ttft": "first token", "tpot": "per token", "latency": "whole request"}
_SERVING_COLUMNS = {
    "max_request_rate": ("highest requests/s", figures.request_rate),
    "goodput": ("goodput", figures.request_rate),
    "slo_attainment": ("in SLO", figures.percent),
    "cache_hit_rate": ("cache hits", figures.percent),
    "requests": ("requests", figures.whole),
    "errors": ("errors", figures.whole),
}
_CSV_COLUMNS = ("id", "kind", "variant", "engine", "model", "quantization", "workload")


class Cell(NamedTuple):
    """One figure of a table."""

    # Empty where there is no figure.
    text: str
    # Its limit and its sample size.
    evidence: Sequence[str] = ()
    has_failed: bool = False

    def __str__(self) -> str:
        has_evidence = self.text and self.evidence
        return f"{self.text} ({', '.join(self.evidence)})" if has_evidence else self.text


class TableRow(NamedTuple):
    """A name, its figures and its verdict."""

    name: str
    cells: list[Cell]
    verdict: Verdict
    # For a build's verdict, the checks that keep it from a pass.
    caveat: str = ""

    @property
    def outcome(self) -> str:
        return f"{self.verdict}: {self.caveat}" if self.caveat else self.verdict


@dataclass(frozen=True)
class Table:
    """A table, in a form that the terminal, Markdown and HTML can each lay out."""

    title: str
    # With those of the name and the verdict.
    heads: list[str]
    rows: list[TableRow]

    @classmethod
    def of(cls, title: str, heads: Sequence[str], rows: Sequence[TableRow]) -> "Table":
        """A table of these rows, without the columns that hold no figure."""
        kept = [at for at in range(len(heads) - 2) if any(row.cells[at].text for row in rows)]
        trimmed = [row._replace(cells=[row.cells[at] for at in kept]) for row in rows]
        return cls(title, [heads[0], *(heads[at + 1] for at in kept), heads[-1]], trimmed)


def caveat(variant: str, checks: Sequence[Check]) -> str:
    """The checks that have the build's verdict. Beside a pass, those that were only measured."""
    own = [check for check in checks if check.variant == variant]
    verdict = overall(check.verdict for check in own)
    if verdict != "pass":
        return some([check.subject for check in own if check.verdict == verdict])
    measured = [check.subject for check in own if check.verdict == "measured"]
    return f"{some(measured)} not gated" if measured else ""


def kl_legend(checks: Sequence[Check]) -> str:
    """What the KL of these checks is taken over."""
    bounded = [*dict.fromkeys(check.variant for check in checks if check.has_kl_bound)]
    if not bounded:
        return "KL is in nats per token, over the whole vocabulary."
    return (
        f"KL is in nats per token. For {some(bounded)} it is a lower bound, from the top 20 tokens."
    )


def speed_legend(checks: Sequence[Check]) -> str:
    """What the ratios of speeds mean. Empty if there are none."""
    ratios = [c for c in checks if c.metrics.get("relative_speed") and not c.is_reference]
    if not ratios:
        return ""
    text = "Brackets after a speed ratio hold its 95% interval, which allows for a busy machine."
    known = ({k: v for k, v in check.metrics.items() if v is not None} for check in ratios)
    if any(_relative_speed(metrics).startswith("unclear") for metrics in known):
        text += ' "unclear" means that this run cannot tell which build is faster.'
    return text


def _column_of(gate: GateResult) -> str:
    """The metric that a gate judges. One on a part of a workload has no column."""
    return "" if gate.group else _JUDGED.get(gate.name, gate.metric)


def _other_failures(checks: Sequence[Check]) -> str:
    """Names the failed gates whose figures have no column, so that a red row is never a riddle."""
    failed = (gate for check in checks for gate in check.gates if gate.verdict == "fail")
    names = dict.fromkeys(gate.name for gate in failed if _column_of(gate) not in _MATRIX_COLUMNS)
    return f" ({', '.join(names).replace('_', ' ')})" if names else ""


def _limit(gate: GateResult, metric: str) -> str:
    """A gate's limit, in the unit of its column."""
    if isinstance(gate.basis, KlBasis):
        accepted = gate.basis.accepted_kl
        return f"limit {(gate.limit or 0) * accepted:.3g}, from the accepted {accepted:.3g}"
    if gate.name not in _BUDGETS:
        return speed.limit_as_ratio(gate)
    side = "at most" if metric in ("kl", "peak_memory_bytes") else "at least"
    shown = "{:.3g}".format if metric == "kl" else _MATRIX_COLUMNS[metric][1]
    return f"{side} {shown(gate.limit)}"


def evidence(metric: str, checks: Sequence[Check]) -> list[str]:
    """The limit that a figure broke, or else its budget, and then its sample size."""
    gates = [gate for check in checks for gate in check.gates if _column_of(gate) == metric]
    broken = [gate for gate in gates if gate.verdict == "fail"]
    budgets = [gate for gate in gates if gate.name in _BUDGETS and gate.limit is not None]
    parts = [_limit(gate, metric) for gate in (broken or budgets)[:1]]
    for check in checks:
        prompts = check.metrics.get("prompts")
        if metric == "kl" and prompts:
            parts.append(figures.count(prompts, "prompt"))
        payload = check.payload_as(SpeedPayload)
        if metric == SPEED and payload and payload.round_seconds:
            parts.append(figures.count(len(payload.round_seconds), "round"))
    return parts


def figure_cell(
    show: Callable[[float | None], str], value: float | None, evidence: Sequence[str] = ()
) -> Cell:
    return Cell("") if value is None else Cell(show(value), evidence)


def matrix_tables(checks: Sequence[Check]) -> Iterator[Table]:
    """One table for each model. A row joins a variant's drift and speed on one workload name."""
    models: dict[str, dict[tuple[str, str], list[Check]]] = {}
    for check in (check for check in checks if check.kind != "accuracy"):
        rows = models.setdefault(check.model, {})
        rows.setdefault((check.variant, check.workload), []).append(check)
    verdicts = build_verdicts(checks)
    for model, rows in models.items():
        reference = next(iter(rows.values()))[0].reference.partition("+")[0]
        heads = [head.format(reference) for head, _ in _MATRIX_COLUMNS.values()]
        found = [
            TableRow(
                variant if workload == "default" else f"{variant}, {workload}",
                _matrix_cells(members),
                verdicts[variant],
                caveat(variant, checks) + _other_failures(members),
            )
            for (variant, workload), members in rows.items()
        ]
        yield Table.of(model, ["build", *heads, "verdict"], found)


def _matrix_cells(checks: Sequence[Check]) -> list[Cell]:
    metrics = {k: v for c in reversed(checks) for k, v in c.metrics.items() if v is not None}
    cells = {
        name: _with_bounds(show, metrics, name, evidence(name, checks))
        for name, (_, show) in _MATRIX_COLUMNS.items()
    }
    for name in {_column_of(g) for c in checks for g in c.gates if g.verdict == "fail"} & {*cells}:
        cells[name] = cells[name]._replace(has_failed=True)
    if "relative_speed" in metrics and not checks[0].is_reference:
        cells["relative_speed"] = cells["relative_speed"]._replace(text=_relative_speed(metrics))
    return [*cells.values()]


def _with_bounds(
    show: Callable[[float | None], str],
    metrics: Mapping[str, float | None],
    name: str,
    evidence: Sequence[str] = (),
) -> Cell:
    cell = figure_cell(show, metrics.get(name), evidence)
    low, high = metrics.get(f"{name}_low"), metrics.get(f"{name}_high")
    if low and high and name in (COST, MAX_RATE):
        return cell._replace(text=f"{cell.text} [{show(low)}, {show(high)}]")
    return cell


def _relative_speed(metrics: Mapping[str, float]) -> str:
    """The ratio to the reference's speed, or "unclear" if either build may be the faster."""
    value, low, high = (metrics.get(f"relative_speed{end}") for end in ("", "_low", "_high"))
    if low and high:
        bounds = f"{low:.2f}, {high:.2f}"
        return f"unclear [{bounds}]" if low <= 1 <= high else f"{value:.2f}x [{bounds}]"
    if low and low > 1:
        return f"over {low:.2f}x"
    return f"under {high:.2f}x" if high and high < 1 else f"unclear ({value:.2f}x)"


def serving_table(checks: Sequence[Check]) -> Table:
    """The latencies under load. A sweep's row is for the highest rate that met its SLO."""
    rows = []
    for check in (c for c in checks if c.kind == "speed" and "errors" in c.metrics):
        get, cells = check.metrics.get, []
        for span in _SPANS:
            levels = [figures.milliseconds(get(f"{span}_p{p}")) for p in _PERCENTILES]
            gates = [gate for gate in check.gates if gate.metric.startswith(span)]
            limits = [_against_limit(gate) for gate in gates if gate.name == "speed_limit"]
            failed = [gate for gate in gates if gate.verdict == "fail"]
            limits += [speed.limit_as_ratio(one) for one in failed if one.name != "speed_limit"]
            is_known = get(f"{span}_p50") is not None
            cells.append(Cell(f"{' / '.join(levels)} ms" if is_known else "", limits, bool(failed)))
        broken = {gate.metric for gate in check.gates if gate.verdict == "fail"}
        for name, (_, show) in _SERVING_COLUMNS.items():
            cell = _with_bounds(show, check.metrics, name)
            cells.append(cell._replace(has_failed=name in broken))
        rows.append(TableRow(f"{check.variant}, {check.workload}", cells, check.verdict))
    spans = [f"{label}: p50 / p90 / p99" for label in _SPANS.values()]
    heads = [*spans, *(head for head, _ in _SERVING_COLUMNS.values())]
    return Table.of("Serving", ["check", *heads, "this check"], rows)


def _against_limit(gate: GateResult) -> str:
    """A limit on latency, with its figure if the table has no column for that percentile."""
    level, most = gate.metric.rpartition("_")[2], figures.milliseconds(gate.limit)
    is_shown = percentile_of(gate.metric) in _PERCENTILES
    own = "" if is_shown else f" {figures.milliseconds(gate.value)},"
    return f"{level}{own} at most {most}"


def accuracy_table(checks: Sequence[Check]) -> Table:
    """Each task's score against its baseline."""
    rows = []
    for check in (check for check in checks if check.kind == "accuracy"):
        get, payload = check.metrics.get, check.payload_as(AccuracyPayload)
        metric = payload.group if payload else ""
        gate = next((g for g in check.gates if g.group == metric and g.basis), None)
        scores = [
            figure_cell(figures.percent, get("score")),
            figure_cell(figures.percent, get("reference_score")),
        ]
        drop, unit = with_interval(check.metrics, "drop", 100, 1), ""
        if gate and isinstance(gate.basis, ScoreBasis) and not gate.basis.is_share:
            scores = [Cell(f"{gate.basis.score:.4g}"), Cell(f"{gate.basis.baseline:.4g}")]
            drop, unit = with_interval(check.metrics, "relative_loss", 100, 1), "%"
        limit = [f"limit {100 * gate.limit:g}{unit}"] if gate and gate.limit else []
        down, up = get("right_to_wrong"), get("wrong_to_right")
        is_too_long = "length_ratio" in check.failed_gates
        lengths = [f"at most {g.limit:g}" for g in check.gates if g.name == "length_ratio"]
        for one in check.gates:
            is_regression = (one.name, one.group) == ("accuracy_regression", metric)
            if is_regression and one.verdict == "fail" and isinstance(one.basis, ScoreBasis):
                was = format(one.basis.baseline, ".1%" if one.basis.is_share else ".4g")
                scores[0] = Cell(scores[0].text, [f"down from the accepted {was}"], True)
        cells = [
            figure_cell(figures.whole, get("items")),
            *scores,
            Cell(drop + unit, limit, gate is not None and gate.verdict == "fail"),
            Cell("" if down is None else f"{down:.0f}/{up:.0f}"),
            Cell(with_interval(check.metrics, "recovery", 100, 1)),
            Cell(with_interval(check.metrics, "length_ratio", 1, 2), lengths, is_too_long),
        ]
        name = ", ".join(filter(None, [check.variant, check.workload, metric]))
        rows.append(TableRow(name, cells, check.verdict))
    heads = ["items", "score", "baseline", "drop", "worse/better", "recovery, %", "length ratio"]
    return Table.of("Accuracy", ["check", *heads, "this check"], rows)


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
