"""KL between two models' predictions, from the few logprobs that are kept of each.

The top tokens alone give a lower bound. With a sample of the reference's tail, and the other
model's logprobs of the same tokens, it is estimated over the whole vocabulary.

# How drift is measured

The reference's snapshot holds its greedy answers. At each token it holds the top 20 logprobs, and
four tokens drawn from the rest of the vocabulary.

- The build scores those answers, teacher-forced. That gives KL and top-1 agreement. KL is exact on
  the top 20 tokens, and is estimated from the four drawn tokens on the rest.
- The build also generates its own greedy answers. That gives the decode gap, exact match, and the
  rates of empty and looping answers. Harmless noise changes greedy text, so exact match is not
  gated.

KL over the whole vocabulary needs an engine that gives the logprobs of chosen tokens, or of its top
256. Otherwise, and on very long prompts outside transformers, KL is a lower bound from the top
tokens, and the output says so. A lower bound is compared only with another lower bound, as is every
run against a snapshot that holds only the bound.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs

# Below this, the probability outside the top tokens is rounding error.
_LEAST_MASS = 1e-6
# One sampled token that has become far likelier would swamp its position, so its rise is capped.
_MOST_RISE = 4.0


class Divergence(NamedTuple):
    """How far two models' distributions differ, with one value for each position."""

    # KL(reference || other) in nats.
    kl: Floats
    # The reference's probability on the tokens that both sides list.
    mass: Floats
    same_top: NDArray[np.bool_]


def divergence(reference: Logprobs, other: Logprobs) -> Divergence:
    """A lower bound: KL over the tokens that both list, plus one bucket for all the rest."""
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


def whole_kl(reference: Logprobs, other: Logprobs) -> Floats | None:
    """KL over the whole vocabulary at each position. None unless both sides have `others`.

    It is the KL over the reference's top tokens and one bucket for its tail, plus the tail's mass
    times the KL within the tail. That last is the mean of exp(-r) - 1 + r over the sampled tokens,
    where r is the log ratio of the two distributions, each renormalized to the tail.
    """
    if reference.others is None or other.others is None:
        return None
    listed = reference.top_ids != NO_TOKEN
    log_p, log_q = reference.top, _looked_up(other, reference.top_ids)
    kl = _kl_terms(np.where(listed, log_p, 0), np.where(listed, log_q, 0)).sum(1)
    rests = (1 - (np.exp(side) * listed).sum(1) for side in (log_p, log_q))
    p_rest, q_rest = (np.log(rest.clip(_LEAST_MASS)) for rest in rests)
    sample = reference.others
    expected = sample.logprobs + (q_rest - p_rest)[:, None]
    # A list that ends above a token's expected logprob could show only that it has risen.
    is_seen = (sample.ids != NO_TOKEN) & (expected >= other.others.floor[:, None])
    r = np.where(is_seen, expected, 0) - np.where(is_seen, _looked_up(other, sample.ids), 0)
    r = r.clip(-_MOST_RISE)
    within = (np.expm1(-r) + r).sum(1) / is_seen.sum(1).clip(1)
    return np.asarray(kl + _kl_terms(p_rest, q_rest) + np.exp(p_rest) * within)


def _looked_up(logprobs: Logprobs, ids: NDArray[np.int32]) -> Floats:
    """The logprob of each of these tokens. One that is not listed gets its upper bound."""
    assert logprobs.others
    known_ids = np.hstack([logprobs.top_ids, logprobs.others.ids])
    known = np.hstack([logprobs.top, logprobs.others.logprobs])
    found = np.where(ids[:, :, None] == known_ids[:, None, :], known[:, None, :], -np.inf).max(2)
    # A token that the engine has masked counts as all but impossible.
    return np.asarray(np.maximum(found, logprobs.others.floor.clip(-50)[:, None]))


def logit_gaps(reference: Logprobs, other: Logprobs) -> Floats:
    """At each position, the reference's top logprob less that of the other model's top token.

    A token outside the reference's list counts as the last in it.
    """
    length = min(len(reference), len(other))
    reference, other = reference[:length], other[:length]
    top = np.where(reference.top_ids == NO_TOKEN, 0, reference.top)
    is_picked = (reference.top_ids == other.top_ids[:, :1]) & (reference.top_ids != NO_TOKEN)
    picked = np.where(is_picked, top, top.min(1, keepdims=True)).max(1)
    return np.where((reference.counts > 0) & (other.counts > 0), top[:, 0] - picked, 0.0)
