"""The note that a failed check leaves: verdict and figure, worst cases, suspects, next step."""

from collections.abc import Iterator, Mapping

from quantgate.core.payloads import (
    AccuracyPayload,
    ChatPayload,
    DriftPayload,
    PooledPayload,
    ProductionPayload,
    SpeedPayload,
    WorstPrompt,
)
from quantgate.core.results import Check
from quantgate.core.rule import RED
from quantgate.report import production
from quantgate.report.accuracy import flip_lines
from quantgate.report.figures import nats, percent, printable, quoted

_PROMPTS_SHOWN = 3
_SUSPECTS_SHOWN = 12
_INCONCLUSIVE = (
    "This check neither showed a loss nor ruled one out. To let such checks through unverified, "
    "give --allow-inconclusive (in pytest, --qg-allow-inconclusive)."
)


def failure_note(check: Check) -> str:
    """The text that a failed test shows."""
    lines = [f"{check.verdict.upper()}: {printable(check.reason)}"]
    match check.payload:
        case DriftPayload() if check.failed_gates != {"behaviour"}:
            lines += _drift_lines(check)
        case ChatPayload() if check.failed_gates & {"identity", "identity_regression"}:
            lines += _chat_lines(check)
        case ProductionPayload() as payload:
            lines += production.failure_lines(payload)
        case AccuracyPayload(flips=flips, outputs_in=folder) if flips:
            lines += [*flip_lines(flips), f"  The graded answers are in {folder}."]
        case PooledPayload(drops=drops):
            lines.append("  The drop on each task, in points:")
            lines += [f"    {printable(name)}: {100 * drop:.1f}" for name, drop in drops.items()]
    if check.could_see and check.verdict != "invalid":
        lines += ["", f"This check could have seen: {check.could_see}."]
    if check.suspects:
        lines += ["", "Suspects, the likeliest first:"]
        lines += [f"  {printable(str(one))}" for one in check.suspects[:_SUSPECTS_SHOWN]]
        if more := check.suspects[_SUSPECTS_SHOWN:]:
            lines.append(f"  and {len(more)} more, in results.json")
    elif nobody := no_suspects(check):
        lines += ["", nobody]
    lines += check.problem.log if check.problem else []
    lines += [""] if check.next_steps else []
    for step in check.next_steps:
        lines += [step.text, f"  {step.run}"]
    if check.verdict == "inconclusive":
        lines += ["", _INCONCLUSIVE]
    return "\n".join(lines)


def no_suspects(check: Check) -> str:
    """A sentence for where a reader would look for suspects and there are none. It may be empty."""
    then = "the last good run" if check.kind == "speed" else "the snapshot"
    is_set_up_wrongly = check.verdict != "fail" and check.remedy
    if check.suspects or check.verdict not in RED or not check.diagnosis or is_set_up_wrongly:
        return ""
    if check.diagnosis.changed is None:
        earlier = "earlier run" if check.kind == "speed" else "snapshot of this build"
        is_paired = isinstance(check.payload, SpeedPayload) and check.payload.interleaved
        if check.verdict != "fail" or is_paired:
            return ""
        return f"No suspect: there is no {earlier} to compare with."
    if not check.ran:
        return f"No suspect among what is known to have changed since {then}."
    traced = ", and no block's output differs beyond rounding" if check.blocks else ""
    if unseen := not_seen(check.provenance):
        return f"No suspect: all that can be seen is as it was in {then}. {unseen}"
    return f"No suspect: since {then}, no weight, setting, version or device has changed{traced}."


def unseen_facts(provenance: Mapping[str, str]) -> str:
    """What may change with no trace in a build's provenance, as behind a server."""
    versions = {value for key, value in provenance.items() if key.startswith("version.")}
    facts = {
        "weights": "weights" not in provenance,
        "version": not versions or "unknown" in versions,
        "server settings": provenance.get("device_type") == "server",
        "device": provenance.get("device_type") == "server",
    }
    unseen = [name for name, is_unseen in facts.items() if is_unseen]
    if len(unseen) > 1:
        return f"the {', '.join(unseen[:-1])} and {unseen[-1]}"
    return f"the {unseen[0]}" if unseen else ""


def not_seen(provenance: Mapping[str, str]) -> str:
    facts = unseen_facts(provenance)
    return f"Not seen: {facts}." if facts else ""


def _drift_lines(check: Check) -> list[str]:
    metrics = check.metrics
    aside = f"99th percentile {nats(metrics.get('kl_p99'))}"
    if check.has_kl_bound:
        aside = f"a lower bound, on {percent(metrics['kl_mass_covered'])} of the probability"
    lines = [
        f"{check.variant} on {metrics['prompts']} prompts: KL {nats(metrics['kl'])} ({aside}), "
        f"top-1 {percent(metrics['top1_agreement'])}, exact {percent(metrics['exact_match'])}"
    ]
    if check.verdict != "invalid":
        lines += ["", "Worst prompts:"]
        for prompt in check.worst_prompts[:_PROMPTS_SHOWN]:
            lines += _prompt_lines(prompt, check)
    return lines


def _chat_lines(check: Check) -> Iterator[str]:
    yield from ["", "The answers that are least like the model's:"]
    for prompt in check.worst_prompts[:_PROMPTS_SHOWN]:
        yield f"  {printable(prompt.id)}: {quoted(prompt.text)}"
        if prompt.first_divergence is not None:
            yield (
                f"    Token {prompt.first_divergence + 1} is {quoted(prompt.token or '')}, where "
                f"the model would choose {quoted(prompt.reference_token or '')}."
            )


def _prompt_lines(prompt: WorstPrompt, check: Check) -> list[str]:
    then, now = ("snapshot", "now") if check.is_reference else (check.reference, check.build)
    then = f"{check.reference_engine} {then}" if check.reference_engine else then
    rows = {"prompt": quoted(prompt.prompt), then: quoted(prompt.reference_text)}
    if not check.is_quick:
        rows[now] = quoted(prompt.text)
    width = max(map(len, rows))
    tags = f" [{', '.join(prompt.tags)}]" if prompt.tags else ""
    was = "" if prompt.accepted_kl is None else f", accepted {nats(prompt.accepted_kl)}"
    has_gap = any(gate.name == "decode_gap" and gate.verdict != "pass" for gate in check.gates)
    gap = f", decode gap {nats(prompt.decode_gap)}" if has_gap else ""
    lines = [f"  {printable(prompt.id + tags)}: KL {nats(prompt.kl)}{was}{gap}"]
    lines += [f"    {label:<{width}}  {text}" for label, text in rows.items()]
    if prompt.first_divergence is None:
        parting = "Nothing was decoded" if check.is_quick else "The texts are the same"
    else:
        old, new = (
            "the end" if t is None else quoted(t) for t in (prompt.reference_token, prompt.token)
        )
        parting = f"They part at token {prompt.first_divergence + 1}: {old} became {new}"
    if prompt.positions:
        at, (piece, kl) = max(enumerate(prompt.positions, 1), key=lambda entry: entry[1][1])
        parting += f". KL peaks at token {at}, {quoted(piece)}: {kl:.2f}"
    return [*lines, f"    {parting}."]
