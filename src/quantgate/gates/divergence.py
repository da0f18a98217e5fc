"""How far apart two distributions are, when only their likeliest tokens are known."""

import math
from typing import NamedTuple

from quantgate.engines.protocol import Position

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
