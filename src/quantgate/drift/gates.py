"""The drift gates. They are pure functions, and the unit of evidence is the prompt.

A prompt that gets worse never improves a verdict: every rule below is monotone in each prompt.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

import numpy as np
from msgspec import structs

from quantgate.checkpoints.served_files import Difference
from quantgate.drift.limits import LEAST_KL, Baseline, Limit, Limits
from quantgate.drift.metrics import PromptDrift, is_empty, token_mean
from quantgate.drift.snapshot import Accepted, Evidence
from quantgate.drift.workload import Group
from quantgate.files import digest
from quantgate.verdicts.check import BlockShift, GateResult, LimitSource, Verdict
from quantgate.verdicts.statistics import Ratio
from quantgate.verdicts.thresholds import Thresholds

# The share of its snapshot's top logprobs that each prompt must still have.
_KEPT = 0.96
# A server that names tokens by their text leaves out the ambiguous ones, which vary from run to
# run. These are its shares: for each prompt, and over all of them.
_KEPT_BY_TEXT, _MEAN_KEPT_BY_TEXT = 0.5, 0.75


def judge(
    prompts: Sequence[PromptDrift],
    baseline: Baseline,
    thresholds: Thresholds,
    groups: Sequence[Group] = (Group(),),
) -> list[GateResult]:
    """Every drift gate that the data allows."""
    kl, accepted = token_mean(prompt.forced.kl for prompt in prompts), baseline.accepted
    gates = evidence_gates(prompts, baseline, thresholds)
    if kl is not None and baseline.is_unverified and kl < LEAST_KL:
        # No quantized model matches its reference to the digit.
        return [*gates, GateResult(name="quantized", verdict="invalid", value=kl, limit=LEAST_KL)]
    for group in groups if kl is not None else ():
        found = _judge_group(group.select(prompts), group, baseline, thresholds)
        gates += [structs.replace(gate, group=group.name) for gate in found]
    has_only_text = kl is None or (accepted and accepted.kl is None)
    if not all(prompt.is_decoded for prompt in prompts):
        details = {"message": "its snapshot holds only text, which a quick run cannot compare"}
        if has_only_text:
            gates.append(GateResult(name="empty_answers", verdict="inconclusive", details=details))
    elif has_only_text:
        gates.append(text_gate(prompts, baseline))
    else:
        # One end token at the start of each answer hardly moves a mean over all positions.
        gates.append(empty_gate(prompts))
    return [*gates, *unjudged_budgets(thresholds)] if kl is None else gates


def _judge_group(
    prompts: Sequence[PromptDrift], group: Group, baseline: Baseline, thresholds: Thresholds
) -> list[GateResult]:
    kl = token_mean(prompt.forced.kl for prompt in prompts) or 0.0
    accepted = baseline.accepted and baseline.accepted.select(group)
    accepted_kl = accepted.kl if accepted else None
    limits = Limits(baseline, group.name, kl if accepted_kl is None else accepted_kl, thresholds)
    gates = budget_gates(prompts, limits.kl, thresholds)
    if accepted and accepted_kl is not None:
        ratio = kl_ratio(prompts, accepted)
        details = {"kl": kl, "accepted_kl": accepted_kl}
        gates.append(bounded_gate("kl_regression", ratio, limits.ratio, thresholds, **details))
        # Catches a fault that changes logprobs while KL from the reference stays the same.
        if (limit := limits.own_logprobs) and not has_improved(prompts, accepted):
            shift = own_logprob_shift(prompts, accepted)
            gates.append(bounded_gate("own_logprobs", shift, limit, thresholds))
    # Catches a fault that affects decoding and not teacher-forced scoring.
    if decoded := [prompt.decode_gaps for prompt in prompts if len(prompt.decode_gaps)]:
        gap = Ratio.of([gaps.sum() for gaps in decoded], [len(gaps) for gaps in decoded])
        gates.append(bounded_gate("decode_gap", gap, limits.decode_gap, thresholds))
    if rise := limits.hidden_rise:
        gates.append(
            GateResult(name="noise", verdict="inconclusive", value=rise, limit_source="calibrated")
        )
    return gates


def evidence_gates(
    prompts: Sequence[PromptDrift], baseline: Baseline, thresholds: Thresholds
) -> list[GateResult]:
    """`invalid` if the run can see less than its snapshot could. Fewer logprobs lower the KL."""
    before, now = baseline.evidence, Evidence.of(prompts)
    if before is None:
        return []
    if not all(prompt.is_decoded for prompt in prompts):  # It was asked to look at less.
        now = replace(now, has_decode_gap=before.has_decode_gap)
    # An update may bring new prompts.
    fewest = min(before.top_logprobs.values(), default=0.0)
    # For each prompt, its count now and in the snapshot.
    counts = np.array([(p.top_logprobs, before.top_logprobs.get(p.id, fewest)) for p in prompts])
    short = counts[counts[:, 0] < counts[:, 1] * (_KEPT if now.has_decode_gap else _KEPT_BY_TEXT)]
    if counts[:, 0].sum() < counts[:, 1].sum() * _MEAN_KEPT_BY_TEXT and not len(short):
        short = counts
    has_fewer = len(short) > 0
    if has_fewer and before.is_assumed and short[:, 0].all():
        # It may have been accepted with this few. Then it is still the same build.
        accepted = baseline.accepted or baseline.replaced
        shift = own_logprob_shift(prompts, accepted).value if accepted else 0.0
        has_fewer = shift > min(thresholds.own_logprob, Thresholds.own_logprob)
    if not has_fewer and now.has_decode_gap >= before.has_decode_gap:
        return []
    value, limit = (short if has_fewer else counts).mean(0).round(2).tolist()
    return [
        GateResult(
            name="evidence",
            verdict="invalid",
            value=value,
            limit=limit,
            sample_size=len(prompts),
            details={"lost": "top_logprobs" if has_fewer else "decode_gap", "prompts": len(short)},
        )
    ]


def budget_gates(
    prompts: Sequence[PromptDrift], limit: Limit, thresholds: Thresholds
) -> list[GateResult]:
    """The fixed limits on KL and top-1 agreement."""

    def gate(name: str, limit: Limit, value: float, is_beyond: bool) -> GateResult:
        return GateResult(
            name=name,
            verdict="fail" if is_beyond else "pass",
            value=value,
            limit=limit.value,
            limit_source=limit.source,
            min_detectable=limit.value,
            sample_size=len(prompts),
        )

    kl = token_mean(prompt.forced.kl for prompt in prompts) or 0.0
    gates = [gate("kl_budget", limit, kl, kl > limit.value)]
    if least := thresholds.top1_agreement:
        top1 = token_mean(prompt.forced.same_top for prompt in prompts) or 0.0
        gates.append(gate("top1_budget", Limit(least, "user"), top1, top1 < least))
    return gates


def files_gates(differences: Sequence[Difference], accepted: Collection[str]) -> list[GateResult]:
    """Fails if the checkpoint's own files change a prompt's tokens, or where answers stop."""
    new = [asdict(one) for one in differences if not one.is_harmless and one.key not in accepted]
    return [GateResult(name="files", verdict="fail", details={"differences": new})] if new else []


def trace_gate(blocks: Sequence[BlockShift], source: LimitSource) -> GateResult:
    """Fails if any block has left its noise. Its value is the largest multiple of the noise."""
    beyond = [block for block in blocks if block.is_beyond]
    return GateResult(
        name="layer_trace",
        verdict="fail" if beyond else "pass",
        value=max(block.excess for block in blocks),
        limit=blocks[0].limit,
        limit_source=source,
        min_detectable=blocks[0].limit,
        sample_size=len(blocks),
        details={
            "beyond": len(beyond),
            "median_noise": float(np.median([block.noise for block in blocks])),
        },
    )


def excused_by_recipe(gate: GateResult) -> GateResult:
    """Another recipe makes another build, whose logprobs differ. Its KL must still be no worse."""
    if gate.name != "own_logprobs" or gate.verdict == "pass":
        return gate
    return structs.replace(gate, verdict="inconclusive", details={"old_recipe": True})


def unjudged_budgets(thresholds: Thresholds) -> list[GateResult]:
    """Without logprobs, a budget that the user set is unchecked, and so cannot pass."""
    budgets = {
        "kl_budget": thresholds.source("kl") == "user" and thresholds.kl,
        "top1_budget": thresholds.top1_agreement,
    }
    return [
        GateResult(name=name, verdict="inconclusive", limit=limit, limit_source="user")
        for name, limit in budgets.items()
        if limit
    ]


def empty_gate(prompts: Sequence[PromptDrift]) -> GateResult:
    """Its value is the share of the reference's answers, of those with text, that became empty."""
    emptied = [is_empty(prompt.answer) for prompt in prompts if not is_empty(prompt.reference)]
    share = sum(emptied) / max(len(emptied), 1)
    return GateResult(
        name="empty_answers",
        verdict="fail" if share > Thresholds.empty_share else "pass",
        value=share,
        limit=Thresholds.empty_share,
        min_detectable=Thresholds.empty_share,
        sample_size=len(emptied),
    )


def text_gate(prompts: Sequence[PromptDrift], baseline: Baseline) -> GateResult:
    """The only gate without logprobs.

    Harmless noise changes greedy text, so changed answers alone are inconclusive.
    """
    recorded = None
    if baseline.is_reference:
        recorded = [digest(prompt.reference.text) for prompt in prompts]
    elif baseline.accepted:
        recorded = [prompt.answer for prompt in baseline.accepted.prompts]
    is_unchanged = recorded == [digest(prompt.answer.text) for prompt in prompts]
    gate = empty_gate(prompts)
    is_doubtful = gate.verdict == "pass" and recorded is not None and not is_unchanged
    verdict = "inconclusive" if is_doubtful else gate.verdict
    return structs.replace(gate, verdict=verdict, details={"unchanged": is_unchanged})


def bounded_verdict(found: Ratio, limit: Limit, thresholds: Thresholds) -> Verdict:
    """Fails if the 95% lower bound is above the limit, or the figure or a prompt is far over it."""
    if _broken_prompts(found, limit, thresholds):
        return "fail"
    if found.value <= max(limit.value, limit.negligible):
        return "pass"
    if found.units < thresholds.min_prompts or found.value <= limit.chance:
        return "inconclusive"
    is_clear = found.value > thresholds.gross_factor * limit.value or (
        found.lower_bound() > limit.value
        and found.lower_bound(1 - thresholds.levels["drift"]) > limit.noise
    )
    return "fail" if is_clear else "inconclusive"


def bounded_gate(
    name: str, found: Ratio, limit: Limit, thresholds: Thresholds, **details: float
) -> GateResult:
    """The verdict, with the interval and what it would take to see more."""
    verdict, confidence = bounded_verdict(found, limit, thresholds), 1 - thresholds.levels["drift"]
    has_enough = found.units >= thresholds.min_prompts
    more_needed = interval = min_detectable = None
    if verdict == "inconclusive":
        needed = thresholds.min_prompts
        if has_enough:
            needed = max(
                found.units_to_exceed(limit.value), found.units_to_exceed(limit.noise, confidence)
            )
        more_needed = max(needed - found.units, 1)
    if has_enough:
        interval = (max(found.lower_bound(), 0.0), found.upper_bound())
        fails_from = max(limit.value + found.margin(), limit.noise + found.margin(confidence))
        fails_from = max(min(fails_from, thresholds.gross_factor * limit.value), limit.chance)
        min_detectable = max(fails_from + found.margin(0.8), limit.negligible)
    return GateResult(
        name=name,
        verdict=verdict,
        value=found.value,
        interval=interval,
        limit=limit.value,
        limit_source=limit.source,
        min_detectable=min_detectable,
        sample_size=found.units,
        more_needed=more_needed,
        details={**details, "broken_prompts": _broken_prompts(found, limit, thresholds)},
    )


def _broken_prompts(found: Ratio, limit: Limit, thresholds: Thresholds) -> int:
    """A test of the mean cannot fail on a few prompts. A single one must be twice as far over."""
    allowed = thresholds.broken_factor * limit.value * found.denominators + limit.slack
    broken = int((found.numerators > allowed).sum())
    return broken if broken > 1 else int((found.numerators > 2 * allowed).sum())


def kl_ratio(prompts: Sequence[PromptDrift], accepted: Accepted) -> Ratio:
    before = [max(row.kl, LEAST_KL) * len(row.logprobs) for row in accepted.prompts]
    return Ratio.of([prompt.forced.kl.sum() for prompt in prompts], before)


def own_logprob_shift(prompts: Sequence[PromptDrift], accepted: Accepted) -> Ratio:
    """The mean absolute change in the logprob of each forced token since it was accepted."""
    pairs = zip(prompts, accepted.prompts, strict=True)
    shifts = [np.abs(prompt.own_logprobs - row.logprobs).sum() for prompt, row in pairs]
    return Ratio.of(shifts, [prompt.positions for prompt in prompts])


def has_improved(prompts: Sequence[PromptDrift], accepted: Accepted) -> bool:
    """Whether the 95% upper bound of KL / accepted KL is below 0.9."""
    return (accepted.kl or 0.0) > LEAST_KL and kl_ratio(prompts, accepted).upper_bound() < 0.9
