"""How many statistical tests a matrix holds, and so how strict each must be."""

from quantgate.matrix.load import Matrix


def count_tests(matrix: Matrix) -> dict[str, int]:
    """Over the whole matrix, so that a verdict does not depend on what else was selected."""
    counts = {"drift": 0, "speed": 0, "accuracy": 0}
    rule = matrix.speed
    for variant in matrix.all_variants.values():
        # The reference has only its own snapshot. Any other has the reference's and its own.
        counts["drift"] += len(matrix.drift) * (1 if variant.is_reference else 3)
        counts["accuracy"] += matrix.task_count * (1 if variant.is_reference else 2)
        # History is tested for a step and for a creep.
        each = len(rule.metrics) * (2 * bool(rule.history) + bool(variant.speed_against))
        counts["speed"] += len(matrix.throughput) * (each + bool(variant.budget.min_speedup))
    return counts
