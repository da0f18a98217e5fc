"""Puts the gates of the `production` preset into words."""

from collections.abc import Callable, Iterator

from quantgate.core.payloads import ProductionPayload
from quantgate.core.results import Check
from quantgate.core.rule import GateResult
from quantgate.report.figures import Wording, count, quoted, whole

_KEYS = {"served_gap": "`decode_gap`", "unlikely_tokens": "`unlikely_rate`"}
# By condition: its name, and the tokens that have it.
_CONDITIONS = {
    "length": ("length", "contexts of {:,.0f} tokens or more"),
    "position": ("position", "answers from their token {:,.0f} on"),
    "cache": ("a cache hit", "requests with {:,.0f} or more tokens from the prefix cache"),
    "concurrency": ("concurrency", "{:,.0f} or more requests at once"),
    "time": ("time into the run", "all that was served after {:,.0f} s"),
}


def _served_gap(gate: GateResult, check: Check) -> Wording:
    is_whole = gate.min_detectable and not gate.group
    detectable = f"a KL of {gate.min_detectable:.3g} under load" if is_whole else ""
    text = (
        "the KL between its logprobs under load and those of a request served alone is "
        f"{gate.value:.4f} on average (the limit is {gate.limit:.3g})"
    )
    if gate.verdict == "pass":
        return Wording(text, detectable)
    if gate.verdict == "inconclusive":
        advice = f"A pass must rule out {gate.max_loss:.3g}: raise `total_tokens`."
        return Wording(text, detectable, advice)
    failed = [one for one in check.gates if (one.name, one.verdict) == (gate.name, "fail")]
    if gate is not failed[0]:
        return Wording("", detectable)
    ruined = (
        f", and is far beyond the limit in {count(gate.ruined, 'answer')}" if gate.ruined else ""
    )
    return Wording(text + ruined, detectable, _condition(check, "a KL of {:.4f}", 1))


def _unlikely_tokens(gate: GateResult, check: Check) -> Wording:
    reach = 10_000 * (gate.min_detectable or 0) / (gate.sample_size or 1)
    detectable = f"{reach:.2g} unlikely tokens in 10,000"
    if gate.verdict == "pass":
        return Wording("", detectable)
    text = (
        f"{whole(gate.value)} of its {whole(gate.sample_size)} sampled tokens are far too unlikely "
        f"for its own sampling settings (chance explains {gate.limit:.0f})"
    )
    if "served_gap" in check.failed_gates:
        return Wording(text, detectable)
    return Wording(text, detectable, _condition(check, "{:,.1f} in 10,000", 10_000))


def _condition(check: Check, figure: str, scale: float) -> str:
    found = (check.payload_as(ProductionPayload) or ProductionPayload()).condition
    if found is None:
        return "The fault does not depend on length, position, the cache, concurrency or time."
    name, tokens = _CONDITIONS[found.name]
    return (
        f"The fault depends on {name}: it is {figure.format(scale * found.within)} for "
        f"{tokens.format(found.start)}, and {figure.format(scale * found.elsewhere)} for the rest."
    )


def _acceptance_rate(gate: GateResult, check: Check) -> Wording:
    is_sighted = (gate.min_detectable or 0) > 0
    detectable = f"the acceptance rate falling to {gate.min_detectable:.0%}" if is_sighted else ""
    if gate.verdict == "pass":
        return Wording("", detectable)
    if check.metrics["acceptance_rate"] is None:
        return Wording("it was accepted with speculative decoding, and now drafts no tokens")
    return Wording(
        f"speculative decoding keeps {gate.value:.1%} of its drafted tokens, and the least that "
        f"its snapshot allows is {gate.limit:.1%}",
        detectable,
    )


WORDINGS: dict[str, Callable[[GateResult, Check], Wording]] = {
    "served_gap": _served_gap,
    "unlikely_tokens": _unlikely_tokens,
    "acceptance_rate": _acceptance_rate,
}


def failure_lines(payload: ProductionPayload) -> Iterator[str]:
    yield from ["Tokens that were far too unlikely:"] if payload.unlikely else []
    for one in payload.unlikely:
        yield f"  {quoted(one.token)} after {quoted(one.before)}, at a logprob of {one.logprob}"


def notes(check: Check, payload: ProductionPayload) -> Iterator[str]:
    keys = [key for name, key in _KEYS.items() if name in check.failed_gates]
    if keys and not check.remedy:
        yield (
            f"--snapshot-update cannot accept this failure of {check.variant}. If you know that it "
            "is only noise, raise "
            f"{' and '.join(keys)} under [regression] in the matrix file."
        )
    metrics, rate = check.metrics, check.metrics["acceptance_rate"]
    drafts = "" if rate is None else f" Speculative decoding kept {rate:.0%} of its drafts."
    yield (
        f"{check.variant} wrote {whole(metrics['generated_tokens'])} tokens at a temperature of "
        f"{payload.sampling['temperature']:g}, for up to {whole(metrics['concurrency'])} requests "
        f"at once and in contexts of up to {whole(metrics['longest_context'])} tokens. Its prefix "
        f"cache could serve {metrics['cache_hit_rate']:.0%} of the prompts' tokens.{drafts}"
    )
