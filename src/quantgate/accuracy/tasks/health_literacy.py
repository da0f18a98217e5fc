"""Rewriting a medical text for readers of low, intermediate or proficient health literacy."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from quantgate.accuracy.tasks import plain_language
from quantgate.accuracy.tasks.answers import json_values
from quantgate.accuracy.tasks.base import TIME, Generation, Item, Row, Tally, Task
from quantgate.accuracy.tasks.languages import is_mostly
from quantgate.accuracy.tasks.spec import Options, TaskSpec
from quantgate.config.options import option
from quantgate.config.schema import Text
from quantgate.data.prompts import fill, read_template, require_placeholder
from quantgate.data.records import text_of
from quantgate.errors import InputError
from quantgate.files import shipped_root
from quantgate.text import column_key

LEVELS = ("low", "intermediate", "proficient")
LABELS = {column_key(f"{level}_health_literacy"): f"{level}_health_literacy" for level in LEVELS}
_COLUMNS = ("fulltext", "summary", "label", "doc_id", "source_lang")


class HealthLiteracySpec(TaskSpec, frozen=True, kw_only=True):
    templates: Text | None = None

    path_keys = ("templates",)
    options: ClassVar[Options] = {
        "templates": option("a folder with a template for each health-literacy label", "DIR")
    }

    def check(self) -> None:
        self.require_data()
        super().check()


@dataclass
class _Rewrites(Tally):
    _skips: Counter[str] = field(default_factory=Counter)

    def add(self, row: Row) -> None:
        super().add(row)
        if row["outcome"] == "skipped":
            self._skips[str(row["skipped"])] += 1

    def measures(self, row: Row) -> Iterator[tuple[str, object]]:
        yield "valid_json_rate", row["valid_json"]
        yield "coverage", row["coverage"]
        if row["valid_json"]:
            yield "unsupported_number_rate", bool(row["unsupported_numbers"])
        yield f"reading_grade_{str(row['gold_label']).partition('_')[0]}", row["reading_grade"]
        yield from super().measures(row)

    def notes(self) -> list[str]:
        return [
            *super().notes(),
            *(f"Skipped, {why}: {count}." for why, count in self._skips.items()),
            "Coverage counts the words that a rewrite shares with each sentence of the summary. "
            "It is no check of medical truth.",
        ]


class HealthLiteracy(Task):
    kind = "health_literacy"
    spec: HealthLiteracySpec
    spec_type = HealthLiteracySpec
    graded_columns = ("prediction", "gold_label", "summary_text", "input_text", "source_lang")

    def read_items(self) -> Iterator[Item]:
        templates = self._templates()
        for index, record in enumerate(self.records(str(self.spec.data), _COLUMNS, None, "test")):
            if index == 0 and not {"fulltext", "label"} & record.fields.keys():
                raise InputError(f"{record.place}: expected {', '.join(_COLUMNS[:4])}")
            text, summary, given, _, language = (record.optional_text(name) for name in _COLUMNS)
            label = LABELS.get(column_key(given))
            language = language or ("English" if is_mostly(text, "LATIN") else "Unknown")
            fields = {
                "row_index": index,
                "doc_id": record.fields.get("doc_id"),
                "gold_label": label or given,
                "source_lang": language,
                "summary_text": summary,
                "input_text": text,
                "subclaims": plain_language.subclaims(summary),
            }
            id_ = f"health_literacy_{index}"
            if label is None or not text:
                yield Item(id_, None, {**fields, "skipped": "no text" if label else "bad label"})
            else:
                values = {"source_lang": language, "gold_summary": summary, "full_text": text}
                yield Item(id_, self.ask(id_, fill(templates[label], values)), fields)

    def row(self, item: Item, made: Generation) -> Row:
        rewrite = extract_rewrite(made.text, item.fields["gold_label"])
        return {**item.fields, "prediction": made.text, "generated_text": rewrite or ""}

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        rewrite = extract_rewrite(text, text_of(row, "gold_label"))
        summary, source = text_of(row, "summary_text"), text_of(row, "input_text")
        claims = row.get("subclaims")
        claims = (
            [*map(str, claims)] if isinstance(claims, list) else plain_language.subclaims(summary)
        )
        covered = plain_language.coverage(claims, rewrite or "")
        english = str(row.get("source_lang") or "English").lower() in ("english", "en")
        grade = plain_language.reading_grade(rewrite) if rewrite and english else None
        failure = "truncated" if cut_off else "unparsed"
        return {
            "generated_text": rewrite or "",
            "valid_json": rewrite is not None,
            "reading_grade": None if grade is None else round(grade, 2),
            "coverage": None if rewrite is None else covered,
            "unsupported_numbers": plain_language.unsupported_numbers(
                rewrite or "", f"{source}\n{summary}"
            ),
            # With no summary to cover, all that can be scored is the form.
            "score": float(bool(rewrite)) if covered is None else covered,
            "outcome": failure if rewrite is None else "scored" if rewrite else "empty",
        }

    def tally(self) -> Tally:
        return _Rewrites()

    def file_stem(self, name: str | None, model: str) -> str:
        model_and_data = f"{Path(model).name}_{Path(str(self.spec.data)).stem}"
        return name or re.sub(r"[^\w.-]", "_", model_and_data) + f"_{TIME}"

    def _templates(self) -> dict[str, str]:
        folder = Path(self.spec.templates or shipped_root() / "fixtures" / "health_literacy")
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder of templates")
        templates = {}
        for level, label in zip(LEVELS, LABELS.values(), strict=True):
            files = [f for f in folder.iterdir() if level in f.name.lower() and f.name[0] != "."]
            if len(files) != 1:
                raise InputError(
                    f"{folder} needs one file with {level!r} in its name, and has {len(files)}"
                )
            templates[label] = require_placeholder(read_template(files[0]), "full_text", files[0])
        return templates


def extract_rewrite(output: str, label: str) -> str | None:
    """The text under `label` in the last JSON object that has it, or None."""
    accepted = (column_key(label), "label")
    found = [
        text
        for value in json_values(output)
        if isinstance(value, dict)
        for key, text in value.items()
        # "LABEL" itself is the key only if nothing else is there: beside others it names the label.
        if isinstance(text, str) and column_key(key) in accepted[: 2 if len(value) == 1 else 1]
    ]
    return found[-1].strip() if found else None
