"""Every threshold that a gate applies, and how a matrix shares out its false-alarm rate.

# False alarms over the matrix

`false_alarms` is shared among all the statistical tests that the matrix holds, so `-k`, `--quant`
and shards change no verdict. Accuracy gets 80% of it, since items are scarce. Drift and speed get
10% each. A test's share sets the confidence of its lower bound. Budgets take no share, and
`quantgate compare` is a single test.

An accuracy result is measured again if it is `inconclusive`, or if it would fail alone but not at
its share. That uses the recorded items which `limit` left out, or else four times the `runs` of a
sampled task. Under `--allow-inconclusive`, an `inconclusive` result is left as it is.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Self

from quantgate.config.matrix import Matrix
from quantgate.config.variant import Budget
from quantgate.core.results import Kind
from quantgate.core.rule import LimitSource
from quantgate.errors import InputError

# The significance level of a test that is judged alone. No test is laxer, in any matrix.
SINGLE_TEST_LEVELS: dict[Kind, float] = {"accuracy": 1.0, "drift": 0.05, "speed": 0.01}
# Each kind's share of the false-alarm rate. Accuracy gets 80%, because items are scarce: speed can
# be measured again, and drift's limits lie far from its noise.
_SHARES: dict[Kind, int] = {"accuracy": 8, "drift": 1, "speed": 1}
# The verdict across a variant's tasks counts as this many tests, and has as many times the level.
POOLED_WEIGHT = 2


@dataclass(frozen=True, kw_only=True)
class Repeats:
    """How much a speed check measures. Each field is a key of `[speed]`."""

    # The fresh runs that are made to confirm a result against a limit or the history.
    confirmations: int = 2
    # The least seconds from one of those runs to the next. A busy host slows adjacent runs alike.
    confirm_after: float = 120
    # The fewest earlier runs that make a history, and the most that are used.
    min_runs: int = 5
    window: int = 20
    # Interleaved pairs. If both builds stay loaded, they are counted for each pair of loads.
    pairs: int = 5
    max_pairs: int = 40
    keep_loaded: bool = True


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """The thresholds for one variant. One that users can set has the name of its matrix key."""

    # Drift.
    # The tolerance of KL / accepted KL. On a weight-only build, harmless changes move it by 1-3%.
    ratio: float = 1.10
    # A rise in KL that is always tolerated. Two bf16 kernels differ by about half of it.
    min_rise: float = 0.002
    # The tolerated change in a logprob, where its noise is not known. Another kernel gives 0.02.
    own_logprob: float = 0.045
    # The decode gap that is always tolerated. A sound bf16 engine shows about 0.001.
    decode_gap: float = 0.005
    # How far a block's output may move, in multiples of its noise. Harmless changes stay near 1.
    layer_trace: float = 1.5
    # How much further than any recorded change a harmless one may move a logprob. Recording tries
    # only two or three. A KL grows with the square of that move, and so does its margin.
    noise_margin: float = 1.4
    # The most KL between two passes of a sound build, as with quantized activations.
    max_noise_kl: float = 0.02
    # The most that a small swing between whole passes is scaled up to, as a logarithm. Identical
    # requests to a mixture of experts have been reported to give KLs 24% apart.
    swing_cap: float = 0.24
    # The largest acceptable loss in multiples of the tolerance, where it has no key of its own.
    # So a pass rules out a doubled KL, unless `min_rise` is over half of the accepted one.
    max_loss_factor: float = 2.0
    # The nats beyond that loss at which a prompt is ruined: its answer is 20 times less likely.
    ruined_nats: float = 3.0
    # The default KL budget, in multiples of the plain peer's. Sound builds are at about 1 or less.
    peer_factor: float = 1.5
    # How far a block may be from the reference's, in multiples of the peer's distance. GPTQ, which
    # moves error between blocks, reaches 1.6.
    block_error: float = 2.0
    # The error of a matrix, in multiples of plain rounding's or of that usual for its kind.
    weight_error: float = 2.0
    # The KL that is always allowed between two engines' unquantized models. They differ by 0.002.
    other_engine_kl: float = 0.01
    # The share of the answers that may loop or be empty where the reference's are not.
    degenerate_share: float = 0.1
    # For a chat server: the tolerated rise from its accepted figure, whose text may vary by night.
    identity_rise: float = 0.25
    # The tolerated shift in the mean quantile of sampled tokens, which is 0.5 if all is well.
    # Ignoring a temperature of 0.5 or a `top_p` of 0.5 shifts it by over 0.1.
    rank_shift: float = 0.04
    # Under production traffic, the share of tokens that may be unlikely. Sampling explains half.
    unlikely_rate: float = 2e-5
    # The share by which the acceptance rate of speculative decoding may fall.
    acceptance_fall: float = 0.1
    # The share of the answers that may be empty. Beyond it, most prompts show nothing.
    empty_share: float = 0.5

    # Accuracy.
    # The significance level of one test, as is usual for a claim that two models differ.
    alpha: float = 0.01
    # The least drop that can fail. On a large task, a smaller one can be significant and harmless.
    min_drop: float = 0.01
    # The drop that a pass must rule out. A sound build does so on a few hundred items.
    max_drop: float = 0.05
    # The tolerated loss in a metric such as perplexity. Large models lose less at 4 bits.
    relative_loss: float = 0.05
    # With no gold answers: the least chrF++ against the reference's output, as a share of its own.
    # Harmless noise changes the wording, so only a collapse can fail.
    min_likeness: float = 0.1
    # With no gold calls: the share of tool calls that may differ from the reference's, for the
    # same reason.
    disagreement: float = 0.2

    # Speed. A change is in time: at 0.2, the same work takes 20% longer.
    # The least change from the history that can fail. Nights on a quiet machine differ by less.
    min_change: float = 0.10
    # Interleaved, the least slowdown that can fail. Two loads of one build differ by about 3%.
    min_slowdown: float = 0.05
    # Interleaved, the slowdown that a pass must rule out. A few dozen pairs do so.
    max_slowdown: float = 0.10

    # The rest are the user's choices: the variant's budget, and how much to measure.
    budget: Budget = field(default=Budget(kl=0.0))
    repeats: Repeats = field(default_factory=Repeats)
    # The significance level of one test of each kind.
    levels: Mapping[Kind, float] = field(default_factory=SINGLE_TEST_LEVELS.copy)
    # The keys that the user set.
    user_set: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        values = vars(self) | vars(self.repeats)
        for low, high in (
            ("min_runs", "window"),
            ("pairs", "max_pairs"),
            ("min_slowdown", "max_slowdown"),
            ("min_drop", "max_drop"),
        ):
            if values[low] > values[high]:
                raise InputError(f"{low} must be at most {high}, which is {values[high]}")

    @classmethod
    def of(
        cls,
        limits: Mapping[str, float],
        budget: Budget | None = None,
        levels: Mapping[Kind, float] = SINGLE_TEST_LEVELS,
    ) -> Self:
        """The defaults, overridden by the limits of a matrix file and by a variant's budget."""
        budget = budget or Budget(kl=0.0)
        given = {**limits, **budget.user_limits}
        own, repeats = (
            {key.name: given[key.name] for key in fields(table) if key.name in given}
            for table in (cls, Repeats)
        )
        return cls(
            **own,
            budget=budget,
            repeats=Repeats(**repeats),  # type: ignore[arg-type]
            levels=levels,
            user_set=frozenset(given),
        )

    def with_max_drop(self, max_drop: float | None) -> Self:
        """With a task's own `max_drop`, if it has one."""
        return self if max_drop is None else replace(self, max_drop=max_drop)

    def source(self, key: str) -> LimitSource:
        """Whether the user set this key."""
        return "user" if key in self.user_set else "default"


def share_false_alarms(tests: Mapping[Kind, int], false_alarms: float) -> dict[Kind, float]:
    """The level of one test of each kind. Over all the tests they sum to `false_alarms` at most."""
    levels = dict(SINGLE_TEST_LEVELS)
    if false_alarms >= 1:
        return levels
    whole = sum(share for kind, share in _SHARES.items() if tests.get(kind)) or 1
    for kind, share in _SHARES.items():
        for_kind = false_alarms * min(share / whole, 1)
        levels[kind] = min(levels[kind], for_kind / (tests.get(kind) or 1))
    return levels


def count_tests(matrix: Matrix, drift_groups: int, tasks: int) -> dict[Kind, int]:
    """The statistical tests of the whole matrix, so that no verdict depends on what is selected."""
    counts: dict[Kind, int] = {"drift": 0, "speed": 0, "accuracy": 0}
    pooled = POOLED_WEIGHT if tasks > 1 else 0
    metrics, timings = len(matrix.speed_metrics) or 1, len(matrix.throughput)
    for variant in matrix.all_variants.values():
        # A reference is compared with its own snapshot; any other variant with the reference too.
        counts["drift"] += drift_groups * (1 if variant.is_reference else 3)
        counts["accuracy"] += (tasks + pooled) * (1 if variant.is_reference else 2)
        if variant.budget.length_ratio:
            counts["accuracy"] += tasks
        if matrix.history:  # It is tested for a step and for a creep.
            counts["speed"] += 2 * metrics * timings
        if variant.speed_against:
            counts["speed"] += metrics * timings
        if variant.budget.min_speedup:
            counts["speed"] += timings
    return counts
