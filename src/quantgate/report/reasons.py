"""Puts gate results into words: why a check got its verdict, and what it could have detected."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from quantgate.report import accuracy, speed
from quantgate.verdicts.check import Check, GateResult, first_beyond

# Where a limit came from, as the words before "limit" or "budget".
_SOURCES = {"default": "the default", "calibrated": "the calibrated", "user": "your"}
# The same, after a minimum detectable effect.
_SOURCE_MARKS = {"default": "", "calibrated": " (calibrated)", "user": " (your limit)"}
# A gate's minimum detectable effect is not worth a mention beside that of a finer one.
_FINER_GATES = {"kl_budget": "kl_regression", "empty_answers": "decode_gap"}
# A ratio to a KL that is printed as zero would mean nothing.
_LEAST_SHOWN_KL = 5e-5
_UNJUDGED_BUDGET = (
    "your budget cannot be judged without logprobs: switch them on in the server, or remove it"
)


class Wording(NamedTuple):
    # Empty for a pass that is not worth a mention.
    reason: str
    # The minimum detectable regression.
    could_see: str = ""


def reason(check: Check) -> str:
    """The reasons of all the gates that reached the check's verdict."""
    deciding = [gate for gate in check.gates if gate.verdict == check.verdict]
    parts = _by_group((gate.group, wording(gate, check).reason) for gate in deciding)
    update, metrics = check.details.get("update"), check.metrics
    if check.kind == "speed" and check.verdict == "pass":
        parts.insert(0, speed.headline(check))
        parts += ["accepted as the new baseline"] if update else []
    text = "; ".join(filter(None, parts))
    if check.details.get("quick"):
        return f"{text} (quick: teacher-forced scoring only)"
    if check.kind == "speed" or not update:
        return text
    if update == "refused":
        return f"{text.removesuffix('.')}, so nothing was recorded"
    if not check.is_reference:
        return f"accepted: {text}"
    if check.kind == "accuracy":
        score = "" if metrics["score"] is None else f"{metrics['score']:.1%} on "
        return text or f"recorded the reference: {score}{metrics['items']} items"
    # `changes` is set only if the stored reference still passed, and was kept.
    return "recorded the reference" if check.changes is None and check.verdict == "pass" else text


def could_see(check: Check) -> str:
    names = {gate.name for gate in check.gates if gate.min_detectable is not None}
    shown = (gate for gate in check.gates if _FINER_GATES.get(gate.name) not in names)
    return "; ".join(_by_group((gate.group, _could_see(gate, check)) for gate in shown))


def _could_see(gate: GateResult, check: Check) -> str:
    text = wording(gate, check).could_see
    return text + _SOURCE_MARKS[gate.limit_source] if text and check.kind == "drift" else text


def _by_group(texts: Iterable[tuple[str, str]]) -> list[str]:
    """Each text once, with a group's name before its first one."""
    groups: dict[str, list[str]] = {}
    for group, text in dict.fromkeys(texts):
        if text:
            is_first = group and group not in groups
            groups.setdefault(group, []).append(f"{group}: {text}" if is_first else text)
    return [text for group in sorted(groups, key=bool) for text in groups[group]]


def wording(gate: GateResult, check: Check) -> Wording:
    if "message" in gate.details:
        return Wording(gate.details["message"])
    if check.kind == "accuracy":
        return Wording(*accuracy.sentences(gate))
    if check.kind == "speed":
        return Wording(*speed.SENTENCES[gate.name](gate, check))
    return _WORDINGS[gate.name](gate, check)


def _kl_budget(gate: GateResult, check: Check) -> Wording:
    if gate.value is None:
        return Wording(_UNJUDGED_BUDGET)
    side = "within" if gate.verdict == "pass" else "over"
    limit = "noise limit" if check.is_reference else "budget"
    text = (
        f"KL {gate.value:.4f} is {side} {_SOURCES[gate.limit_source]} {limit} of {gate.limit:.3g}"
    )
    return Wording(text, f"KL over {gate.limit:.3g}")


def _top1_budget(gate: GateResult, check: Check) -> Wording:
    if gate.value is None:
        return Wording(_UNJUDGED_BUDGET)
    text = f"top-1 agreement {gate.value:.1%} is under your budget of {gate.limit:.1%}"
    return Wording("" if gate.verdict == "pass" else text)


def _kl_regression(gate: GateResult, check: Check) -> Wording:
    was = gate.details["accepted_kl"]
    seen = f"KL rising to {gate.min_detectable * was:.4f}" if gate.min_detectable else ""
    if gate.verdict == "pass" and (gate.value or 0) > (gate.limit or 0):
        return Wording(f"up from the accepted {was:.4f}, but by less than `min_rise`", seen)
    if gate.verdict == "pass":
        return Wording(f"no worse than the accepted {was:.4f}", seen)
    now = gate.details["kl"]
    text = f"KL {'rose' if now > was else 'went'} from the accepted {was:.4f} to {now:.4f}"
    if gate.interval and was >= _LEAST_SHOWN_KL:
        text += (
            f", x{gate.value:.2f} (at least x{gate.interval[0]:.2f}; "
            f"{_SOURCES[gate.limit_source]} limit is x{gate.limit:.2f})"
        )
    return Wording(_with_evidence(text, gate), seen)


def _own_logprobs(gate: GateResult, check: Check) -> Wording:
    text = (
        f"its logprobs moved by {gate.value:.3f} a token from its own accepted ones "
        f"({_SOURCES[gate.limit_source]} limit is {gate.limit:.3g})"
    )
    seen = f"its own logprobs moving by {gate.min_detectable:.3f}" if gate.min_detectable else ""
    if gate.details.get("old_recipe"):
        why = "routers are no longer quantized, as they may have been then: accept it again"
        return Wording(f"{text}, but {why}", seen)
    return Wording(_with_evidence(text, gate), seen)


def _decode_gap(gate: GateResult, check: Check) -> Wording:
    text = (
        f"decoding differs from teacher-forced scoring of the same tokens by {gate.value:.4f} a "
        f"token ({_SOURCES[gate.limit_source]} limit is {gate.limit:.4f})"
    )
    seen = f"a decode gap of {gate.min_detectable:.4f}" if gate.min_detectable else ""
    return Wording(_with_evidence(text, gate), seen)


def _layer_trace(gate: GateResult, check: Check) -> Wording:
    limit = gate.limit or 0.0
    seen = f"a typical block's output moving by {limit * gate.details['median_noise']:.1%}"
    first = first_beyond(check.blocks)
    if first is None:
        return Wording("", seen)
    return Wording(
        f"{gate.details['beyond']} of {gate.sample_size} blocks left their noise, from "
        f"{first.name} on, by up to x{gate.value:.1f} ({_SOURCES[gate.limit_source]} limit is "
        f"x{limit:g})",
        seen,
    )


def _with_evidence(figure: str, gate: GateResult) -> str:
    if gate.verdict == "pass":
        return ""
    if broken := gate.details["broken_prompts"]:
        return f"{figure}, with {broken} of {gate.sample_size} prompts far beyond the limit"
    if gate.verdict == "fail":
        return figure
    if gate.interval is None:
        return f"{figure}, but judging takes at least {gate.more_needed} more prompts"
    return f"{figure}; about {gate.more_needed} more prompts would decide it"


def _empty_answers(gate: GateResult, check: Check) -> Wording:
    prompts = gate.sample_size or 0
    texts = {
        "pass": "no budget applies without KL",
        "fail": f"{round((gate.value or 0) * prompts)} of {prompts} answers have become empty",
        "inconclusive": "the answers have changed, and without logprobs no number of prompts "
        "tells that from noise: switch logprobs on in the server, or gate on a task",
    }
    if "unchanged" not in gate.details:  # There are logprobs, and other gates have the word.
        texts["pass"] = ""
    elif gate.details["unchanged"]:
        texts["pass"] = "every answer is as recorded; KL is unavailable"
    return Wording(texts[gate.verdict], "half of the answers becoming empty")


def _evidence(gate: GateResult, check: Check) -> Wording:
    if gate.details["lost"] == "decode_gap":
        return Wording(
            "the engine no longer gives logprobs while decoding, as it did for the snapshot"
        )
    short = gate.details["prompts"]
    where = "" if short == gate.sample_size else f"on {short} of {gate.sample_size} prompts, "
    if not gate.value:
        return Wording(
            f"{where}there are no logprobs, where the snapshot has them, so KL is unchecked"
        )
    return Wording(
        f"{where}the engine gives {gate.value:g} top logprobs where the snapshot has "
        f"{gate.limit:g}, which understates KL"
    )


def _noise(gate: GateResult, check: Check) -> Wording:
    return Wording(
        f"the build is so noisy that a rise in KL of up to {gate.value:.3g} would go unseen: "
        "make the engine deterministic or add prompts, and record it again, or set your own "
        + ("`kl` budget" if check.is_reference else "`ratio` under [regression]")
    )


def _files(gate: GateResult, check: Check) -> Wording:
    return Wording("; ".join(map(file_difference, gate.details["differences"])))


def file_difference(one: Mapping[str, str]) -> str:
    """How one of a checkpoint's own files differs from the model's."""
    texts = {
        "unreadable": "cannot be served: {after}",
        "vocabulary": "has another vocabulary: the id of {where!r} is {after}, not {before}",
        "prompt_tokens": "changes the tokens of {where}: {before} becomes {after}",
        "end_tokens": "ends answers at {after}, where the model ends them at {before}",
        "stopping": "changes where answers stop: {where} is {after}, and the model's is {before}",
        "sampling": "has {where} = {after}, where the model has {before}. That is a server's "
        "default, and the gates set their own",
        "no_tokenizer": "is missing, so it has to be served with the model's tokenizer",
        "no_effect": "differs from the model's, and gives the same tokens",
    }
    return f"the checkpoint's {one['file']} {texts[one['subject']].format(**one)}"


def _quantized(gate: GateResult, check: Check) -> Wording:
    return Wording(f"its logprobs equal the reference's, so it is not running {check.quantization}")


_WORDINGS: dict[str, Callable[[GateResult, Check], Wording]] = {
    "kl_budget": _kl_budget,
    "top1_budget": _top1_budget,
    "kl_regression": _kl_regression,
    "own_logprobs": _own_logprobs,
    "layer_trace": _layer_trace,
    "decode_gap": _decode_gap,
    "empty_answers": _empty_answers,
    "evidence": _evidence,
    "files": _files,
    "noise": _noise,
    "quantized": _quantized,
}
