"""Which tests a matrix holds: how strict each must be, and whether any limit is left idle."""

from quantgate.engines.registry import engine_kind
from quantgate.errors import InputError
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


def refuse_idle_limits(matrix: Matrix) -> None:
    for variant in matrix.variants.values():
        serves, budget = engine_kind(variant.engine).serves, variant.budget
        is_limited = variant.speed_against or budget.min_speedup or budget.peak_memory_gib
        if is_limited and not any(serves or not w.streams for w in matrix.throughput.values()):
            raise InputError(
                f"{variant.id} has a limit on speed or memory, but no throughput workload runs on "
                "it. Add one without `concurrency`."
            )
