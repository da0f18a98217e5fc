import numpy as np
import pytest
from scipy import stats

from quantgate.core.statistics import Ratio


def test_with_equal_denominators_it_is_the_t_bound():
    values = [1.2, 0.9, 1.5, 1.1, 1.4, 1.0]
    ratio = Ratio.of(values, [1] * 6)
    expected = stats.ttest_1samp(values, 0, alternative="greater").confidence_interval().low
    assert ratio.value - ratio.margin() == pytest.approx(expected)


def test_the_lower_bound_covers_a_true_ratio():
    rng = np.random.default_rng(1)
    above = 0
    for _ in range(2000):
        before = rng.lognormal(0, 0.6, 32)
        ratio = Ratio.of(before * 1.1 * rng.gamma(25, 1 / 25, 32), before)
        above += ratio.value - ratio.margin() > 1.1
    assert 0.02 < above / 2000 < 0.065
