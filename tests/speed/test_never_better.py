"""A slower timing, or one that lacks a figure, never turns a failure into a green run."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.gated import overall
from support.timings import as_runs, pair_test

from quantgate.config.throughput import SPEED
from quantgate.core.results import Timing
from quantgate.core.rule import decide
from quantgate.core.thresholds import Repeats, Thresholds
from quantgate.speed.gates import SpeedBaseline, SpeedMeasurement, compare
from quantgate.speed.history_gates import history_gates
from quantgate.speed.paired_gates import Interleaving
from quantgate.speed.prediction import RunCost

LIMITS = Thresholds(repeats=Repeats(max_pairs=16))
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
        on_three_loads = pair_test([costs[:5], costs[5:10], costs[10:]], True, LIMITS)
        return {
            (gate.name, test.shares_loads)
            for test in (as_runs(costs, LIMITS), on_three_loads)
            for gate in map(decide, (test.slowdown(), test.speedup(1.0)))
            if gate.verdict == "fail"
        }

    costs = [slowdown + scale * value for value in noise]
    assert fails(costs) <= fails([cost + delays.get(n, 0) for n, cost in enumerate(costs)])


def test_a_steady_slowdown_between_the_two_limits_fails_before_it_can_pass():
    tests = [as_runs([math.log(1.07)] * count, LIMITS) for count in range(5, 17)]
    final = next(test for test in tests if test.need(test.slowdown()) is None)
    assert overall([final.slowdown()]) == "fail"


def against_history(history, now):
    return map(decide, history_gates([[*map(RunCost, history)]], [RunCost(now)], LIMITS))


@settings(max_examples=80)
@given(NOISE, st.sampled_from([0.02, 0.1, 0.2]), st.floats(0.08, 0.3), st.floats(0, 0.4), DELAYS)
def test_slowing_a_run_never_lifts_a_failure_against_history(noise, scale, creep, now, delay):
    history = [creep * (n >= 8) + scale * value for n, value in enumerate(noise)]

    def fails(cost):
        return {g.name for g in against_history(history, cost) if g.verdict == "fail"}

    assert fails(now) <= fails(now + delay)


@pytest.mark.parametrize("now", [0.25, 0.45, 5.0])
def test_a_creep_still_fails_when_this_run_is_slower_yet(now):
    history = [-0.08, 0.13, -0.15, 0.17, -0.07, 0.27, 0.27, 0.22, 0.05]
    _, creep = against_history(history, now)
    assert (creep.name, creep.verdict) == ("speed_creep", "fail")


@pytest.mark.parametrize("lost", [None, 0.0])
@pytest.mark.parametrize("at", [0, 1, 16])
def test_a_timing_with_no_figure_never_lifts_a_failure(at, lost):
    def verdict(runs):
        pairs = {"old": Interleaving("reloaded", [[({SPEED: 100.0}, run)] for run in runs[1:]])}
        baseline = SpeedBaseline(metrics=[SPEED], against="old")
        gates, problem = compare(
            SpeedMeasurement(runs[:1], Timing("", ""), pairs), baseline, LIMITS
        )
        return problem.verdict if problem else overall(gates)

    runs = [{SPEED: 80.0} for _ in range(17)]
    assert verdict(runs) == "fail"
    runs[at][SPEED] = lost
    assert verdict(runs) == "invalid"
