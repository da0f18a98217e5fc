"""KL over the whole vocabulary, against the exact figure on made-up distributions."""

import numpy as np
import pytest
from scipy.special import log_softmax

from quantgate import Completion, Position
from quantgate.drift.kl import divergence, logit_gaps, whole_kl
from quantgate.drift.reference import ReferenceAnswer, as_stored
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import PackedPositions, narrowed

POSITIONS, VOCABULARY = 400, 1500


def listed(logprobs, width, wanted):
    """As an engine gives them that lists its `width` top tokens."""
    order = np.argsort(-logprobs, 1)[:, :width]
    rows = [
        Position(int(ids[0]), row[ids[0]], tuple(zip(ids.tolist(), row[ids].tolist(), strict=True)))
        for row, ids in zip(logprobs, order, strict=True)
    ]
    return Logprobs.unpack(PackedPositions.of(narrowed(rows, 20, wanted)), has_others=True)


def sides(noise, width):
    rng = np.random.default_rng(0)
    ranks = rng.permuted(np.tile(np.arange(1, VOCABULARY + 1), (POSITIONS, 1)), axis=1)
    logits = -rng.uniform(1.1, 2.2, (POSITIONS, 1)) * np.log(ranks)
    p, q = log_softmax(logits, 1), log_softmax(logits + rng.normal(0, noise, logits.shape), 1)
    completion = Completion(tokens=(), finish_reason="length")
    reference = ReferenceAnswer.of(completion, listed(p, width, None))
    exact = (np.exp(p) * (p - q)).sum(1).mean()
    return reference, as_stored(listed(q, width, reference.wanted)), exact


@pytest.mark.parametrize("noise", [0.05, 0.7])
@pytest.mark.parametrize("width", [256, VOCABULARY])
def test_it_is_within_five_percent_where_the_top_tokens_are_not(noise, width):
    reference, other, exact = sides(noise, width)
    assert whole_kl(reference.logprobs, other).mean() == pytest.approx(exact, rel=0.05)
    assert divergence(reference.logprobs, other).kl.mean() < 0.85 * exact


def test_equal_distributions_give_zero():
    reference, other, _ = sides(0, 256)
    assert whole_kl(reference.logprobs, other).max() < 1e-12
    assert not logit_gaps(reference.logprobs, other).any()


def test_the_logit_gap_is_how_far_the_chosen_token_is_behind():
    def row(*top):
        return Logprobs.unpack(PackedPositions.of([Position(top[0][0], top[0][1], top)]))

    reference = row((1, -0.5), (2, -1.5), (3, -4.0))
    assert [logit_gaps(reference, row((pick, -0.1)))[0] for pick in (1, 2, 9)] == [0, 1, 3.5]
