import numpy as np
import pytest

from quantgate.drift.gates import regression_gate
from quantgate.verdicts.statistics import Ratio
from quantgate.verdicts.thresholds import Thresholds


def verdict(kls, level):
    ratio = Ratio.of(32 * np.array(kls), [32 * 0.02] * len(kls))
    return regression_gate(ratio, 0.02, Thresholds(levels={"drift": level})).verdict


@pytest.mark.parametrize(("broken", "expected"), [(0, "pass"), (1, "inconclusive"), (2, "fail")])
def test_a_few_broken_prompts_fail_in_a_matrix_of_any_size(broken, expected):
    assert verdict([0.5] * broken + [0.02] * (32 - broken), level=1e-6) == expected


@pytest.mark.parametrize(("level", "expected"), [(0.05, "fail"), (1e-6, "inconclusive")])
def test_a_larger_matrix_takes_more_evidence(level, expected):
    assert verdict([0.018, 0.034] * 16, level) == expected
