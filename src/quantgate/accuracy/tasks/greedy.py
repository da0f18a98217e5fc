"""Greedy outputs for named prompts. They have no score: `compare` sets two files side by side."""

from collections.abc import Iterator

from quantgate.accuracy.tasks.base import Generation, Item, Row, Task
from quantgate.data.prompts import read_prompts
from quantgate.errors import InputError


class Greedy(Task):
    default_max_tokens = 128
    graded_columns = ("text",)

    def read_items(self) -> Iterator[Item]:
        spec = self.spec
        if spec.temperature or spec.runs > 1 or spec.system or not spec.chat:
            raise InputError("greedy is one run of the prompts as they are, at temperature 0")
        return (Item(prompt.id, prompt, {}) for prompt in read_prompts(spec.data))

    def row(self, item: Item, made: Generation) -> Row:
        return {"text": made.text, "token_ids": made.token_ids}

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        return {"outcome": "truncated" if cut_off else "complete"}
