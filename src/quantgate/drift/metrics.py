"""The figures of drift, for each prompt and over a workload.

# Drift

- `kl`, `kl_p99`, `kl_max`: the mean, the 99th percentile and the largest KL at a token.
- `kl_mass_covered`: the share of the reference's probability that the top tokens cover.
- `accepted_kl`, `plain_kl`: the KL in the build's snapshot, and that of plain rounding to its
  format.
- `equivalent_bits`: the bit width at which plain rounding has the build's KL.
- `top1_agreement`: how often the build's likeliest token is the reference's.
- `logit_gap`: the reference's top logprob, less its logprob of the build's choice.
- `own_logprob_shift`, `decode_gap`, `layer_trace`: the figures of [their gates](gates.md#drift).
- `decode_kl`: the KL while generating, along the prefix that is shared with the reference.
- `exact_match`, `mean_prefix_kept`, `median_first_divergence`: how much of the reference's text the
  build repeats.
- `empty_rate`, `looping_rate`, `reference_empty_rate`, `reference_looping_rate`: the shares of such
  answers.
- `prompts`, `positions`, `decode_positions`: the prompts, and the tokens scored and generated.
- For a chat server: `plain_logit_gap`, `equivalent_bits_low`, `equivalent_bits_high`, and the
  `prompt_tokens` and `completion_tokens` that it used.
- For the `production` preset: `served_gap`, `unlikely_tokens`, `acceptance_rate`, `cache_hit_rate`,
  `generated_tokens`, `requests`, `concurrency` and `longest_context`.

Checks of every kind also have `weight_bytes` and `bits_per_weight`. The bits cover every matrix of
the decoder's blocks with its scales, fused experts included. A metric that is unavailable is null
or absent, and never NaN.
"""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quantgate.core.payloads import Metrics
from quantgate.core.statistics import common_prefix, mean_prefix_kept
from quantgate.drift.kl import Divergence, divergence, logit_gaps, whole_kl
from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs
from quantgate.engines.protocol import Completion

# Rounding in 16 bits can swap top tokens that are this close in logprob.
_NEAR_TIE = 0.25
# A smaller KL is mostly the rounding of stored logprobs.
_LEAST_TO_SCALE = 1e-5
_LOOP_TOKENS = 16
_LOOP_REPEATS = 3


def chosen_logprobs(logprobs: Logprobs) -> Floats:
    """The logprob of each token. One that the engine could not look up takes its upper bound."""
    lowest_listed = np.where(logprobs.top_ids == NO_TOKEN, 0, logprobs.top).min(1)
    return np.where(logprobs.chosen > -np.inf, logprobs.chosen, lowest_listed)


def decode_gaps(rescored: Logprobs, decoded: Logprobs, is_greedy: bool = True) -> Floats:
    """How far decoding is from teacher-forced scoring of the same tokens, at each token.

    That is the KL between the two, plus a greedy token's logprob gap to the top token.
    """
    rescored = rescored[: len(decoded)]
    kl = divergence(rescored, decoded).kl
    behind = rescored.top[:, 0] - chosen_logprobs(rescored)
    return kl + (behind - _NEAR_TIE).clip(0) if is_greedy else kl


def best_divergence(reference: Logprobs, other: Logprobs) -> Divergence:
    """With KL over the whole vocabulary if both sides allow that, and else its lower bound."""
    found, whole = divergence(reference, other), whole_kl(reference, other)
    return found if whole is None else found._replace(kl=np.maximum(whole, found.kl))


class Repeat(NamedTuple):
    """The same tokens, teacher-forced again after a harmless change. One value for each."""

    # From the first pass: the KL, and the absolute change in the token's logprob.
    kl: Floats
    shifts: Floats
    reference_kl: Floats

    @classmethod
    def of(cls, reference: Logprobs, first: Logprobs, again: Logprobs) -> Self:
        shifts = np.abs(chosen_logprobs(first) - chosen_logprobs(again))
        whole, bound = best_divergence(reference, again).kl, divergence(reference, again).kl
        # Two passes share only their top tokens. Those show as much of this KL as of the other.
        scale = whole.sum() / bound.sum() if bound.sum() > _LEAST_TO_SCALE * len(bound) else 1.0
        return cls(scale * divergence(first, again).kl, shifts, whole)


@dataclass(frozen=True, eq=False)
class PromptDrift:
    """One prompt, answered by the reference and by the variant.

    The arrays have one value for each token, and are empty if a side has no logprobs.
    """

    id: str
    tags: Sequence[str]
    # The two greedy answers.
    reference: Completion
    answer: Completion
    # Teacher-forced on the reference's tokens.
    forced: Divergence
    own_logprobs: Floats
    # While decoding: the KL from the reference as long as the context is the same, and the gaps.
    decode_kl: Floats
    decode_gaps: Floats
    # The mean number of top logprobs that the variant gave at a forced position.
    top_logprobs: float
    # By the name of the harmless change. Measured only while recording.
    repeats: Mapping[str, Repeat] = field(default_factory=dict)
    # False in a quick run, where the reference's answer stands in for the variant's.
    is_decoded: bool = True
    # If the forced KL is over the whole vocabulary: its lower bound, from the top tokens alone.
    kl_bound: Floats | None = None
    logit_gaps: Floats = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(
        cls,
        id: str,
        tags: Sequence[str],
        answers: tuple[Completion, Completion],
        reference: Logprobs,
        forced: Logprobs,
        decoded: Logprobs,
        rescored: Logprobs,
        is_greedy: bool = True,
    ) -> Self:
        """Compare the passes. `rescored` is the variant's scoring of its own answer."""
        same_context = common_prefix(answers[0].tokens, answers[1].tokens) + 1 if forced else 0
        return cls(
            id,
            tags,
            *answers,
            forced=best_divergence(reference, forced),
            kl_bound=divergence(reference, forced).kl
            if reference.others and forced.others
            else None,
            logit_gaps=logit_gaps(reference, forced),
            own_logprobs=chosen_logprobs(forced),
            decode_kl=divergence(reference[:same_context], decoded).kl,
            decode_gaps=decode_gaps(rescored, decoded, is_greedy),
            top_logprobs=float(forced.counts.mean()) if forced else 0.0,
        )

    def between(self, start: int, stop: int | None) -> Self:
        """With the figures of these positions alone."""
        part = slice(start, stop)
        return replace(
            self,
            forced=Divergence._make(values[part] for values in self.forced),
            kl_bound=None if self.kl_bound is None else self.kl_bound[part],
            logit_gaps=self.logit_gaps[part],
            own_logprobs=self.own_logprobs[part],
            decode_kl=self.decode_kl[part],
            decode_gaps=self.decode_gaps[part],
            repeats={name: Repeat._make(v[part] for v in r) for name, r in self.repeats.items()},
        )

    def as_lower_bound(self) -> Self:
        """With the KL that the top tokens alone give, to compare with a figure of that kind."""
        if self.kl_bound is None:
            return self
        return replace(self, forced=self.forced._replace(kl=self.kl_bound), kl_bound=None)

    @property
    def positions(self) -> int:
        return len(self.forced.kl)

    @property
    def kl(self) -> float:
        return float(self.forced.kl.sum()) / max(self.positions, 1)

    @property
    def first_divergence(self) -> int | None:
        """The index of the first token at which the two answers differ."""
        if self.answer.tokens == self.reference.tokens:
            return None
        return common_prefix(self.reference.tokens, self.answer.tokens)


def drift_metrics(prompts: Sequence[PromptDrift]) -> Metrics:
    """A check's metrics: teacher-forced means over positions, and those of text over prompts."""
    positions = sum(p.positions for p in prompts)
    partings = [p.first_divergence for p in prompts if p.first_divergence is not None]
    each = np.concatenate([np.empty(0), *(p.forced.kl for p in prompts)])
    forced: Metrics = {
        "kl": token_mean(p.forced.kl for p in prompts),
        "kl_mass_covered": token_mean(p.forced.mass for p in prompts),
        "kl_p99": float(np.quantile(each, 0.99)) if positions else None,
        "kl_max": float(each.max()) if positions else None,
        "logit_gap": token_mean(p.logit_gaps for p in prompts),
        "top1_agreement": token_mean(p.forced.same_top for p in prompts),
        "positions": positions,
        "prompts": len(prompts),
    }
    decoded: Metrics = {
        "exact_match": statistics.fmean(p.answer.text == p.reference.text for p in prompts),
        "mean_prefix_kept": mean_prefix_kept((p.reference.text, p.answer.text) for p in prompts),
        "median_first_divergence": statistics.median(partings) if partings else None,
        "empty_rate": statistics.fmean(is_empty(p.answer) for p in prompts),
        "looping_rate": statistics.fmean(is_looping(p.answer.tokens) for p in prompts),
        "reference_empty_rate": statistics.fmean(is_empty(p.reference) for p in prompts),
        "reference_looping_rate": statistics.fmean(is_looping(p.reference.tokens) for p in prompts),
        "decode_kl": token_mean(p.decode_kl for p in prompts),
        "decode_positions": sum(len(p.decode_kl) for p in prompts),
        "decode_gap": token_mean(p.decode_gaps for p in prompts),
    }
    return forced | (decoded if all(p.is_decoded for p in prompts) else dict.fromkeys(decoded))


def is_whole(prompts: Sequence[PromptDrift]) -> bool:
    """Whether their KL is over the whole vocabulary, and not a lower bound."""
    return all(prompt.kl_bound is not None for prompt in prompts)


def kl_by_tag(prompts: Sequence[PromptDrift]) -> Metrics:
    tags = sorted({tag for prompt in prompts for tag in prompt.tags})
    return {tag: token_mean(p.forced.kl for p in prompts if tag in p.tags) for tag in tags}


def token_mean(arrays: Iterable[NDArray[Any]]) -> float | None:
    """The mean over all the values of several prompts. None if there are none."""
    values = np.concatenate([np.empty(0), *arrays])
    return float(values.mean()) if len(values) else None


def is_empty(answer: Completion) -> bool:
    return not answer.text.strip()


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the last 16 or more tokens are one phrase, repeated three times or more."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        tail = tokens[-max(_LOOP_TOKENS, period * _LOOP_REPEATS) :]
        if len(tail) >= _LOOP_TOKENS and tail[period:] == tail[:-period]:
            return True
    return False
