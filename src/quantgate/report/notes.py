"""The notes on a check: caveats that a reader should know, and that change no verdict."""

from collections.abc import Callable, Iterator

from quantgate.report import speed
from quantgate.report.commands import Command
from quantgate.report.formats import format_notes
from quantgate.report.reasons import file_difference
from quantgate.report.task_summary import spread_line
from quantgate.verdicts.check import Check
from quantgate.verdicts.thresholds import Thresholds

# With no budget, answers that are surely this many times as long are worth a note.
_NOTABLE_LENGTH = 1.1


def notes(check: Check, command: Command) -> list[str]:
    return [*_engine_notes(check), *_NOTES[check.kind](check, command)]


def _engine_notes(check: Check) -> Iterator[str]:
    if unused := check.details.get("unused_template_kwargs"):
        yield (
            f"The chat template of {check.model} has no variable {' or '.join(unused)}, so that "
            "part of `chat_template_kwargs` changes nothing."
        )
    yield from format_notes(check)


def _drift_notes(check: Check, command: Command) -> Iterator[str]:
    details, used = check.details, check.metrics.get("prompts")
    if not used:
        return
    if details.get("quick"):
        yield (
            "This was a quick run: drift was judged by teacher-forced scoring alone. It did not "
            "look at decoding (its kernels, the KV cache and the sampler), at empty or looping "
            "answers, or at the layer trace."
        )
    if check.metrics["kl"] is None:
        yield f"{check.variant}: KL is unavailable, as there are no logprobs."
    if details.get("prompts_listed", 0) > used:
        yield (
            f"Drift workload {check.workload!r} used {used} of "
            f"{'over ' * details['more_listed']}{details['prompts_listed']:,} prompts; "
            "`max_prompts` sets how many, and `subset` which."
        )
    for why, count in details.get("left_out", {}).items():
        yield f"Drift workload {check.workload!r} passed over {count:,} rows that {why}."
    if details.get("update") and check.is_reference and used < Thresholds.min_prompts:
        yield f"With under {Thresholds.min_prompts} prompts, only gross faults can fail."
    if "replaced" in details:
        yield (
            f"The reference snapshot of {check.variant} was replaced "
            f"({'; '.join(details['replaced']) or 'its logprobs moved'}). Any variant that this "
            "run did not accept is invalid until it is accepted again."
        )
    if details.get("update") and check.is_reference and check.metrics["reference_empty_rate"]:
        yield (
            f"{check.variant}: {check.metrics['reference_empty_rate']:.0%} of the reference's "
            f"answers on {check.workload!r} are empty, and show little drift."
        )
    if check.is_reference and "forgotten" in details:
        yield (
            f"{check.variant} itself does not recall the start of most prompts of "
            f"{' and '.join(details['forgotten'])}, so a build that forgets it may pass there."
        )
    if details.get("update") == "stored" and (gap := details.get("wide_decode_gap")):
        yield (
            f"{check.variant} was accepted with a decode gap of {gap:.4f} on {check.workload!r}, "
            "which its noise does not explain. Unless its KV cache is quantized, its decoding may "
            "be faulty already."
        )
    yield from _calibration_notes(check, command)
    yield from _trace_notes(check)
    if count := details.get("changed_tensors"):
        yield (
            f"{check.variant}: {count:,} of its tensors changed since the snapshot, and no gate "
            f"failed on these prompts. Most of all: {'; '.join(details['most_changed'])}."
        )
    yield from _file_notes(check, command)
    if details.get("improved"):
        yield f"{check.variant} has improved. To make that the baseline: {command.to_accept(check)}"
    if "shipped_from" in details:
        yield (
            f"The shipped snapshot is from {details['shipped_from']} and this is "
            f"{check.provenance['device_type']}, so only the budget applies. "
            f"Record your own with: {command.to_record(check)}"
        )


def _file_notes(check: Check, command: Command) -> Iterator[str]:
    for one in check.details.get("files", []):
        ending = "" if one["harmless"] else " This has been accepted."
        if ending and check.details["files_unjudged"]:
            ending = (
                " Its snapshot is from before files were compared, so this is not yet a failure. "
                f"Correct it, or accept it: {command.to_accept_files(check)}"
            )
        yield f"{check.variant}: {file_difference(one)}.{ending}"


def _calibration_notes(check: Check, command: Command) -> Iterator[str]:
    state = check.details.get("calibration")
    if state == "missing":
        yield (
            "Drift snapshots with no measured noise have the default limits. "
            "Recording them again with --snapshot-update sets the limits from it."
        )
    if state == "other_device":
        yield (
            f"The noise of {check.variant} was measured on other hardware, so no limit is below "
            f"its default. To measure it here: {command.to_accept(check)}"
        )
    if error := check.details.get("calibration_error"):
        yield (
            f"The noise of {check.variant} could not be measured on other kernels, so its limits "
            f"on {check.workload!r} may stay at their defaults: {error}"
        )


def _trace_notes(check: Check) -> Iterator[str]:
    trace = check.details.get("trace", {})
    about = trace.get("about")
    texts = {
        "missing": "Drift snapshots with no layer trace are judged without one. Recording them "
        "again with --snapshot-update adds it.",
        "needs_load": f"No layer trace was taken on {check.engine}: that takes one more load, in "
        "eager mode. To ask for it, set `trace = true` on the variant.",
        "unavailable": f"{check.variant} is judged without a layer trace: its engine gives none.",
        "error": f"{check.variant} is judged without a layer trace: {about}",
        "partial": f"The layer trace of {check.variant} leaves out {about}, which gave no output. "
        "A fault in one of them shows in the next block.",
        "waived": f"Blocks of {check.variant} have left their noise, which is not gated since "
        f"{about}. Set `layer_trace` in its budget to gate it.",
    }
    if trace:
        yield texts[trace["state"]]


def _accuracy_notes(check: Check, command: Command) -> Iterator[str]:
    details, items = check.details, check.metrics.get("items") or 0
    yield from (f"{check.workload}: {note}" for note in details.get("task_notes", []))
    if spread := spread_line(f"{check.variant}, {check.workload}", details.get("runs", [])):
        yield spread
    has_budget = any(gate.name == "length_ratio" for gate in check.gates)
    if (check.metrics.get("length_ratio_low") or 0) > _NOTABLE_LENGTH and not has_budget:
        yield (
            f"{check.variant} writes x{check.metrics['length_ratio']:.2f} as many tokens as the "
            f"reference on {check.workload}, which takes as much from its speed-up. To gate that, "
            "set `length_ratio` in its budget."
        )
    if items < details.get("reference_items", 0):
        yield (
            f"{check.workload}: paired on the same {items} of the reference's "
            f"{details['reference_items']} items."
        )
    if details.get("accepted_items", items) < items:
        yield (
            f"The accepted snapshot of {check.variant} holds only {details['accepted_items']} of "
            f"these {items} items. To accept them all: {command.to_accept(check)}"
        )


_NOTES: dict[str, Callable[[Check, Command], Iterator[str]]] = {
    "drift": _drift_notes,
    "accuracy": _accuracy_notes,
    "speed": lambda check, _: speed.notes(check),
}
