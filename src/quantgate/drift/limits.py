"""Each drift gate's limit: the user's, else one from the recorded noise, else the default."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from scipy.special import ndtri

from quantgate.drift.noise import Noise
from quantgate.drift.snapshot import Accepted, Evidence
from quantgate.verdicts.check import LimitSource
from quantgate.verdicts.thresholds import Thresholds

# Stands in for an accepted KL of zero, which has no ratio.
LEAST_KL = 1e-6


@dataclass(frozen=True, kw_only=True)
class Baseline:
    """What a measurement is judged against, besides the reference. Mappings are by group."""

    # Whether the variant is the reference, compared with its own snapshot.
    is_reference: bool = False
    # None when there is none to compare with, as while one is being recorded.
    accepted: Accepted | None = None
    # The one that an update will replace, if it covers the same tokens.
    replaced: Accepted | None = None
    # What the snapshot could see. On an update, that is the snapshot to be replaced.
    evidence: Evidence | None = None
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
    # Whether the engine cannot show that the weights are quantized, as on a server.
    is_unverified: bool = False


@dataclass(frozen=True)
class Limit:
    value: float
    source: LimitSource
    # What harmless changes reach. The figure must be above it at the matrix's significance level.
    noise: float = 0.0
    # A figure up to this passes even if it is over `value`.
    negligible: float = 0.0
    # A figure up to this is inconclusive, as the recorded noise reaches it by chance.
    chance: float = 0.0
    # The nats that one prompt may be over its share of the limit before it counts as broken.
    slack: float = Thresholds.broken_nats


class Limits:
    """The limits for one group. `kl` is its accepted KL, or else the one that was just measured."""

    def __init__(self, baseline: Baseline, group: str, kl: float, thresholds: Thresholds) -> None:
        self._baseline, self._group, self._thresholds = baseline, group, thresholds
        self._kl = max(kl, LEAST_KL)
        self._noise = noise = baseline.noise.get(group, Noise())
        self._may_tighten = noise.covers_kernels and baseline.is_same_device
        self._slack = max(thresholds.broken_nats, 2 * noise.worst_prompt)

    @property
    def kl(self) -> Limit:
        """The budget. A default one is raised if the reference's own noise could use it up."""
        thresholds, noise = self._thresholds, self._baseline.reference_noise.get(self._group)
        # Decoding and scoring run on different kernels, so their gap is a free estimate of noise.
        largest = max(noise.kl, noise.decode_gap or 0.0) if noise else 0.0
        return Limit(*self._choose("kl", max(thresholds.kl, thresholds.kl_over_noise * largest)))

    @property
    def ratio(self) -> Limit:
        thresholds = self._thresholds
        value, source = self._choose("ratio", Thresholds.ratio * self._swing_factor)
        deviations = 0.0 if source == "user" else float(ndtri(1 - thresholds.levels["drift"]))
        rise = thresholds.min_rise
        if self._kl < self._noise.kl and thresholds.source("min_rise") != "user":
            # It shared the reference's rounding, which any harmless change ends.
            rise = max(rise, thresholds.kl_over_noise * self._noise.kl)
        return Limit(
            value,
            source,
            noise=1.0,
            negligible=1 + rise / self._kl,
            chance=math.exp(deviations * min(self._noise.kl_error, 1.0)),
            slack=self._slack,
        )

    @property
    def own_logprobs(self) -> Limit | None:
        """None if the gate does not apply."""
        thresholds = self._thresholds
        measured = thresholds.shift_over_noise * self._noise.logprob_shift * self._swing_factor
        if not self._may_tighten:
            default = thresholds.own_logprob if self._baseline.is_weight_only else math.inf
            measured = max(measured, default)
        value, source = self._choose("own_logprob", measured)
        return Limit(value, source, value * 2 / 3, slack=self._slack) if value < math.inf else None

    @property
    def decode_gap(self) -> Limit:
        """As loose as the KL budget, until the build is known to have a smaller gap."""
        thresholds, baseline = self._thresholds, self._baseline
        is_calibrated = self._group in baseline.noise and thresholds.source("decode_gap") != "user"
        noise_kl = self._noise.kl * is_calibrated
        value = max(thresholds.kl, thresholds.decode_gap, thresholds.kl_over_noise * noise_kl)
        if is_calibrated:
            value = max(value, thresholds.first_decode_gap)
        if self._group in baseline.decode_gaps:
            if self.own_logprobs is None:
                noise_kl = max(noise_kl, self._kl)
            known = baseline.decode_gaps[self._group] or 0.0
            value = min(value, max(thresholds.decode_gap + noise_kl, 2 * known))
        fixed: dict[float, LimitSource] = {
            thresholds.first_decode_gap: "default",
            thresholds.kl: thresholds.source("kl"),
            thresholds.decode_gap: thresholds.source("decode_gap"),
        }
        source = fixed.get(value, "calibrated" if self._group in baseline.noise else "default")
        return Limit(value, source, value / 2, slack=self._slack)

    @property
    def hidden_rise(self) -> float:
        """The rise in KL that noise would hide, if it is enough to blind the gates. Else 0."""
        thresholds, noise, kl = self._thresholds, self._noise, self.kl
        if self._baseline.is_reference:
            return kl.value * (kl.source == "calibrated" and kl.value > thresholds.blind_kl)
        if thresholds.source("ratio") == "user":
            return 0.0
        # 2.5 standard errors give a one-sided test at 5% a power of four in five.
        ratio = Thresholds.ratio * self._swing_factor * math.exp(2.5 * min(noise.kl_error, 1.0))
        ratio = max(ratio, self.ratio.chance)
        rise = (ratio - 1) * self._kl
        if noise.kl > 2 * thresholds.blind_kl:
            return max(rise, noise.kl)
        return rise * (ratio > thresholds.blind_ratio and self._kl > thresholds.min_rise)

    @property
    def _swing_factor(self) -> float:
        """How much wider the limits are because whole runs differ, and not only their prompts.

        Two or three passes show only a part of that swing, so a small one is scaled up tenfold.
        """
        swing = min(self._noise.kl_swing, 5.0)
        return math.exp(max(min(10 * swing, self._thresholds.swing_cap), 1.5 * swing))

    def _choose(self, key: str, measured: float) -> tuple[float, LimitSource]:
        given = getattr(self._thresholds, key)
        if self._thresholds.source(key) == "user" or measured == given:
            return given, self._thresholds.source(key)
        return measured, "calibrated"
