"""Compares a drift measurement with its baseline. Pure functions; the prompt is the unit.

A prompt that gets worse never improves a verdict: every estimate is monotone in each prompt.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from quantgate.core.payloads import KlBasis, PowerBasis
from quantgate.core.results import Problem
from quantgate.core.rule import Estimate, Gate, GateName, Limits
from quantgate.core.statistics import Ratio, fewest_units
from quantgate.core.thresholds import Thresholds
from quantgate.drift.accepted import Accepted
from quantgate.drift.limits import LEAST_KL, Baseline, DriftLimits
from quantgate.drift.metrics import PromptDrift, is_empty, is_whole, token_mean
from quantgate.drift.noise import ALPHA
from quantgate.drift.workload import Group
from quantgate.files import digest
from quantgate.steps import Comparison

MIN_PROMPTS = fewest_units(ALPHA)
# The share of its snapshot's top logprobs that each prompt must still have.
_KEPT = 0.96
# A server that names tokens by their text leaves out the ambiguous ones, which vary from run to
# run. These are its shares: for each prompt, and over all of them.
_KEPT_BY_TEXT, _MEAN_KEPT_BY_TEXT = 0.5, 0.75


def compare(
    prompts: Sequence[PromptDrift],
    baseline: Baseline,
    thresholds: Thresholds,
    groups: Sequence[Group] = (Group(),),
) -> Comparison:
    """Every drift gate that the data allows, and the first precondition that is not met."""
    kl = token_mean(prompt.forced.kl for prompt in prompts)
    problem = lost_coverage(prompts, baseline)
    if kl is not None and baseline.is_unverified and kl < LEAST_KL:
        # No quantized model matches its reference to the digit.
        message = "its logprobs equal the reference's, so it is not running a quantized build"
        return Comparison([], problem or Problem("input", message))
    gates: list[Gate] = []
    if kl is None:
        # A budget that the user set has no figure, and so cannot pass.
        if thresholds.source("kl") == "user":
            limits = Limits.budget(thresholds.budget.kl, "user")
            gates.append(Gate("kl_budget", Estimate(None), limits))
        gates += _top1_budget(prompts, thresholds)
    else:
        for group in groups:
            found = _group_gates(group.select(prompts), group, baseline, thresholds)
            gates += [replace(gate, group=group.name) for gate in found]
    has_only_text = kl is None or (baseline.accepted is not None and baseline.accepted.kl is None)
    if all(prompt.is_decoded for prompt in prompts):
        # One end token at the start of each answer hardly moves a mean over all positions.
        gates.append(_empty_answers(prompts, thresholds))
        gates += _changed_answers(prompts, baseline) if has_only_text else []
    elif has_only_text:
        message = "its snapshot holds only text, which a quick run cannot compare: omit --quick"
        problem = problem or Problem("input", message)
    return Comparison(gates, problem)


def _group_gates(
    prompts: Sequence[PromptDrift], group: Group, baseline: Baseline, thresholds: Thresholds
) -> Iterator[Gate]:
    kl = token_mean(prompt.forced.kl for prompt in prompts) or 0.0
    accepted = baseline.accepted.select(group) if baseline.accepted else None
    accepted_kl = accepted.kl if accepted else None
    usual_kl = kl if accepted_kl is None else accepted_kl
    limits = DriftLimits(baseline, group.name, usual_kl, thresholds)

    def statistical(name: GateName, figure: Ratio, own: Limits, key: str) -> Gate:
        estimate = estimate_of(figure, own, limits.ruined_nats)
        if thresholds.source(key) == "user":  # The user's limit is not widened by the noise.
            return Gate(name, estimate, own)
        # The upper bound over the prompts already takes in chance.
        below, above = max(limits.swing, limits.chance) * own.tolerance, limits.swing * figure.value
        return Gate(name, replace(estimate, noise_below=below, noise_above=above), own)

    noise = limits.reference_noise if baseline.is_reference else 0.0
    estimate = Estimate(kl, kl, kl, len(prompts), noise_below=noise, noise_above=noise)
    yield Gate("kl_budget", estimate, limits.kl)
    yield from _top1_budget(prompts, thresholds)
    if baseline.is_recording and not baseline.is_reference:
        yield from _power(limits, len(prompts), thresholds)
    if accepted and accepted_kl is not None:
        gate = statistical("kl_regression", kl_ratio(prompts, accepted), limits.ratio, "ratio")
        yield replace(gate, basis=KlBasis(kl, accepted_kl))
        # Catches a fault that changes logprobs while KL from the reference stays the same.
        if limits.own_logprobs and not has_improved(prompts, accepted):
            shift = own_logprob_shift(prompts, accepted)
            yield statistical("own_logprobs", shift, limits.own_logprobs, "own_logprob")
    # Catches a fault that affects decoding and not teacher-forced scoring.
    decoded = [prompt.decode_gaps for prompt in prompts if len(prompt.decode_gaps)]
    if decoded:
        gap = Ratio.of([gaps.sum() for gaps in decoded], [len(gaps) for gaps in decoded])
        yield statistical("decode_gap", gap, limits.decode_gap, "decode_gap")


def _power(limits: DriftLimits, prompts: int, thresholds: Thresholds) -> Iterator[Gate]:
    """While recording: a gate, if this noise would often keep `kl_regression` from passing."""
    highest, most = 1 + max(limits.swing, limits.chance), limits.ratio.max_loss
    reach = highest * (1 + max(limits.swing, limits.margin))
    if reach <= most or thresholds.source("ratio") == "user":
        return
    # More prompts average out the luck of single ones, but not a swing of the whole run.
    needed = None
    if (1 + limits.swing) ** 2 < most:
        room = math.log(most / (1 + limits.swing))
        needed = math.ceil(
            prompts * (math.log((1 + limits.chance) * (1 + limits.margin)) / room) ** 2
        )
    basis = PowerBasis(
        sample_size=prompts, needed_size=needed, wider_limit=math.ceil(10 * highest) / 10
    )
    yield Gate.of_power(reach, most, basis)


def estimate_of(figure: Ratio, limits: Limits, ruined_nats: float) -> Estimate:
    """A figure over prompts, with its bounds and its ruined prompts."""
    worst_prompt = float((figure.numerators / figure.denominators).max())
    # A single ruined prompt must be twice as far over.
    allowed = limits.max_loss * figure.denominators + ruined_nats
    ruined = int((figure.numerators > allowed).sum())
    if ruined == 1:
        ruined = int((figure.numerators > 2 * allowed).sum())
    return Estimate(
        figure.value,
        low=figure.lower_bound(ALPHA),
        high=min(figure.upper_bound(ALPHA), worst_prompt),
        sample_size=figure.units,
        min_sample_size=MIN_PROMPTS,
        standard_error=figure.standard_error,
        ruined=ruined,
    )


def lost_coverage(prompts: Sequence[PromptDrift], baseline: Baseline) -> Problem | None:
    """The precondition that the run sees as much as its snapshot. Fewer logprobs lower the KL."""
    before = baseline.coverage
    if before is None:
        return None
    has_decode_gap = any(len(prompt.decode_gaps) for prompt in prompts)
    if not all(prompt.is_decoded for prompt in prompts):  # It was asked to look at less.
        has_decode_gap = before.has_decode_gap
    # An update may bring new prompts.
    fewest = min(before.top_logprobs.values(), default=0.0)
    now = np.array([prompt.top_logprobs for prompt in prompts])
    then = np.array([before.top_logprobs.get(prompt.id, fewest) for prompt in prompts])
    is_short = now < then * (_KEPT if has_decode_gap else _KEPT_BY_TEXT)
    if not is_short.any() and now.sum() < then.sum() * _MEAN_KEPT_BY_TEXT:
        is_short[:] = True
    if is_short.any():
        where = "" if is_short.all() else f"on {is_short.sum()} of {len(prompts)} prompts, "
        message = f"{where}there are no logprobs, where the snapshot has them, so KL is unchecked"
        if now[is_short].any():
            message = (
                f"{where}the engine gives {now[is_short].mean():.4g} top logprobs where the "
                f"snapshot has {then[is_short].mean():.4g}, which understates KL"
            )
        return Problem("lost_logprobs", message)
    if before.is_whole and not is_whole(prompts):
        message = (
            "the engine shows only its top tokens, where the snapshot's KL is over the whole "
            "vocabulary, which understates KL"
        )
        return Problem("lost_logprobs", message)
    if before.has_decode_gap and not has_decode_gap:
        message = "the engine no longer gives logprobs while decoding, as it did for the snapshot"
        return Problem("lost_logprobs", message)
    return None


def _top1_budget(prompts: Sequence[PromptDrift], thresholds: Thresholds) -> Iterator[Gate]:
    if least := thresholds.budget.top1_agreement:
        top1 = token_mean(prompt.forced.same_top for prompt in prompts)
        estimate = Estimate(None) if top1 is None else Estimate.exact(top1, len(prompts))
        yield Gate("top1_budget", estimate, Limits.budget(least, "user", higher_is_better=True))


def _empty_answers(prompts: Sequence[PromptDrift], thresholds: Thresholds) -> Gate:
    """Its figure is the share of the reference's answers, of those with text, that became empty."""
    emptied = [is_empty(prompt.answer) for prompt in prompts if not is_empty(prompt.reference)]
    estimate = Estimate.exact(sum(emptied) / max(len(emptied), 1), len(emptied))
    return Gate("empty_answers", estimate, Limits.budget(thresholds.empty_share, "default"))


def _changed_answers(prompts: Sequence[PromptDrift], baseline: Baseline) -> Iterator[Gate]:
    """Without logprobs, only unchanged text can pass. Noise changes text, so none can fail.

    The text is that of the build's accepted answers, or if it has none, the reference's.
    """
    recorded = [digest(prompt.reference.text) for prompt in prompts]
    if baseline.accepted:
        recorded = [prompt.answer for prompt in baseline.accepted.prompts]
    changed = sum(digest(p.answer.text) != old for p, old in zip(prompts, recorded, strict=True))
    yield Gate("changed_answers", Estimate.exact(changed / len(prompts)), Limits(1.0, 0.0))


def kl_ratio(prompts: Sequence[PromptDrift], accepted: Accepted) -> Ratio:
    """KL / accepted KL."""
    before = [max(row.kl, LEAST_KL) * len(row.logprobs) for row in accepted.prompts]
    return Ratio.of([prompt.forced.kl.sum() for prompt in prompts], before)


def own_logprob_shift(prompts: Sequence[PromptDrift], accepted: Accepted) -> Ratio:
    """The mean absolute change in the logprob of each forced token since it was accepted."""
    pairs = zip(prompts, accepted.prompts, strict=True)
    shifts = [np.abs(prompt.own_logprobs - row.logprobs).sum() for prompt, row in pairs]
    return Ratio.of(shifts, [prompt.positions for prompt in prompts])


def has_improved(prompts: Sequence[PromptDrift], accepted: Accepted) -> bool:
    """Whether KL has surely fallen by as much as it may rise by default."""
    if (accepted.kl or 0.0) <= LEAST_KL:
        return False
    return kl_ratio(prompts, accepted).upper_bound(ALPHA) < 2 - Thresholds.ratio
