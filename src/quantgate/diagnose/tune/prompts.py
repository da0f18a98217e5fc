"""The prompts that choose the precisions, those that confirm them, and the KL on the latter."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from quantgate.checkpoints.build import calibration_samples
from quantgate.config.schema import DriftWorkload
from quantgate.config.variant import Variant
from quantgate.data.prompts import sample_prompts
from quantgate.data.tokenizer import Tokenizer
from quantgate.diagnose.sensitivity.client import remember
from quantgate.diagnose.sensitivity.protocol import Text
from quantgate.drift.metrics import divergence, token_mean
from quantgate.drift.workload import greedy
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import PackedPositions, Position, Tokens
from quantgate.errors import InputError
from quantgate.progress import Progress

# With fewer on either side, a KL says little about other prompts.
_FEWEST, _MOST_FOR_TUNING = 4, 32


class Measured(NamedTuple):
    kl: float
    bits: float


@dataclass(frozen=True)
class Split:
    # The drift workload that gates on the held-out prompts.
    table: DriftWorkload
    held_out: list[Tokens]
    # Empty if the user gave no prompts. The calibration text is used then.
    tuning: list[Tokens]


def split_prompts(table: DriftWorkload, tokenizer: Tokenizer) -> Split:
    """The workload's own prompts are held out, and further ones of its file are for tuning."""

    def encoded(table: DriftWorkload, count: int) -> list[Tokens]:
        prompts = sample_prompts(table.prompts, count, table.random_seed).prompts
        return [tokenizer.encode(p.with_defaults(table.chat_template_kwargs)) for p in prompts]

    if not table.prompts:
        return Split(table, encoded(table, table.prompt_count), [])
    everything = encoded(table, table.prompt_count + _MOST_FOR_TUNING)
    if len(everything) < table.prompt_count + min(table.prompt_count, _MOST_FOR_TUNING):
        half = max(len(everything) // 2, 1)
        table = structs.replace(table, max_prompts=half, subset="random")
    held_out = encoded(table, table.prompt_count)
    tuning = [*dict.fromkeys(prompt for prompt in everything if prompt not in held_out)]
    if min(len(tuning), len(held_out)) < _FEWEST:
        raise InputError(
            f"tuning takes {_FEWEST} prompts to choose on and {_FEWEST} others to confirm on, and "
            f"{table.prompts} gives {len(tuning)} and {len(held_out)}"
        )
    return Split(table, held_out, tuning[:_MOST_FOR_TUNING])


class HeldOut:
    """The reference's answers, and a build's KL from them as the drift gate measures it."""

    def __init__(
        self, reference: Variant, split: Split, key: object, logs: Path, progress: Progress
    ) -> None:
        """`key` stands for the model's weights."""
        self._split, self._logs, self._progress = split, logs, progress
        self._key = [key, repr(reference), split.held_out, split.tuning, split.table.tokens]

        def answer() -> list[list[Position]]:
            with Engine(reference, logs, progress) as engine:
                prompts, sampling = [*split.held_out, *split.tuning], greedy(split.table.tokens)
                _, found = engine.generate_with_logprobs(prompts, sampling)
            if not found:
                raise InputError(f"{reference.id} gives no logprobs, so no KL can be measured")
            return [[*logprobs.positions()] for logprobs in found]

        self._answers = remember(self._key, list[list[Position]], answer)

    def tuning_texts(self, variant: Variant, tokenizer: Tokenizer) -> list[Text]:
        if not self._split.tuning:
            return [Text(tokens, 1) for tokens in calibration_samples(variant.recipe, tokenizer)]
        pairs = zip(self._split.tuning, self._answers[len(self._split.held_out) :], strict=True)
        return [Text(prompt + _tokens(answer), len(prompt)) for prompt, answer in pairs]

    def measure(self, variant: Variant, weights_key: str) -> Measured:
        def measure() -> Measured:
            pairs = [
                pair for pair in zip(self._split.held_out, self._answers, strict=False) if pair[1]
            ]
            with Engine(variant, self._logs, self._progress) as engine:
                found = engine.score_tokens([p for p, _ in pairs], [_tokens(a) for _, a in pairs])
                bits = engine.info.bits_per_weight or 0.0
            expected = (Logprobs.unpack(PackedPositions.of(answer)) for _, answer in pairs)
            return Measured(token_mean(d.kl for d in map(divergence, expected, found)) or 0.0, bits)

        return remember([self._key, weights_key, str(variant.args)], Measured, measure)


def _tokens(answer: Sequence[Position]) -> Tokens:
    return tuple(position.token for position in answer)
