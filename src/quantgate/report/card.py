"""The outcome of `quantgate check`: one screen for a terminal, or a section of a model card."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import structs

from quantgate.core.payloads import ChatPayload, Metrics
from quantgate.core.results import Check, build_verdicts
from quantgate.core.rule import GREEN
from quantgate.report import figures, markdown
from quantgate.report.figures import count, printable
from quantgate.report.tables import Cell, Table, TableRow, accuracy_table, figure_cell, kl_legend
from quantgate.report.terminal import lines_of
from quantgate.report.wording import curl_steps
from quantgate.store.results import Results

# By metric: the heading, and how the figure is shown.
_COLUMNS = {
    "weight_bytes": ("size", figures.size),
    "bits_per_weight": ("bits", figures.hundredths),
    "equivalent_bits": ("as good as", figures.equivalent_bits),
    "logit_gap": ("logit gap", figures.nats),
    "kl": ("KL", figures.nats),
    "plain_kl": ("plain KL", figures.nats),
    "kl_p99": ("KL p99", figures.nats),
    "top1_agreement": ("top-1", figures.percent),
}
_MEANINGS = {
    "equivalent_bits": '"As good as" is the width at which plain rounding drifts as far.',
    "logit_gap": '"Logit gap" is how much less likely its tokens are than the model\'s, in nats.',
    "plain_kl": '"Plain KL" is that of plain rounding to the build\'s own format.',
    "top1_agreement": '"Top-1" is how often it would choose the same token as the model.',
}


def as_screen(results: Results, colour: bool) -> list[str]:
    """The ranked table, each verdict with its likeliest cause, and the next command."""
    checks = results.checks
    lines = [printable(_against(checks)), ""]
    for table in _tables(checks):
        lines += [*lines_of(table, colour), ""]
    lines += [*map(printable, _legend(checks)), ""]
    for check in _ranked(checks):
        lines.append(printable(f"{check.verdict}: {_name(check, checks)}: {check.reason}"))
        lines += [printable(f"  Suspect: {suspect}") for suspect in check.suspects[:1]]
        lines += [f"  {printable(line)}" for line in (check.problem.log if check.problem else ())]
    lines += dict.fromkeys(printable(note) for check in checks for note in check.notes)
    lines += map(printable, results.warnings)
    worst_first = sorted(checks, key=lambda check: check.verdict in GREEN)
    curls = [step for check in checks for step in curl_steps(check)]
    for step in curls or [step for check in worst_first for step in check.next_steps][:1]:
        lines += ["", step.text, f"  {step.run}"]
    return lines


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
        *(
            f"{markdown.text(text)}\n"
            for text in (" ".join(_legend(checks)), method, *notes)
            if text
        ),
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
    return [*([kl_legend(checks)] if "kl" in shown else []), *meanings]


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
