"""How far harmless changes move a build. It is measured on recording, and sets the drift limits.

# Measured noise

Recording measures how far harmless changes move a build, and stores that in its snapshot as
`noise`. The reference's answers are scored again in another order. A quantized build is also loaded
once more, with another batch size and attention kernel, or on vLLM in eager mode.

- `kl` is the KL between the two passes, and `worst_prompt` is the most for one prompt.
- `logprob_shift` is the mean change in a logprob, as a 95% upper bound.
- `kl_error` is the standard error of the log ratio of the two passes' KLs from the reference.
  `kl_swing` is how far that ratio moved beyond two standard errors, as it does for a mixture of
  experts on a GPU.

A change that moves logprobs by under 0.002 per token is not used to set a limit. On a server, and
on other hardware than the snapshot's, noise can only widen the limits. A snapshot with no `noise`
has the default limits until it is recorded again. While recording, a decode gap that the noise does
not explain fails a weight-only build, and gets a note for any other.

The gate `power` refuses to record a build that is so noisy that sound runs would often be
`inconclusive`. It passes if you have set `ratio`, or if this is within L of `kl_regression`:
`(1 + max(swing, exp(z * kl_error) - 1)) * (1 + max(swing, exp(1.64 * kl_error) - 1))`.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Self

from msgspec import Meta, Struct
from scipy.special import stdtrit

from quantgate.core.statistics import Ratio, fewest_units
from quantgate.core.thresholds import SINGLE_TEST_LEVELS
from quantgate.drift.metrics import PromptDrift, Repeat, token_mean
from quantgate.drift.workload import Group

# The entries of an engine's `harmless_changes` that recording makes, in one further load.
# Another data type may not fit in memory, and the number of threads seldom changes a result.
CALIBRATING_CHANGES = ("batch", "kernel")
# A prompt whose logprobs moved by less than the first was not perturbed at all. A change that
# moved the others by less than the second says nothing about the next driver or kernel.
_UNMOVED, _LEAST_SHIFT = 1e-4, 0.002
# A change of kernel that took effect moves at least this share of the prompts.
_NEARLY_ALL = 0.9
# Each bound over the prompts is one-sided, at this level.
ALPHA = SINGLE_TEST_LEVELS["drift"]
_Size = Annotated[float, Meta(ge=0, le=1e9)]


class Noise(Struct, frozen=True, kw_only=True):
    """The largest effect of any harmless change on one group of a workload."""

    # The changes that moved the build. If there are none, it has not been calibrated.
    sources: list[str] = []
    # Whether other kernels were among them. Only that noise justifies limits below the defaults.
    covers_kernels: bool = False
    # The KL between the two passes, and the 95% upper bound of the mean change in a logprob.
    kl: _Size = 0.0
    logprob_shift: _Size = 0.0
    # Of the logarithm of the ratio of their KLs from the reference: the standard error, and the
    # swing, which is how far the whole run moved beyond two standard errors.
    kl_error: _Size = 0.0
    kl_swing: _Size = 0.0
    # The most nats of KL that a single prompt moved by.
    worst_prompt: _Size = 0.0
    # None if the engine gives no logprobs while decoding.
    decode_gap: _Size | None = None

    @classmethod
    def of(cls, prompts: Sequence[PromptDrift]) -> Self:
        """The noise that the repeated passes over these prompts show."""
        names = dict.fromkeys(name for prompt in prompts for name in prompt.repeats)
        found = [*filter(None, (cls._of_change(name, prompts) for name in names))]
        sizes = ("kl", "logprob_shift", "kl_error", "kl_swing", "worst_prompt")
        gap = token_mean(prompt.decode_gaps for prompt in prompts)
        return cls(
            sources=[source for noise in found for source in noise.sources],
            covers_kernels=any(noise.covers_kernels for noise in found),
            decode_gap=None if gap is None else round(gap, 6),
            **{size: round(max([0.0, *(getattr(n, size) for n in found)]), 6) for size in sizes},
        )

    @classmethod
    def _of_change(cls, name: str, prompts: Sequence[PromptDrift]) -> Self | None:
        """The effect of one change. None if it hardly altered the output, and so sets no limit."""
        pairs = [(prompt, prompt.repeats[name]) for prompt in prompts if name in prompt.repeats]
        moved = [repeat for _, repeat in pairs if has_moved(repeat)]
        if len(moved) < fewest_units(ALPHA):
            return None
        shift = Ratio.of([r.shifts.sum() for r in moved], [len(r.shifts) for r in moved])
        if shift.value < _LEAST_SHIFT:
            return None
        kls = Ratio.of(
            [r.reference_kl.sum() for _, r in pairs], [p.forced.kl.sum() for p, _ in pairs]
        )
        error = swing = 0.0
        if kls.numerators.any() and kls.denominators.any():
            error = kls.standard_error / kls.value
            swing = max(abs(math.log(kls.value)) - 2 * error, 0.0)
        totals = [*abs(kls.numerators - kls.denominators), *(r.kl.sum() for r in moved)]
        margin = float(stdtrit(shift.units - 1, 1 - ALPHA)) * shift.standard_error
        return cls(
            sources=[name],
            covers_kernels="kernel" in name and len(moved) >= _NEARLY_ALL * len(prompts),
            kl=token_mean(repeat.kl for repeat in moved) or 0.0,
            logprob_shift=shift.value + margin,
            kl_error=error,
            kl_swing=swing,
            worst_prompt=float(max(totals)),
        )


def noise_by_group(prompts: Sequence[PromptDrift], groups: Sequence[Group]) -> dict[str, Noise]:
    return {group.name: Noise.of(group.select(prompts)) for group in groups}


def has_moved(repeat: Repeat) -> bool:
    return bool(repeat.shifts.sum() > _UNMOVED * len(repeat.shifts))
