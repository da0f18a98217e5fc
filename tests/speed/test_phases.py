"""Prefill and decode rates, on a simulated scheduler whose true rates are known."""

import pytest
from support.timings import scheduled, simulated_engine

from quantgate.config.schema import ThroughputWorkload
from quantgate.speed.measure import ThroughputProbe

# What an engine tells of a request: the time of each token, of the first and last, or nothing.
STAMPS = {
    "every token": lambda times: times,
    "first and last": lambda times: (*times[:2], times[-1]),
    "none": lambda times: None,
}


def rates(stamps, workload=None, **scheduler):
    def answer(traffic):
        return scheduled(traffic.prompts, traffic.answer_lengths, **scheduler)

    engine = simulated_engine(answer, STAMPS[stamps])
    shape = {"requests": 64, "input_len": 512, "output_len": 128, **(workload or {})}
    found = ThroughputProbe(engine, ThroughputWorkload(rounds=1, warmup=0, **shape)).measure()
    return found["prefill_tokens_per_second"], found["decode_tokens_per_second"]


@pytest.mark.parametrize("stamps", STAMPS)
@pytest.mark.parametrize(
    "scheduler", [{}, {"budget": 256}, {"seats": 16}, {"budget": 10**6}], ids=str
)
def test_each_phase_shows_its_own_slowdown_and_not_the_others(stamps, scheduler):
    prefill, decode = rates(stamps, **scheduler)
    assert prefill == pytest.approx(20_000, rel=0.001)
    assert rates(stamps, prefill=2, **scheduler) == pytest.approx((prefill / 2, decode))
    assert rates(stamps, decode=1.2, **scheduler) == pytest.approx((prefill, decode / 1.2))


@pytest.mark.parametrize(
    ("stamps", "error"), [("every token", 0.01), ("first and last", 0.1), ("none", 0.1)]
)
def test_the_decode_rate_is_that_of_a_full_batch(stamps, error):
    assert rates(stamps)[1] == pytest.approx(64 / 0.003, rel=error)


def test_requests_that_wait_for_a_seat_are_not_in_the_batch():
    assert rates("every token", seats=16)[1] == pytest.approx(16 / 0.00225, rel=0.01)


def test_answers_of_one_token_have_no_decode_rate():
    assert rates("none", {"output_len": 1}) == (pytest.approx(20_000), None)
