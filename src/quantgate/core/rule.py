"""The one rule that turns a measured figure into a verdict.

# The rule

Each gate has a figure, an interval around it that includes the measured noise, and two limits: the
*tolerance* and the *largest acceptable loss*.

1. It is `fail` if the whole interval is beyond the tolerance.
2. Otherwise it is `pass` if the interval rules out the largest acceptable loss.
3. Otherwise it is `inconclusive`, after measuring as much more as the run can. A speed gate that
   does not have to decide yet is `measured`.

A budget is the same rule on an exact figure, with both limits at the budget. Each gate also states
its minimum detectable effect: the change that would fail four times in five, at this run's noise.

A check's verdict is the worst of its gates'. A build or a run is `measured` only if all its checks
are, and a run in which nothing was judged fails.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal, Self

from msgspec import Struct

from quantgate.core.payloads import Basis

Verdict = Literal["pass", "fail", "inconclusive", "invalid", "skipped", "measured"]
WORST_FIRST: tuple[Verdict, ...] = (
    "fail", "invalid", "inconclusive", "skipped", "measured", "pass"
)  # fmt: skip
# The verdicts that never fail a run.
GREEN: tuple[Verdict, ...] = ("pass", "measured")
# The verdicts that always fail a run. The other two do unless an option allows them.
RED: tuple[Verdict, ...] = ("fail", "invalid")
LimitSource = Literal["default", "user", "calibrated", "peer"]
GateName = Literal[
    "kl_budget", "top1_budget", "kl_regression", "own_logprobs", "decode_gap", "layer_trace",
    "empty_answers", "changed_answers", "files", "block_error", "degenerate_answers",
    "weight_error", "trusted_reference",
    "identity", "identity_regression", "token_ranks", "behaviour",
    "served_gap", "unlikely_tokens", "acceptance_rate",
    "accuracy_drop", "accuracy_regression", "likeness", "length_ratio",
    "speed_limit", "speed_step", "speed_creep", "slowdown", "speedup", "saved_timing",
    "power",
]  # fmt: skip

# A minimum detectable effect fails this often.
POWER = 0.8
_MOST_NEEDED = 1_000_000


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The most severe of the verdicts, or `measured` if there are none."""
    return min(verdicts, key=WORST_FIRST.index, default="measured")


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict of a build or a run, from its checks'. It is `measured` only if they all are."""
    return worst(verdict for verdict in verdicts if verdict != "measured")


@dataclass(frozen=True)
class Estimate:
    """A measured figure, and how far off it may be."""

    # None if it could not be measured.
    value: float | None
    # Its confidence bounds, which narrow as the sample grows.
    low: float = -math.inf
    high: float = math.inf
    # The prompts, items, runs or pairs behind it, and the fewest that give it both bounds.
    sample_size: int | None = None
    min_sample_size: int = 0
    standard_error: float = 0.0
    # The interval reaches at least this far below and above the figure, however large the sample.
    noise_below: float = 0.0
    noise_above: float = 0.0
    # How many prompts are ruined. A few of them hardly move a mean, and fail the gate all the same.
    ruined: int = 0
    # Set where the interval and the standard error do not show it, as in a sequential test.
    min_detectable: float | None = None

    @classmethod
    def exact(cls, value: float, sample_size: int | None = None) -> Self:
        """A figure with no uncertainty, to hold against a budget."""
        return cls(value, value, value, sample_size)

    @property
    def interval(self) -> tuple[float, float]:
        """The confidence bounds, widened to take in the noise."""
        if self.value is None:
            return -math.inf, math.inf
        low = min(self.low, self.value - self.noise_below)
        return low, max(self.high, self.value + self.noise_above)

    def converted(self, convert: Callable[[float], float]) -> Self:
        """The same estimate in other units. `convert` must only rise, or only fall."""
        if self.value is None:
            return self
        value = convert(self.value)
        low, high = sorted(map(convert, (self.low, self.high)))
        quietest, noisiest = self.value - self.noise_below, self.value + self.noise_above
        noise_low, noise_high = sorted(map(convert, (quietest, noisiest)))
        return replace(
            self,
            value=value,
            low=low,
            high=high,
            standard_error=abs(convert(self.value + self.standard_error) - value),
            noise_below=value - noise_low,
            noise_above=noise_high - value,
            min_detectable=None if self.min_detectable is None else convert(self.min_detectable),
        )


@dataclass(frozen=True)
class Limits:
    """The two limits of a gate, in the units of its figure."""

    # A figure that is surely beyond this fails.
    tolerance: float
    # The largest acceptable loss. A pass has to rule out anything beyond it.
    max_loss: float
    source: LimitSource = "default"
    higher_is_better: bool = False

    @classmethod
    def budget(cls, limit: float, source: LimitSource, higher_is_better: bool = False) -> Self:
        """A fixed limit, with nothing between passing and failing."""
        return cls(limit, limit, source, higher_is_better)


@dataclass(frozen=True)
class Gate:
    """A figure and its limits, ready to be decided."""

    name: GateName
    estimate: Estimate
    limits: Limits
    # These three are passed on to the result.
    group: str = ""
    metric: str = ""
    basis: Basis | None = None
    # If false, a figure that can neither pass nor fail is `measured`, and not `inconclusive`.
    must_decide: bool = True

    @classmethod
    def of_power(cls, reach: float, max_loss: float, basis: Basis) -> Self:
        """The gate that a recording adds, on whether sound runs can be relied on to pass.

        `reach` is how far up the interval of a sound run may end. The build itself is not at
        fault, so this gate never fails.
        """
        return cls("power", Estimate.exact(reach), Limits(math.inf, max_loss), basis=basis)

    @property
    def verdict(self) -> Verdict:
        verdict = verdict_of(self.estimate, self.limits)
        return "measured" if verdict == "inconclusive" and not self.must_decide else verdict


class GateResult(Struct, frozen=True, kw_only=True):
    """A gate with its verdict, as `results.json` holds it."""

    #: The [gate's](gates.md) name.
    name: GateName
    #: Its verdict.
    verdict: Verdict
    #: The part of the workload that it judges, such as `2,048 tokens`, a server's behaviour, or a
    #: task's subtask and metric. Empty for the whole.
    group: str = ""
    #: For a speed gate or a chat server's, the metric that it judges.
    metric: str = ""
    #: The figure.
    value: float | None = None
    #: The interval that was held against the limits. A missing bound is null.
    interval: tuple[float | None, float | None] | None = None
    #: The tolerance.
    limit: float | None = None
    #: The largest acceptable loss.
    max_loss: float | None = None
    #: `default`, `user`, `calibrated` (from measured noise) or `peer` (from plain rounding).
    limit_source: LimitSource = "default"
    #: The smallest `value` that would fail four times in five, at this run's noise.
    min_detectable: float | None = None
    #: The prompts, items, runs or pairs that it rests on.
    sample_size: int | None = None
    #: About how many more would decide it.
    more_needed: int | None = None
    #: How many prompts are far beyond the limit.
    ruined: int = 0
    # What the figure was worked out from, for the reason that a reader is given.
    basis: Basis | None = None


def verdict_of(estimate: Estimate, limits: Limits) -> Verdict:
    """Apply the rule."""
    estimate, limits = _as_loss(estimate, limits)
    low, high = estimate.interval
    if low > limits.tolerance or estimate.ruined:
        return "fail"
    return "pass" if high <= limits.max_loss else "inconclusive"


def decide(gate: Gate) -> GateResult:
    """Apply the rule to a gate, and work out what the run could have seen."""
    estimate, limits, verdict = gate.estimate, gate.limits, gate.verdict
    is_open = verdict in ("inconclusive", "measured")
    low, high = estimate.interval
    return GateResult(
        name=gate.name,
        verdict=verdict,
        group=gate.group,
        metric=gate.metric,
        value=estimate.value,
        interval=None if estimate.value is None else (finite(low), finite(high)),
        limit=finite(limits.tolerance),
        max_loss=finite(limits.max_loss),
        limit_source=limits.source,
        min_detectable=_min_detectable(estimate, limits),
        sample_size=estimate.sample_size,
        more_needed=_more_needed(estimate, limits) if is_open else None,
        ruined=estimate.ruined,
        basis=gate.basis,
    )


def finite(value: float) -> float | None:
    """A number as JSON can hold it: None in place of an infinity."""
    return float(value) if math.isfinite(value) else None


def _as_loss(estimate: Estimate, limits: Limits) -> tuple[Estimate, Limits]:
    """Both on a scale where higher is worse."""
    if not limits.higher_is_better:
        return estimate, limits
    return estimate.converted(lambda value: -value), Limits(-limits.tolerance, -limits.max_loss)


def _min_detectable(estimate: Estimate, limits: Limits) -> float | None:
    if estimate.value is None or estimate.min_detectable is not None:
        return estimate.min_detectable
    low, high = estimate.interval
    by_chance = NormalDist().inv_cdf(POWER) * estimate.standard_error
    if limits.higher_is_better:
        return finite(limits.tolerance - (high - estimate.value) - by_chance)
    return finite(limits.tolerance + (estimate.value - low) + by_chance)


def _more_needed(estimate: Estimate, limits: Limits) -> int | None:
    """How much more data would decide it if the figure stayed the same. None if none would."""
    size = estimate.sample_size or 0
    if size < estimate.min_sample_size:
        return estimate.min_sample_size - size
    estimate, limits = _as_loss(estimate, limits)
    if estimate.value is None:
        return None
    # A margin shrinks with the root of the sample size. Noise does not shrink.
    growth = math.inf
    room_to_pass = limits.max_loss - estimate.value
    if room_to_pass > estimate.noise_above:
        growth = ((estimate.high - estimate.value) / room_to_pass) ** 2
    room_to_fail = estimate.value - limits.tolerance
    if room_to_fail > estimate.noise_below:
        growth = min(growth, ((estimate.value - estimate.low) / room_to_fail) ** 2)
    if not size or size * growth > _MOST_NEEDED:
        return None
    return max(math.ceil(size * growth) - size, 1)
