"""A slower timing, or one that lacks a figure, never turns a failure into a green run."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.timings import as_runs

from quantgate.config.throughput import SPEED
from quantgate.speed.gates import Baseline, Measurement, judge
from quantgate.speed.history_gates import history_gates
from quantgate.speed.paired_gates import Comparison, Costs, slowdown_gate, speedup_gate
from quantgate.core.results import Timing
from quantgate.core.results import overall
from quantgate.core.thresholds import Thresholds

LIMITS = Thresholds(max_pairs=16)
# On a log scale: from a trifle to 150 times as slow.
DELAYS = st.sampled_from([0.02, 0.1, 0.5, 5.0])
NOISE = st.lists(st.floats(-1, 1), min_size=16, max_size=16)


@settings(max_examples=80)
@given(
    NOISE,
    st.sampled_from([0.01, 0.1, 0.3]),
    st.floats(0.04, 0.5),
    st.dictionaries(st.integers(0, 15), DELAYS, min_size=1, max_size=3),
)
@example([0.1, -0.1] * 8, 0.1, 0.2, {0: 5.0})
def test_slowing_a_pair_never_lifts_a_failure(noise, scale, slowdown, delays):
    def fails(costs):
        return {
            (gate.name, loads.are_runs)
            for loads in (as_runs(costs), Costs([costs[:5], costs[5:10], costs[10:]]))
            for gate in (slowdown_gate(loads, LIMITS), speedup_gate(loads, 1.0, LIMITS))
            if gate.verdict == "fail"
        }

    costs = [slowdown + scale * value for value in noise]
    assert fails(costs) <= fails([cost + delays.get(n, 0) for n, cost in enumerate(costs)])


def test_a_steady_slowdown_between_the_two_limits_fails_before_it_can_pass():
    assert slowdown_gate(as_runs([math.log(1.07)] * 16), LIMITS).verdict == "fail"


@settings(max_examples=80)
@given(NOISE, st.sampled_from([0.02, 0.1, 0.2]), st.floats(0.08, 0.3), st.floats(0, 0.4), DELAYS)
def test_slowing_a_run_never_lifts_a_failure_against_history(noise, scale, creep, now, delay):
    history = [creep * (n >= 8) + scale * value for n, value in enumerate(noise)]

    def fails(cost):
        return {g.name for g in history_gates([history], [cost], LIMITS) if g.verdict == "fail"}

    assert fails(now) <= fails(now + delay)


@pytest.mark.parametrize("now", [0.25, 0.45, 5.0])
def test_a_creep_still_fails_when_this_run_is_slower_yet(now):
    history = [-0.08, 0.13, -0.15, 0.17, -0.07, 0.27, 0.27, 0.22, 0.05]
    _, creep = history_gates([history], [now], LIMITS)
    assert (creep.name, creep.verdict) == ("speed_creep", "fail")


@pytest.mark.parametrize("lost", [None, 0.0])
@pytest.mark.parametrize("at", [0, 1, 16])
def test_a_timing_with_no_figure_never_lifts_a_failure(at, lost):
    def verdict(runs):
        pairs = {"old": Comparison("reloaded", [[({SPEED: 100.0}, run)] for run in runs[1:]])}
        baseline = Baseline(metrics=[SPEED], against="old")
        return overall(judge(Measurement(runs[:1], Timing("", ""), pairs), baseline, LIMITS))

    runs = [{SPEED: 80.0} for _ in range(17)]
    assert verdict(runs) == "fail"
    runs[at][SPEED] = lost
    assert verdict(runs) == "invalid"
