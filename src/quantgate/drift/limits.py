"""Each drift gate's limits and noise. A test holds the code to the formulas below.

# Drift

For each gate, the first case that holds applies. T is the tolerance and L is the largest acceptable
loss. The interval reaches at least the *noise* below and above the figure.

**`kl_budget`.** KL from the reference. For the reference itself, KL from its own snapshot.

- If `is_reference`: T is `max(budget, 1.96 * min(reference_noise, 0.02))`, L is
  `2 * max(budget, 0.02)`, noise `reference_noise, reference_noise`.
- If `plain_kl > 0`: T is `1.5 * plain_kl + max(0.01 if is_other_engine else 0.002, 1.96 *
  min(reference_noise, 0.02))`, L is `T`.
- If `is_dense and is_other_engine`: T is `max(0.01, 3 * rung_kl)`, L is `T`.
- If `is_dense`: T is `max(budget, 1.96 * min(max(reference_noise, noise_kl), 0.02))`, L is `T`.
- Otherwise: T is `max(budget, 1.96 * min(reference_noise, 0.02))`, L is `T`.

**`kl_regression`.** KL divided by the accepted KL.

- If `is_accepted and accepted_kl < noise_kl`: T is
  `max(1.10, 1 + max(0.002, 1.96 * min(noise_kl, 0.02)) / accepted_kl)`, L is `max(2, 2 * T - 1)`,
  noise `below, above`.
- If `is_accepted`: T is `max(1.10, 1 + 0.002 / accepted_kl)`, L is `max(2, 2 * T - 1)`, noise
  `below, above`.

**`own_logprobs`.** The mean change in the build's teacher-forced logprobs since they were accepted.

- If `is_accepted and is_calibrated and not has_improved`: T is `1.4 * noise_shift`, L is `1.4 * T`,
  noise `below, above`.
- If `is_accepted and is_weight_only and not has_improved`: T is `max(0.045, 1.4 * noise_shift)`, L
  is `1.4 * T`, noise `below, above`.

**`decode_gap`.** The decode gap. At each token it is the KL between generating and scoring, plus
any amount over 0.25 nats by which the generated token falls short of the likeliest.

- If `is_accepted and not (is_calibrated or is_weight_only)`: T is
  `max(0.005 + max(noise_kl, accepted_kl), min(1.96 * accepted_gap, first_gap))`, L is `2 * T`,
  noise `below, above`.
- If `is_accepted or is_reference`: T is
  `max(0.005 + noise_kl, min(1.96 * accepted_gap, first_gap))`, L is `2 * T`, noise `below, above`.
- If `is_weight_only`: T is `max(0.02, 1.96 * noise_kl)`, L is `2 * T`, noise `below, above`.
- Otherwise: T is `first_gap`, L is `2 * T`, noise `below, above`.

**`layer_trace`.** The largest [change in a block's output](#the-layer-trace), in multiples of its
noise.

- If `has_trace and not has_improved`: T is `1.5 if is_same_device else 3`, L is `T`.

**`empty_answers`.** The share of the answers that have become empty.

- Always: T is `0.5`, L is `T`.

**`top1_budget`.** Top-1 agreement, where lower is worse.

- If `top1_agreement > 0`: T is `top1_agreement`, L is `T`.

**`files`.** The number of new differences in
[the checkpoint's own files](checkpoints.md#the-checkpoints-own-files).

- If `has_new_files`: T is `0`, L is `T`.

**`changed_answers`.** Without logprobs, the share of the answers whose text differs from the
build's snapshot, or while recording from the reference's. Any change is `inconclusive`, since a
fault cannot be told from noise. The reference answers twice, and must repeat itself.

- If `not has_logprobs`: T is `1`, L is `0`.

## The names in those formulas

- `budget` and `top1_agreement` are from `[budget.QUANT]`, or are the fixed defaults.
- `plain_kl` is the KL of plain rounding to the build's format, if you have set no `kl`. `rung_kl`
  is that of plain rounding to 8 bits.
- `accepted_kl` and `accepted_gap` are the KL and the decode gap in the build's snapshot.
- `noise_kl`, `noise_shift`, `kl_swing` and `kl_error` are its [measured noise](#measured-noise).
  `reference_noise` is the larger of the reference's noise in KL and in its decode gap.
- `is_dense`: the build is unquantized. `is_other_engine`: its reference runs on another engine.
- `is_weight_only`: neither its activations nor its KV cache are quantized. They are in `w8a8`,
  `fp8`, `int8` and llama.cpp's types.
- `is_calibrated`: other kernels changed nearly every prompt's logprobs when it was recorded, on
  this kind of device.
- `has_improved`: the upper bound of KL / accepted KL is under 0.9.
- `first_gap` is `max(budget, 0.02, 1.96 * noise_kl)`.
- `swing` is `exp(max(min(10 * kl_swing, 0.24), 1.4 * kl_swing)) - 1`.
- `below` is `max(swing, exp(z * kl_error) - 1) * T`, where `z` is 1.64 for one check and about 4 in
  a large matrix.
- `above` is `swing * figure`.

For example, take an accepted KL of 0.1 and a KL of 0.115 on every prompt, so that the figure is
1.15. With no noise, `kl_regression` fails, since T is 1.1. With a `kl_swing` of 0.02 the interval
is 0.91 to 1.4, which is not wholly beyond T and rules out L = 2, so it passes.

## Further rules

- For `kl_regression`, `own_logprobs` and `decode_gap`, the interval also takes in the one-sided 95%
  bounds over the prompts. They come from a t statistic in which the largest values are capped
  wherever that raises it, so a worse prompt never gives a better verdict. With under five prompts
  there is no lower bound, and the upper bound is the worst prompt's figure.
- A fault in a few prompts hardly moves a mean. So those three gates also fail if prompts are
  *ruined*: if two prompts' totals are 3 nats over what L allows them, or one total is over twice
  that sum. If harmless changes moved one prompt by over 1.5 nats, twice that move replaces the 3.
- Your own limits replace the constants: `ratio` the 1.10, `min_rise` the rise, `decode_gap` the
  0.005 and the 0.02, and `own_logprob` and `layer_trace` the whole tolerance. Setting `kl`,
  `ratio`, `own_logprob` or `decode_gap` also sets that gate's noise to 0. With `ratio`, L is
  `2 * T - 1`. Without logprobs, a budget that you set is `inconclusive`.
- A check is `invalid` if it can see less than its snapshot could: fewer top logprobs, none while
  generating, or fewer blocks in the layer trace. It is also `invalid` if a quantized server's
  logprobs equal the reference's.
- `--quick` generates nothing and takes no layer trace, so it leaves out `decode_gap`,
  `empty_answers` and `layer_trace`. It cannot record, needs logprobs, and changes nothing about
  speed or accuracy.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from scipy.special import ndtri

from quantgate.core.rule import Limits, LimitSource
from quantgate.core.thresholds import Thresholds
from quantgate.drift.accepted import Accepted
from quantgate.drift.ladder import Ladder
from quantgate.drift.noise import ALPHA, Noise
from quantgate.drift.reference import Coverage

# Stands in for an accepted KL of zero, which has no ratio.
LEAST_KL = 1e-6


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What a measurement is judged against, besides the reference. Mappings are by group."""

    # Whether the variant is the reference, compared with its own snapshot.
    is_reference: bool = False
    # Whether this run's own noise is about to be stored.
    is_recording: bool = False
    # None when there is none to compare with, as while one is being recorded.
    accepted: Accepted | None = None
    # What the snapshot could see. On an update, that is the snapshot to be replaced.
    coverage: Coverage | None = None
    # Of this build and of the reference. Empty for a snapshot that was recorded without it.
    noise: Mapping[str, Noise] = field(default_factory=dict)
    reference_noise: Mapping[str, Noise] = field(default_factory=dict)
    # Whether the noise was measured on this kind of hardware.
    is_same_device: bool = True
    # The decode gaps that the build is known to have.
    decode_gaps: Mapping[str, float | None] = field(default_factory=dict)
    # False if activations or the KV cache are quantized. A harmless change may then move the
    # variant's logprobs as far from its own as from the reference's.
    is_weight_only: bool = True
    # The KL of the build's plain peer, and its reference's ladder.
    plain_kl: float | None = None
    ladder: Ladder | None = None
    # Whether the reference is another engine's, and whether the build is unquantized.
    is_other_engine: bool = False
    is_dense: bool = False
    # Whether the engine cannot show that the weights are quantized, as on a server.
    is_unverified: bool = False


def other_engine_floor(finest_rung: float, thresholds: Thresholds) -> float:
    """What other kernels may cost a model whose finest rung has this figure."""
    return max(thresholds.other_engine_kl, 2 * thresholds.peer_factor * finest_rung)


def other_engine_limits(ladder: Ladder | None, thresholds: Thresholds) -> Limits:
    """For the KL between the unquantized model on two engines."""
    if thresholds.source("kl") == "user":
        return Limits.budget(thresholds.budget.kl, "user")
    measured = other_engine_floor(ladder.noise if ladder else 0.0, thresholds)
    if measured > thresholds.other_engine_kl:
        return Limits.budget(measured, "calibrated")
    return Limits.budget(thresholds.other_engine_kl, "default")


class DriftLimits:
    """The limits for one group. `kl` is its accepted KL, or else the one that was just measured."""

    def __init__(self, baseline: Baseline, group: str, kl: float, thresholds: Thresholds) -> None:
        self._baseline, self._group, self._thresholds = baseline, group, thresholds
        self._kl = max(kl, LEAST_KL)
        self._noise = baseline.noise.get(group, Noise())
        # Only noise from other kernels, on this hardware, tells how far a harmless change can go.
        self._is_calibrated = self._noise.covers_kernels and baseline.is_same_device

    @property
    def reference_noise(self) -> float:
        """The KL between two passes of the reference. It is 0 under a budget of the user's."""
        noise = self._baseline.reference_noise.get(self._group)
        if noise is None or self._thresholds.source("kl") == "user":
            return 0.0
        # Decoding and scoring run on different kernels, so their gap is a free estimate of noise.
        return max(noise.kl, noise.decode_gap or 0.0)

    @property
    def kl(self) -> Limits:
        """The budget. The reference is compared with itself, so its noise also has to be small."""
        thresholds, baseline = self._thresholds, self._baseline
        if baseline.is_other_engine and baseline.is_dense:
            return other_engine_limits(baseline.ladder, thresholds)
        if baseline.plain_kl is not None and thresholds.source("kl") != "user":
            least = thresholds.other_engine_kl if baseline.is_other_engine else Thresholds.min_rise
            floor = max(least, self._with_margin(self.reference_noise))
            return Limits.budget(thresholds.peer_factor * baseline.plain_kl + floor, "peer")
        # All the drift of an unquantized build is noise, so its own counts too.
        own = self._noise.kl if baseline.is_dense and thresholds.source("kl") != "user" else 0.0
        budget = max(thresholds.budget.kl, self._with_margin(max(self.reference_noise, own)))
        source = self._source("kl", budget, thresholds.budget.kl)
        if not self._baseline.is_reference:
            return Limits.budget(budget, source)
        most = thresholds.max_loss_factor * max(thresholds.budget.kl, thresholds.max_noise_kl)
        return Limits(budget, most, source)

    @property
    def ratio(self) -> Limits:
        """For KL / accepted KL."""
        thresholds = self._thresholds
        rise = thresholds.min_rise
        if self._kl < self._noise.kl and thresholds.source("min_rise") != "user":
            # It shared the reference's rounding, which any harmless change ends.
            rise = max(rise, self._with_margin(self._noise.kl))
        tolerance = max(thresholds.ratio, 1 + rise / self._kl)
        source = thresholds.source("ratio")
        if tolerance > thresholds.ratio:
            source = self._source("min_rise", rise, thresholds.min_rise)
        # A pass rules out twice the tolerated rise. By default that is at least a doubled KL.
        most = 1 + thresholds.max_loss_factor * (tolerance - 1)
        if thresholds.source("ratio") != "user":
            most = max(most, thresholds.max_loss_factor)
        return Limits(tolerance, most, source)

    @property
    def own_logprobs(self) -> Limits | None:
        """For the mean change in a logprob. None if the gate does not apply."""
        thresholds = self._thresholds
        tolerance = thresholds.noise_margin * self._noise.logprob_shift
        if thresholds.source("own_logprob") == "user":
            tolerance = thresholds.own_logprob
        elif not self._is_calibrated:
            default = thresholds.own_logprob if self._baseline.is_weight_only else math.inf
            tolerance = max(tolerance, default)
        if tolerance == math.inf:
            return None
        source = self._source("own_logprob", tolerance, thresholds.own_logprob)
        return Limits(tolerance, thresholds.noise_margin * tolerance, source)

    @property
    def decode_gap(self) -> Limits:
        """For the decode gap."""
        thresholds, known = self._thresholds, self._baseline.decode_gaps
        is_users = thresholds.source("decode_gap") == "user"
        noise = 0.0 if is_users else self._noise.kl
        key = thresholds.decode_gap if is_users else thresholds.max_noise_kl
        candidates: list[tuple[float, LimitSource]] = [
            (key, thresholds.source("decode_gap")),
            (thresholds.noise_margin**2 * noise, "calibrated"),
        ]
        # Rounded weights are the same in both passes, so they excuse no gap in a new snapshot.
        if not (self._baseline.is_recording and self._baseline.is_weight_only):
            candidates.append((thresholds.budget.kl, thresholds.source("kl")))
        tolerance, source = max(candidates)
        if self._group in known:
            if self.own_logprobs is None:
                noise = max(noise, self._kl)
            # However wide an accepted gap is, it earns no more room than that.
            accepted = min(thresholds.noise_margin**2 * (known[self._group] or 0.0), tolerance)
            tolerance = max(thresholds.decode_gap + noise, accepted)
            source = self._source("decode_gap", tolerance, thresholds.decode_gap)
        return Limits(tolerance, thresholds.max_loss_factor * tolerance, source)

    @property
    def swing(self) -> float:
        """The share by which harmless changes move a figure of a whole run."""
        thresholds, noise = self._thresholds, self._noise
        # Two or three passes show only a part of the swing, so a small one is scaled up tenfold.
        scaled_up = min(10 * noise.kl_swing, thresholds.swing_cap)
        return math.expm1(min(max(scaled_up, thresholds.noise_margin * noise.kl_swing), 5))

    @property
    def chance(self) -> float:
        """The share by which harmless changes move it through the luck of single prompts."""
        deviations = float(ndtri(1 - self._thresholds.levels["drift"]))
        return math.expm1(min(deviations * self._noise.kl_error, 5))

    @property
    def margin(self) -> float:
        """The share by which that luck puts the upper bound over the prompts above the figure."""
        return math.expm1(min(float(ndtri(1 - ALPHA)) * self._noise.kl_error, 5))

    @property
    def ruined_nats(self) -> float:
        """How far beyond the largest acceptable loss a prompt's total must be, to be ruined."""
        return max(self._thresholds.ruined_nats, 2 * self._noise.worst_prompt)

    def _with_margin(self, noise_kl: float) -> float:
        """The KL that a harmless change may cause. No noise excuses more than a sound build has."""
        thresholds = self._thresholds
        return thresholds.noise_margin**2 * min(noise_kl, thresholds.max_noise_kl)

    def _source(self, key: str, limit: float, given: float) -> LimitSource:
        return self._thresholds.source(key) if limit == given else "calibrated"
