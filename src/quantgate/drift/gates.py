"""The drift gates. They are pure functions, and the unit of evidence is the prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantgate.drift.metrics import PromptDrift, is_empty, token_mean
from quantgate.drift.snapshot import Accepted
from quantgate.files import digest
from quantgate.verdicts.check import GateResult, LimitSource, Verdict
from quantgate.verdicts.statistics import Ratio
from quantgate.verdicts.thresholds import Thresholds

# Stands in for an accepted KL of zero, which has no ratio.
_LEAST_KL = 1e-6


@dataclass(frozen=True)
class Baseline:
    """What a measurement is judged against, besides the reference."""

    # Whether the variant is the reference, compared with its own snapshot.
    is_reference: bool = False
    # None when there is none to compare with, as while one is being recorded.
    accepted: Accepted | None = None
    # False if activations or the KV cache are quantized. A harmless change then moves the
    # variant's logprobs as far from its own as from the reference's.
    is_weight_only: bool = True
    # Whether the engine cannot show that the weights are quantized, as on a server.
    is_unverified: bool = False


def judge(
    prompts: Sequence[PromptDrift], baseline: Baseline, thresholds: Thresholds
) -> list[GateResult]:
    """Every drift gate that the data allows."""
    kl, accepted = token_mean(prompt.forced.kl for prompt in prompts), baseline.accepted
    if kl is None:
        return [text_gate(prompts, baseline)]
    if baseline.is_unverified and kl < _LEAST_KL:
        # No quantized model matches its reference to the digit.
        return [GateResult(name="quantized", verdict="invalid", value=kl, limit=_LEAST_KL)]
    gates = budget_gates(prompts, thresholds)
    if accepted and accepted.kl is None:
        gates.append(text_gate(prompts, baseline))
    elif accepted:
        gates.append(regression_gate(kl_ratio(prompts, accepted), accepted.kl or 0.0, thresholds))
        if _gates_own_logprobs(baseline, thresholds) and not has_improved(prompts, accepted):
            gates.append(own_logprobs_gate(own_logprob_shift(prompts, accepted), thresholds))
    if decoded := [prompt.decode_gaps for prompt in prompts if len(prompt.decode_gaps)]:
        gap = Ratio.of([gaps.sum() for gaps in decoded], [len(gaps) for gaps in decoded])
        gates.append(decode_gate(gap, _decode_limit(baseline, thresholds), thresholds))
    return gates


def budget_gates(prompts: Sequence[PromptDrift], thresholds: Thresholds) -> list[GateResult]:
    """The fixed limits on KL and top-1 agreement."""

    def gate(name: str, key: str, value: float, is_beyond: bool) -> GateResult:
        return GateResult(
            name=name,
            verdict="fail" if is_beyond else "pass",
            value=value,
            limit=getattr(thresholds, key),
            limit_source=thresholds.source(key),
            min_detectable=getattr(thresholds, key),
            sample_size=len(prompts),
        )

    kl = token_mean(prompt.forced.kl for prompt in prompts) or 0.0
    gates = [gate("kl_budget", "kl", kl, kl > thresholds.kl)]
    if least := thresholds.top1_agreement:
        top1 = token_mean(prompt.forced.same_top for prompt in prompts) or 0.0
        gates.append(gate("top1_budget", "top1_agreement", top1, top1 < least))
    return gates


def regression_gate(ratio: Ratio, accepted_kl: float, thresholds: Thresholds) -> GateResult:
    """KL / accepted KL. A rise of up to `min_rise` nats passes, whatever its ratio."""
    was = max(accepted_kl, _LEAST_KL)
    limit = Limit(thresholds.ratio, thresholds.source("ratio"), 1.0, 1 + thresholds.min_rise / was)
    return bounded_gate("kl_regression", ratio, limit, thresholds, accepted_kl=accepted_kl)


def own_logprobs_gate(shift: Ratio, thresholds: Thresholds) -> GateResult:
    """Catches a fault that changes logprobs while KL from the reference stays the same."""
    most = thresholds.own_logprob
    limit = Limit(most, thresholds.source("own_logprob"), noise=most * 2 / 3)
    return bounded_gate("own_logprobs", shift, limit, thresholds)


def decode_gate(gap: Ratio, most: float, thresholds: Thresholds) -> GateResult:
    """Catches a fault that affects decoding and not teacher-forced scoring."""
    limit = Limit(most, thresholds.source("decode_gap"), noise=most / 2)
    return bounded_gate("decode_gap", gap, limit, thresholds)


def text_gate(prompts: Sequence[PromptDrift], baseline: Baseline) -> GateResult:
    """The only gate without logprobs. Its value is the share of answers that became empty.

    Harmless noise changes greedy text, so changed answers alone are inconclusive.
    """
    recorded = None
    if baseline.is_reference:
        recorded = [digest(prompt.reference.text) for prompt in prompts]
    elif baseline.accepted:
        recorded = [prompt.answer for prompt in baseline.accepted.prompts]
    is_unchanged = recorded == [digest(prompt.answer.text) for prompt in prompts]
    emptied = sum(is_empty(p.answer) and not is_empty(p.reference) for p in prompts) / len(prompts)
    verdict: Verdict = "pass" if is_unchanged or recorded is None else "inconclusive"
    return GateResult(
        name="empty_answers",
        verdict="fail" if emptied > 0.5 else verdict,
        value=emptied,
        limit=0.5,
        min_detectable=0.5,
        sample_size=len(prompts),
        details={"unchanged": is_unchanged},
    )


@dataclass(frozen=True)
class Limit:
    value: float
    source: LimitSource
    # What harmless changes reach. The figure must be above it at the matrix's significance level.
    noise: float
    # A figure up to this passes even if it is over `value`.
    negligible: float = 0.0


def bounded_gate(
    name: str, found: Ratio, limit: Limit, thresholds: Thresholds, **details: float
) -> GateResult:
    """Fails if the 95% lower bound is above the limit, or if several prompts are broken."""
    confidence = 1 - thresholds.levels["drift"]
    # A test of the mean cannot fail on a few prompts, however badly they are broken.
    allowed = thresholds.broken_factor * limit.value * found.denominators + thresholds.broken_nats
    broken = int((found.numerators > allowed).sum())
    broken = broken if broken > 1 else 0
    verdict: Verdict = "fail" if broken else "pass"
    more_needed = None
    if not broken and found.value > max(limit.value, limit.negligible):
        needed = max(
            found.units_to_exceed(limit.value), found.units_to_exceed(limit.noise, confidence)
        )
        if found.units < thresholds.min_prompts:
            needed = thresholds.min_prompts
        more_needed = needed - found.units if needed > found.units else None
        verdict = "inconclusive" if more_needed else "fail"
    interval = min_detectable = None
    if found.units >= thresholds.min_prompts:
        interval = (max(found.value - found.margin(), 0), found.value + found.margin())
        fails_from = max(limit.value + found.margin(), limit.noise + found.margin(confidence))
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
        details={**details, "broken_prompts": broken},
    )


def kl_ratio(prompts: Sequence[PromptDrift], accepted: Accepted) -> Ratio:
    before = [max(row.kl, _LEAST_KL) * len(row.logprobs) for row in accepted.prompts]
    return Ratio.of([prompt.forced.kl.sum() for prompt in prompts], before)


def own_logprob_shift(prompts: Sequence[PromptDrift], accepted: Accepted) -> Ratio:
    """The mean absolute change in the logprob of each forced token since it was accepted."""
    pairs = zip(prompts, accepted.prompts, strict=True)
    shifts = [np.abs(prompt.own_logprobs - row.logprobs).sum() for prompt, row in pairs]
    return Ratio.of(shifts, [prompt.positions for prompt in prompts])


def has_improved(prompts: Sequence[PromptDrift], accepted: Accepted) -> bool:
    """Whether the 95% upper bound of KL / accepted KL is below 0.9."""
    ratio = kl_ratio(prompts, accepted)
    return ratio.value + ratio.margin() < 0.9


def _gates_own_logprobs(baseline: Baseline, thresholds: Thresholds) -> bool:
    is_asked_for = baseline.is_weight_only or thresholds.source("own_logprob") == "user"
    return is_asked_for and thresholds.own_logprob < np.inf


def _decode_limit(baseline: Baseline, thresholds: Thresholds) -> float:
    """The KL budget, tightened once there is an accepted gap to compare with."""
    accepted, loosest = baseline.accepted, max(thresholds.kl, thresholds.decode_gap)
    if accepted is None or accepted.kl is None:
        return loosest
    noise = 0.0 if _gates_own_logprobs(baseline, thresholds) else accepted.kl
    return min(loosest, max(thresholds.decode_gap + noise, 2 * (accepted.decode_gap or 0)))
