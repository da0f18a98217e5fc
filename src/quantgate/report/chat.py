"""Puts a server's gates into words: which model it runs, and how it behaves."""

from collections.abc import Callable, Iterator

from quantgate.core.payloads import ChatPayload
from quantgate.core.results import Check
from quantgate.core.rule import GateResult
from quantgate.report.figures import Wording, count, equivalent_bits, sentence, whole

_FIGURES = {"logit_gap": "logit gap", "kl": "KL"}
_SAMPLER_AT_FAULT = {("logit_gap", "fail"), ("kl", "pass")}
_SETTINGS = {
    "": "a temperature of 1",
    "temperature": "a temperature of 0.5",
    "top_p": "`top_p` 0.5",
}


def _identity(gate: GateResult, check: Check) -> Wording:
    if not check.metrics["prompts"]:
        return Wording("its `kl` budget cannot be judged with `ladder = false`")
    if gate.value is None:
        return Wording("too little of its text could be matched with the model's tokens")
    figure = f"its {_FIGURES[gate.metric]} is {gate.value:.4f}"
    detectable = (
        f"a {_FIGURES[gate.metric]} of {gate.min_detectable:.3g}" if gate.min_detectable else ""
    )
    # With logprobs there are two such gates, and one sentence says enough.
    same = [one for one in check.gates if (one.name, one.verdict) == (gate.name, gate.verdict)]
    if gate is not same[-1]:
        return Wording("", detectable)
    allows = "your budget is" if gate.limit_source == "user" else f"{check.quantization} allows"
    figure += f", and {allows} {gate.limit:.3g}{_equivalent_bits(check)}"
    if gate.verdict == "pass":
        return Wording(
            f"it answers like {check.model} in {check.quantization}: {figure}", detectable
        )
    if gate.verdict == "inconclusive":
        return Wording(figure, detectable, _undecided(gate))
    ruined = f", with {count(gate.ruined, 'answer')} far beyond that" if gate.ruined else ""
    return Wording(
        f"it does not answer like {check.model} in {check.quantization}: {figure}{ruined}",
        detectable,
    )


def _equivalent_bits(check: Check) -> str:
    bits, low, high = (check.metrics.get(f"equivalent_bits{end}") for end in ("", "_low", "_high"))
    if bits is None or low is None or high is None:
        return ""
    interval = f"{equivalent_bits(low)} to {equivalent_bits(high)}"
    return f" ({equivalent_bits(bits)} equivalent bits; 95% interval: {interval})"


def _undecided(gate: GateResult) -> str:
    more = f"about {count(gate.more_needed, 'more prompt')}" if gate.more_needed else "more prompts"
    return f"A pass must rule out {gate.max_loss:.3g}. Use {more}, or raise `max_tokens`."


def _regression(gate: GateResult, check: Check) -> Wording:
    name = _FIGURES[gate.metric]
    if gate.value is None:
        return Wording(f"no answer has a {name} both now and in its snapshot")
    detectable = f"its {name} rising by {gate.min_detectable:.3g}" if gate.min_detectable else ""
    text = f"its {name} has changed by {gate.value:+.4f} since it was accepted"
    if gate.verdict == "inconclusive":
        return Wording(text, detectable, _undecided(gate))
    return Wording(
        "" if gate.verdict == "pass" else f"{text} (the limit is {gate.limit:.3g})", detectable
    )


def _token_ranks(gate: GateResult, check: Check) -> Wording:
    if gate.value is None:
        return Wording("too little of its text could be matched with the model's tokens")
    setting = _SETTINGS[gate.group]
    if gate.verdict == "pass":
        return Wording(
            "" if gate.group else f"its tokens are as the model samples them at {setting}"
        )
    mean, side = (
        (0.5 + gate.value, "rarer") if gate.metric == "rise" else (0.5 - gate.value, "likelier")
    )
    figure = (
        f"on average its tokens lie at quantile {mean:.2f} of the model's distribution, and should "
        f"lie at 0.50 ± {gate.limit:.2f}"
    )
    if gate.verdict == "inconclusive":
        return Wording(f"at {setting}, {figure}", advice=_undecided(gate))
    return Wording(f"at {setting} it picks {side} tokens than the model would: {figure}")


def _behaviour(gate: GateResult, check: Check) -> Wording:
    [one] = [one for one in check.behaviours if one.name == gate.group]
    lost = "this worked when the server was accepted, and no longer does: " if one.is_lost else ""
    return Wording("" if gate.verdict == "pass" else lost + one.detail)


WORDINGS: dict[str, Callable[[GateResult, Check], Wording]] = {
    "identity": _identity,
    "identity_regression": _regression,
    "token_ranks": _token_ranks,
    "behaviour": _behaviour,
}


def behaviour_notes(check: Check) -> Iterator[str]:
    """What passed, and each behaviour that was not gated."""
    if passed := [one.name for one in check.behaviours if one.outcome == "pass"]:
        yield f"{check.variant} behaves as it should in: {', '.join(passed)}."
    for one in check.behaviours:
        if one.outcome in ("absent", "untested"):
            yield f"{check.variant}: {one.name} is {one.outcome}, since {sentence(one.detail)}"


def notes(check: Check, payload: ChatPayload) -> Iterator[str]:
    name, metrics = check.variant, check.metrics
    used = (
        f"The check used {whole(metrics['prompt_tokens'])} prompt tokens and "
        f"{whole(metrics['completion_tokens'])} completion tokens."
    )
    if payload.shown is None:
        yield f"{name} has `ladder = false`, so which model it runs was not checked. {used}"
        return
    yield (
        f"{name} was judged by its {payload.shown}, on {whole(metrics['positions'])} tokens of "
        f"{count(metrics['prompts'] or 0, 'answer')}. {used}"
    )
    if not payload.is_greedy:
        yield (
            f"{name} cannot decode greedily, so only the ranks of its sampled tokens were tested. "
            "That shows another model or sampler, but seldom another quantization."
        )
    elif {(g.metric, g.verdict) for g in check.gates if g.name == "identity"} == _SAMPLER_AT_FAULT:
        yield (
            f"The logprobs of {name} are the model's, but it does not pick the likeliest token. "
            "Suspect a repetition penalty, which Ollama has unless its Modelfile sets `PARAMETER "
            "repeat_penalty 1`. If it always samples, set the argument `greedy = false`."
        )
    elif "identity" in check.failed_gates:
        yield (
            f"A repetition penalty would also explain the answers of {name}. If the server samples "
            "even at a temperature of 0, set the argument `greedy = false`."
        )
    if payload.peer_error:
        yield (
            f"{name} has a fixed budget, which is loose for large models, as {payload.peer_error}. "
            "Set `kl` in its budget to tighten it."
        )
