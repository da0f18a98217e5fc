"""Adds the words to a judged check: its reason, its caveats and the commands to run next."""

from collections.abc import Iterator

from msgspec import structs

from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.core.payloads import DriftPayload, ScoreBasis
from quantgate.core.results import ALL_TASKS, Check, NextStep
from quantgate.core.rule import ACCEPTABLE, GateResult
from quantgate.report.commands import Command
from quantgate.report.notes import notes
from quantgate.report.reasons import could_see, reason


def worded(check: Check, command: Command) -> Check:
    """`check`, with `reason`, `could_see`, `notes` and `next_steps` filled in."""
    steps = []
    if check.verdict not in ACCEPTABLE:
        steps = [*_first_steps(check, command), *_remedy(check, command)]
    return structs.replace(
        check,
        reason=reason(check),
        could_see=could_see(check),
        notes=notes(check, command),
        next_steps=steps,
    )


def _first_steps(check: Check, command: Command) -> Iterator[NextStep]:
    """The steps that change no snapshot. One that is missing or stale needs neither."""
    has_failed = bool(check.failed_gates)
    is_down = check.verdict == "invalid" and check.cause == "engine"
    if (has_failed or is_down) and not check.update:
        text = "Once its engine is up, run it again:" if is_down else "Run it again:"
        yield NextStep(text, command.to_rerun(check))
    has_changed = is_down and check.diagnosis and check.diagnosis.changed
    if (has_failed or has_changed) and check.workload != ALL_TASKS:
        yield NextStep("Find the cause:", command.to_explain(check))


def _remedy(check: Check, command: Command) -> Iterator[NextStep]:
    record, accept = command.to_record(check), command.to_accept(check)
    match check.remedy:
        case "record_reference":
            text = f"To record the reference from {check.reference}"
            yield NextStep(f"{text}, and accept the rest against it:", record)
        case "record_all":
            text = "Only if the change is intended, record the reference and accept the rest again:"
            yield NextStep(text, record)
        case "accept" | "accept_speed" if check.verdict == "fail":
            yield NextStep("Only if the change is intended, accept it:", accept)
        case "accept":
            yield NextStep(f"To accept this {check.kind}:", accept)
        case "raise_budget":
            yield NextStep(_raise_budget(check), accept)
        case "raise_decode_gap":
            text = (
                "--snapshot-update never accepts so wide a decode gap. Suspect the KV cache, the "
                "prefix cache and the decoding kernels. If this much is acceptable, set "
                "`decode_gap` under [regression] in the matrix file, then run:"
            )
            yield NextStep(text, accept)
        case "accept_files":
            text = (
                "Copy the model's file into the checkpoint. If it is meant to be served as it is:"
            )
            yield NextStep(text, command.to_accept_files(check))
        case "restore_logprobs":
            snapshot = (check.payload_as(DriftPayload) or DriftPayload()).snapshot
            text = (
                "Give the engine its logprobs back. To gate on less from now on, delete "
                f"{snapshot}, then run:"
            )
            yield NextStep(text, record if check.is_reference else accept)


def _raise_budget(check: Check) -> str:
    table = f"[budget.{check.quantization}] in the matrix file"
    if check.kind == "accuracy":
        failed = [g for g in check.gates if g.verdict == "fail" and g.name != "accuracy_regression"]
        keys = " and ".join(dict.fromkeys(f"`{_budget_key(gate)}`" for gate in failed))
        return (
            "--snapshot-update never accepts such a loss against the reference. If it is "
            f"acceptable, set {keys} under {table}, then run:"
        )
    known = QUANTIZATIONS.get(check.quantization)
    is_tunable = known is not None and known.is_tunable
    tune = ", and `quantgate tune` can build a checkpoint within it" if is_tunable else ""
    return (
        f"--snapshot-update never accepts drift over budget{tune}. If this much is acceptable, "
        f"raise it under {table}, then run:"
    )


def _budget_key(gate: GateResult) -> str:
    if gate.name == "length_ratio":
        return "length_ratio"
    is_relative = isinstance(gate.basis, ScoreBasis) and not gate.basis.is_share
    return "relative_loss" if is_relative else "accuracy_drop"
