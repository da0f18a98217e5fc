"""Every limit that a gate applies, and how a matrix shares out its false-alarm rate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.errors import InputError
from quantgate.verdicts.check import Kind, LimitSource

# The significance level of a test that is judged alone. No test is laxer, in any matrix.
SINGLE_TEST_LEVELS: dict[Kind, float] = {"accuracy": 1.0, "drift": 0.05, "speed": 0.01}
# Each kind's share of the false-alarm rate. Accuracy gets most, because items are scarce: speed
# can be measured again, and drift's limits lie far from its noise.
_SHARES: dict[Kind, int] = {"accuracy": 8, "drift": 1, "speed": 1}
# The verdict across a variant's tasks counts as this many tests, and has as many times the level.
POOLED_WEIGHT = 2
_ORDERED = (
    ("min_runs", "window"),
    ("pairs", "max_pairs"),
    ("min_slowdown", "max_slowdown"),
    ("min_drop", "max_drop"),
)


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The limits for one variant. A field that users can set has the name of its matrix key."""

    # Drift, from the reference. The default for `kl` depends on the quantization.
    kl: float = 0.0
    top1_agreement: float = 0.0
    # Drift, from the accepted snapshot: KL / accepted KL, and the rise in KL that always passes.
    ratio: float = 1.10
    min_rise: float = 0.002
    # The mean change in a forced token's logprob since the accepted snapshot.
    own_logprob: float = 0.045
    # How far a block's output may move from its trace, as a multiple of its noise.
    layer_trace: float = 1.5
    # The KL between decoding and teacher-forced scoring that always passes.
    decode_gap: float = 0.005
    # A confidence bound needs this many prompts.
    min_prompts: int = 5
    # A prompt is broken if its total is over this many times its limit, plus this many nats.
    broken_factor: float = 3.0
    broken_nats: float = 3.0
    # A figure over this many times its limit fails, however unevenly the prompts share it.
    gross_factor: float = 2.0
    # The share of the answers that may be empty in a reference, or become empty in a variant.
    empty_share: float = 0.5

    # Drift, from the recorded noise: the limits on KL and on own logprobs, as multiples of it.
    kl_over_noise: float = 3.0
    shift_over_noise: float = 1.4
    # The most that a small swing between whole runs widens a limit by, as a logarithm.
    swing_cap: float = 0.24
    # The decode gap that a build may be recorded with, if its KL budget is less.
    first_decode_gap: float = 0.02
    # The gates are blind if noise hides this KL in a reference, or this ratio in a variant.
    blind_kl: float = 0.05
    blind_ratio: float = 2.0

    # Accuracy: `fail` at p < `alpha` with a drop of `min_drop`, `pass` if `max_drop` is ruled out.
    alpha: float = 0.01
    min_drop: float = 0.01
    max_drop: float = 0.05
    # The drop from the reference that is allowed. The two above count from there.
    accuracy_drop: float = 0.0
    # The least chrF++ against the reference's own output, for a task with no gold answers.
    min_likeness: float = 0.1
    # How much worse than the reference a metric that is not a share may be, as perplexity is.
    relative_loss: float = 0.05
    # The share of the tool calls with no gold that may differ from the reference's.
    disagreement: float = 0.2
    # The most tokens in a task's answers, as a multiple of the reference's.
    length_ratio: float | None = None

    # Speed. A change is in time: at 0.2, the same work takes 20% longer.
    min_speedup: float | None = None
    peak_memory_gib: float | None = None
    # How many fresh runs must agree before one run's failure counts.
    confirmations: int = 2
    # Against history.
    min_runs: int = 5
    window: int = 20
    min_change: float = 0.10
    # Interleaved: `fail` from `min_slowdown` up, `pass` if `max_slowdown` is ruled out.
    # The two builds stay loaded if they can, and then the pairs are counted for each pair of loads.
    keep_loaded: bool = True
    load_pairs: int = 3
    pairs: int = 5
    max_pairs: int = 40
    min_slowdown: float = 0.05
    max_slowdown: float = 0.10

    # The significance level of one test of each kind.
    levels: Mapping[Kind, float] = field(default_factory=SINGLE_TEST_LEVELS.copy)
    # The fields that the user set.
    user_set: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for low, high in _ORDERED:
            if getattr(self, low) > getattr(self, high):
                raise InputError(f"{low} must be at most {high}, which is {getattr(self, high)}")

    @classmethod
    def with_user_limits(cls, limits: Mapping[str, Any], **defaults: Any) -> Self:
        return cls(**{**defaults, **limits}, user_set=frozenset(limits))

    @classmethod
    def of(cls, variant: Variant, matrix: Matrix, levels: Mapping[Kind, float]) -> Self:
        limits = {**matrix.limits, **variant.budget.user_limits}
        return cls.with_user_limits(limits, kl=variant.budget.kl, levels=levels)

    def source(self, name: str) -> LimitSource:
        return "user" if name in self.user_set else "default"


def share_false_alarms(tests: Mapping[Kind, int], false_alarms: float) -> dict[Kind, float]:
    """The level of one test of each kind. Over all the tests they sum to `false_alarms` at most."""
    if false_alarms >= 1:
        return dict(SINGLE_TEST_LEVELS)
    whole = sum(share for kind, share in _SHARES.items() if tests.get(kind)) or 1
    return {
        kind: min(
            SINGLE_TEST_LEVELS[kind], false_alarms * min(share / whole, 1) / (tests.get(kind) or 1)
        )
        for kind, share in _SHARES.items()
    }


def count_tests(matrix: Matrix, drift_groups: int, tasks: int) -> dict[Kind, int]:
    """The statistical tests of the whole matrix, so that no verdict depends on what is selected."""
    counts: dict[Kind, int] = {"drift": 0, "speed": 0, "accuracy": 0}
    for variant in matrix.all_variants.values():
        # A reference is compared with its own snapshot; any other variant with the reference too.
        counts["drift"] += drift_groups * (1 if variant.is_reference else 3)
        pooled = POOLED_WEIGHT if tasks > 1 else 0
        counts["accuracy"] += (tasks + pooled) * (1 if variant.is_reference else 2)
        counts["accuracy"] += tasks * bool(variant.budget.length_ratio)
        # History is tested for a step and for a creep.
        metrics = len(matrix.speed_metrics) or 1
        each = metrics * (2 * bool(matrix.history) + bool(variant.speed_against))
        counts["speed"] += len(matrix.throughput) * (each + bool(variant.budget.min_speedup))
    return counts
