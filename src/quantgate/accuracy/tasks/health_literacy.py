"""Rewriting a medical text for readers of low, intermediate or proficient health literacy.

# Health-literacy rewriting

`health_literacy` rewrites a medical text for a level of reader. **None of its metrics checks
medical accuracy:** a rewrite that reverses a finding can have full coverage.

Each row has `doc_id`, `fulltext`, `summary`, and a `label`: `low_`, `intermediate_` or
`proficient_health_literacy`. Rows with a bad label or no text are kept, marked and counted.

- Coverage, which is gated: the share of the summary's sentences with at least half of their content
  words in the rewrite.
- Valid JSON rate: the answer holds `{"LABEL": "text"}` for the row's label, fenced or not.
- Reading grade, by label: Flesch-Kincaid for English, with syllables estimated from spelling. A
  line break ends a sentence.
- Unsupported numbers: those in the rewrite that are in neither the text nor the summary.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from statistics import fmean
from typing import ClassVar

from quantgate.accuracy.tasks.answers import json_values
from quantgate.accuracy.tasks.base import TIME, Generation, Item, Tally, Task
from quantgate.accuracy.tasks.languages import is_mostly
from quantgate.accuracy.tasks.numeric import numbers_in, values_of
from quantgate.accuracy.tasks.spec import Options, TaskSpec
from quantgate.config.options import option
from quantgate.config.schema import Text
from quantgate.data.layouts import Row
from quantgate.data.prompts import fill, read_template, require_placeholder
from quantgate.data.records import text_of
from quantgate.data.thinking import reply_of
from quantgate.errors import InputError
from quantgate.files import shipped_root
from quantgate.text import column_key

LEVELS = ("low", "intermediate", "proficient")
LABELS = {column_key(f"{level}_health_literacy"): f"{level}_health_literacy" for level in LEVELS}
_COLUMNS = ("fulltext", "summary", "label", "doc_id", "source_lang")
SUBCLAIM_CHARACTERS = 15
_COVERED_SHARE = 0.5
_STEM_LETTERS = 6
_SENTENCE_END = re.compile(r"(?:(?<=[.!?।])|(?<=[.!?][\"')\]”]))\s+(?![a-z])")
_ABBREVIATION = re.compile(r"\b(?:Dr|Mrs?|Ms|Prof|St|vs|No|Fig|approx|al|e\.g|i\.e)\.$")
_BULLET = re.compile(r"^[ \t]*(?:[-*•#]+|\d{1,2}[.)])[ \t]+", re.MULTILINE)
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\s\d!-/:-@\[-`{-~“”‘’–—…।]+(?:['’][a-z]+)?")
_SILENT_ENDING = re.compile(
    r"(?:[^aeiouyl]e|[aeiouy]le|[^aeiouytd]ed|[^aeiouyscgxzhl]es|[^aeiouy]e(?:ly|ful|ments?))$"
)
_FUNCTION_WORDS = frozenset(
    """a about after all also an and any are as at be been being between both but by can could
    did do does during each for from had has have he her his how however i if in into is it its
    may might more most of on only or other our she should so some such than that the their them
    then there these they this those to too us very was we were what when where whether which
    while who will with would you your""".split()  # noqa: SIM905
)
_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen
    fourteen fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SPELLED = re.compile(
    rf"\b(?:({'|'.join(_TENS)})[- ]?)?({'|'.join(_SMALL_NUMBERS)})?\b", re.IGNORECASE
)


class HealthLiteracySpec(TaskSpec, frozen=True, kw_only=True):
    #: A folder with one prompt file for each level, in place of the shipped ones. They may use
    #: `{source_lang}`, `{gold_summary}` and `{full_text}`. Other braces are literal.
    templates: Text | None = None

    needs_data = True
    path_keys = ("templates",)
    options: ClassVar[Options] = {
        "templates": option("a folder with a template for each health-literacy label", "DIR")
    }


@dataclass
class _RewriteTally(Tally):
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
    tally_type = _RewriteTally
    graded_columns = ("prediction", "gold_label", "summary_text", "input_text", "source_lang")

    def read_items(self) -> Iterator[Item]:
        templates = self._templates()
        for index, record in enumerate(self.records(str(self.spec.data), _COLUMNS)):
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
                "subclaims": subclaims(summary),
            }
            id_ = f"health_literacy_{index}"
            if label is None or not text:
                yield Item(id_, None, {**fields, "skipped": "no text" if label else "bad label"})
            else:
                values = {"source_lang": language, "gold_summary": summary, "full_text": text}
                yield Item(id_, self.ask(id_, fill(templates[label], values)), fields)

    def row(self, item: Item, made: Generation) -> Row:
        rewrite = extract_rewrite(reply_of(made.text, made.marks), item.fields["gold_label"])
        return {**item.fields, "prediction": made.text, "generated_text": rewrite or ""}

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        rewrite = extract_rewrite(text, text_of(row, "gold_label"))
        summary, source = text_of(row, "summary_text"), text_of(row, "input_text")
        stored = row.get("subclaims")
        claims = [*map(str, stored)] if isinstance(stored, list) else subclaims(summary)
        covered = coverage(claims, rewrite or "")
        english = str(row.get("source_lang") or "English").lower() in ("english", "en")
        grade = reading_grade(rewrite) if rewrite and english else None
        if rewrite is None:
            outcome = "truncated" if cut_off else "unparsed"
        else:
            outcome = "scored" if rewrite else "empty"
        return {
            "generated_text": rewrite or "",
            "valid_json": rewrite is not None,
            "reading_grade": None if grade is None else round(grade, 2),
            "coverage": None if rewrite is None else covered,
            "unsupported_numbers": unsupported_numbers(rewrite or "", f"{source}\n{summary}"),
            # With no summary to cover, only the JSON format can be scored.
            "score": float(bool(rewrite)) if covered is None else covered,
            "outcome": outcome,
        }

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


def extract_rewrite(reply: str, label: str) -> str | None:
    """The text under `label` in the last JSON object that has it, or None."""
    found = None
    for value in json_values(reply):
        if isinstance(value, dict):
            # Models copy the literal key "LABEL". Beside other keys, its value is the label.
            keys = (column_key(label), "label") if len(value) == 1 else (column_key(label),)
            for key, text in value.items():
                if isinstance(text, str) and column_key(key) in keys:
                    found = text.strip()
    return found


def sentences(text: str) -> list[str]:
    """Split at sentence ends and at line breaks, so that a list is not one long sentence."""
    found: list[list[str]] = []
    for line in _BULLET.sub("", text).splitlines():
        start = len(found)
        for piece in _SENTENCE_END.split(line.strip()):
            if len(found) > start and _ABBREVIATION.search(found[-1][-1][-12:]):
                found[-1].append(piece)
            elif _WORD.search(piece):
                found.append([piece])
    return [" ".join(pieces) for pieces in found]


def subclaims(summary: str) -> list[str]:
    return [sentence for sentence in sentences(summary) if len(sentence) >= SUBCLAIM_CHARACTERS]


def reading_grade(text: str) -> float | None:
    """The Flesch-Kincaid grade of English text."""
    parts = sentences(text)
    words = Counter(_WORD.findall("\n".join(parts)))
    if not words:
        return None
    in_all, count = sum(n * syllables(word) for word, n in words.items()), words.total()
    return 0.39 * count / len(parts) + 11.8 * in_all / count - 15.59


def syllables(word: str) -> int:
    """Estimate a word's syllables: vowel groups, minus silent endings, plus pairs like "ia"."""
    word = word.lower()
    count = len(re.findall(r"[aeiouy]+", word))
    count -= bool(_SILENT_ENDING.search(word))
    count += len(re.findall(r"[^cgst]i[aou]|[^gq]ua|[aeiouy]ing$|ism$", word))
    return max(count, 1)


def coverage(claims: list[str], text: str) -> float | None:
    """The share of claims of which at least half of the content words are in `text`."""
    present = _stems(text)
    wanted = filter(None, map(_stems, claims))
    covered = [len(stems & present) >= _COVERED_SHARE * len(stems) for stems in wanted]
    return fmean(covered) if covered else None


def unsupported_numbers(text: str, source: str) -> list[str]:
    """Metrics in `text` that `source` has neither as digits nor as words. Signs are ignored."""
    known = {value for number in _figures(source) for value in values_of(number)}
    for tens, small in _SPELLED.findall(source):
        if tens or small:
            value = 20 + 10 * _TENS.index(tens.lower()) if tens else 0
            known.add(Fraction(value + (_SMALL_NUMBERS.index(small.lower()) if small else 0)))
    figures = dict.fromkeys(_figures(_BULLET.sub("", text)))
    return [number for number in figures if known.isdisjoint(values_of(number))]


def _figures(text: str) -> list[str]:
    # "3/40" in a trial report is two counts.
    return numbers_in(re.sub(r"[-/\u2212]", " ", text))


def _stems(text: str) -> set[str]:
    words = {word.casefold() for word in _WORD.findall(text)}
    plain = (
        re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", w) for w in words if w not in _FUNCTION_WORDS
    )
    return {word[:_STEM_LETTERS] for word in plain}
