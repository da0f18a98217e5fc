"""How far apart two distributions are, when only their likeliest tokens are known."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from quantgate.drift.text import common_prefix, is_looping, mean_prefix_kept
from quantgate.engines.protocol import Completion, Position

# Below this, the mass outside the top tokens is rounding error.
_LEAST_MASS = 1e-6


class Divergence(NamedTuple):
    # KL(reference || other) in nats. A lower bound on the KL over the whole vocabulary.
    kl: float
    # The reference's probability on the tokens that were compared one by one.
    mass: float
    same_top: bool


def divergence(reference: Position, other: Position) -> Divergence:
    """KL over the tokens that both list, plus one bucket for all the rest."""
    if not reference.top or not other.top:
        # A server named these tokens by a text that several share. Nothing is known, so the
        # bound is 0, and the mass covered says so.
        return Divergence(0.0, 0.0, True)
    p, q = _known(reference), _known(other)
    lead = reference.top[0][0]
    if lead not in q:
        # With nothing shared the bound would be 0, however wrong `other` is. An unlisted token is
        # no likelier than the last listed one, and giving it that much keeps the bound valid.
        unlisted = max(1 - sum(map(math.exp, q.values())), _LEAST_MASS)
        q_rest = unlisted + sum(math.exp(v) for token, v in q.items() if token not in p)
        p_rest = max(1 - sum(math.exp(v) for token, v in p.items() if token in q), _LEAST_MASS)
        even_share = p[lead] + math.log(q_rest / p_rest)
        q[lead] = min(other.top[-1][1], math.log(unlisted), even_share)
    shared = [token for token in p if token in q]
    mass = sum(math.exp(p[token]) for token in shared)
    kl = sum(_term(p[token], q[token]) for token in shared)
    kl += _term(_log_rest(p, shared), _log_rest(q, shared))
    return Divergence(max(kl, 0.0), min(mass, 1.0), not _best(reference).isdisjoint(_best(other)))


def _known(position: Position) -> dict[int, float]:
    own = {} if position.logprob is None else {position.token: position.logprob}
    return own | dict(position.top)


def _term(log_p: float, log_q: float) -> float:
    # The `- p + q` sums to nothing over a whole distribution, and cancels the first-order effect
    # of rounded logprobs.
    p = math.exp(log_p)
    return p * (log_p - log_q) - p + math.exp(log_q)


def _log_rest(known: dict[int, float], shared: list[int]) -> float:
    rest = 1 - sum(math.exp(known[token]) for token in shared)
    listed = sum(math.exp(value) for token, value in known.items() if token not in shared)
    return math.log(max(rest, listed, _LEAST_MASS))


def _best(position: Position) -> set[int]:
    """The top token and any that tie with it, as bf16 logits often do."""
    return {token for token, value in position.top if value == position.top[0][1]}


# Rounding in 16 bits swaps top tokens that are this close in logprob.
_NEAR_TIE = 0.25


@dataclass(frozen=True)
class PromptDrift:
    """One prompt, answered by the reference and by the variant."""

    id: str
    tags: Sequence[str]
    reference: Completion
    # The variant's own greedy answer.
    free: Completion
    # The variant's view of the reference's tokens. Empty if either side has no logprobs.
    forced: Sequence[Position]
    # Its view, by forced scoring, of its own answer.
    rescored: Sequence[Position] = ()

    @cached_property
    def divergences(self) -> list[Divergence]:
        return list(map(divergence, self.reference.logprobs, self.forced))

    @cached_property
    def decode_divergences(self) -> list[Divergence]:
        """While decoding, at each position that has the reference's context."""
        reach = common_prefix(self.reference.tokens, self.free.tokens) + 1 if self.forced else 0
        return list(map(divergence, self.reference.logprobs[:reach], self.free.logprobs[:reach]))

    @cached_property
    def decode_gaps(self) -> list[float]:
        """At each token of its own answer: how far decoding strayed from forced scoring.

        That is their KL, plus what the chosen token lacked of being the likeliest.
        """
        return [
            divergence(forced, decoded).kl + max(forced.top[0][1] - _own(forced) - _NEAR_TIE, 0)
            for forced, decoded in zip(self.rescored, self.free.logprobs, strict=False)
        ]

    @property
    def total_kl(self) -> float:
        return sum(d.kl for d in self.divergences)

    @property
    def kl(self) -> float:
        return self.total_kl / max(len(self.divergences), 1)

    @property
    def own_logprobs(self) -> list[float]:
        """Of each forced token."""
        return list(map(_own, self.forced))

    @property
    def first_divergence(self) -> int | None:
        """The index of the first token that differs."""
        if self.free.tokens == self.reference.tokens:
            return None
        return common_prefix(self.reference.tokens, self.free.tokens)


def drift_metrics(prompts: Sequence[PromptDrift]) -> dict[str, float | None]:
    """Forced figures are means over all positions; free-running ones are over prompts."""
    forced = [d for prompt in prompts for d in prompt.divergences]
    decoded = [d for prompt in prompts for d in prompt.decode_divergences]
    partings = [p.first_divergence for p in prompts if p.first_divergence is not None]
    return {
        "kl": _mean([d.kl for d in forced]),
        "kl_mass_covered": _mean([d.mass for d in forced]),
        "kl_max": max((d.kl for d in forced), default=None),
        "top1_agreement": _mean([d.same_top for d in forced]),
        "positions": len(forced),
        "prompts": len(prompts),
        "exact_match": _mean([p.free.text == p.reference.text for p in prompts]),
        "mean_prefix_kept": mean_prefix_kept((p.reference.text, p.free.text) for p in prompts),
        "median_first_divergence": statistics.median(partings) if partings else None,
        "empty_rate": _mean([not p.free.text.strip() for p in prompts]),
        "looping_rate": _mean([is_looping(p.free.tokens) for p in prompts]),
        "reference_empty_rate": _mean([not p.reference.text.strip() for p in prompts]),
        "reference_looping_rate": _mean([is_looping(p.reference.tokens) for p in prompts]),
        "decode_kl": _mean([d.kl for d in decoded]),
        "decode_positions": len(decoded),
        "decode_gap": _mean([gap for prompt in prompts for gap in prompt.decode_gaps]),
    }


def kl_by_tag(prompts: Sequence[PromptDrift]) -> dict[str, float | None]:
    tags = sorted({tag for prompt in prompts for tag in prompt.tags})
    return {t: _mean([d.kl for p in prompts if t in p.tags for d in p.divergences]) for t in tags}


def _own(position: Position) -> float:
    """A token that the engine could not look up takes its upper bound."""
    if position.logprob is None:
        return min((value for _, value in position.top), default=0.0)
    return position.logprob


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
