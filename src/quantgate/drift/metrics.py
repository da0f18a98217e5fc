"""The figures of drift: KL between top-logprob lists, and comparisons of greedy answers."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quantgate.core.payloads import Metrics
from quantgate.core.statistics import common_prefix, mean_prefix_kept
from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs
from quantgate.engines.protocol import Completion

# Below this, the probability outside the top tokens is rounding error.
_LEAST_MASS = 1e-6
# Rounding in 16 bits can swap top tokens that are this close in logprob.
_NEAR_TIE = 0.25
_LOOP_TOKENS = 16
_LOOP_REPEATS = 3


class Divergence(NamedTuple):
    """How far two models' distributions differ, with one value for each position."""

    # KL(reference || other) in nats. A lower bound on the KL over the whole vocabulary.
    kl: Floats
    # The reference's probability on the tokens that both sides list.
    mass: Floats
    same_top: NDArray[np.bool_]


def divergence(reference: Logprobs, other: Logprobs) -> Divergence:
    """KL over the tokens that both list, plus one bucket for all the rest."""
    length = min(len(reference), len(other))
    reference, other = reference[:length], other[:length]
    # A server may name tokens by a text that several share, and then lists none. The bound is 0
    # there, and so is the mass that it covers.
    known = (reference.counts > 0) & (other.counts > 0)
    found = Divergence(np.zeros(length), np.zeros(length), np.ones(length, bool))
    found.kl[known], found.mass[known], found.same_top[known] = _divergence(
        *_listed(reference, known), *_listed(other, known)
    )
    return found


def _listed(logprobs: Logprobs, rows: NDArray[np.bool_]) -> tuple[NDArray[np.int32], Floats]:
    """The top tokens, and in a last column the chosen token if it is known and not among them."""
    is_extra = (logprobs.top_ids != logprobs.tokens[:, None]).all(1) & (logprobs.chosen > -np.inf)
    ids = np.column_stack([logprobs.top_ids, np.where(is_extra, logprobs.tokens, NO_TOKEN)])
    values = np.column_stack([logprobs.top, np.where(is_extra, logprobs.chosen, -np.inf)])
    return ids[rows], values[rows]


def _divergence(
    p_ids: NDArray[np.int32], log_p: Floats, q_ids: NDArray[np.int32], log_q: Floats
) -> Divergence:
    # [position, rank in p, rank in q]
    same = (p_ids[:, :, None] == q_ids[:, None, :]) & (p_ids != NO_TOKEN)[:, :, None]
    shared, p, q = same.any(2), np.exp(log_p), np.exp(log_q)
    q_only = (q * ~same.any(1)).sum(1)
    aligned_log_q = np.take_along_axis(log_q, same.argmax(2), 1)

    # If q does not list p's top token, the bound could be 0 however wrong q is. That token gets
    # the most that q could have given it, which keeps the bound valid.
    unlisted = np.maximum(1 - q.sum(1), _LEAST_MASS)
    p_unshared = np.maximum(1 - (p * shared).sum(1), _LEAST_MASS)
    last_listed = np.where(q_ids == NO_TOKEN, np.inf, log_q)[:, :-1].min(1)
    proportional = log_p[:, 0] + np.log((unlisted + q_only) / p_unshared)
    at_most = np.min([last_listed, np.log(unlisted), proportional], axis=0)
    aligned_log_q[:, 0] = np.where(shared[:, 0], aligned_log_q[:, 0], at_most)
    shared[:, 0] = True

    mass = (p * shared).sum(1)
    p_rest = np.maximum(1 - mass, (p * ~shared).sum(1)).clip(_LEAST_MASS)
    q_rest = np.maximum(1 - (np.exp(aligned_log_q) * shared).sum(1), q_only).clip(_LEAST_MASS)
    kl = _kl_terms(np.where(shared, log_p, 0), np.where(shared, aligned_log_q, 0)).sum(1)
    kl += _kl_terms(np.log(p_rest), np.log(q_rest))
    # bf16 logits often tie, so any of the tokens that tie for the top counts.
    p_best, q_best = log_p[:, :-1] == log_p[:, :1], log_q[:, :-1] == log_q[:, :1]
    same_top = (same[:, :-1, :-1] & p_best[:, :, None] & q_best[:, None, :]).any((1, 2))
    return Divergence(kl.clip(0), mass.clip(max=1), same_top)


def _kl_terms(log_p: Floats, log_q: Floats) -> Floats:
    # `- p + q` sums to 0 over a whole distribution, and cancels the first-order effect of
    # rounded logprobs.
    p = np.exp(log_p)
    return np.asarray(p * (log_p - log_q) - p + np.exp(log_q))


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


class Repeat(NamedTuple):
    """The same tokens, teacher-forced again after a harmless change. One value for each."""

    # From the first pass: the KL, and the absolute change in the token's logprob.
    kl: Floats
    shifts: Floats
    reference_kl: Floats

    @classmethod
    def of(cls, reference: Logprobs, first: Logprobs, again: Logprobs) -> Self:
        shifts = np.abs(chosen_logprobs(first) - chosen_logprobs(again))
        return cls(divergence(first, again).kl, shifts, divergence(reference, again).kl)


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
            forced=divergence(reference, forced),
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
            own_logprobs=self.own_logprobs[part],
            decode_kl=self.decode_kl[part],
            decode_gaps=self.decode_gaps[part],
            repeats={name: Repeat._make(v[part] for v in r) for name, r in self.repeats.items()},
        )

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
    forced: Metrics = {
        "kl": token_mean(p.forced.kl for p in prompts),
        "kl_mass_covered": token_mean(p.forced.mass for p in prompts),
        "kl_max": max((float(p.forced.kl.max()) for p in prompts if p.positions), default=None),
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
