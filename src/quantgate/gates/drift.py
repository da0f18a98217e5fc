"""The two drift gates. The prompt is the unit of evidence, never the token."""

from collections.abc import Sequence

from quantgate.gates.drift_metrics import PromptDrift
from quantgate.gates.ratio import ratio_of_totals
from quantgate.gates.verdict import Judgement, combine
from quantgate.matrix.schema import Regression
from quantgate.matrix.variant import Budget

MIN_PROMPTS = 5
# Stands in for an accepted KL of zero, which has no ratio.
_LEAST_KL = 1e-6


def judge_budget(
    prompts: Sequence[PromptDrift], budget: Budget, limit: str = "budget"
) -> Judgement:
    """Is the drift within what the matrix allows? `limit` is what the reason calls it."""
    forced = [d for prompt in prompts for d in prompt.divergences]
    kl = sum(d.kl for d in forced) / len(forced)
    top1 = sum(d.same_top for d in forced) / len(forced)
    if kl > budget.kl:
        return Judgement("fail", f"KL {kl:.4f} is over the {limit} of {budget.kl:g}")
    found = [Judgement("pass", f"KL {kl:.4f} is within the {limit} of {budget.kl:g}")]
    if top1 < budget.top1_agreement:
        reason = f"top-1 agreement {top1:.1%} is under the budget of {budget.top1_agreement:.1%}"
        found.append(Judgement("fail", reason))
    if decoded := [p.decode_divergences for p in prompts if p.decode_divergences]:
        # Few positions share the reference's context, so this takes evidence and not just a mean.
        mean = ratio_of_totals([sum(d.kl for d in ds) for ds in decoded], [*map(len, decoded)])
        if mean.value - mean.margin(0.99) > budget.kl:
            reason = (
                f"KL while decoding is {mean.value:.4f}, over the {limit} of {budget.kl:g}, "
                f"though forced KL is {kl:.4f}"
            )
            found.append(Judgement("fail", reason))
    return combine(found)


def judge_regression(
    prompts: Sequence[PromptDrift], accepted_kl: Sequence[float], rule: Regression
) -> Judgement:
    """Is the drift worse than what was accepted? `accepted_kl` is each prompt's mean."""
    lengths = [len(prompt.divergences) for prompt in prompts]
    before = [max(kl, _LEAST_KL) * n for kl, n in zip(accepted_kl, lengths, strict=True)]
    after = [prompt.total_kl for prompt in prompts]
    ratio = ratio_of_totals(after, before)
    was, now = sum(before) / sum(lengths), sum(after) / sum(lengths)
    if now - was <= rule.min_rise or ratio.value <= rule.ratio:
        return Judgement("pass", f"no worse than the accepted {was:.4f}")
    figure = f"KL rose from the accepted {was:.4f} to {now:.4f}"
    if ratio.units < MIN_PROMPTS:
        more = MIN_PROMPTS - ratio.units
        return Judgement(
            "inconclusive", f"{figure}, but judging takes at least {more} more prompts"
        )
    lower = ratio.value - ratio.margin()
    figure += (
        f", x{ratio.value:.2f} (at least x{max(lower, 0):.2f}; the limit is x{rule.ratio:.2f})"
    )
    if lower > rule.ratio:
        return Judgement("fail", figure)
    more = ratio.units_to_exceed(rule.ratio) - ratio.units
    return Judgement("inconclusive", f"{figure}; about {more} more prompts would decide it")


def judge_text(prompts: Sequence[PromptDrift], unchanged: bool) -> Judgement:
    """All that can be said without logprobs. `unchanged`: every answer is as it was recorded.

    Harmless noise changes greedy text, so a difference alone is no failure.
    """
    if unchanged:
        return Judgement("pass", "every answer is as recorded; KL is unavailable")
    lost = sum(bool(p.reference.text.strip()) and not p.free.text.strip() for p in prompts)
    if lost * 2 > len(prompts):
        return Judgement("fail", f"{lost} of {len(prompts)} answers have become empty")
    return Judgement(
        "inconclusive",
        "the answers have changed, and without logprobs that cannot be told from noise: "
        "switch logprobs on in the server, or gate on a task",
    )


def judge_distinct(prompts: Sequence[PromptDrift], quantization: str) -> Judgement | None:
    """For weights that cannot be seen: no quantized model matches its reference to the digit."""
    forced = [d.kl for prompt in prompts for d in prompt.divergences]
    if forced and sum(forced) / len(forced) < _LEAST_KL:
        reason = f"its logprobs are the reference's own, so it is not running {quantization}"
        return Judgement("invalid", reason)
    return None
