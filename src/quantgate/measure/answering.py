"""Running a task's items on an engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Tokens
from quantgate.matrix.sampling import Sampling
from quantgate.tasks.base import Generation, Item, Row, Task


class Answerer:
    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task
        # Empty for an item that is skipped.
        self.prompts: dict[str, Tokens] = {
            item.id: engine.tokenizer.encode(item.prompt) if item.prompt else ()
            for item in task.items
        }

    def batches(
        self, sampling: Sampling, items: Sequence[Item], start: int = 0
    ) -> Iterator[list[Row]]:
        """Output rows in the order of the items, a batch at a time, from item `start` on."""
        size = self.engine.info.batch_size
        for at in range(start, len(items), size):
            done = round(20 * at / len(items))
            bar = f"{self.task.spec.name} [{'#' * done:-<20}] {at}/{len(items)}"
            yield self._answer(items[at : at + size], sampling, bar)

    def errors(self, sampling: Sampling, items: Sequence[Item]) -> dict[str, str]:
        """The items that are too long to ask."""
        asked = (item.id for item in items if item.prompt)
        found = {id_: self.engine.overflow(self.prompts[id_], sampling.max_tokens) for id_ in asked}
        return {id_: f"the prompt {problem}" for id_, problem in found.items() if problem}

    def _answer(self, items: Sequence[Item], sampling: Sampling, status: str) -> list[Row]:
        errors = self.errors(sampling, items)
        asked = [item for item in items if item.prompt and item.id not in errors]
        prompts = [self.prompts[item.id] for item in asked]
        answers, seconds = self.engine.generate_timed(prompts, sampling, f"answering {status}")
        answered = dict(zip((item.id for item in asked), answers, strict=True))
        variant = self.engine.variant
        blank = Generation(model=variant.model, quantization=self._label(), sampling=sampling)
        rows = []
        for item in items:
            made = replace(blank, prompt_tokens=len(self.prompts[item.id]))
            ending: Row = {"finish_reason": None}
            if item.id in errors:
                ending = {"finish_reason": "error", "error": errors[item.id]}
            elif answer := answered.get(item.id):
                ending = {"finish_reason": answer.finish_reason}
                made = replace(
                    made,
                    text=answer.text,
                    token_ids=list(answer.tokens) if answer.token_count is None else None,
                    n_tokens=answer.n_tokens,
                    batch_seconds=seconds,
                    seconds=seconds / len(asked),
                )
            rows.append(
                {
                    "problem_id": item.id,
                    **self.task.row(item, made),
                    "n_tokens": made.n_tokens,
                    **ending,
                }
            )
        return rows

    def _label(self) -> str:
        """`awq_w4` for the methods that come in several widths."""
        variant = self.engine.variant
        if not variant.scheme.calibrated:
            return variant.quantization
        found = self.engine.info.quantization or f"w{variant.recipe.bits}"
        return f"{variant.quantization}_{found.partition('a')[0]}"
