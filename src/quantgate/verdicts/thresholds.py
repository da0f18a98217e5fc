"""Sharing one night's chance of a false alarm among the tests of a matrix."""

from collections.abc import Mapping

from quantgate.config.matrix import Matrix
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError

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


def count_tests(matrix: Matrix, task_count: int) -> dict[str, int]:
    """Over the whole matrix, so that a verdict does not depend on what else was selected."""
    counts = {"drift": 0, "speed": 0, "accuracy": 0}
    rule = matrix.speed
    for variant in matrix.all_variants.values():
        # The reference has only its own snapshot. Any other has the reference's and its own.
        counts["drift"] += len(matrix.drift) * (1 if variant.is_reference else 3)
        counts["accuracy"] += task_count * (1 if variant.is_reference else 2)
        # History is tested for a step and for a creep.
        each = len(rule.metrics) * (2 * bool(rule.history) + bool(variant.speed_against))
        counts["speed"] += len(matrix.throughput) * (each + bool(variant.budget.min_speedup))
    return counts


def refuse_idle_limits(matrix: Matrix) -> None:
    for variant in matrix.variants.values():
        serves, budget = engine_spec(variant.engine).streams, variant.budget
        is_limited = variant.speed_against or budget.min_speedup or budget.peak_memory_gib
        if is_limited and not any(serves or not w.streams for w in matrix.throughput.values()):
            raise InputError(
                f"{variant.id} has a limit on speed or memory, but no throughput workload runs on "
                "it. Add one without `concurrency`."
            )
