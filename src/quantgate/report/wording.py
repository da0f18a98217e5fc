"""Puts a judged check into words: its reason, what it could detect, and what to run next."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.core.payloads import DriftPayload, ScoreBasis
from quantgate.core.results import ALL_TASKS, Check, Invocation, NextStep
from quantgate.core.rule import GREEN, RED, GateResult
from quantgate.report import accuracy, chat, drift, production, speed
from quantgate.report.commands import Command
from quantgate.report.figures import Wording
from quantgate.report.notes import notes

# A gate's minimum detectable effect is not worth a mention beside that of a finer one.
_FINER_GATES = {"kl_budget": "kl_regression", "empty_answers": "decode_gap"}


def worded(check: Check, command: Command) -> Check:
    """`check`, with `reason`, `could_see`, `notes` and `next_steps` filled in."""
    steps = []
    if check.verdict in RED:
        steps = [*_first_steps(check, command), *_remedy(check, command)]
    elif check.verdict == "inconclusive" and check.has_regressed and check.remedy:
        steps = [*_remedy(check, command)]
    return structs.replace(
        check,
        reason=reason(check),
        could_see=could_see(check),
        notes=notes(check, command),
        next_steps=steps,
    )


def _first_steps(check: Check, command: Command) -> Iterator[NextStep]:
    """The steps that change no snapshot. One that is missing or stale needs neither."""
    yield from curl_steps(check)
    has_failed = bool(check.failed_gates)
    is_down = check.verdict == "invalid" and check.cause == "engine"
    if (has_failed or is_down) and not check.update:
        text = "Once its engine is up, run it again:" if is_down else "Run it again:"
        yield NextStep(text, command.to_rerun(check))
    has_changed = is_down and check.diagnosis and check.diagnosis.changed
    if (has_failed or has_changed) and check.workload != ALL_TASKS and _can_be_explained(check):
        yield NextStep("Find the cause:", command.to_explain(check))


def curl_steps(check: Check) -> list[NextStep]:
    """For each behaviour of a server that failed, the request that shows it."""
    failed = (one for one in check.behaviours if one.outcome == "fail" and one.curl)
    return [NextStep(f"To see the fault in {one.name}:", Invocation(one.curl)) for one in failed]


def _can_be_explained(check: Check) -> bool:
    """`explain` works on teacher-forced logprobs, which say nothing more about these."""
    return check.failed_gates != {"behaviour"} and not check.stands_alone


def _remedy(check: Check, command: Command) -> Iterator[NextStep]:
    record, accept = command.to_record(check), command.to_accept(check)
    match check.remedy:
        case "record_reference" | "accept" if check.problem and check.problem.is_lost:
            text = (
                "Restore it from git. Only if it is meant to go, record it afresh, which accepts "
                "the build however much worse it has become:"
            )
            yield NextStep(text, accept if check.remedy == "accept" else record)
        case "record_reference":
            text = f"To record the reference from {check.reference}"
            yield NextStep(f"{text}, and accept the rest against it:", record)
        case "record_all":
            text = "Only if the change is intended, record the reference and accept the rest again:"
            yield NextStep(text, record)
        case "accept" | "accept_speed" if check.verdict != "invalid":
            yield NextStep("Only if the change is intended, accept it:", accept)
        case "begin_history":
            text = "Restore the history. Only if there has never been one for this, begin it:"
            yield NextStep(text, accept)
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


def reason(check: Check) -> str:
    """The reasons of the gates, and of any problem, that reached the check's verdict."""
    deciding = [gate for gate in check.gates if gate.verdict == check.verdict]
    parts = _by_group((gate.group, _wording(gate, check).reason) for gate in deciding)
    if check.problem and check.problem.verdict == check.verdict:
        parts.append(check.problem.message)
    if check.kind == "speed":
        parts = speed.around(parts, check)
    if check.verdict == "pass" and check.behaviours and not parts:
        parts = ["it behaves as it should"]
    text = "; ".join(parts)
    if check.is_quick:
        return f"{text} (quick: teacher-forced scoring only)"
    if check.update == "refused" or (check.update and check.kind != "speed"):
        return _with_update(text, check)
    if check.verdict == "measured" and check.kind != "speed":
        return "judged by the test's own assertions only"
    return text


def _with_update(text: str, check: Check) -> str:
    if check.kind == "accuracy" and not text:
        score, items = check.metrics.get("score"), check.metrics.get("items")
        text = f"{items} items" if score is None else f"{score:.1%} on {items} items"
    if check.update == "pending":
        return text
    if check.update == "refused" and check.verdict == "inconclusive":
        return f"{text}. Nothing was recorded"
    if check.update == "refused" and check.verdict in RED:
        return f"{text.removesuffix('.')}, so nothing was recorded"
    if check.update == "refused":
        withheld = "not recorded, since another check of this build is red"
        is_against_itself = check.is_reference and check.kind == "drift" and not check.stands_alone
        return withheld if is_against_itself else f"{withheld}: {text}"
    if not check.is_reference or check.stands_alone:
        return f"accepted: {text}"
    if check.verdict not in GREEN or check.changes is not None:  # The stored reference was kept.
        return text
    return (
        f"recorded the reference: {text}" if check.kind == "accuracy" else "recorded the reference"
    )


def could_see(check: Check) -> str:
    """The minimum detectable effects of the check's gates."""
    sighted = [gate for gate in check.gates if gate.min_detectable is not None]
    names = {gate.name for gate in sighted}
    shown = (gate for gate in sighted if _FINER_GATES.get(gate.name) not in names)
    return "; ".join(_by_group((gate.group, _wording(gate, check).could_see) for gate in shown))


def _by_group(texts: Iterable[tuple[str, str]]) -> list[str]:
    """Each text once, with a group's name before its first one."""
    groups: dict[str, list[str]] = {}
    for group, text in dict.fromkeys(texts):
        if text:
            is_first = group and group not in groups
            groups.setdefault(group, []).append(f"{group}: {text}" if is_first else text)
    return [text for group in sorted(groups, key=bool) for text in groups[group]]


def _wording(gate: GateResult, check: Check) -> Wording:
    if check.kind == "accuracy":
        return accuracy.wording(gate)
    if own := (chat.WORDINGS | production.WORDINGS).get(gate.name):
        return own(gate, check)
    return drift.wording(gate, check) if check.kind == "drift" else speed.wording(gate, check)
