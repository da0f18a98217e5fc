"""The outcome of `quantgate check`: one screen for a terminal, or a section of a model card."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from quantgate.core.payloads import ChatPayload, Metrics
from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import GREEN
from quantgate.report import figures, markdown
from quantgate.report.causes import likely_cause
from quantgate.report.failure import step_lines
from quantgate.report.figures import count, printable, sentence
from quantgate.report.tables import Cell, Table, TableRow, accuracy_table, figure_cell, kl_legend
from quantgate.report.terminal import lines_of
from quantgate.report.wording import curl_steps
from quantgate.store.results import Results

# By metric: the heading, and how the figure is shown.
_COLUMNS = {
    "weight_bytes": ("size", figures.size),
    "bits_per_weight": ("bits", figures.hundredths),
    "equivalent_bits": ("equiv. bits", figures.equivalent_bits),
    "logit_gap": ("logit gap", figures.nats),
    "kl": ("KL", figures.nats),
    "plain_kl": ("plain-rounding KL", figures.nats),
    "kl_p99": ("KL p99", figures.nats),
    "top1_agreement": ("top-1", figures.percent),
}
_MEANINGS = {
    "bits_per_weight": "bits: the bits per weight that the build takes, scales included.",
    "equivalent_bits": "equiv. bits: the bit width at which plain rounding (round-to-nearest) is "
    "as good. More is better.",
    "logit_gap": "logit gap: how much less likely its tokens are than the model's first choices.",
    "kl": "KL: how far its next-token probabilities are from the model's. 0 means identical.",
    "plain_kl": "plain-rounding KL: the KL of round-to-nearest in the build's own number format.",
    "kl_p99": "KL p99: the KL that 1 token in 100 exceeds.",
    "top1_agreement": "top-1: how often its likeliest next token is the model's.",
}


def as_screen(results: Results, colour: bool) -> list[str]:
    """The ranked table, each verdict with its likeliest cause, and the next command."""
    checks = results.checks
    lines = [printable(_against(checks)), ""]
    for table in _tables(checks):
        lines += [*lines_of(table, colour), ""]
    lines += [*map(printable, _legend(checks)), ""]
    for check in _ranked(checks):
        lines.append(
            printable(f"{check.verdict}: {_name(check, checks)}: {sentence(check.reason)}")
        )
        lines += [printable(f"  {cause}") for cause in [likely_cause(check)] if cause]
        lines += [f"  {printable(line)}" for line in (check.problem.log if check.problem else ())]
    lines += dict.fromkeys(printable(note) for check in checks for note in check.notes)
    lines += map(printable, results.warnings)
    worst_first = sorted(checks, key=lambda check: check.verdict in GREEN)
    curls = [step for check in checks for step in curl_steps(check)]
    steps = curls or [step for check in worst_first for step in check.next_steps][:1]
    return [*lines, "", *step_lines(steps)] if steps else lines


def has_card(results: Results) -> bool:
    """Whether anything was measured. Otherwise an earlier card is worth more than a new one."""
    return any(check.gates for check in results.checks)


def as_card(results: Results) -> str:
    """A section in Markdown, with the figures and how they were measured."""
    checks = [*map(_without_address, results.checks)]
    versions = {name: one for c in checks if c.ran for name, one in c.ran.versions.items()}
    devices = dict.fromkeys(check.ran.device for check in checks if check.ran and check.ran.device)
    how = "The model answered each prompt greedily, and the build scored the same tokens."
    if any(check.payload_as(ChatPayload) for check in checks):
        how = "The server answered each prompt, and the model scored its tokens."
    method = (
        f"{_against(checks)} {how} Measured on {results.started[:10]} with quantgate "
        f"{results.quantgate}"
        f"{''.join(f', {name} {one}' for name, one in versions.items())}"
        f"{''.join(f', on {device}' for device in devices)}."
    )
    notes = dict.fromkeys(note for check in checks for note in check.notes)
    blocks = [
        "## Quantization quality\n",
        *(block for table in _tables(checks) for block in markdown.table_blocks(table)),
        "".join(f"- {markdown.text(line)}\n" for line in _legend(checks)),
        *(f"{markdown.text(text)}\n" for text in (method, *notes)),
    ]
    return "\n".join(blocks)


def _without_address(check: Check) -> Check:
    """A card is for publishing, and a server's name, notes and device all hold its address."""
    if not (check.ran and check.ran.device_type == "server"):
        return check
    notes = [note.replace(check.variant, "The server") for note in check.notes]
    notes = [note for note in notes if check.ran.device not in note]
    return structs.replace(check, name="", notes=notes, ran=replace(check.ran, device=""))


def _against(checks: Sequence[Check]) -> str:
    first = checks[0]
    if not any(check.gates for check in checks):
        return "Nothing was measured."
    prompts = max(check.metrics.get("prompts") or 0 for check in checks)
    on = f", over {count(prompts, 'prompt')}" if prompts else ""
    engine = first.reference_engine or first.engine
    return f"Compared with {first.model} in {first.reference} on {engine}{on}."


def _legend(checks: Sequence[Check]) -> list[str]:
    shown = {
        name for check in checks for name, value in _figures(check).items() if value is not None
    }
    meanings = [text for name, text in _MEANINGS.items() if name in shown]
    return [*meanings, *([kl_legend(checks)] if "kl" in shown else [])]


def _figures(check: Check) -> Metrics:
    """Beside a KL, the logit gap would say little more."""
    return check.metrics if check.metrics.get("kl") is None else check.metrics | {"logit_gap": None}


def _ranked(checks: Sequence[Check]) -> list[Check]:
    """Sound builds first, and among them those that get most from the bits that they spend."""
    verdicts = build_verdicts(checks)

    def rank(check: Check) -> tuple[bool, bool, float]:
        worth, spent = check.metrics.get("equivalent_bits"), check.metrics.get("bits_per_weight")
        is_known = worth is not None and spent is not None
        waste = (spent or 0.0) - (worth or 0.0) if is_known else check.metrics.get("kl") or 0.0
        return verdicts[check.variant] not in GREEN, not is_known, waste

    return sorted(checks, key=rank)


def _name(check: Check, checks: Sequence[Check]) -> str:
    name = f"{check.name} ({check.quantization})" if check.name else check.quantization
    name += f" on {check.engine}" if len({one.engine for one in checks}) > 1 else ""
    return name if check.subject == "drift" else f"{name}, {check.subject}"


def _tables(checks: Sequence[Check]) -> list[Table]:
    def cells(check: Check) -> list[Cell]:
        return [
            figure_cell(show, _figures(check).get(name)) for name, (_, show) in _COLUMNS.items()
        ]

    drift = (check for check in _ranked(checks) if check.kind == "drift")
    rows = [TableRow(_name(check, checks), cells(check), check.verdict) for check in drift]
    heads = ["build", *(head for head, _ in _COLUMNS.values()), "verdict"]
    return [table for table in (Table.of("", heads, rows), accuracy_table(checks)) if table.rows]
