"""Turns a task's items into output rows, on an engine. The gate and `generate` both use it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from quantgate.accuracy.tasks.base import MARKS, Generation, Item, Task
from quantgate.config.sampling import Sampling
from quantgate.data.layouts import Row
from quantgate.data.thinking import Marks
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Completion, Tokens


class Answerer:
    """Generates the answers of a task that has one prompt for each item."""

    def __init__(self, engine: Engine, task: Task) -> None:
        self.engine, self.task = engine, task

    @cached_property
    def _prompts(self) -> dict[str, Tokens]:
        """The token ids of each item's prompt, by the item's id. A skipped item has none."""
        encode = self.engine.as_sent
        return {item.id: encode(item.prompt) if item.prompt else () for item in self.task.items}

    @property
    def requests(self) -> Mapping[str, object]:
        """What the model is asked, by item, as plain data that can be hashed."""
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
        found = {}
        for id_ in (item.id for item in items if item.prompt):
            if problem := self.engine.overflow(self._prompts[id_], sampling.max_tokens):
                found[id_] = f"the prompt {problem}"
        return found

    def _answer(self, items: Sequence[Item], sampling: Sampling, status: str) -> list[Row]:
        errors = self.errors(sampling, items)
        asked = [item for item in items if item.prompt and item.id not in errors]
        prompts = [self._prompts[item.id] for item in asked]
        answers, seconds = self.engine.generate_timed(prompts, sampling, status)
        answered = dict(zip((item.id for item in asked), answers, strict=True))
        blank = self._blank_generation(sampling)
        rows = []
        for item in items:
            made = replace(blank, prompt_tokens=len(self._prompts[item.id]))
            ending: Row = {"finish_reason": None}
            if item.id in errors:
                ending = {"finish_reason": "error", "error": errors[item.id]}
            elif answer := answered.get(item.id):
                text, marks = self._marked_text(self._prompts[item.id], answer, sampling)
                ending = {"finish_reason": answer.finish_reason}
                if marks:
                    ending[MARKS] = [marks.start, marks.reply]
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
            text = before_stop(text, sampling.stop)
        return text, marks

    def _blank_generation(self, sampling: Sampling) -> Generation:
        variant, tokenizer = self.engine.variant, self.engine.tokenizer
        label = variant.quantization
        if variant.scheme.takes_bits:  # Calibrated methods get their bit width, as in `awq_w4`.
            scheme = self.engine.info.quantization or f"w{variant.recipe.bits}"
            label += f"_{scheme.partition('a')[0]}"
        return Generation(
            model=variant.model, quantization=label, sampling=sampling, tokenizer=tokenizer
        )


def before_stop(text: str, stops: Sequence[str]) -> str:
    """`text` up to the first stop string in it."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
