"""Turns a task's items into output rows, on an engine. The gate and `generate` both use it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from quantgate.accuracy.tasks.base import MARKS, Generation, Item, Row, Task
from quantgate.config.sampling import Sampling
from quantgate.data.thinking import Marks
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Completion, Tokens


class Answerer:
    """For a task that asks one prompt for each item."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task

    @cached_property
    def _prompts(self) -> dict[str, Tokens]:
        """Empty for an item that is skipped."""
        encode = self.engine.tokenizer.encode
        return {item.id: encode(item.prompt) if item.prompt else () for item in self.task.items}

    @property
    def requests(self) -> Mapping[str, object]:
        """By item, plain data that changes if the model is asked anything else."""
        return self._prompts

    def require_engine(self) -> None:
        """Raise `Unsupported` if the engine cannot serve the task."""

    def notes(self) -> list[str]:
        return []

    def batches(
        self, sampling: Sampling, items: Sequence[Item], start: int = 0
    ) -> Iterator[list[Row]]:
        """Output rows in the order of the items, a batch at a time, from item `start` on."""
        size = self.engine.info.batch_size
        for at in range(start, len(items), size):
            done = round(20 * at / len(items))
            bar = f"{self.task.spec.name} [{'#' * done:-<20}] {at}/{len(items)}"
            yield self._answer(items[at : at + size], sampling, f"answering {bar}")

    def errors(self, sampling: Sampling, items: Sequence[Item]) -> dict[str, str]:
        """An error message for each item whose prompt does not fit in the context."""
        asked = (item.id for item in items if item.prompt)
        found = {
            id_: self.engine.overflow(self._prompts[id_], sampling.max_tokens) for id_ in asked
        }
        return {id_: f"the prompt {problem}" for id_, problem in found.items() if problem}

    def _answer(self, items: Sequence[Item], sampling: Sampling, status: str) -> list[Row]:
        errors, tokenizer = self.errors(sampling, items), self.engine.tokenizer
        asked = [item for item in items if item.prompt and item.id not in errors]
        prompts = [self._prompts[item.id] for item in asked]
        answers, seconds = self.engine.generate_timed(prompts, sampling, status)
        answered = dict(zip((item.id for item in asked), answers, strict=True))
        model, label = self.engine.variant.model, self._label()
        blank = Generation(model=model, quantization=label, sampling=sampling, tokenizer=tokenizer)
        rows = []
        for item in items:
            made = replace(blank, prompt_tokens=len(self._prompts[item.id]))
            ending: Row = {"finish_reason": None}
            if item.id in errors:
                ending = {"finish_reason": "error", "error": errors[item.id]}
            elif answer := answered.get(item.id):
                text, marks = self._marked_text(self._prompts[item.id], answer, sampling)
                ending = {"finish_reason": answer.finish_reason}
                ending |= {MARKS: [marks.start, marks.reply]} if marks else {}
                made = replace(
                    made,
                    text=text,
                    marks=marks,
                    token_ids=list(answer.tokens) if answer.token_count is None else None,
                    n_tokens=answer.n_tokens,
                    batch_seconds=seconds,
                    seconds=seconds / len(asked),
                )
            columns = self.task.row(item, made)
            rows.append({"problem_id": item.id, **columns, "n_tokens": made.n_tokens, **ending})
        return rows

    def _marked_text(
        self, prompt: Tokens, answer: Completion, sampling: Sampling
    ) -> tuple[str, Marks | None]:
        """The answer's text with its reasoning marks, and those marks if the model has any."""
        tokenizer, text = self.engine.tokenizer, answer.text
        marks = tokenizer.marks_after(prompt) if self.task.keeps_marks else None
        if marks and answer.token_count is None:
            text = tokenizer.decode_with_marks(
                [t for t in answer.tokens if t not in tokenizer.end_ids]
            )
            text = text[: min((text.index(s) for s in sampling.stop if s in text), default=None)]
        return text, marks

    def _label(self) -> str:
        """The `quantization` column. Calibrated methods get their bit width, as in `awq_w4`."""
        variant = self.engine.variant
        if not variant.scheme.takes_bits:
            return variant.quantization
        found = self.engine.info.quantization or f"w{variant.recipe.bits}"
        return f"{variant.quantization}_{found.partition('a')[0]}"
