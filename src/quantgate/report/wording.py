"""Puts a judged check into words: its reason, what it could detect, and what to run next."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.core.payloads import DriftPayload, ScoreBasis
from quantgate.core.results import ALL_TASKS, Check, Invocation, NextStep
from quantgate.core.rule import GREEN, RED, GateName, GateResult
from quantgate.report import accuracy, chat, drift, production, speed
from quantgate.report.commands import Command
from quantgate.report.figures import Wording, sentence
from quantgate.report.notes import notes

# A gate's minimum detectable effect is not worth a mention beside that of a finer one.
_FINER_GATES = {"kl_budget": "kl_regression", "empty_answers": "decode_gap"}


def worded(check: Check, command: Command) -> Check:
    """`check`, with all its fields for people filled in."""
    steps = []
    if check.verdict in RED:
        steps = [*_first_steps(check, command), *_remedy(check, command)]
    elif check.verdict == "inconclusive" and check.has_regressed and check.remedy:
        steps = [*_remedy(check, command)]
    return structs.replace(
        check,
        headline=headline(check),
        reason=reason(check),
        could_see=detectable(check),
        notes=notes(check, command),
        next_steps=steps,
    )


def _first_steps(check: Check, command: Command) -> Iterator[NextStep]:
    """The steps that change no snapshot, the most useful first."""
    yield from curl_steps(check)
    has_failed = bool(check.failed_gates)
    is_down = check.verdict == "invalid" and check.cause == "engine"
    has_changed = is_down and check.diagnosis and check.diagnosis.changed
    steps = []
    if (has_failed or is_down) and not check.update:
        text = "Once that is fixed, run the check again:" if is_down else "To run it again:"
        steps.append(NextStep(text, command.to_rerun(check)))
    if (has_failed or has_changed) and check.workload != ALL_TASKS and _can_be_explained(check):
        steps.append(NextStep("To confirm the cause:", command.to_explain(check)))
    # An outage or a slow timing may pass by itself. Worse outputs seldom do.
    yield from steps if is_down or check.kind == "speed" else reversed(steps)


def curl_steps(check: Check) -> list[NextStep]:
    """For each behaviour of a server that failed, the request that shows it."""
    failed = (one for one in check.behaviours if one.outcome == "fail" and one.curl)
    text = "To repeat the request that failed the test {}:"
    return [NextStep(text.format(one.name), Invocation(one.curl)) for one in failed]


def _can_be_explained(check: Check) -> bool:
    """`explain` works on teacher-forced logprobs, which say nothing more about these."""
    return check.failed_gates != {"behaviour"} and not check.stands_alone


def _remedy(check: Check, command: Command) -> Iterator[NextStep]:
    record, accept = command.to_record(check), command.to_accept(check)
    match check.remedy:
        case "record_reference" | "accept" if check.problem and check.problem.is_lost:
            text = (
                "Restore the snapshot from git. If you deleted it on purpose, record it again, "
                "which accepts the build however much worse it has become:"
            )
            yield NextStep(text, accept if check.remedy == "accept" else record)
        case "record_reference":
            yield NextStep(f"To record {check.reference} and the builds compared with it:", record)
        case "record_all":
            text = "If the change is intended, record the reference and the other builds again:"
            yield NextStep(text, record)
        case "accept" | "accept_speed" if check.verdict != "invalid":
            yield NextStep("If the change is intended, accept it:", accept)
        case "begin_history":
            text = "Restore the history folder. If this build has never had a history, begin one:"
            yield NextStep(text, accept)
        case "accept":
            yield NextStep(
                "To record this build's result, so that later runs are compared with it:", accept
            )
        case "raise_budget":
            yield NextStep(_raise_budget(check), accept)
        case "raise_decode_gap":
            gap = max(_figures(check, "decode_gap"))
            text = (
                f"If this decode gap is acceptable for every build, set `decode_gap = "
                f"{_with_margin(gap)}` under [regression] in the matrix file, then record again:"
            )
            yield NextStep(text, accept)
        case "accept_files":
            text = "Copy the model's file into the checkpoint. Or, to accept the difference:"
            yield NextStep(text, command.to_accept_files(check))
        case "restore_logprobs":
            snapshot = (check.payload_as(DriftPayload) or DriftPayload()).snapshot
            text = (
                "Switch logprobs back on in the engine. To gate without them from now on, delete "
                f"{snapshot}, then run:"
            )
            yield NextStep(text, record if check.is_reference else accept)


def _raise_budget(check: Check) -> str:
    """Says which budgets would let this result pass, and where to set them."""
    then = (
        f"under [budget.{check.quantization}] in the matrix file, which applies to every "
        f"{check.quantization} build. Then record again:"
    )
    if check.kind == "accuracy":
        return f"If this loss is acceptable, set {_task_budgets(check)} {then}"
    known = QUANTIZATIONS.get(check.quantization)
    is_tunable = known is not None and known.is_tunable
    tune = "`quantgate tune` can build a checkpoint within the budget. " if is_tunable else ""
    return f"{tune}If this much drift is acceptable, set {_drift_budgets(check)} {then}"


def _drift_budgets(check: Check) -> str:
    """A budget for top-1 if it failed, and one for KL, which replaces the soundness gates."""
    lines = []
    if "top1_budget" in check.failed_gates:
        disagreement = _with_margin(1 - min(_figures(check, "top1_budget")))
        lines.append(f"`top1_agreement = {max(1 - disagreement, 0):.3g}`")
    if not lines or "kl_budget" in check.failed_gates:
        kls = _figures(check, "kl_budget")
        lines.append(f"`kl = {_with_margin(max(kls))}`" if kls else "`kl`")
    return " and ".join(lines)


def _task_budgets(check: Check) -> str:
    """A budget for each loss that is too large, from the upper end of the loss's interval."""
    losses: dict[str, float] = {}
    for gate in check.gates:
        key, loss = "accuracy_drop", None
        if gate.name == "length_ratio":
            key, loss = "length_ratio", gate.value
        elif gate.name == "accuracy_drop" and isinstance(gate.basis, ScoreBasis):
            key = "accuracy_drop" if gate.basis.is_share else "relative_loss"
            loss = gate.basis.interval[1] or gate.value
        if loss and gate.verdict != "pass":
            losses[key] = max(losses.get(key, 0.0), _with_margin(loss))
    drop = min(losses.pop("accuracy_drop", 0.0), 0.99)
    lines = [f"`accuracy_drop = {drop}` ({100 * drop:g} points)"] if drop else []
    lines += [f"`{key} = {loss}`" for key, loss in losses.items()]
    return " and ".join(lines) or "`accuracy_drop`"


def _figures(check: Check, name: GateName) -> list[float]:
    """The figure of the gate `name`, for each group of prompts."""
    return [gate.value or 0.0 for gate in check.gates if gate.name == name]


def _with_margin(figure: float) -> float:
    """A limit that `figure` stays under in later runs: about 15% more, to two digits."""
    return float(f"{1.15 * figure:.2g}")


def deciding(check: Check) -> list[Wording]:
    """The wordings of the gates, and of any problem, that have the check's verdict."""
    gates = [gate for gate in check.gates if gate.verdict == check.verdict]
    said = [(gate.group, _wording(gate, check)) for gate in gates]
    found = [*map(Wording, _by_group((group, one.finding) for group, one in said))]
    found += [Wording("", advice=advice) for advice in dict.fromkeys(one.advice for _, one in said)]
    if check.problem and check.problem.verdict == check.verdict:
        found.append(Wording(check.problem.message))
    return speed.around(found, check) if check.kind == "speed" else found


def headline(check: Check) -> str:
    """The first finding of the check, as a sentence."""
    return sentence(next((one.finding for one in deciding(check) if one.finding), ""))


def reason(check: Check) -> str:
    """All the findings that have the check's verdict, and then the advice on them."""
    said = deciding(check)
    text = "; ".join(one.finding for one in said if one.finding)
    if check.verdict == "pass" and check.behaviours and not text:
        text = "it behaves as it should"
    if check.is_quick:
        text += " (quick: teacher-forced scoring only)"
    elif check.update == "refused" or (check.update and check.kind != "speed"):
        text = _with_update(text, check)
    elif check.verdict == "measured" and check.kind != "speed":
        text = "judged by the test's own assertions only"
    return Wording(text, advice=" ".join(one.advice for one in said if one.advice)).in_full


def _with_update(text: str, check: Check) -> str:
    if check.kind == "accuracy" and not text:
        score, items = check.metrics.get("score"), check.metrics.get("items")
        text = f"{items} items" if score is None else f"{score:.1%} on {items} items"
    if check.update == "pending":
        return text
    if check.update == "refused" and check.verdict in (*RED, "inconclusive"):
        return f"{sentence(text)} {not_recorded(check)}"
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


def not_recorded(check: Check) -> str:
    """What a refused update means for `check`."""
    return "The timing was not accepted" if check.kind == "speed" else "No snapshot was written"


def detectable(check: Check) -> str:
    """The minimum detectable effects of the check's gates."""
    known = [gate for gate in check.gates if gate.min_detectable is not None]
    names = {gate.name for gate in known}
    shown = (gate for gate in known if _FINER_GATES.get(gate.name) not in names)
    return "; ".join(_by_group((gate.group, _wording(gate, check).detectable) for gate in shown))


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
