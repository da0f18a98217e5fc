"""Puts the drift gates into words, and where a build's drift comes from."""

import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

from quantgate.checkpoints.served_files import Difference
from quantgate.core.payloads import BlockShift, DriftPayload, KlBasis, PowerBasis, first_beyond
from quantgate.core.results import Check
from quantgate.core.rule import GateResult
from quantgate.core.thresholds import Thresholds
from quantgate.report.figures import Wording, count, nats
from quantgate.store.attribution import Attribution

_TOO_NOISY = "Make the engine deterministic and record the build again, or set your own limit."
# A ratio to a KL that is printed as zero would mean nothing.
_LEAST_SHOWN_KL = 5e-5
_NAMED = 4
# Within this factor of the measured KL, the estimates are said to add up.
_CLOSE = 1.35


def wording(gate: GateResult, check: Check) -> Wording:
    """Why a drift gate got its verdict, and what it could have detected."""
    if gate.value is None:
        return Wording(
            "your budget cannot be judged, because the engine gives no logprobs",
            advice="Switch logprobs on in the server, or remove the budget.",
        )
    return _WORDINGS[gate.name](gate, check)


def block_change(block: BlockShift) -> str:
    """How a block's output has changed."""
    if block.is_rerouted:
        return (
            f"its output jumped at {block.jumps:.0%} of the positions, as when tokens go to other "
            f"experts, where {block.noise_jumps:.0%} is normal"
        )
    is_scaled = abs(block.gain - 1) > block.distance / 2
    scaled = f" and is {block.gain:.3g} times as large" if is_scaled else ""
    noise = f"floating-point noise: {block.noise:.1%}"
    return f"its output changed by {block.distance:.1%}{scaled} ({noise})"


def file_difference(one: Difference) -> str:
    """How one of a checkpoint's own files differs from the model's."""
    texts = {
        "unreadable": "cannot be served: {after}",
        "vocabulary": "has another vocabulary: the id of {where!r} is {after}, not {before}",
        "prompt_tokens": "changes the tokens of {where}: {before} becomes {after}",
        "end_tokens": "ends answers at {after}, where the model ends them at {before}",
        "stopping": "changes its answers: {where} is {after}, and the model's is {before}",
        "constant": "has {where} = {after}, where the model has {before}",
        "sampling": "has {where} = {after}, where the model has {before}. That is a sampling "
        "default, which quantgate's checks do not use",
        "setting": "has {where} = {after}, where the model has {before}, which is not gated",
        "no_tokenizer": "is missing, so it has to be served with the model's tokenizer",
        "no_effect": "differs from the model's, and gives the same tokens",
    }
    return f"the checkpoint's {one.file} {texts[one.subject].format(**vars(one))}"


def _whose(gate: GateResult) -> str:
    """The word before "limit" or "budget"."""
    return "your" if gate.limit_source == "user" else "the"


def _kl_budget(gate: GateResult, check: Check) -> Wording:
    detectable = f"a KL over {gate.min_detectable:.3g}"
    if gate.verdict == "inconclusive":
        return Wording(
            f"the reference varies so much between runs that a KL of {gate.max_loss:.3g} from its "
            "own snapshot cannot be ruled out",
            detectable,
            _TOO_NOISY,
        )
    side = "over" if gate.verdict == "fail" else "within"
    if gate.verdict == "pass" and (gate.value or 0) > (gate.limit or 0):
        side = "within noise of"
    source, limit = _whose(gate), f"{gate.limit:.3g}"
    if check.is_reference:
        text = f"KL {gate.value:.4f} from its own snapshot is {side} {source} limit of {limit}"
        return Wording(text, detectable)
    text = f"KL {gate.value:.4f} is {side} {source} budget of {limit}"
    if gate.limit_source == "peer":
        factor, plain = Thresholds.peer_factor, check.metrics["plain_kl"] or 0.0
        floor = (gate.limit or 0.0) - factor * plain
        text += (
            f" ({factor:g} times plain rounding's KL of {plain:.4f}, plus {floor:.3f} for noise)"
        )
    return Wording(text, detectable)


def _trusted_reference(gate: GateResult, check: Check) -> Wording:
    if gate.verdict == "pass":
        return Wording("")
    return Wording(
        f"this unquantized build differs from the same model on transformers by a KL of "
        f"{gate.value:.4f} ({_whose(gate)} limit is {gate.limit:.3g})",
        advice=f"If that is intended, set `kl` under [budget.{check.quantization}].",
    )


def _block_error(gate: GateResult, check: Check) -> Wording:
    first = first_beyond(check.blocks) if gate.verdict == "fail" else None
    if first is None:
        return Wording("")
    return Wording(
        f"the output of {first.name} has {first.excess:.1f} times the error that plain rounding "
        f"gives it (the limit is {gate.limit:g})"
    )


def _weight_error(gate: GateResult, check: Check) -> Wording:
    payload = check.payload_as(DriftPayload)
    if not (payload and payload.odd_matrices):
        return Wording("")
    return Wording(
        f"the weights of {payload.odd_matrices[0].name} have {gate.value:.1f} times the error that "
        f"quantization explains (the limit is {gate.limit:g})"
    )


def _degenerate_answers(gate: GateResult, check: Check) -> Wording:
    own, theirs = (
        sum(check.metrics[f"{side}{kind}_rate"] or 0 for kind in ("looping", "empty"))
        for side in ("", "reference_")
    )
    text = f"{own:.0%} of its answers loop or are empty, against {theirs:.0%} of the reference's"
    return Wording("" if gate.verdict == "pass" else text)


def _top1_budget(gate: GateResult, check: Check) -> Wording:
    text = f"top-1 agreement {gate.value:.1%} is under your budget of {gate.limit:.1%}"
    return Wording("" if gate.verdict == "pass" else text)


def _kl_regression(gate: GateResult, check: Check) -> Wording:
    assert isinstance(gate.basis, KlBasis)
    now, was = gate.basis.kl, gate.basis.accepted_kl
    detectable = f"a rise in KL to {gate.min_detectable * was:.4f}" if gate.min_detectable else ""
    if gate.verdict == "pass" and now > 1.005 * was + _LEAST_SHOWN_KL:
        return Wording(f"up from the accepted {was:.4f}, but within noise of the limit", detectable)
    if gate.verdict == "pass":
        return Wording(f"no worse than the accepted {was:.4f}", detectable)
    text = f"KL {'rose' if now > was else 'went'} from the accepted {was:.4f} to {now:.4f}"
    if was >= _LEAST_SHOWN_KL:
        text += f", which is {gate.value:.2f} times as much ({_bounds(gate, '.2f')})"
    return _over_prompts(text, detectable, gate)


def _own_logprobs(gate: GateResult, check: Check) -> Wording:
    text = (
        f"the build's logprobs differ from those in its snapshot by {gate.value:.3f} nats "
        f"on average ({_bounds(gate, '.3g')})"
    )
    change = f"a change in logprobs of {gate.min_detectable:.3f}" if gate.min_detectable else ""
    return _over_prompts(text, change, gate)


def _decode_gap(gate: GateResult, check: Check) -> Wording:
    text = (
        "the build's logprobs differ between decode and prefill on the same text: the decode gap "
        f"is {gate.value:.4f} ({_bounds(gate, '.4f')})"
    )
    gap = f"a decode gap of {gate.min_detectable:.4f}" if gate.min_detectable else ""
    return _over_prompts(text, gap, gate)


def _bounds(gate: GateResult, form: str) -> str:
    """The end of the interval that decided the verdict, and the limit that it was held against."""
    low, high = gate.interval or (None, None)
    if gate.verdict == "inconclusive":
        return f"upper confidence bound: {high:{form}}; a pass needs under {gate.max_loss:{form}}"
    limit = f"{_whose(gate)} limit is {gate.limit:{form}}"
    return f"lower confidence bound: {low:{form}}; {limit}" if _mean_fails(gate) else limit


def _mean_fails(gate: GateResult) -> bool:
    """Whether the mean's whole interval is over the limit. Ruined prompts fail a gate too."""
    low, _ = gate.interval or (None, None)
    return low is not None and low > (gate.limit or 0)


def _over_prompts(finding: str, detectable: str, gate: GateResult) -> Wording:
    """The wording of a gate on a mean over the prompts."""
    if gate.verdict == "pass":
        return Wording("", detectable)
    if gate.ruined and not _mean_fails(gate):
        finding += f", because {gate.ruined} of {gate.sample_size} prompts are drastically worse"
    if gate.verdict == "fail":
        return Wording(finding, detectable)
    if gate.more_needed:
        return Wording(
            finding, detectable, f"About {gate.more_needed} more prompts would decide it."
        )
    noisy = f"The build is too noisy for more prompts to decide it. {_TOO_NOISY}"
    return Wording(finding, detectable, noisy)


def _layer_trace(gate: GateResult, check: Check) -> Wording:
    limit, beyond = gate.limit or 0.0, sum(block.is_beyond for block in check.blocks)
    typical = statistics.median(block.noise for block in check.blocks)
    detectable = f"a change of {limit * typical:.1%} in a typical block's output"
    first = first_beyond(check.blocks)
    if first is None:
        return Wording("", detectable)
    return Wording(
        f"in {beyond} of {gate.sample_size} blocks, starting at {first.name}, the output differs "
        f"from the snapshot's by up to {gate.value:.1f} times the block's floating-point noise "
        f"({_whose(gate)} limit is {limit:g})",
        detectable,
    )


def _empty_answers(gate: GateResult, check: Check) -> Wording:
    prompts, text = gate.sample_size or 0, ""
    if gate.verdict == "fail":
        text = f"{round((gate.value or 0) * prompts)} of {prompts} answers have become empty"
    return Wording(text, "half of the answers becoming empty")


def _changed_answers(gate: GateResult, check: Check) -> Wording:
    if gate.verdict == "pass":
        return Wording("every answer is as recorded; KL is unavailable")
    then = "the reference's"
    if check.is_reference and check.update and check.changes is None:
        then = "those that it gave a moment before"
    elif check.is_reference or (check.changes is not None and not check.update):
        then = "its snapshot's"
    return Wording(
        f"{gate.value:.0%} of its answers differ from {then}",
        advice="Without logprobs a fault cannot be told from harmless rounding. Switch logprobs "
        "on in the server, or gate on a task.",
    )


def _power(gate: GateResult, check: Check) -> Wording:
    assert isinstance(gate.basis, PowerBasis)
    needed = gate.basis.needed_size
    first = f"Use about {needed:,} prompts" if needed else "Make the engine deterministic"
    return Wording(
        f"its KL is too noisy to gate: a later run could rule out only {gate.value:.2f} times the "
        f"accepted KL, and a pass must rule out {gate.max_loss:.3g} times",
        advice=f"Sound runs would often be inconclusive. {first}, or loosen the gate with "
        f"`ratio = {gate.basis.wider_limit:g}` under [regression].",
    )


def _files(gate: GateResult, check: Check) -> Wording:
    payload = check.payload_as(DriftPayload) or DriftPayload()
    return Wording("; ".join(map(file_difference, payload.failing_files)))


_WORDINGS: dict[str, Callable[[GateResult, Check], Wording]] = {
    "kl_budget": _kl_budget,
    "top1_budget": _top1_budget,
    "kl_regression": _kl_regression,
    "own_logprobs": _own_logprobs,
    "layer_trace": _layer_trace,
    "decode_gap": _decode_gap,
    "empty_answers": _empty_answers,
    "changed_answers": _changed_answers,
    "files": _files,
    "trusted_reference": _trusted_reference,
    "block_error": _block_error,
    "weight_error": _weight_error,
    "degenerate_answers": _degenerate_answers,
    "power": _power,
}


def attribution_sentences(found: Attribution) -> list[str]:
    """Where a build's drift comes from: by kind of module, by layer and by module."""
    sizes = Counter[str]()
    for module in found.modules:
        sizes[module.kind] += module.weights
    kinds = ", ".join(
        f"{kind} {share:.0%} (with {sizes[kind] / sizes.total():.0%} of the weights)"
        for kind, share in found.shares(lambda module: module.kind).most_common(_NAMED)
    )
    return [
        f"By kind: {kinds}.",
        f"By layer: {_largest(found.shares(lambda module: f'layer {module.layer}'))}.",
        f"By module: {_largest(found.shares(lambda module: module.name))}.",
        _fit(found),
        *([_finer_groups(found.finer_groups)] if found.finer_groups else []),
    ]


def _finer_groups(sizes: list[int]) -> str:
    return (
        f"Smaller groups lower the KL of all modules for at most half a bit a weight. A group size "
        f"of {' or '.join(map(str, sizes))} divides every layer: `recipe.group_size` sets it."
    )


def _largest(shares: Counter[Any]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.most_common(_NAMED))


def _fit(found: Attribution) -> str:
    ratio = found.estimated_kl / max(found.measured_kl, 1e-9)
    text = (
        f"The estimates of its {len(found.modules)} modules add up to {nats(found.estimated_kl)}, "
        f"which is {ratio:.0%} of the measured KL of {nats(found.measured_kl)} on "
        f"{count(found.prompts, 'prompt')}."
    )
    if found.is_cut:
        text += " Long prompts were cut for the estimates, so the two may differ for that alone."
    if ratio > _CLOSE:
        text += " The estimate runs high for large errors, so take the shares as a ranking."
    if ratio < 1 / _CLOSE:
        causes = "" if found.is_weight_only else "its quantized activations or KV cache, "
        text += (
            f" The rest is not in these weights one by one: it may be from {causes}the embeddings "
            "and the head, the engine's rounding, or errors that compound."
        )
    if found.unmatched:
        text += (
            f" {len(found.unmatched)} more could not be matched with the model's weights, such as "
            f"{found.unmatched[0]}."
        )
    return text
