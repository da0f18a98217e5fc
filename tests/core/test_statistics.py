"""Every statistic, against SciPy or by the coverage of its bound on seeded draws."""

import math
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy import optimize, stats

from quantgate.core.statistics import (
    Flipped,
    Ratio,
    common_prefix,
    fewest_steady_items,
    fewest_units,
    mean_lower_bound,
    mean_prefix_kept,
    monotone_t,
    paired_test,
    standard_error,
    t_p_value,
)

# No value is far enough above the rest for `monotone_t` to cap it.
EVEN = np.random.default_rng(0).uniform(-1, 1.2, 40)


def test_the_standard_error_is_scipys():
    assert standard_error(EVEN) == pytest.approx(stats.sem(EVEN))


@pytest.mark.parametrize("alpha", [0.2, 0.05, 0.025, 1 / 64, 0.001])
def test_the_fewest_units_are_the_first_that_a_sign_test_can_reject_on(alpha):
    n = fewest_units(alpha)
    enough, too_few = (stats.binomtest(k, k, alternative="greater").pvalue for k in (n, n - 1))
    assert enough < alpha <= too_few


class TestMonotoneT:
    @pytest.mark.parametrize("values", [EVEN, -EVEN])
    def test_with_no_outlier_it_is_scipys_t(self, values):
        expected = stats.ttest_1samp(values, 0, alternative="greater")
        assert monotone_t(values) == pytest.approx(expected.statistic)
        assert t_p_value(values) == pytest.approx(expected.pvalue)

    @pytest.mark.parametrize("seed", range(10))
    def test_it_is_the_best_t_of_the_sample_capped_at_any_level(self, seed):
        values = np.append(np.random.default_rng(seed).lognormal(0, 1.5, 11) - 0.5, -0.1)
        capped = np.minimum(values, np.geomspace(1e-3, values.max(), 3000)[:, None])
        best = stats.ttest_1samp(capped, 0, axis=1).statistic.max()
        assert monotone_t(values) == pytest.approx(best, rel=1e-3)

    def test_once_positive_it_never_falls_when_a_value_rises(self):
        rng = np.random.default_rng(0)
        for _ in range(500):
            values = rng.normal(0.7, 1, 8)
            before = monotone_t(values)
            values[0] += rng.lognormal(0, 2)
            assert before <= 0 or monotone_t(values) >= before - 1e-9

    @pytest.mark.parametrize("size", [7, 12, 60])
    def test_the_bound_on_a_mean_is_the_one_that_bisection_finds(self, size):
        rng = np.random.default_rng(size)
        for values in (*rng.standard_t(2, (20, size)), np.ones(size), np.arange(size) % 2):
            for alpha in (0.2, 0.01):
                expected = Ratio.of(values, np.ones(size)).lower_bound(alpha)
                assert mean_lower_bound(values, alpha) == pytest.approx(expected, abs=1e-6)

    def test_no_p_value_is_below_the_chance_of_every_sign_agreeing(self):
        assert [t_p_value(np.ones(n)) for n in (1, 2, 7)] == [1, 1 / 4, 1 / 128]
        assert t_p_value(np.zeros(7)) == t_p_value(-np.ones(7)) == 1

    @pytest.mark.parametrize("size", [6, 30])
    def test_its_p_value_keeps_its_level(self, size):
        draws = np.random.default_rng(size).normal(0, 1, (2000, size))
        assert 0.035 < np.mean([t_p_value(values) < 0.05 for values in draws]) < 0.07


class TestRatio:
    def test_with_equal_denominators_its_bounds_are_scipys(self):
        ratio = Ratio.of(2 * EVEN, np.full(len(EVEN), 2))
        expected = stats.ttest_1samp(EVEN, 0).confidence_interval(0.9)
        assert (ratio.lower_bound(0.05), ratio.upper_bound(0.05)) == pytest.approx(tuple(expected))
        assert (ratio.value, ratio.standard_error) == pytest.approx((EVEN.mean(), stats.sem(EVEN)))

    def test_its_bounds_and_its_standard_error_hold_for_a_true_ratio(self):
        rng = np.random.default_rng(1)
        befores = rng.lognormal(0, 0.6, (3000, 32))
        ratios = [Ratio.of(one * 1.1 * rng.gamma(25, 1 / 25, 32), one) for one in befores]
        # A bound is beyond the true ratio just when the test of it rejects, which is cheaper.
        excesses = [ratio.numerators - 1.1 * ratio.denominators for ratio in ratios]
        misses = [(t_p_value(one) < 0.05, t_p_value(-one) < 0.05) for one in excesses]
        for ratio, missed in zip(ratios[:100], misses, strict=False):
            assert (ratio.lower_bound(0.05) > 1.1, ratio.upper_bound(0.05) < 1.1) == missed
        too_high, too_low = np.mean(misses, axis=0)
        assert 0.02 < too_high < 0.065
        assert 0.02 < too_low < 0.07
        typical_error = math.sqrt(np.mean([ratio.standard_error**2 for ratio in ratios]))
        assert typical_error == pytest.approx(np.std([ratio.value for ratio in ratios]), rel=0.1)

    def test_one_far_worse_unit_never_lowers_the_lower_bound(self):
        bounds = [
            Ratio.of([1.2, 1.3, 1.1, 1.25, 1.15, last], [1] * 6).lower_bound(0.05)
            for last in (1.2, 2, 50)
        ]
        assert 1.1 < bounds[0] <= bounds[1] <= bounds[2] + 1e-6

    def test_too_few_units_have_no_bounds(self):
        ratio = Ratio.of([2, 2, 2, 2], [1] * 4)
        assert (ratio.lower_bound(0.05), ratio.upper_bound(0.05)) == (-math.inf, math.inf)
        assert Ratio.of([2], [1]).standard_error == 0


def flips(items, drop, trials):
    """Draws in which a tenth of the items flip, and the true drop is `drop`."""
    shares = [0.05 + drop / 2, 0.05 - drop / 2, 0.9]
    draws = np.random.default_rng(items).multinomial(items, shares, trials)
    return [Flipped(down, up, items) for down, up, _ in draws.tolist()]


def pearson_statistic(flipped, drop):
    """At a numerical maximum of the likelihood, it is the square of Tango's score."""
    seen = np.array([flipped.down, flipped.up, flipped.items - flipped.down - flipped.up])

    def shares(rises):
        return np.array([rises + drop, rises, 1 - 2 * rises - drop])

    bounds = (max(0, -drop), (1 - drop) / 2)
    fit = optimize.minimize_scalar(
        lambda rises: -seen @ np.log(shares(rises)), bounds=bounds, options={"xatol": 1e-10}
    )
    return stats.chisquare(seen, flipped.items * shares(fit.x)).statistic


class TestFlips:
    @pytest.mark.parametrize(("down", "up"), [(0, 3), (7, 0), (34, 30), (171, 9)])
    def test_mcnemar_is_the_exact_binomial_test(self, down, up):
        expected = stats.binomtest(down, down + up, alternative="greater").pvalue
        assert Flipped(down, up, 500).p_value() == pytest.approx(expected)

    @pytest.mark.parametrize("counts", [(5, 1, 20), (34, 30, 500), (12, 3, 40), (60, 9, 300)])
    def test_tangos_figures_are_those_of_the_constrained_fit(self, counts):
        flipped = Flipped(*counts)
        for drop in flipped.tango_interval():
            assert pearson_statistic(flipped, drop) == pytest.approx(3.8415, abs=1e-3)
        at_bound = pearson_statistic(flipped, flipped.lower_bound(0.01))
        assert at_bound == pytest.approx(stats.norm.isf(0.01) ** 2, abs=1e-3)

    def test_a_tolerated_drop_gets_tangos_score_test(self):
        flipped = Flipped(60, 9, 300)
        expected = stats.norm.sf(math.sqrt(pearson_statistic(flipped, 0.12)))
        assert flipped.p_value(tolerated=0.12) == pytest.approx(expected, rel=1e-3)

    @pytest.mark.parametrize("items", [10, 100, 1319])
    @pytest.mark.parametrize("drop", [0, 0.05])
    def test_tangos_interval_and_bound_cover(self, items, drop):
        interval, bound = cache(Flipped.tango_interval), cache(Flipped.lower_bound)
        draws = flips(items, drop, 2000)
        assert np.mean([low <= drop <= high for low, high in map(interval, draws)]) >= 0.935
        assert np.mean([bound(one, 0.01) > drop for one in draws]) <= 0.016

    @pytest.mark.parametrize("drop", [0.01, 0.05, 0.3])
    def test_the_fewest_steady_items_just_rule_out_the_drop(self, drop):
        count = fewest_steady_items(drop)
        enough, too_few = (Flipped(0, 0, n).tango_interval()[1] for n in (count, count - 1))
        assert enough <= drop < too_few

    def test_the_bound_is_above_zero_just_when_mcnemar_rejects(self):
        for down, up, alpha in product(range(16), range(5), (0.05, 0.003)):
            flipped = Flipped(down, up, 100)
            assert (flipped.lower_bound(alpha) > 0) == (flipped.p_value() < alpha)


class TestPairedTest:
    def test_continuous_scores_match_scipys_paired_t(self):
        before, after = np.random.default_rng(0).uniform(size=(2, 200))
        found = paired_test([*before], [*after], alpha=0.01)
        one_sided = stats.ttest_rel(before, after, alternative="greater")
        assert found.interval == pytest.approx(stats.ttest_rel(before, after).confidence_interval())
        assert found.p_value == pytest.approx(one_sided.pvalue)
        assert found.lower_bound == pytest.approx(one_sided.confidence_interval(0.99).low)

    def test_a_few_steady_scores_rule_out_no_more_than_no_flips_do(self):
        found = paired_test([0.5] * 10, [0.5] * 10, alpha=0.01)
        assert found.interval == pytest.approx(Flipped(0, 0, 10).tango_interval())

    @pytest.mark.parametrize("tolerated", [0.0, 0.03])
    @pytest.mark.parametrize("kind", ["binary", "continuous", "partly right"])
    def test_the_bound_agrees_with_the_p_value(self, kind, tolerated):
        rng, rejections = np.random.default_rng(0), set()
        for _ in range(60):
            size = rng.choice([4, 8, 30, 100])
            before = rng.uniform(0.4, 1, size)
            before = before if kind == "continuous" else before.round()
            after = before - (rng.random(size) < rng.random()) * rng.normal(0.5, 0.5, size)
            after = after.clip(0, 1).round(0 if kind == "binary" else 3)
            found = paired_test([*before], [*after], 0.01, tolerated)
            assert (found.lower_bound > tolerated) == (found.p_value < 0.01), found
            rejections.add(found.p_value < 0.01)
        assert rejections == {True, False}


def test_the_prefix_that_two_answers_share():
    assert [common_prefix("abc", other) for other in ("abX", "ab", "abcd", "")] == [2, 2, 3, 0]
    assert mean_prefix_kept([("abcd", "abX"), ("", "a")]) == 2 / 5
