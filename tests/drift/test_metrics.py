import math

import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr

from quantgate import Position
from quantgate.core.statistics import mean_prefix_kept
from quantgate.drift import metrics
from quantgate.drift.metrics import is_looping
from quantgate.drift.reference import as_stored
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import PackedPositions


def one_position(token, own, top):
    return Logprobs.unpack(PackedPositions.of([Position(token, own, top)]))


def position(logprobs, token, top=20, knows_own=True):
    ids = np.argsort(-logprobs)[:top]
    own = float(logprobs[token]) if knows_own else None
    return one_position(token, own, tuple((int(id_), float(logprobs[id_])) for id_ in ids))


def divergence(reference, other):
    return metrics.Divergence(*(column.item() for column in metrics.divergence(reference, other)))


def pairs(size, noise, count=200):
    rng = np.random.default_rng(0)
    for _ in range(count):
        logits = rng.normal(0, rng.uniform(1, 6), size)
        p, q = log_softmax(logits), log_softmax(logits + rng.normal(0, noise, size))
        yield p, q, int(p.argmax()), float(rel_entr(np.exp(p), np.exp(q)).sum())


def test_it_is_the_full_kl_when_the_whole_vocabulary_is_listed():
    for p, q, token, full in pairs(20, 0.5):
        found = divergence(position(p, token), position(q, token))
        assert (found.kl, found.mass) == pytest.approx((full, 1), abs=1e-9)


@pytest.mark.parametrize("knows_own", [True, False])
@pytest.mark.parametrize("noise", [0.05, 1, 10])
def test_it_is_a_lower_bound_that_keeps_much_of_the_kl(noise, knows_own):
    found = total = 0
    for p, q, token, full in pairs(2000, noise):
        kl = divergence(position(p, token), position(q, token, knows_own=knows_own)).kl
        assert 0 <= kl <= full + 1e-6
        found, total = found + kl, total + full
    assert found > 0.15 * total


def test_rounding_for_storage_hardly_moves_it():
    for p, q, token, _ in pairs(2000, 0.3):
        exact = position(p, token), position(q, token)
        assert divergence(*map(as_stored, exact)).kl == pytest.approx(
            divergence(*exact).kl, abs=1e-3
        )
        assert divergence(as_stored(exact[0]), as_stored(exact[0])).kl == 0


def test_sharing_no_tokens_is_far_from_agreement():
    sure = one_position(1, math.log(0.9), ((1, math.log(0.9)), (2, math.log(0.05))))
    elsewhere = one_position(1, None, ((3, math.log(0.9)), (4, math.log(0.05))))
    found = divergence(sure, elsewhere)
    assert found.kl > 2
    assert not found.same_top


def test_a_tie_for_the_top_is_agreement():
    tied = one_position(1, -0.7, ((1, -0.7), (2, -0.7)))
    assert divergence(tied, one_position(1, -0.71, ((2, -0.69), (1, -0.71)))).same_top


def test_prefix_kept_is_by_characters_and_counts_empty_references():
    assert mean_prefix_kept([("abcd", "abXd"), ("", "x"), ("e", "e")]) == 3 / 6


@pytest.mark.parametrize(
    ("tokens", "looping"),
    [([7] * 16, True), ([9, 8, *[1, 2, 3] * 6], True), ([7] * 8, False), ([*range(9)] * 2, False)],
)
def test_looping(tokens, looping):
    assert is_looping(tokens) is looping
