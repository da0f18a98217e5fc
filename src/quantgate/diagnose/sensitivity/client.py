"""Has a child process measure sensitivities, a batch at a time. A killed run resumes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from quantgate.checkpoints.cache import cached_value, source_digest
from quantgate.config.variant import Variant
from quantgate.data.image_tokens import images_of
from quantgate.data.stored import compact
from quantgate.diagnose.sensitivity.protocol import Effect, Form, Layout, ScoredText, Source
from quantgate.engines.protocol import fill_batches
from quantgate.errors import EngineError, InputError
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress

T = TypeVar("T")
# Raise this when a change alters what is measured.
_VERSION = 2
_ESTIMATOR = "quantgate.diagnose.sensitivity.estimator:Estimator"
# glibc would keep freed activations in its heap, between the tensors that stay: 2 GB for 135M.
_RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
# With padding. Memory grows with a batch, and the error of the estimates falls with the total.
_BATCH_TOKENS, _ENOUGH_TOKENS = 2048, 8192


def cached_step(key: object, kind: type[T], work_out: Callable[[], T]) -> T:
    """Compute a step's result, or read it from the disk cache if the step has finished before."""
    return cached_value("sensitivity", [_VERSION, compact(key)], kind, work_out)


def child_process(variant: Variant, log: Path, progress: Progress) -> Remote:
    """Start a child process under an interpreter that has torch and transformers."""
    python = variant.recipe.python or (variant.python if variant.engine == "transformers" else None)
    env = {**_RETURN_FREED_MEMORY, **variant.env}
    return Remote(variant.id, log, progress, python, env, "transformers")


class Sensitivities:
    """Estimates the KL that quantizing each weight adds. The model loads only on a cache miss."""

    def __init__(self, variant: Variant, folder: Path, log: Path, progress: Progress) -> None:
        if variant.adapter:
            raise InputError("each weight's share is estimated with no adapter: merge that first")
        self._variant, self._folder, self._log, self._progress = variant, folder, log, progress
        self.key = [source_digest(folder, progress), variant.recipe.ignore]
        self._remote: Remote | None = None

    @cached_property
    def layout(self) -> Layout:
        return cached_step([self.key], Layout, lambda: self._call("loading", "layout"))

    def measure(
        self, texts: Sequence[ScoredText], sources: Callable[[], Sequence[Source]], key: object
    ) -> list[Effect]:
        """The KL per scored token of each weight in each form. `key` identifies the sources."""
        if any(images_of(text.tokens) for text in texts):
            raise InputError("each weight's share is estimated on text, and a prompt has an image")
        batches, totals = [*_batches(texts)], defaultdict[tuple[str, Form], float](float)
        tokens = sum(len(text.tokens) - text.start for batch in batches for text in batch)
        for number, batch in enumerate(batches, 1):

            def measure(batch: list[ScoredText] = batch, number: int = number) -> list[Effect]:
                doing = f"measuring sensitivities, batch {number} of {len(batches)}"
                found: list[Effect] = self._call(doing, "measure", batch, number, sources())
                if odd := [effect.weight for effect in found if not math.isfinite(effect.kl)]:
                    raise EngineError(f"the model's gradient at {odd[0]} is not finite")
                return found

            for effect in cached_step([self.key, key, batch, number], list[Effect], measure):
                totals[effect.weight, effect.form] += effect.kl / tokens
        return [Effect(name, form, kl) for (name, form), kl in totals.items()]

    def close(self) -> None:
        if self._remote:
            self._remote.close()
        self._remote = None

    def _call(self, doing: str, method: str, *arguments: object) -> Any:
        variant = self._variant
        if not self._remote:
            self._remote = child_process(variant, self._log, self._progress)
            wait = Wait("loading the model", variant.load_timeout, "load_timeout")
            self._remote.call("build", _ESTIMATOR, variant, str(self._folder), wait=wait)
        wait = Wait(doing, variant.load_timeout, "load_timeout")
        return self._remote.call(method, *arguments, wait=wait).value


def sample(texts: Sequence[ScoredText]) -> dict[int, ScoredText]:
    """Choose enough texts for the estimate, each truncated to fit a batch, keyed by index."""
    chosen, total = {}, 0
    for at, text in enumerate(texts):
        if 0 < text.start < len(text.tokens) and total < _ENOUGH_TOKENS:
            chosen[at] = _cut(text)
            total += len(chosen[at].tokens)
    return chosen


def _cut(text: ScoredText) -> ScoredText:
    """A long prompt loses its middle, and a long answer its end."""
    scored = text.tokens[text.start :][: _BATCH_TOKENS - min(text.start, _BATCH_TOKENS // 2)]
    prompt, room = text.tokens[: text.start], _BATCH_TOKENS - len(scored)
    if len(prompt) > room:
        prompt = prompt[: room // 4] + prompt[room // 4 - room :]
    return ScoredText(prompt + scored, len(prompt))


def _batches(texts: Sequence[ScoredText]) -> Iterator[list[ScoredText]]:
    """Texts of like length go together."""
    ordered = sorted(sample(texts).values(), key=lambda text: len(text.tokens))
    return fill_batches(ordered, lambda batch: len(batch) * len(batch[-1].tokens) <= _BATCH_TOKENS)
