from functools import cache

import numpy as np
import pytest
from scipy import optimize, stats

from quantgate.accuracy.drop import DropTest, compare_scores
from quantgate.accuracy.scores import Score
from quantgate.core.statistics import mcnemar, paired, tango_interval
from quantgate.core.thresholds import Thresholds, share_false_alarms


@pytest.mark.parametrize(("down", "up"), [(0, 3), (7, 0), (34, 30), (171, 9)])
def test_mcnemar_is_the_exact_binomial_test(down, up):
    expected = stats.binomtest(down, down + up, alternative="greater").pvalue
    assert mcnemar(down, up) == pytest.approx(expected)


@pytest.mark.parametrize(("down", "up", "n"), [(5, 1, 20), (34, 30, 500), (12, 3, 40)])
def test_tangos_limits_are_where_the_constrained_fit_is_just_rejected(down, up, n):
    """Pearson's statistic at a numerical maximum of the likelihood is the score statistic."""
    seen = np.array([down, up, n - down - up])
    for drop in tango_interval(down, up, n):

        def shares(rises, drop=drop):
            return np.array([rises + drop, rises, 1 - 2 * rises - drop])

        bounds = (max(0, -drop), (1 - drop) / 2)
        fit = optimize.minimize_scalar(
            lambda r: -seen @ np.log(shares(r)), bounds=bounds, options={"xatol": 1e-10}
        )
        statistic = stats.chisquare(seen, n * shares(fit.x)).statistic
        assert statistic == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


@pytest.mark.parametrize("n", [10, 100, 1319])
@pytest.mark.parametrize("drop", [0, 0.05])
def test_tangos_interval_covers(n, drop):
    draws = np.random.default_rng(n).multinomial(n, [0.05 + drop / 2, 0.05 - drop / 2, 0.9], 2000)
    interval = cache(tango_interval)
    intervals = [interval(down, up, n) for down, up, _ in draws.tolist()]
    assert np.mean([low <= drop <= high for low, high in intervals]) >= 0.935


def test_continuous_scores_match_scipys_paired_t():
    before, after = np.random.default_rng(0).uniform(size=(2, 200))
    expected, found = stats.ttest_rel(before, after), paired([*before], [*after])
    assert found.interval == pytest.approx(tuple(expected.confidence_interval()))
    assert found.p_value == pytest.approx(
        stats.ttest_rel(before, after, alternative="greater").pvalue
    )


def failure_rate(drop, test, trials=1500, n=1319):
    rng = np.random.default_rng(1)
    draws = rng.multinomial(n, [0.05 + drop / 2, 0.05 - drop / 2, 0.9], trials)
    failed = 0
    for (down, up, same), times in zip(*np.unique(draws, axis=0, return_counts=True), strict=True):
        found = paired(
            [1] * down + [0] * up + [1] * same, [0] * down + [1] * (up + same), test.tolerated
        )
        failed += times * test.rejects(found, test.alpha)
    return failed / trials


def test_a_drop_at_the_tolerated_one_fails_as_rarely_as_none_does():
    assert failure_rate(0, DropTest(Thresholds())) < 0.015
    assert failure_rate(0.03, DropTest(Thresholds(), tolerated=0.03)) < 0.018


def test_the_drop_that_it_says_it_could_see_is_caught_four_times_in_five():
    def scores(wrong):
        return {str(n): Score(n not in wrong, "") for n in range(1319)}

    test = DropTest(Thresholds())
    found = compare_scores(scores(range(66)), scores(range(66, 132)), test)
    assert 0.74 < failure_rate(found.gate.min_detectable, test) < 0.86


def test_levels_never_sum_to_more_than_the_night_allows():
    for tests in ({"drift": 4}, {"drift": 60, "speed": 40, "accuracy": 18}, {"accuracy": 1}):
        found = share_false_alarms(tests, 0.01)
        assert sum(found[kind] * count for kind, count in tests.items()) == pytest.approx(0.01)
