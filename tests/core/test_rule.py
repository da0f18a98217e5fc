"""The one rule, and what it works out beside the verdict."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from quantgate.core.rule import WORST_FIRST, Estimate, Gate, Limits, decide, overall, worst
from quantgate.core.thresholds import share_false_alarms

LIMITS = Limits(tolerance=1.0, max_loss=2.0)


def decided(estimate, limits=LIMITS):
    return decide(Gate("accuracy_drop", estimate, limits))


CASES = {
    "under the tolerance": (Estimate(0.5, 0.1, 0.9), "pass"),
    "over it, but not surely": (Estimate(1.4, 0.9, 1.9), "pass"),
    "on both limits": (Estimate(1.5, 1.0, 2.0), "pass"),
    "surely over it, though acceptable": (Estimate(1.5, 1.1, 1.9), "fail"),
    "surely over it, with no upper bound": (Estimate(5.0, low=1.1), "fail"),
    "wider than both limits": (Estimate(1.5, 0.9, 2.1), "inconclusive"),
    "no bounds": (Estimate(0.0), "inconclusive"),
    "not measured": (Estimate(None), "inconclusive"),
    "noise reaches the tolerance": (Estimate(1.5, 1.4, 1.6, noise_below=0.5), "pass"),
    "noise reaches past the largest loss": (Estimate(1, 1, 1, noise_above=1.1), "inconclusive"),
    "noise inside the bounds adds nothing": (Estimate(1.5, 1.1, 1.9, noise_below=0.3), "fail"),
    "a ruined prompt": (Estimate(0.5, 0.1, 0.9, ruined=1), "fail"),
}


@pytest.mark.parametrize(("estimate", "verdict"), CASES.values(), ids=CASES)
def test_the_verdict_is_the_same_whichever_way_is_better(estimate, verdict):
    assert decided(estimate).verdict == verdict
    mirrored = estimate.converted(lambda value: 10 - value)
    assert decided(mirrored, Limits(9.0, 8.0, higher_is_better=True)).verdict == verdict


@pytest.mark.parametrize(
    ("value", "ceiling", "floor"),
    [(0.9, "pass", "fail"), (1, "pass", "pass"), (1.1, "fail", "pass")],
)
def test_a_budget_is_never_inconclusive(value, ceiling, floor):
    assert decided(Estimate.exact(value), Limits.budget(1, "user")).verdict == ceiling
    assert decided(Estimate.exact(value), Limits.budget(1, "user", True)).verdict == floor


def test_a_figure_that_is_not_a_number_never_passes():
    assert decided(Estimate.exact(math.nan)).verdict != "pass"


@settings(max_examples=100)
@given(*[st.floats(0, 3)] * 5)
def test_a_worse_figure_never_gets_a_better_verdict(value, below, above, noise, worsening):
    estimate = Estimate(value, value - below, value + above, noise_below=noise, noise_above=noise)
    worse = estimate.converted(lambda one: one + worsening + 1e-6)
    before, after = (WORST_FIRST.index(decided(one).verdict) for one in (estimate, worse))
    assert after <= before


def test_the_result_has_the_interval_that_was_judged_and_no_infinity():
    found = decided(Estimate(1.5, low=1.4, noise_below=0.5, sample_size=9), Limits(1.0, math.inf))
    assert (found.interval, found.limit, found.max_loss) == ((1.0, None), 1.0, None)
    assert decided(Estimate(None)).interval is None


def normal(mean, size):
    """The 95% interval of a mean of values whose standard deviation is 10."""
    error = 10 / math.sqrt(size)
    return Estimate(mean, mean - 1.96 * error, mean + 1.96 * error, size, standard_error=error)


def test_the_minimum_detectable_effect_fails_four_times_in_five():
    estimate = normal(0.0, 100)
    detectable = decided(estimate).min_detectable
    assert stats.norm.sf(LIMITS.tolerance + 1.96, detectable) == pytest.approx(0.8, abs=1e-3)
    as_gain = decided(estimate, Limits(-1.0, -2.0, higher_is_better=True))
    assert as_gain.min_detectable == pytest.approx(-detectable)
    assert decided(replace(estimate, min_detectable=7.0)).min_detectable == 7.0


@pytest.mark.parametrize(("mean", "verdict"), [(0.3, "pass"), (1.3, "pass"), (2.7, "fail")])
def test_the_data_that_it_asks_for_just_decides_it(mean, verdict):
    size = 100 + decided(normal(mean, 100)).more_needed
    assert decided(normal(mean, size - 1)).verdict == "inconclusive"
    found = decided(normal(mean, size))
    assert (found.verdict, found.more_needed) == (verdict, None)


def test_too_small_a_sample_asks_for_the_smallest_that_has_bounds():
    assert decided(Estimate(None, sample_size=2, min_sample_size=5)).more_needed == 3


def test_no_data_is_asked_for_where_noise_spans_both_limits():
    found = decided(replace(normal(1.5, 100), noise_below=0.6, noise_above=0.6))
    assert (found.verdict, found.more_needed) == ("inconclusive", None)


def test_the_worst_verdict_counts():
    assert WORST_FIRST == ("fail", "invalid", "inconclusive", "skipped", "measured", "pass")
    assert [worst(reversed(WORST_FIRST[n:])) for n in range(7)] == [*WORST_FIRST, "measured"]


def test_a_build_passes_beside_a_measured_check_but_not_on_those_alone():
    assert (overall(["measured", "pass"]), overall(["measured"])) == ("pass", "measured")


def test_levels_never_sum_to_more_than_the_night_allows():
    for tests in ({"drift": 4}, {"drift": 60, "speed": 40, "accuracy": 18}, {"accuracy": 1}):
        found = share_false_alarms(tests, 0.01)
        assert sum(found[kind] * count for kind, count in tests.items()) == pytest.approx(0.01)
