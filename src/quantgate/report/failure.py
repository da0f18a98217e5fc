"""The message of a failed check: what is wrong, the likely cause, one command, then the details."""

from collections.abc import Iterator

from quantgate.core.payloads import (
    AccuracyPayload,
    ChatPayload,
    DriftPayload,
    PooledPayload,
    ProductionPayload,
    WorstPrompt,
)
from quantgate.core.results import Check, NextStep
from quantgate.report import production
from quantgate.report.accuracy import flip_lines
from quantgate.report.causes import likely_cause
from quantgate.report.figures import nats, percent, printable, quoted, sentence, whole
from quantgate.report.terms import term_lines
from quantgate.report.wording import deciding, not_recorded

_PROMPTS_SHOWN = 3
_SUSPECTS_SHOWN = 12
_INCONCLUSIVE = (
    "There was too little evidence to pass or to fail. To let such checks through unverified, give "
    "--allow-inconclusive (in pytest, --qg-allow-inconclusive)."
)


def failure_note(check: Check) -> str:
    """The text that a failed test shows."""
    said = deciding(check)
    first, *others = [one.finding for one in said if one.finding] or [check.reason]
    summary = [
        f"{check.verdict.upper()}: {sentence(first)}",
        likely_cause(check),
        *(one.advice for one in said),
        f"{not_recorded(check)}." if check.update == "refused" else "",
    ]
    suspects = [f"  {one}" for one in check.suspects[1:_SUSPECTS_SHOWN]]
    if more := check.suspects[_SUSPECTS_SHOWN:]:
        suspects.append(f"  and {len(more)} more, in results.json")
    paragraphs = [
        [*map(printable, filter(None, summary)), *step_lines(check.next_steps[:1])],
        [_INCONCLUSIVE] if check.verdict == "inconclusive" else [],
        check.problem.log if check.problem else [],
        _titled("Also found:", [f"  {sentence(one)}" for one in others]),
        _titled("Other possible causes, the likeliest first:", suspects),
        _evidence(check),
        step_lines(check.next_steps[1:]),
    ]
    text = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
    return "\n\n".join(filter(None, [text, "\n".join(term_lines(text))]))


def step_lines(steps: list[NextStep]) -> list[str]:
    """Each step's sentence, and its command on a line of its own."""
    return [line for step in steps for line in (step.text, f"  {step.run}")]


def _titled(title: str, lines: list[str]) -> list[str]:
    return [title, *map(printable, lines)] if lines else []


def _evidence(check: Check) -> list[str]:
    """The figures and the examples behind the verdict."""
    match check.payload:
        case DriftPayload() if check.failed_gates != {"behaviour"}:
            return _drift_lines(check)
        case ChatPayload() if check.failed_gates & {"identity", "identity_regression"}:
            return [*_chat_lines(check)]
        case ProductionPayload() as payload:
            return [*production.failure_lines(payload)]
        case AccuracyPayload(flips=flips, outputs_in=folder) if flips:
            return [
                "Items that changed:",
                *flip_lines(flips),
                f"The graded answers are in {folder}.",
            ]
        case PooledPayload(drops=drops):
            lines = [f"  {name}: {100 * drop:.1f}" for name, drop in drops.items()]
            return _titled("The drop on each task, in points:", lines)
    return []


def _drift_lines(check: Check) -> list[str]:
    metrics = check.metrics
    aside = f"99th percentile {nats(metrics.get('kl_p99'))}"
    if check.has_kl_bound:
        aside = "from the engine's top logprobs only, so the true KL is somewhat higher"
    lines = [
        f"{check.variant} on {whole(metrics['prompts'])} prompts: "
        f"KL {nats(metrics['kl'])} ({aside}), "
        f"top-1 {percent(metrics['top1_agreement'])}, exact match {percent(metrics['exact_match'])}"
    ]
    if check.verdict != "invalid":
        has_risen = "kl_regression" in check.failed_gates
        lines.append("The prompts whose KL rose most:" if has_risen else "Worst prompts:")
        for prompt in check.worst_prompts[:_PROMPTS_SHOWN]:
            lines += _prompt_lines(prompt, check)
    return lines


def _chat_lines(check: Check) -> Iterator[str]:
    yield "The answers that are least like the model's:"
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
    was = "" if prompt.accepted_kl is None else f" (was {nats(prompt.accepted_kl)})"
    has_gap = any(gate.name == "decode_gap" and gate.verdict != "pass" for gate in check.gates)
    gap = f", decode gap {nats(prompt.decode_gap)}" if has_gap else ""
    lines = [f"  {printable(prompt.id + tags)}: KL {nats(prompt.kl)}{was}{gap}"]
    lines += [f"    {label:<{width}}  {text}" for label, text in rows.items()]
    if prompt.first_divergence is None:
        parting = "Nothing was generated" if check.is_quick else "The texts are the same"
    else:
        old, new = (
            "the end" if t is None else quoted(t) for t in (prompt.reference_token, prompt.token)
        )
        parting = (
            f"The answers first differ at token {prompt.first_divergence + 1}: {old} became {new}"
        )
    if prompt.positions:
        at, (piece, kl) = max(enumerate(prompt.positions, 1), key=lambda entry: entry[1][1])
        parting += (
            f". KL is highest, at {kl:.2f}, on token {at} of the {then} answer, {quoted(piece)}"
        )
    return [*lines, f"    {parting}."]
