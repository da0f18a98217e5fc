"""The drift gates. The prompt is the unit of evidence, never the token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantgate.config.schema import Regression
from quantgate.config.variant import Budget
from quantgate.drift.metrics import PromptDrift
from quantgate.verdicts.gate import Judgement, combine
from quantgate.verdicts.statistics import Ratio, ratio_of_totals
from quantgate.verdicts.thresholds import SINGLE

MIN_PROMPTS = 5
# Stands in for an accepted KL of zero, which has no ratio.
_LEAST_KL = 1e-6
# A prompt is broken if its total is over this many times its limit, and by this many nats more.
_BROKEN = 3.0


@dataclass(frozen=True)
class _Bar:
    """A figure fails when it is over `limit` at 95%, and over `harmless` at the matrix's level."""

    limit: float
    harmless: float
    level: float

    def smallest_seen(self, found: Ratio) -> float:
        least = max(self.limit + found.margin(), self.harmless + found.margin(1 - self.level))
        return least + found.margin(0.8)

    def broken(self, found: Ratio) -> int:
        """How many prompts are far beyond anything that noise does. One alone counts as none."""
        count = sum(total > _BROKEN * (self.limit * base + 1) for total, base in found.parts)
        return count if count > 1 else 0

    def judge(self, found: Ratio, figure: str, could_see: str) -> Judgement:
        """For a figure that is over the limit, or has broken prompts."""
        # A test of the mean cannot fail on a few prompts, however badly they are broken.
        if broken := self.broken(found):
            reason = f"{figure}, with {broken} of {found.units} prompts far beyond the limit"
            return Judgement("fail", reason, could_see)
        needed = max(
            MIN_PROMPTS,
            found.units_to_exceed(self.limit),
            found.units_to_exceed(self.harmless, 1 - self.level),
        )
        if needed <= found.units:
            return Judgement("fail", figure, could_see)
        more = needed - found.units
        if found.units < MIN_PROMPTS:
            more = MIN_PROMPTS - found.units
            return Judgement(
                "inconclusive", f"{figure}, but judging takes at least {more} more prompts"
            )
        reason = f"{figure}; about {more} more prompts would decide it"
        return Judgement("inconclusive", reason, could_see)


def judge_budget(
    prompts: Sequence[PromptDrift], budget: Budget, limit: str = "budget"
) -> Judgement:
    """Is the drift within what the matrix allows? `limit` is what the reason calls it."""
    forced = [d for prompt in prompts for d in prompt.divergences]
    kl = sum(d.kl for d in forced) / len(forced)
    top1 = sum(d.same_top for d in forced) / len(forced)
    could_see = f"KL over {budget.kl:g}"
    if kl > budget.kl:
        return Judgement("fail", f"KL {kl:.4f} is over the {limit} of {budget.kl:g}", could_see)
    found = [Judgement("pass", f"KL {kl:.4f} is within the {limit} of {budget.kl:g}", could_see)]
    if top1 < budget.top1_agreement:
        reason = f"top-1 agreement {top1:.1%} is under the budget of {budget.top1_agreement:.1%}"
        found.append(Judgement("fail", reason))
    return combine(found)


def judge_regression(
    prompts: Sequence[PromptDrift],
    accepted_kl: Sequence[float],
    rule: Regression,
    level: float = SINGLE["drift"],
) -> Judgement:
    """Is the drift worse than what was accepted? `accepted_kl` is each prompt's mean."""
    ratio, was = _against_accepted(prompts, accepted_kl)
    now, bar = ratio.value * was, _Bar(rule.ratio, 1.0, level)
    least = max(bar.smallest_seen(ratio) * was, was + rule.min_rise)
    could_see = f"KL rising to {least:.4f}" if ratio.units >= MIN_PROMPTS else ""
    if (now - was <= rule.min_rise or ratio.value <= rule.ratio) and not bar.broken(ratio):
        return Judgement("pass", f"no worse than the accepted {was:.4f}", could_see)
    figure = f"KL {'rose' if now > was else 'went'} from the accepted {was:.4f} to {now:.4f}"
    if ratio.units >= MIN_PROMPTS:
        lower = max(ratio.value - ratio.margin(), 0)
        figure += f", x{ratio.value:.2f} (at least x{lower:.2f}; the limit is x{rule.ratio:.2f})"
    return bar.judge(ratio, figure, could_see)


def has_improved(prompts: Sequence[PromptDrift], accepted_kl: Sequence[float]) -> bool:
    """Whether the build is surely closer to the reference than it was, by a tenth or more."""
    ratio, _ = _against_accepted(prompts, accepted_kl)
    return ratio.value + ratio.margin() < 0.9


def own_shift(prompts: Sequence[PromptDrift], accepted: Sequence[Sequence[float]]) -> Ratio:
    """The mean absolute change in the build's own logprob of each forced token."""
    moved = [
        math.fsum(abs(now - was) for now, was in zip(prompt.own_logprobs, before, strict=True))
        for prompt, before in zip(prompts, accepted, strict=True)
    ]
    return ratio_of_totals(moved, [*map(len, accepted)])


def judge_own_shift(shift: Ratio, limit: float, level: float = SINGLE["drift"]) -> Judgement:
    """Is it still the build that was accepted? A fault can move it without moving it further."""
    bar = _Bar(limit, limit * 2 / 3, level)
    could_see = f"its own logprobs moving by {bar.smallest_seen(shift):.3f}"
    could_see = could_see if shift.units >= MIN_PROMPTS else ""
    if shift.value <= limit and not bar.broken(shift):
        return Judgement("pass", "", could_see)
    figure = (
        f"its logprobs moved by {shift.value:.3f} a token from its own accepted ones "
        f"(the limit is {limit:g})"
    )
    return bar.judge(shift, figure, could_see)


def judge_decoding(
    prompts: Sequence[PromptDrift], limit: float, level: float = SINGLE["drift"]
) -> Judgement:
    """Does decoding do what forced scoring says that it should?"""
    decoded = [prompt.decode_gaps for prompt in prompts if prompt.decode_gaps]
    if not decoded:
        return Judgement("pass", "")
    gap = ratio_of_totals([*map(math.fsum, decoded)], [*map(len, decoded)])
    bar = _Bar(limit, limit / 2, level)
    could_see = f"a decode gap of {bar.smallest_seen(gap):.4f}" if gap.units >= MIN_PROMPTS else ""
    if gap.value <= limit and not bar.broken(gap):
        return Judgement("pass", "", could_see)
    figure = (
        f"decoding strays from the build's own forced scoring by {gap.value:.4f} a token "
        f"(the limit is {limit:.4f})"
    )
    return bar.judge(gap, figure, could_see)


def judge_text(prompts: Sequence[PromptDrift], unchanged: bool) -> Judgement:
    """All that can be said without logprobs. `unchanged`: every answer is as it was recorded.

    Harmless noise changes greedy text, so a difference alone is no failure.
    """
    could_see = "half of the answers becoming empty"
    if unchanged:
        return Judgement("pass", "every answer is as recorded; KL is unavailable", could_see)
    lost = sum(bool(p.reference.text.strip()) and not p.free.text.strip() for p in prompts)
    if lost * 2 > len(prompts):
        return Judgement("fail", f"{lost} of {len(prompts)} answers have become empty", could_see)
    return Judgement(
        "inconclusive",
        "the answers have changed, and without logprobs no number of prompts tells that from "
        "noise: switch logprobs on in the server, or gate on a task",
        could_see,
    )


def judge_distinct(prompts: Sequence[PromptDrift], quantization: str) -> Judgement | None:
    """For weights that cannot be seen: no quantized model matches its reference to the digit."""
    forced = [d.kl for prompt in prompts for d in prompt.divergences]
    if forced and sum(forced) / len(forced) < _LEAST_KL:
        reason = f"its logprobs are the reference's own, so it is not running {quantization}"
        return Judgement("invalid", reason)
    return None


def _against_accepted(
    prompts: Sequence[PromptDrift], accepted_kl: Sequence[float]
) -> tuple[Ratio, float]:
    """KL over the accepted KL, and the accepted KL."""
    lengths = [len(prompt.divergences) for prompt in prompts]
    before = [max(kl, _LEAST_KL) * n for kl, n in zip(accepted_kl, lengths, strict=True)]
    return ratio_of_totals([p.total_kl for p in prompts], before), sum(before) / sum(lengths)
