"""The gates of the `production` preset, and the condition that a fault goes with.

# Production traffic

- **`served_gap`** is the mean KL between a token's top logprobs as served and as scored alone. It
  is judged over all tokens, and over those at the far end of each condition. The tolerance is 0.02,
  or the fixed KL budget if activations or the KV cache are quantized. It is up to three times that
  if requests served alone are that noisy. Once accepted, it is 0.005 plus twice the accepted gap,
  if that is less. `decode_gap` under `[regression]` replaces it. A pass rules out twice the
  tolerance.
- **`unlikely_tokens`** counts tokens that the build should not have sampled. The tolerance is the
  most that chance gives at `unlikely_rate`, or at twice the accepted rate. A token is unlikely if
  it is over 4 nats below the least that `top_p`, `top_k` or greedy decoding allows, or below the
  logprob that it was served with. That margin grows with the build's own gap and with a repetition
  penalty. A token is also unlikely if one as rare is sampled less than once in 100,000 times.
- **`acceptance_rate`**, on vLLM with speculative decoding, is the share of drafted tokens that are
  kept. It must reach 90% of the accepted rate, less three standard errors.

A failure names the condition that best divides the faulty tokens from the rest: length, position in
the answer, a cache hit, concurrency, or time into the run. A run that is a quarter smaller than its
snapshot's is `invalid`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from quantgate.core.payloads import Condition, ConditionName
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.statistics import Ratio, fewest_units
from quantgate.core.thresholds import Thresholds
from quantgate.drift.noise import ALPHA
from quantgate.drift.production.accepted import AcceptedProduction
from quantgate.drift.production.measure import LARGEST_GAP, Rescored
from quantgate.engines.logprobs import Floats

Mask = NDArray[np.bool_]
# The gap is also judged on the tokens at the far end of each condition, which the rest would hide.
GROUPS: Mapping[ConditionName, str] = {
    "length": "the longest contexts",
    "position": "the ends of answers",
    "cache": "the largest cache hits",
    "concurrency": "full batches",
    "time": "the end of the run",
}
_FAR_END = 0.75
# The nats by which a token may fall short in a build with no noise, and more for each root of a nat
# of its usual gap. Rounding moves a logprob by about the root of twice the gap.
_SHORTFALL, _SHORTFALL_BY_NOISE = 4.0, 10.0
# A condition is named if the fault is this many times as frequent with it, and surely so.
_CONTRAST, _BY_CHANCE = 3, 1e-3


@dataclass(frozen=True)
class Findings:
    rescored: Rescored
    speculation: Sequence[tuple[int, int]]

    @cached_property
    def conditions(self) -> dict[ConditionName, Floats]:
        """The value of each condition at each token."""
        _, prompt, cached, crowd, start = np.array(self.rescored.requests, float).T[..., None]
        position = np.arange(self.rescored.gaps.shape[1]) + 1.0
        values = prompt + position, position, cached, crowd, start
        shaped = (np.broadcast_to(one, self.rescored.gaps.shape) for one in values)
        return dict(zip(GROUPS, shaped, strict=True))

    @cached_property
    def gaps(self) -> dict[str, Ratio]:
        """By group, the gap over its requests. The whole has no name."""
        masks = {"": np.ones(self.rescored.gaps.shape, bool)}
        for name, values in self.conditions.items():
            if values.max() > values.min():
                masks[GROUPS[name]] = values >= _FAR_END * values.max()
        return {group: self._gap(mask) for group, mask in masks.items()}

    @cached_property
    def calm_gap(self) -> float:
        """The gap of the shorter requests that were served alone."""
        lengths, is_alone = self.conditions["length"], self.conditions["concurrency"] == 1
        return self._gap(is_alone & (lengths <= np.median(lengths[is_alone]))).value

    @cached_property
    def is_unlikely(self) -> Mask:
        margin = _SHORTFALL + _SHORTFALL_BY_NOISE * math.sqrt(self.gaps[""].value)
        return (self.rescored.shortfalls > margin) | self.rescored.is_freak

    @cached_property
    def acceptance(self) -> Ratio | None:
        if not self.speculation:
            return None
        drafted, accepted = zip(*self.speculation, strict=True)
        return Ratio.of(accepted, drafted)

    def _gap(self, mask: Mask) -> Ratio:
        rows = mask.any(1)
        return Ratio.of((self.rescored.gaps * mask).sum(1)[rows], mask.sum(1)[rows])


def gap_gates(
    found: Findings, usual: float, accepted: Mapping[str, float], thresholds: Thresholds
) -> Iterator[Gate]:
    """`usual` is the gap that the build's format may have. A group has a gate only if it fails."""
    source, alpha = thresholds.source("decode_gap"), thresholds.levels["drift"]
    first = max(usual, thresholds.decode_gap + 3 * min(found.calm_gap, usual))
    for group, gap in found.gaps.items():
        tolerance = thresholds.decode_gap if source == "user" else first
        if group in accepted and source != "user":
            tolerance = min(first, thresholds.decode_gap + 2 * accepted[group])
        limits = Limits(tolerance, thresholds.max_loss_factor * tolerance, source)
        allowed = limits.max_loss * gap.denominators + 3 * LARGEST_GAP
        estimate = Estimate(
            gap.value,
            gap.lower_bound(alpha),
            gap.upper_bound(ALPHA),
            sample_size=gap.units,
            min_sample_size=fewest_units(ALPHA),
            standard_error=gap.standard_error,
            ruined=0 if group else int((gap.numerators > allowed).sum()),
        )
        gate = Gate("served_gap", estimate, limits, group)
        if not group or gate.verdict == "fail":
            yield gate


def unlikely_gate(found: Findings, accepted_rate: float, thresholds: Thresholds) -> Gate:
    """The count of unlikely tokens, against the most that chance gives at the tolerated rate."""
    source, tokens = thresholds.source("unlikely_rate"), found.is_unlikely.size
    rate = max(thresholds.unlikely_rate, 0 if source == "user" else 2 * accepted_rate)
    counts = np.arange(int(3 * rate * tokens) + 50)
    most = int(np.argmax(pdtrc(counts, rate * tokens) <= thresholds.levels["drift"]))
    count = int(found.is_unlikely.sum())
    # About this many have to be expected for the count to be over the limit four times in five.
    reach = most + 1 + math.sqrt(most + 1)
    estimate = Estimate(count, count, count, tokens, min_detectable=reach)
    return Gate("unlikely_tokens", estimate, Limits.budget(most, source))


def acceptance_gates(
    found: Findings, accepted: AcceptedProduction | None, thresholds: Thresholds
) -> Iterator[Gate]:
    """The share of drafted tokens that are kept, against the accepted share."""
    if not (accepted and accepted.acceptance):
        return
    (before, error), now = accepted.acceptance, found.acceptance
    error = math.hypot(error, now.standard_error) if now else 0.0
    value, reach = now.value if now else 0.0, 3 * error
    estimate = Estimate(value, max(value - reach, 0), value + reach, standard_error=error)
    # Drafts may be too few to rule a fall out, and one costs only speed.
    limits = Limits((1 - thresholds.acceptance_fall) * before, 0.0, higher_is_better=True)
    yield Gate("acceptance_rate", estimate, limits)


def condition_of(faults: Floats, conditions: Mapping[ConditionName, Floats]) -> Condition | None:
    """The condition that best divides the faulty tokens from the rest, and from what value on."""
    flat, best = faults.ravel().astype(float), (0.0, None)
    for name, values in conditions.items():
        levels, level_of = np.unique(values, return_inverse=True)
        # For each level but the first: the tokens below it, and their faults.
        counts = np.bincount(level_of.ravel()).cumsum()[:-1]
        sums = np.bincount(level_of.ravel(), flat).cumsum()[:-1]
        below, above = sums / counts, (flat.sum() - sums) / (len(flat) - counts)
        # The log-likelihood ratio of two rates against one, as if the faults were counts.
        parts = (sums, below), (flat.sum() - sums, above)
        gain = sum(total * np.log(rate.clip(1e-12) / flat.mean()) for total, rate in parts)
        gain = np.where(above > _CONTRAST * below, gain, 0)
        if len(counts) and gain.max() > max(best[0], -math.log(_BY_CHANCE)):
            at = int(gain.argmax())
            found = Condition(name, float(levels[at + 1]), float(above[at]), float(below[at]))
            best = gain[at], found  # type: ignore[assignment]
    return best[1]
