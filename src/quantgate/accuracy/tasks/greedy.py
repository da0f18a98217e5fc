"""Greedy outputs for named prompts. They have no score: `compare` diffs two such files."""

import json
from collections.abc import Iterable, Iterator

from quantgate.accuracy.tasks.base import Export, Generation, Item, Task
from quantgate.data.layouts import Row
from quantgate.data.prompts import read_prompts
from quantgate.errors import InputError


def _as_json_object(rows: Iterable[Row], raw_cells: bool) -> str:
    """One line for each prompt, so that two files diff well."""
    lines = []
    for row in rows:
        entry = {key: row[key] for key in ("text", "token_ids", "error") if key in row}
        lines.append(" " + json.dumps({row["problem_id"]: entry}, ensure_ascii=False)[1:-1])
    return "{\n" + ",\n".join(lines) + "\n}\n"


class Greedy(Task):
    kind = "greedy"
    export = Export(".json", _as_json_object)
    default_max_tokens = 128
    graded_columns = ("text",)
    keeps_marks = False

    def check_gateable(self) -> None:
        raise InputError("greedy has no score: use it with `quantgate generate` and `compare`")

    def read_items(self) -> Iterator[Item]:
        spec = self.spec
        if spec.temperature or spec.runs > 1 or spec.system or not spec.chat:
            raise InputError("greedy is one run of the prompts as they are, at temperature 0")
        return (Item(prompt.id, prompt, {}) for prompt in read_prompts(spec.data))

    def row(self, item: Item, made: Generation) -> Row:
        return {"text": made.text, "token_ids": made.token_ids}

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        return {"outcome": "truncated" if cut_off else "complete"}
