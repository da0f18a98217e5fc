"""Which matrices count as too far from the model's."""

import pytest

from quantgate.config.grids import WeightError
from quantgate.drift.soundness import judged_matrices

# The error as stored, allowing for smoothing, and allowing for another order of the rows.
ROUNDED, CALIBRATED, ROTATED = (0.1, 0.1, 0.1), (0.16, 0.16, 0.16), (1.4, 1.0, 1.3)
DOUBLED, SHIFTED, REORDERED = (1.0, 0.1, 1.0), (0.4, 0.39, 0.4), (1.4, 1.0, 0.1)


@pytest.mark.parametrize(
    ("layers", "odd"),
    [
        ([ROUNDED, ROUNDED, CALIBRATED], []),
        ([ROTATED] * 3, []),
        ([REORDERED] * 3, []),
        ([(0.3, 0.1, 0.3), (0.12, 0.1, 0.12), (5.0, 0.1, 5.0)], []),
        ([ROUNDED, DOUBLED, ROUNDED], [1]),
        ([ROUNDED, REORDERED, ROUNDED], [1]),
        ([DOUBLED] * 2 + [ROUNDED] * 30, [0, 1]),
        ([CALIBRATED, CALIBRATED, SHIFTED], [2]),
        ([REORDERED, REORDERED, (1.4, 1.0, 0.4)], [2]),
    ],
)
def test_what_a_method_does_to_a_whole_kind_is_excused(layers, odd):
    errors = [WeightError(f"layers.{n}.up", *forms, plain=0.1) for n, forms in enumerate(layers)]
    found = [matrix.name for matrix in judged_matrices(errors) if matrix.excess > 2]
    assert found == [f"layers.{n}.up" for n in odd]
