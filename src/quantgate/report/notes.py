"""The notes on a check: caveats that a reader should know, and that change no verdict."""

from collections.abc import Iterator

from quantgate.config.formats import Format
from quantgate.core.payloads import (
    AccuracyPayload,
    ChatPayload,
    DriftPayload,
    ProductionPayload,
    SpeedPayload,
    TraceGap,
)
from quantgate.core.results import Check
from quantgate.core.rule import RED
from quantgate.drift.gates import MIN_PROMPTS
from quantgate.report import chat, production, speed
from quantgate.report.accuracy import spread_line
from quantgate.report.commands import Command
from quantgate.report.drift import file_difference

# With less of its weights quantized than this, a build saves much less than its label suggests.
_MOSTLY = 0.8
# With no budget, answers that are surely this many times as long are worth a note.
_NOTABLE_LENGTH = 1.1
_TRACE_GAPS: dict[TraceGap, str] = {
    "missing": "Drift snapshots with no layer trace are judged without one. Recording them again "
    "with --snapshot-update adds it.",
    "error": "{variant} is judged without a layer trace: {cause}",
    "partial": "The layer trace of {variant} leaves out {cause}, which gave no output. A fault in "
    "one of them shows in the next block.",
    "waived": "Block outputs of {variant} changed by more than numerical noise. That is not "
    "gated, since {cause}. Set `layer_trace` in its budget to gate it.",
}


def notes(check: Check, command: Command) -> list[str]:
    """All the caveats of a check, as sentences."""
    found = [f"Updated {check.variant}, {check.subject}: {check.updated}."] if check.updated else []
    if unused := check.unused_template_kwargs:
        found.append(
            f"The chat template of {check.model} has no variable {' or '.join(unused)}, so that "
            "part of `chat_template_kwargs` changes nothing."
        )
    found += _format_notes(check)
    match check.payload:
        case DriftPayload() as payload:
            found += _workload_notes(check, payload)
            found += _recording_notes(check, payload) if check.update else []
            found += _baseline_notes(check, payload, command)
        case ChatPayload() as payload:
            found += chat.notes(check, payload)
        case ProductionPayload() as payload:
            found += production.notes(check, payload)
        case AccuracyPayload() as payload:
            found += _accuracy_notes(check, payload, command)
        case SpeedPayload() as payload:
            found += speed.notes(check, payload)
    return [*found, *chat.behaviour_notes(check)]


def _format_notes(check: Check) -> Iterator[str]:
    """Where the weights were found to be other than their label implies."""
    ran, name = check.ran, check.variant
    if ran is None:
        return
    if ran.quantization is None and ran.format:
        method = f" ({ran.format.method})" if ran.format.method else ""
        yield (
            f"{name} is in a format that quantgate does not know{method}. It is judged on its "
            "outputs, and its label is unverified."
        )
    elif ran.quantization is None and not check.payload_as(ChatPayload):
        yield f"{name}: the weights cannot be seen, so its label is unverified."
    if ran.kernels == "expanded":
        yield (
            f"{name} ran on weights dequantized to {ran.dtype}, so its drift is realistic, but its "
            "speed and memory use are not."
        )
    if ran.format:
        yield from _scheme_notes(name, ran.format, ran.bits_per_weight)


def _scheme_notes(name: str, found: Format, bits: float | None) -> Iterator[str]:
    for scheme in found.schemes:
        if scheme.stored_as:
            by = f", by {scheme.kernel}" if scheme.kernel else ""
            yield (
                f"{name}: {scheme.share:.0%} of its weights are {scheme.stored_as}, but ran as "
                f"{scheme.run_as}{by}. With {scheme.stored_as} kernels, its speed and its drift "
                "will differ."
            )
    if found.unused_kv_cache:
        yield (
            f"{name} has scales for a KV cache in {found.unused_kv_cache}, but this engine kept "
            "the cache unquantized, so what that costs is unchecked."
        )
    share = sum(scheme.share or 1.0 for scheme in found.quantized)
    if 0 < share < _MOSTLY:
        yield (
            f"{name}: only {share:.0%} of the weights in its blocks are quantized, so it takes "
            f"{bits:g} bits a weight."
        )


def _workload_notes(check: Check, payload: DriftPayload) -> Iterator[str]:
    used = check.metrics["prompts"] or 0
    if payload.ladder_error:
        yield (
            f"{check.variant} was not compared with the model on transformers, so its builds have "
            "no equivalent bits: "
            f"{payload.ladder_error}"
        )
    if payload.peer_error:
        yield (
            f"{check.variant} could not be compared with plain rounding, so it has a fixed budget "
            "that is loose for large models. Set `kl` in its budget to tighten it. The cause: "
            f"{payload.peer_error}"
        )
    if payload.is_quick:
        yield (
            "This was a quick run: drift was judged by teacher-forced scoring alone. It did not "
            "look at decoding (its kernels, the KV cache and the sampler), at empty or looping "
            "answers, or at the layer trace."
        )
    if check.metrics["kl"] is None:
        yield f"{check.variant}: KL is unavailable, as there are no logprobs."
    if payload.prompts_listed > used:
        listed = f"{'over ' if payload.more_listed else ''}{payload.prompts_listed:,}"
        yield (
            f"Drift workload {check.workload!r} used {used} of {listed} prompts; `max_prompts` "
            "sets how many, and `subset` which."
        )
    for why, count in payload.left_out.items():
        yield f"Drift workload {check.workload!r} skipped {count:,} rows that {why}."
    if check.is_reference and payload.forgotten:
        yield (
            f"{check.variant} itself does not recall the start of most prompts of "
            f"{' and '.join(payload.forgotten)}, so a build that forgets it may pass there."
        )


def _recording_notes(check: Check, payload: DriftPayload) -> Iterator[str]:
    if check.is_reference and (check.metrics["prompts"] or 0) < MIN_PROMPTS:
        yield (
            f"With under {MIN_PROMPTS} prompts, a build fails only if it is over its budget or if "
            "a prompt is far worse than before."
        )
    if check.update == "stored" and payload.replaced is not None:
        yield (
            f"The reference snapshot of {check.variant} was replaced "
            f"({'; '.join(payload.replaced) or 'its logprobs moved'}). Any build that this run "
            "did not accept is invalid until it is accepted again."
        )
    if check.is_reference and check.metrics["reference_empty_rate"]:
        yield (
            f"{check.variant}: {check.metrics['reference_empty_rate']:.0%} of the reference's "
            f"answers on {check.workload!r} are empty, and show little drift."
        )
    if check.update == "stored" and payload.wide_decode_gap:
        yield (
            f"{check.variant} was accepted with a decode gap of {payload.wide_decode_gap:.4f} on "
            f"{check.workload!r}, which its noise does not explain. Unless its KV cache is "
            "quantized, its decoding may be faulty already."
        )
    if payload.calibration_error:
        yield (
            f"{check.variant} could not be loaded with other kernels to measure its noise, so its "
            f"limits on {check.workload!r} may stay at their defaults: {payload.calibration_error}"
        )


def _baseline_notes(check: Check, payload: DriftPayload, command: Command) -> Iterator[str]:
    variant, diagnosis, is_green = check.variant, check.diagnosis, check.verdict not in RED
    if payload.is_other_device:
        yield (
            f"The noise of {variant} was measured on other hardware, so no limit is below its "
            f"default. To measure it here: {command.to_accept(check)}"
        )
    if payload.trace_gap:
        text, cause = _TRACE_GAPS[payload.trace_gap], payload.trace_gap_cause
        yield text.format(engine=check.engine, variant=variant, cause=cause)
    if is_green and diagnosis and diagnosis.changed_tensors:
        yield (
            f"{variant}: {diagnosis.changed_tensors:,} of its tensors changed since the snapshot, "
            "and no gate failed on these prompts. "
            f"Those that changed most: {'; '.join(diagnosis.most_changed)}."
        )
    for one in payload.passing_files:
        ending = "" if one.is_harmless else " This has been accepted."
        yield f"{variant}: {file_difference(one)}.{ending}"
    if is_green and payload.has_improved:
        yield f"{variant} has improved. To make that the baseline: {command.to_accept(check)}"
    if payload.shipped_from:
        yield (
            f"The shipped snapshot is from {payload.shipped_from} and this is "
            f"{check.provenance['device_type']}, so only the budget applies. "
            f"Record your own with: {command.to_record(check)}"
        )


def _accuracy_notes(check: Check, payload: AccuracyPayload, command: Command) -> Iterator[str]:
    items = check.metrics.get("items") or 0
    yield from (f"{check.workload}: {note}" for note in payload.task_notes)
    if spread := spread_line(f"{check.variant}, {check.workload}", payload.runs):
        yield spread
    has_budget = any(gate.name == "length_ratio" for gate in check.gates)
    if (check.metrics.get("length_ratio_low") or 0) > _NOTABLE_LENGTH and not has_budget:
        yield (
            f"{check.variant} writes {check.metrics['length_ratio']:.2f} times as many tokens as "
            f"the reference on {check.workload}, which reduces its speed-up. To gate that, "
            "set `length_ratio` in its budget."
        )
    if items < payload.reference_items:
        yield (
            f"{check.workload}: compared on {items} of the reference's "
            f"{payload.reference_items} items."
        )
    if payload.accepted_items is not None and payload.accepted_items < items:
        yield (
            f"The accepted snapshot of {check.variant} holds only {payload.accepted_items} of "
            f"these {items} items. To accept them all: {command.to_accept(check)}"
        )
    if payload.unpooled:
        judged, tasks = payload.unpooled
        yield (
            f"{check.variant} has no verdict across tasks: {judged} of its {tasks} tasks were "
            "judged."
        )
