"""Adds the words to a judged check: its reason, its caveats and the command to run next."""

from collections.abc import Iterator

from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.report.commands import Command
from quantgate.report.notes import notes
from quantgate.report.reasons import could_see, reason
from quantgate.verdicts.check import ACCEPTABLE, ALL_TASKS, Check

_IF_INTENDED = "Only if the change is intended, accept it:"
# By gate, the key that sets its limit.
_ACCURACY_BUDGETS = {
    "accuracy_drop": "accuracy_drop",
    "metric_loss": "relative_loss",
    "length_ratio": "length_ratio",
}


def describe(check: Check, command: Command) -> None:
    """Fill in `reason`, `could_see`, `notes` and the next step, from the gates and the details."""
    check.reason, check.could_see = reason(check), could_see(check)
    check.notes = notes(check, command)
    if log := [line for gate in check.gates for line in gate.details.get("log", [])]:
        check.details["error"] = log
    if check.verdict not in ACCEPTABLE and (
        steps := [*_first_steps(check, command), *_remedy(check, command)]
    ):
        check.details["next"] = steps


def _first_steps(check: Check, command: Command) -> Iterator[str]:
    """Those that change no snapshot. One that is missing or stale needs neither."""
    is_down = check.verdict == "invalid" and check.details.get("is_engine_error")
    if (check.verdict == "fail" or is_down) and not check.details.get("update"):
        when = "Once its engine is up, run" if is_down else "Run"
        yield from (f"{when} it again:", f"  {command.to_rerun(check)}")
    has_changed = is_down and check.details.get("changed")
    if (check.verdict == "fail" or has_changed) and check.workload != ALL_TASKS:
        yield from ("Find the cause:", f"  {command.to_explain(check)}")


def _remedy(check: Check, command: Command) -> list[str]:
    budget = f"[budget.{check.quantization}] in the matrix file"
    record, accept = f"  {command.to_record(check)}", f"  {command.to_accept(check)}"
    keys = [_ACCURACY_BUDGETS.get(gate.name) for gate in check.gates if gate.verdict == "fail"]
    key = " and ".join(f"`{key}`" for key in dict.fromkeys(keys) if key) or "`accuracy_drop`"
    is_tunable = (
        check.quantization in QUANTIZATIONS and QUANTIZATIONS[check.quantization].is_tunable
    )
    tune = ", and `quantgate tune` can build a checkpoint within it" * is_tunable
    raise_budget = {
        "drift": f"--snapshot-update never accepts drift over budget{tune}. If this much is "
        f"acceptable, raise it under {budget}, then run:",
        "accuracy": "--snapshot-update never accepts such a loss against the reference. If it is "
        f"acceptable, set {key} under {budget}, then run:",
    }
    steps = {
        "record_reference": [
            f"To record the reference from {check.reference}, and accept the rest against it:",
            record,
        ],
        "record_all": [
            "Only if the change is intended, record the reference and accept each variant again:",
            record,
        ],
        "accept": [
            _IF_INTENDED if check.verdict == "fail" else f"To accept this {check.kind}:",
            accept,
        ],
        "raise_budget": [raise_budget.get(check.kind, ""), accept],
        "raise_decode_gap": [
            "--snapshot-update never accepts so wide a decode gap. Suspect the KV cache, the "
            "prefix cache and the decoding kernels. If this much is acceptable, set `decode_gap` "
            "under [regression] in the matrix file, then run:",
            accept,
        ],
        "accept_files": [
            "Copy the model's file into the checkpoint. If it is meant to be served as it is:",
            f"  {command.to_accept_files(check)}",
        ],
        "accept_speed": [_IF_INTENDED, accept],
    }
    if snapshot := check.details.get("snapshot"):
        return [
            "Give the engine its logprobs back. To gate on less from now on, delete "
            f"{snapshot}, then run:",
            record if check.is_reference else accept,
        ]
    return steps.get(check.details.get("remedy", ""), [])
