"""Puts a check into words: why it got its verdict, and what it could have detected."""

from collections.abc import Iterable

from quantgate.core.results import Check
from quantgate.core.rule import GateResult
from quantgate.report import accuracy, drift, speed
from quantgate.report.figures import Wording

# A gate's minimum detectable effect is not worth a mention beside that of a finer one.
_FINER_GATES = {"kl_budget": "kl_regression", "empty_answers": "decode_gap"}


def reason(check: Check) -> str:
    """The reasons of the gates, and of any problem, that reached the check's verdict."""
    deciding = [gate for gate in check.gates if gate.verdict == check.verdict]
    parts = _by_group((gate.group, _wording(gate, check).reason) for gate in deciding)
    if check.problem and check.problem.verdict == check.verdict:
        parts.append(check.problem.message)
    if check.kind == "speed" and check.verdict == "pass":
        parts.insert(0, speed.headline(check))
        parts += ["accepted as the new baseline"] if check.update else []
    text = "; ".join(parts)
    if check.is_quick:
        return f"{text} (quick: teacher-forced scoring only)"
    if check.update and check.kind != "speed":
        return _with_update(text, check)
    if check.verdict == "pass" and not check.gates and check.kind != "speed":
        return "judged by the test's own assertions only"
    return text


def _with_update(text: str, check: Check) -> str:
    if check.kind == "accuracy" and not text:
        score, items = check.metrics.get("score"), check.metrics.get("items")
        text = f"{items} items" if score is None else f"{score:.1%} on {items} items"
    if check.update == "pending":
        return text
    if check.update == "refused" and check.verdict in ("fail", "invalid"):
        return f"{text.removesuffix('.')}, so nothing was recorded"
    if check.update == "refused":
        return f"{text}, but nothing was recorded, since another check of this build is red"
    if not check.is_reference:
        return f"accepted: {text}"
    if check.verdict != "pass" or check.changes is not None:  # The stored reference was kept.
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
    return drift.wording(gate, check) if check.kind == "drift" else speed.wording(gate, check)
