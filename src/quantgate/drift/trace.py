"""The layer trace: each attention and MLP block's output on a few tokens, and its gate.

A fault shows in its own block before the rounding of later layers buries it. So the trace catches
faults that the logprobs hide, and says where they are.

# The layer trace

A small fault shows clearly in its own block, and is then buried under the rounding of later ones.
So a drift snapshot holds each block's output along eight random directions, at 96 positions of
eight texts that are cut to 128 tokens. Presets other than `images` take no trace.

To measure each block's noise, recording takes the trace twice more with every operation's result
rounded at random by up to one step of bf16, and for a quantized build once on other kernels. The
noise is up to tripled for a block whose output is nearly the same at every position, since its
errors do not average out. The gate `layer_trace` fails if, in any block, one of these is over 1.5:

- the median relative change of its output / its noise;
- the median change in the output's norm / its noise, weighted by 2 × (1 - similarity of its
  outputs);
- 10 × (the share of positions that jump by over five times the noise - twice that share under
  noise). So a mixture of experts may route some tokens differently, but not many more than before.

A fault at under 15% of the positions, such as in one expert of many, can pass. A note on changed
tensors may then be the only sign.

- On another device than the snapshot's, the limit is 3.
- The gate is waived if KL has clearly improved, if you have raised `own_logprob`, or if the data
  type has changed and the weights are not stored in bf16.
- `layer_trace` under `[budget.QUANT]` sets the limit on any device, and overrides those last two
  waivers.
- A snapshot with no trace is judged by the other gates. A run that cannot take its snapshot's trace
  is `invalid`, unless the build sets `trace = false`.

transformers always gives a trace, and servers and llama.cpp never do. vLLM gives one under
`enforce_eager`. A compiled vLLM needs one more load in eager mode: ask for that with `trace = true`
or `--trace`, both when you record and when you gate. That load judges the weights, the config and
the eager kernels, but not the compiled graph. The trace has not been run on a GPU, with pipeline
parallelism, or beside a compiled vLLM.
"""

import base64
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, Self

import numpy as np
from msgspec import Meta, Struct

from quantgate.core.payloads import BlockShift, decoder_blocks
from quantgate.core.results import Problem
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.core.thresholds import Thresholds
from quantgate.data.image_tokens import images_of
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Floats
from quantgate.engines.protocol import TRACE_DIRECTIONS, Tokens
from quantgate.files import digest
from quantgate.steps import Comparison

_TEXTS, _IMAGE_TEXTS, _POSITIONS = 8, 2, 96
# A longer text keeps its start, which holds the attention sink, and its end.
_TEXT_TOKENS, _START_TOKENS = 128, 16
_DITHER_SEEDS = (1, 2)
# No block is taken to be quieter than the rounding of its own output to bf16.
_LEAST_NOISE = 2**-9
# A position that moves by this many times the noise has jumped, as when its experts change.
_JUMP = 5
# Stands in for a distance that is not finite.
_FARTHEST = 1e6
# Matches the name of a block in a layer, and captures the layer's number.
_IN_LAYER = re.compile(r".*\.(\d+)\.[^.]+$")
_Size = Annotated[float, Meta(ge=0, le=1e38)]
# Stands in for an infinite limit, which JSON cannot hold.
_NO_LIMIT = 1e9
_CONFIG_DTYPE = re.compile(r"config\.(text_config\.)?(torch_)?dtype")


class Sample(NamedTuple):
    """The texts to trace, and the positions to keep in each."""

    texts: list[Tokens]
    places: list[list[int]]

    @classmethod
    def of(cls, texts: Sequence[Tokens]) -> Self:
        """A sample spread over `texts`. A position in a start that they share is taken once."""
        if with_images := [text for text in dict.fromkeys(texts) if images_of(text)]:
            # A tower is slow, and a cut could lose the place of an image.
            chosen = sorted(with_images, key=len)[-_IMAGE_TEXTS:]
            most = _POSITIONS // len(chosen)
            return cls(chosen, [[*range(len(text))][1:][-most:] for text in chosen])
        cut = (t[:_START_TOKENS] + t[_START_TOKENS:][_START_TOKENS - _TEXT_TOKENS :] for t in texts)
        distinct = list(dict.fromkeys(cut))
        chosen = [distinct[at] for at in _spread(len(distinct), _TEXTS)]
        starts = {
            text[: place + 1]: (number, place)
            for number, text in enumerate(chosen)
            for place in range(1, len(text))
        }
        candidates = sorted(starts.values())
        kept = [candidates[at] for at in _spread(len(candidates), _POSITIONS)]
        return cls(chosen, [[p for n, p in kept if n == at] for at in range(len(chosen))])


def _spread(count: int, most: int) -> list[int]:
    wanted = min(count, most)
    return [(2 * at + 1) * count // (2 * wanted) for at in range(wanted)]


class BlockTrace(Struct, frozen=True):
    """One block of a snapshot's trace."""

    # Under harmless changes: the largest distance, and the largest share of positions that jump.
    noise: _Size
    jumps: _Size
    # `values` is in base64, and holds fp16 numbers that are to be multiplied by `scale`.
    scale: _Size
    values: str

    def __post_init__(self) -> None:
        # msgspec reports a ValueError as damage to the file.
        if not self.decoded().size:
            raise ValueError("a block of the trace has no values")

    @classmethod
    def of(cls, values: Floats, repeats: Sequence[Floats]) -> Self:
        moves = [_moves(values, repeat) for repeat in repeats]
        noise = max([_LEAST_NOISE, *(float(np.median(one)) for one in moves)])
        jumps = max([0.0, *(float(np.mean(one > _JUMP * noise)) for one in moves)])
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        scale = float(f"{np.abs(finite).max() / 2**14:.3g}") or 1.0
        packed = base64.b64encode((finite / scale).astype("<f2").tobytes()).decode()
        return cls(round(noise, 6), round(jumps, 4), scale, packed)

    def decoded(self) -> Floats:
        stored = np.frombuffer(base64.b64decode(self.values), "<f2")
        return np.asarray(stored.astype(float).reshape(-1, TRACE_DIRECTIONS) * self.scale)

    def shift(self, name: str, now: Floats, limit: float) -> BlockShift:
        """How far the output `now` is from this one."""
        before = self.decoded()
        # A block that attends to the sink alone gives one output everywhere. Its median is then
        # that of a single rounding error, which may be a few times the typical one.
        sameness = float(np.square((before / _norms(before)[:, None]).mean(0)).sum())
        noise = round(max(self.noise, _LEAST_NOISE) * (1 + 2 * sameness**8), 6)
        moves = _moves(before, now)
        with np.errstate(all="ignore"):
            ratios = np.nan_to_num(np.log(_norms(now) / _norms(before))).clip(-10, 10)
        return BlockShift(
            name=name,
            distance=round(float(np.median(moves)), 6),
            gain=round(math.exp(np.median(ratios)), 4),
            jumps=round(float(np.mean(moves > _JUMP * noise)), 4),
            noise=noise,
            noise_jumps=self.jumps,
            sameness=round(sameness, 3),
            limit=limit,
        )


class Trace(Struct, frozen=True):
    """A layer trace, as a snapshot holds it."""

    # A hash of the `Sample`.
    sample: str
    # By name, in order of execution.
    blocks: dict[str, BlockTrace]


@dataclass(frozen=True)
class Traced:
    """The layer trace that one engine gave, or why it gave none."""

    sample: str = ""
    values: Mapping[str, Floats] = field(default_factory=dict)
    # The same under harmless changes. Measured only while recording.
    repeats: Sequence[Mapping[str, Floats]] = ()
    # The blocks that were found in the model, and gave no output.
    silent: Sequence[str] = ()
    error: str | None = None

    @classmethod
    def of(cls, engine: Engine, sample: Sample, calibrate: bool) -> Self:
        if not engine.info.traces:
            return cls(error="the engine gives none with these arguments")
        passes = []
        for dither in (0, *_DITHER_SEEDS) if calibrate else (0,):
            raw = engine.trace(*sample, dither)
            if isinstance(raw, str):
                engine.unload()  # The error may have ended its workers.
                return cls(error=raw)
            passes.append({name: np.array(rows, float) for name, rows in raw.items() if rows})
            silent = [name for name, rows in raw.items() if not rows]
        if not passes[0]:
            return cls(error="no block of the model gave an output")
        return cls(digest(sample), passes[0], passes[1:], silent)

    def stored(self) -> Trace | None:
        blocks = {
            name: BlockTrace.of(values, [one[name] for one in self.repeats if name in one])
            for name, values in self.values.items()
        }
        return Trace(self.sample, blocks) if blocks else None

    def shifts(
        self, before: Trace | None, limit: float, named_as_before: bool = False
    ) -> list[BlockShift]:
        """How far each block is from `before`, in order of execution."""
        return [
            before.blocks[old].shift(old if named_as_before else name, self.values[name], limit)
            for name, old in self._pairs(before).items()
            if before
        ]

    def lost(self, before: Trace | None) -> list[str]:
        """The blocks of `before` that this trace has nothing to compare with."""
        paired = {*self._pairs(before).values()}
        return [name for name in before.blocks if name not in paired] if before else []

    def _pairs(self, before: Trace | None) -> dict[str, str]:
        """Each block's name in `before`. Another engine's names differ, so places count too."""
        if before is None or before.sample != self.sample:
            return {}
        by_place = dict(zip(_places(before.blocks), before.blocks, strict=True))
        names = {
            name: name if name in before.blocks else by_place.get(place)
            for place, name in zip(_places(self.values), self.values, strict=True)
        }
        return {
            name: old
            for name, old in names.items()
            if old and before.blocks[old].decoded().shape == self.values[name].shape
        }


def _places(names: Mapping[str, object]) -> list[tuple[str, int, int]]:
    """For each block: its layer's number, its turn in that layer, and the layer's count of them."""
    decoder = decoder_blocks([*names])
    layers = [_IN_LAYER.sub(r"\1", name) if name in decoder else name for name in names]
    counts = Counter(layers)
    return [(layer, layers[:at].count(layer), counts[layer]) for at, layer in enumerate(layers)]


def _norms(values: Floats) -> Floats:
    return np.asarray(np.maximum(np.linalg.norm(values, axis=1), 1e-30))


def _moves(before: Floats, now: Floats) -> Floats:
    """The relative change at each position."""
    with np.errstate(all="ignore"):
        moves = np.linalg.norm(now - before, axis=1) / _norms(before)
    return np.asarray(np.minimum(np.nan_to_num(moves, nan=_FARTHEST), _FARTHEST))


@dataclass(frozen=True)
class TracePair:
    """This run's trace and the snapshot's, each with the provenance of its build."""

    traced: Traced
    now: Mapping[str, str]
    stored: Trace | None
    then: Mapping[str, str]
    thresholds: Thresholds

    @property
    def blocks(self) -> list[BlockShift]:
        """How far each block has moved. Noise from other hardware is given twice the room."""
        thresholds, limit = self.thresholds, self.thresholds.layer_trace
        is_other_device = self.then.get("device") != self.now.get("device")
        if is_other_device and thresholds.source("layer_trace") != "user":
            limit *= thresholds.max_loss_factor
        return self.traced.shifts(self.stored, min(limit, _NO_LIMIT))

    @property
    def waiver(self) -> str | None:
        """Why the trace is expected to move, if it is."""
        if self.thresholds.source("layer_trace") == "user":
            return None
        if self.thresholds.own_logprob > Thresholds.own_logprob:
            return "you have raised `own_logprob`"
        # Loaded in another data type, weights that are not stored in bf16 are other weights.
        stored_as = {value for key, value in self.now.items() if _CONFIG_DTYPE.fullmatch(key)}
        is_recast = self.then.get("dtype") != self.now.get("dtype") and "bfloat16" not in stored_as
        return "its data type has changed" if is_recast else None

    def compare(self) -> Comparison:
        """The budget on the block that moved most, in multiples of its noise."""
        if self.stored is None or self.thresholds.layer_trace >= _NO_LIMIT:
            return Comparison([])
        gates, blocks = [], self.blocks
        if blocks and not self.waiver:
            is_users = self.thresholds.source("layer_trace") == "user"
            limits = Limits.budget(blocks[0].limit, "user" if is_users else "calibrated")
            largest = max(block.excess for block in blocks)
            gates.append(Gate("layer_trace", Estimate.exact(largest, len(blocks)), limits))
        cause = self.traced.error
        lost = self.traced.lost(self.stored) if self.traced.values else []
        if lost:
            cause = f"{len(lost)} of its blocks are no longer traced, such as {lost[0]}"
        if not cause:
            return Comparison(gates)
        message = f"the snapshot's layer trace cannot be checked: {cause}"
        return Comparison(gates, Problem("lost_trace", message))
