"""Sharing one night's chance of a false alarm among the tests of a matrix."""

from collections.abc import Mapping

# Accuracy gets most: items are scarce. Speed can be measured again, and drift's limits lie far
# from its noise, so a stricter level costs those two little.
_WEIGHTS = {"accuracy": 8, "drift": 1, "speed": 1}
# No test is ever laxer than this, however small the matrix.
SINGLE = {"accuracy": 1.0, "drift": 0.05, "speed": 0.01}


def levels(tests: Mapping[str, int], false_alarms: float) -> dict[str, float]:
    """The level of one test of each kind. Together they sum to `false_alarms` at most."""
    if false_alarms >= 1:
        return dict(SINGLE)
    whole = sum(weight for kind, weight in _WEIGHTS.items() if tests.get(kind)) or 1
    return {
        kind: min(SINGLE[kind], false_alarms * min(weight / whole, 1) / (tests.get(kind) or 1))
        for kind, weight in _WEIGHTS.items()
    }
