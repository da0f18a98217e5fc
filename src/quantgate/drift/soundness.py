"""The gates that say whether a build was right to begin with, besides its KL budget.

They are applied when it is recorded or checked. Later runs are held to what was accepted then.

# Soundness

These gates apply in `quantgate check`, and whenever a build is recorded. Later runs keep the KL
budget that was found then. Your own `kl` budget replaces them all.

They compare a build with plain rounding in the build's own number formats for weights, activations
and the KV cache, layer by layer. Two poor choices are not imitated: groups of over 128 weights
below 8 bits, and a few layers with under 4 bits where the rest have more. The ladder rounds each
linear layer of the decoder in groups of 64, and equivalent bits are interpolated in log KL. Each
matrix is rounded as its layer runs, so there is no second copy of the model.

- **`kl_budget`** fails if KL is over 1.5 times that of plain rounding, plus a floor for noise.
- **`block_error`** fails if a block's output has over twice the error that plain rounding gives it.
  It needs a layer trace, and is left out for a rotated checkpoint, whose blocks all differ.
- **`weight_error`** fails if a matrix has over twice the error of plain rounding, and twice that of
  the other matrices of its kind. Scales or a row order that several matrices share, as after
  smoothing, are undone first. It takes the upper-quartile row of the first 128, in
  compressed-tensors and GGUF, apart from fused experts.
- **`degenerate_answers`** fails if the share of looping or empty answers is surely over 10 points
  above the reference's.
- **`trusted_reference`** fails if another engine's bf16 differs from the model on transformers by a
  KL of over 0.01, and of over 3 times that of plain rounding to 8 bits.

A build has [a fixed budget](checkpoints.md#quantizations) instead on an `openai` server, in
llama.cpp's `iq1` and `iq2` types, in a preset other than `images`, without transformers, or with
`ladder = false` on it or on its reference. If the model fails on transformers, as for lack of
memory, the check is `invalid`.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from quantgate.config.grids import WeightError
from quantgate.core.payloads import BlockShift, OddMatrix
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.statistics import Flipped
from quantgate.core.thresholds import Thresholds
from quantgate.drift.ladder import Ladder
from quantgate.drift.limits import other_engine_limits
from quantgate.drift.measure import Measurement
from quantgate.drift.metrics import PromptDrift, is_empty, is_looping
from quantgate.engines.protocol import Completion

# Outputs that are this far from the reference's, relative to its size, are unrelated to it.
_UNRELATED = 1.0
_MUCH_CLOSER, _METHOD_SHARE = 0.8, 0.25
# The relative error of storing a matrix or its scales in bf16.
_LEAST_ERROR = 0.004


def build_gates(found: Measurement, thresholds: Thresholds) -> list[Gate]:
    """A quantized build's gates on its answers, blocks and weights. A user's budget ends all."""
    if thresholds.source("kl") == "user":
        return []
    gates = [_degenerate_answers(found.prompts, thresholds)]
    if blocks := block_errors(found, thresholds):
        largest = Estimate.exact(max(block.excess for block in blocks), len(blocks))
        gates.append(Gate("block_error", largest, Limits.budget(thresholds.block_error, "peer")))
    if matrices := judged_matrices(found.weight_errors):
        largest = Estimate.exact(matrices[0].excess, len(matrices))
        gates.append(Gate("weight_error", largest, Limits.budget(thresholds.weight_error, "peer")))
    return gates


def judged_matrices(errors: Sequence[WeightError]) -> list[OddMatrix]:
    """Each matrix's error beside what is expected of it, from the worst.

    Calibration, smoothing, rotation and fine-tuning change all the matrices of a kind, such as
    every `down_proj`. So a matrix may be as far from the model's as the others of its kind are.
    """
    kinds = defaultdict(list)
    for one in errors:
        kinds[re.sub(r"\d+(?=\.)", "*", one.name)].append(one)
    # Smoothing or reordering is the checkpoint's method only if it shows in much of some kind.
    shares = [_is_closer(kind).mean(0) for kind in kinds.values()]
    methods = np.max(shares, axis=0, initial=0) > _METHOD_SHARE
    found = [matrix for kind in kinds.values() for matrix in _among_its_kind(kind, methods)]
    return sorted(found, key=lambda matrix: -matrix.excess)


def _forms(kind: Sequence[WeightError]) -> NDArray[np.float64]:
    return np.array([[one.as_stored, one.rescaled, one.reordered] for one in kind])


def _is_closer(kind: Sequence[WeightError]) -> NDArray[np.bool_]:
    """For each matrix and form, whether it is much closer to the model's than as it is stored."""
    return _forms(kind) < _MUCH_CLOSER * _forms(kind)[:, :1]


def _among_its_kind(kind: Sequence[WeightError], methods: NDArray[np.bool_]) -> Iterator[OddMatrix]:
    # Scales or an order that only one matrix needs undone are a fault, and no method.
    is_method, forms = methods & (_is_closer(kind).sum(0) > 1), _forms(kind)
    errors = np.where(is_method, forms, forms[:, :1]).min(1)
    for at, one in enumerate(kind if len(kind) > 1 else ()):
        usual = float(np.median(np.delete(errors, at)))
        yield OddMatrix(one.name, float(errors[at]), max(one.plain, usual, _LEAST_ERROR))


def block_errors(found: Measurement, thresholds: Thresholds) -> list[BlockShift]:
    """How far each block is from the reference's, with the peer's distance as its noise.

    There are none for a rotated checkpoint, whose blocks write in another basis.
    """
    blocks = found.traced.shifts(found.peer.trace, thresholds.block_error) if found.peer else []
    is_rotated = blocks and statistics.median(block.distance for block in blocks) > _UNRELATED
    return [] if is_rotated else blocks


def trusted_reference(ladder: Ladder | None, thresholds: Thresholds) -> list[Gate]:
    """The gate on how far another engine's reference is from the model on transformers."""
    if ladder is None or ladder.unrounded is None:
        return []
    limits = other_engine_limits(ladder, thresholds)
    return [Gate("trusted_reference", Estimate.exact(ladder.unrounded), limits)]


def _degenerate_answers(prompts: Sequence[PromptDrift], thresholds: Thresholds) -> Gate:
    """Its figure is the rise in the share of the answers that loop or are empty."""

    def is_degenerate(answer: Completion) -> bool:
        return is_empty(answer) or is_looping(answer.tokens)

    changes = [is_degenerate(p.answer) - is_degenerate(p.reference) for p in prompts]
    flips = Flipped(changes.count(1), changes.count(-1), len(prompts))
    low, rise = flips.lower_bound(thresholds.levels["drift"]), statistics.fmean(changes)
    # Only a clear rise counts. Lesser ones are left to the KL.
    limits = Limits(thresholds.degenerate_share, max_loss=1.0)
    return Gate("degenerate_answers", Estimate(rise, low, rise, len(prompts)), limits)
