"""The user's own task: a file, a prompt template and a scorer.

# Your own task

A task whose `name` is not built in needs `data`, a `scorer` and a `template`. The template names
the data's columns, as in `{question}`. Images are refused.
"""

import inspect
import json
import pkgutil
import runpy
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from msgspec import structs

from quantgate.accuracy.tasks.answers import Found, json_values, outcome_of, same_json
from quantgate.accuracy.tasks.base import EXTRACTING_VERSION, Item
from quantgate.accuracy.tasks.choices import judge_choice
from quantgate.accuracy.tasks.numeric import judge_number
from quantgate.accuracy.tasks.reasoning import QuestionTask
from quantgate.accuracy.tasks.spec import TemplateSpec
from quantgate.accuracy.tasks.translation import sentence_chrf
from quantgate.config.parse import resolve_path
from quantgate.config.schema import Text
from quantgate.data.images import listed_images
from quantgate.data.layouts import Row, parsed_cell
from quantgate.data.prompts import fill, placeholders
from quantgate.data.records import text_of
from quantgate.errors import InputError, located, nearest
from quantgate.files import digest

_SCORERS = ("exact", "numeric", "choice", "chrf", "json")


class OwnSpec(TemplateSpec, frozen=True, kw_only=True):
    #: `exact` (which ignores case, spacing and a final full stop), `numeric`, `choice`, `chrf`,
    #: `json`, or `FILE.py:NAME`. Your function takes `(output, gold)`, and returns a boolean or a
    #: number from 0 to 1.
    scorer: Text | None = None
    #: The column of the gold answers. Unset, `answer`.
    answer_column: Text | None = None
    #: The column that names the rows.
    id_column: Text | None = None

    def check(self) -> None:
        if self.scorer and self.scorer.lower() not in _SCORERS and ":" not in self.scorer:
            raise InputError(
                f"unknown scorer {self.scorer!r}. {nearest(self.scorer, _SCORERS)} "
                "A function of your own is FILE.py:NAME or MODULE:NAME."
            )
        super().check()

    def resolve_paths(self, base: Path) -> Self:
        spec = super().resolve_paths(base)
        file, _, function = (self.scorer or "").rpartition(":")
        if file.endswith(".py"):
            return structs.replace(spec, scorer=f"{resolve_path(file, base)}:{function}")
        return spec


class OwnTask(QuestionTask):
    kind = "own"
    spec: OwnSpec
    spec_type = OwnSpec
    default_max_tokens = 256

    def read_items(self) -> Iterator[Item]:
        spec = self.spec
        template = spec.template_text() or ""
        names = placeholders(template)
        answer = spec.answer_column or "answer"
        columns = [*names, answer, spec.id_column] if spec.id_column else [*names, answer]
        # A function may grade with no gold answer.
        needed = names if self._is_function and not spec.answer_column else [*names, answer]
        for index, record in enumerate(self.records(str(spec.data), columns)):
            place, row = record
            if missing := [name for name in needed if name not in row]:
                raise InputError(f"{place}: no column {missing[0]!r}. {nearest(missing[0], row)}")
            if listed_images({name: row[name] for name in row if name not in needed}):
                raise InputError(f"{place}: it has an image, and this task sends text alone")
            if not names:
                raise InputError(
                    f"task {spec.name!r}: its template names no column, as in {{question}}"
                )
            if not any(_as_text(row[name]).strip() for name in names):
                raise InputError(f"{place}: {names[0]!r} is empty, so there is nothing to ask")
            question = fill(template, {name: _as_text(row[name]) for name in names})
            id_ = record.required_text(spec.id_column) if spec.id_column else f"{spec.name}_{index}"
            fields = {"question": question, "gold_answer": _as_text(row.get(answer))}
            if not self._is_function:
                with located(place):
                    self.judge("", fields, cut_off=False)  # Checks the gold answer.
            yield Item(id_, self.ask(id_, question), fields)

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        gold = _as_text(row["gold_answer"]) if "gold_answer" in row else text_of(row, "gold_answer")
        if not self._is_function and not gold.strip():
            raise InputError("the gold answer is empty")
        reply = text.strip()
        match str(self.spec.scorer).lower():
            case "numeric":
                return judge_number(text, gold, cut_off)
            case "choice":
                return judge_choice(text, gold, cut_off, "ABCDEFGHIJ")
            case "exact":
                right = _normalized(reply) == _normalized(gold)
                return outcome_of(Found(reply, right) if reply else None, right, cut_off)
            case "json":
                return _judge_json(text, gold, cut_off)
            case "chrf":
                return _scored(reply, sentence_chrf(reply, gold), cut_off)
        return self._judge_by_function(reply, gold, cut_off)

    @property
    def grader_version(self) -> int:  # type: ignore[override]
        extracts = str(self.spec.scorer).lower() in ("numeric", "choice")
        return EXTRACTING_VERSION if extracts else super().grader_version

    @property
    def scorer_identity(self) -> str:
        if not self._is_function:
            return f"{str(self.spec.scorer).lower()} {self.grader_version}"
        code = ""
        with suppress(OSError, TypeError):
            code = inspect.getsource(self._function)
        return f"{str(self.spec.scorer).rpartition(':')[2]} {digest(code)} {self.grader_version}"

    @property
    def numeric_columns(self) -> Collection[str]:
        is_numeric = str(self.spec.scorer).lower() == "numeric"
        return (self.spec.answer_column or "answer", "gold_answer") if is_numeric else ()

    @property
    def _is_function(self) -> bool:
        return ":" in str(self.spec.scorer)

    @cached_property
    def _function(self) -> Callable[[str, str], object]:
        place, _, name = str(self.spec.scorer).rpartition(":")
        try:
            if place.endswith(".py"):
                function: Callable[[str, str], object] = runpy.run_path(place)[name]
            else:
                function = pkgutil.resolve_name(str(self.spec.scorer))
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"cannot load the scorer {self.spec.scorer}: {error!r}") from None
        return function

    def _judge_by_function(self, reply: str, gold: str, cut_off: bool) -> Row:
        function = self._function
        if not reply:
            return outcome_of(None, False, cut_off) | {"score": 0.0}
        try:
            value: Any = function(reply, gold)
        except Exception as error:
            raise InputError(f"the scorer {self.spec.scorer} raised {error!r}") from None
        value = value.item() if hasattr(value, "item") else value  # NumPy's scalars.
        if isinstance(value, bool):
            return outcome_of(Found(reply, value), value, cut_off) | {"score": float(value)}
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise InputError(
                f"the scorer must return True, False or a number from 0 to 1, not {value!r}"
            )
        return _scored(reply, float(value), cut_off)


def _scored(reply: str, score: float, cut_off: bool) -> Row:
    return {"extracted": reply, "score": score, "outcome": "truncated" if cut_off else "scored"}


def _judge_json(text: str, gold: str, cut_off: bool) -> Row:
    expected = parsed_cell(gold)
    if not isinstance(expected, dict | list):
        raise InputError(f"the gold answer {gold[:60]!r} is not a JSON object or array")
    values = [value for value in json_values(text) if type(value) is type(expected)]
    found = Found(_as_text(values[-1]), True) if values else None
    return outcome_of(found, bool(values) and same_json(values[-1], expected), cut_off)


def _as_text(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def _normalized(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).rstrip(".")
