"""A model's ladder: the KL of plain rounding at several bit widths, as a scale for its builds."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from quantgate.drift.trace import Trace

RUNGS = (8, 6, 5, 4, 3)
# Below the last rung, the line goes on as theory has it: four times the KL for each bit less.
_GROWTH = math.log(4)
_Nats = Annotated[float, Meta(ge=0)]


class Divergences(Struct, frozen=True, array_like=True):
    """One KL from the reference in both kinds, so that a build is compared with like."""

    best: _Nats
    # From the top tokens alone.
    bound: _Nats

    def of_kind(self, is_whole: bool) -> float:
        return self.best if is_whole else self.bound


class Ladder(Struct, frozen=True, omit_defaults=True):
    """What the unquantized model on transformers shows about a reference."""

    # By the bits of each rung.
    rungs: dict[int, Divergences] = {}
    # The KL of the unrounded model from the reference. None if that is the same engine.
    unrounded: _Nats | None = None
    # The KL of the 8-bit rung from the unrounded model, which is mostly the noise of arithmetic.
    noise: _Nats = 0.0
    # Why there are no rungs.
    error: str | None = None

    def equivalent_bits(self, kl: float, is_whole: bool) -> float | None:
        """The bits at which plain rounding has this KL, up to those of the first rung."""
        if not self.rungs:
            return None
        bits = sorted(self.rungs, reverse=True)
        kls = [max(self.rungs[one].of_kind(is_whole), 1e-12) for one in bits]
        logs, own = np.maximum.accumulate(np.log(kls)), math.log(max(kl, 1e-12))
        below = max(own - logs[-1], 0) / _GROWTH
        return max(float(np.interp(own, logs, bits) - below), 0.0)


class PlainPeer(Struct, frozen=True):
    """How far the model drifts when it is rounded plainly to a build's number formats."""

    kl: Divergences
    # The unrounded model's blocks, with the peer's distance from each as its noise.
    trace: Trace | None = None
