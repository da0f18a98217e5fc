"""The prompts that choose the precisions, those that confirm them, and the KL on the latter."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from quantgate.checkpoints.calibration import calibration_samples
from quantgate.config.matrix import Matrix
from quantgate.config.schema import DriftWorkload
from quantgate.config.settings import RunOptions
from quantgate.config.variant import Recipe, Variant
from quantgate.core.results import CheckSpec
from quantgate.data.prompts import sample_prompts
from quantgate.data.stored import compact
from quantgate.data.tokenizer import Tokenizer
from quantgate.diagnose.sensitivity.client import cached_step
from quantgate.diagnose.sensitivity.protocol import ScoredText
from quantgate.engines.protocol import Tokens
from quantgate.errors import InputError
from quantgate.files import cache_root, digest
from quantgate.progress import Progress
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store

# With fewer on either side, a KL says little about other prompts.
_FEWEST, _MOST_FOR_TUNING = 4, 32
_SHIPPED_ANSWER_TOKENS = 64
_WORKLOAD = "held-out"


class Measured(NamedTuple):
    kl: float
    bits: float


@dataclass(frozen=True)
class Split:
    # The drift workload that gates on the held-out prompts.
    table: DriftWorkload
    held_out: list[Tokens]
    # Empty where the recipe's own calibration text is used instead.
    tuning: list[Tokens]


def split_prompts(table: DriftWorkload, tokenizer: Tokenizer, recipe: Recipe) -> Split:
    """The workload's own prompts are held out, and further ones of its file are for tuning."""

    def encoded(table: DriftWorkload, count: int) -> list[Tokens]:
        prompts = sample_prompts(table.prompts, count, table.random_seed).prompts
        return [tokenizer.encode(p.with_defaults(table.chat_template_kwargs)) for p in prompts]

    if not table.prompts:
        shipped = [] if recipe.calibration else calibration_samples(recipe, tokenizer)
        return Split(table, encoded(table, table.prompt_count), shipped[:_MOST_FOR_TUNING])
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
    """A drift check on the held-out prompts, which gives a build's KL just as the gate will."""

    def __init__(
        self, reference: Variant, split: Split, key: object, out: Path, progress: Progress
    ) -> None:
        """Records the reference, unless the cache has it. `key` stands for the model's weights."""
        self._split, self._progress = split, progress
        self._reference = replace(reference, trace=False, ladder=False)
        self._table = structs.replace(split.table, name=_WORKLOAD)
        self._key = [key, repr(reference), split.held_out, split.tuning, split.table.tokens]
        self._store = Store(cache_root() / "sensitivity" / digest(compact(self._key)), out)
        is_recorded = self._store.snapshot(reference, _WORKLOAD).existing
        recorded = None if is_recorded else self._record()
        self._answers = cached_step(
            self._key, list[Tokens], lambda: self._record() if recorded is None else recorded
        )

    def tuning_texts(self, variant: Variant, tokenizer: Tokenizer) -> list[ScoredText]:
        """The texts on which each module's sensitivity is measured."""
        if not self._split.tuning:
            return [
                ScoredText(tokens, 1) for tokens in calibration_samples(variant.recipe, tokenizer)
            ]
        pairs = zip(self._split.tuning, self._answers, strict=True)
        return [ScoredText(prompt + answer, len(prompt)) for prompt, answer in pairs]

    def measure(self, variant: Variant, weights_key: str) -> Measured:
        """The KL and the size of a build."""

        def measure() -> Measured:
            built = replace(variant, reference=self._reference.build, trace=False)
            with self._runner(built, RunOptions(quick=True)) as runner, runner.load(built) as build:
                metrics = runner.observe(CheckSpec.of("drift", built, _WORKLOAD), build).metrics
            return Measured(metrics["kl"] or 0.0, metrics["bits_per_weight"] or 0.0)

        return cached_step([self._key, weights_key, str(variant.args)], Measured, measure)

    def _record(self) -> list[Tokens]:
        """Record the reference, and return its answers to the tuning prompts."""
        reference, split = self._reference, self._split
        with self._runner(reference, RunOptions()) as runner, runner.load(reference) as build:
            check = runner.run(CheckSpec.of("drift", reference, _WORKLOAD), build, update=True)
            [check] = runner.finish(reference, [check])
            if check.update != "stored":
                raise InputError(f"{reference.id} cannot be the reference: {check.reason}")
            if check.metrics["kl"] is None:
                raise InputError(f"{reference.id} gives no logprobs, so no KL can be measured")
            tokens = max(split.table.tokens, 0 if split.table.prompts else _SHIPPED_ANSWER_TOKENS)
            answers = build.engine.generate(split.tuning, max_tokens=tokens) if split.tuning else []
        return [answer.tokens for answer in answers]

    def _runner(self, variant: Variant, options: RunOptions) -> Runner:
        matrix = Matrix.of_drift(variant, self._table)
        return Runner(matrix, self._store, self._progress, options)
