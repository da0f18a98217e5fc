"""Translation between English and Indian languages, scored with sacreBLEU.

# Translation

`translation` works between any two of as, bn, en, gu, hi, kn, ml, mr, ne, or, pa, sa, ta, te and
ur. Each pair is a check of its own, since quantization hurts some languages far more than others. A
`template` may use `{text}`, `{source_lang}` and `{target_lang}`.

IN22, FLORES-200 and FLORES+ are read as they are published: give `data`, `src` and `tgt`. The split
is the first of `test`, `devtest`, `gen`, `conv`, `validation` and `dev` that the set has. This is
tested on local copies of their layouts.

The task reports sacreBLEU's corpus chrF++ and BLEU with their signatures, and the share of answers
in the wrong script. The gate compares sentence-level chrF++. With no reference translations it
scores against bf16's output, which measures similarity and not quality. It then fails only if the
score falls from the accepted one, or if chrF++ is under 10. Data in which only some rows have a
reference translation is refused.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import structs

from quantgate.accuracy.tasks.base import Export, Generation, Item, Tally, Task
from quantgate.accuracy.tasks.languages import (
    LANGUAGES,
    ParallelSet,
    aligned,
    columns_of,
    is_mostly,
    language_code,
)
from quantgate.accuracy.tasks.spec import Keys, Options, TemplateSpec
from quantgate.config.options import option
from quantgate.config.schema import Count, Text, Texts, as_list
from quantgate.core.payloads import Metrics
from quantgate.data.layouts import Row
from quantgate.data.prompts import fill, require_placeholder
from quantgate.data.records import Record, is_file, read_records, text_of
from quantgate.data.tables import guarded, unguarded
from quantgate.errors import InputError
from quantgate.text import read_lines

_TEMPLATE = (
    "Translate this {source_lang} text into {target_lang}. "
    "Reply with the translation and nothing else.\n\n{text}"
)
_SOURCE_COLUMNS = ("text", "source", "src", "input", "sentence")
_REFERENCE_COLUMNS = ("reference", "target", "tgt", "ref")
_TSV_COLUMNS = (
    "model_path",
    "input",
    "input_token_length",
    "output",
    "output_token_length",
    "meta",
)


class TranslationSpec(TemplateSpec, frozen=True, kw_only=True):
    #: The code of the source language, or a list. It replaces `{src}` in paths and column names.
    src: Text | Texts | None = None
    #: The same for the target language, and `{tgt}`.
    tgt: Text | Texts | None = None
    #: The column to translate: a name, or a number if the table has no header. Unset, the
    #: language's code or name, or a usual name such as `text`.
    column: Text | Count | None = None
    #: A file with one reference translation for each row, or bf16's `outputs.tsv`.
    references: Text | None = None
    #: The column of the reference translations.
    reference_column: Text | Count | None = None

    needs_data = True
    source_keys = ("data", "references")
    options: ClassVar[Options] = {
        **TemplateSpec.options,
        "column": option("the column to translate: a name, or a number if there is no header", "C"),
    }
    grading_options: ClassVar[Options] = {
        "src": option("the language to translate from (default: en)", "CODE[,CODE...]"),
        "tgt": option("the language to translate into (default: en)", "CODE[,CODE...]"),
        "references": option("reference translations row by row, or bf16's outputs.tsv", "FILE"),
        "reference-column": option("the column that holds them", "C"),
    }

    def expand(self) -> list[Self]:
        """One task for each language pair, named NAME-SRC-TGT."""
        pairs = dict.fromkeys((language_code(s), language_code(t)) for s, t in self._pairs())
        specs = [self._for_pair(src, tgt) for src, tgt in pairs if src != tgt]
        if not specs:
            raise InputError("set `src` and `tgt` to two different languages")
        return specs

    @property
    def task_count(self) -> int:
        return sum(src != tgt for src, tgt in self._pairs()) or 1

    @classmethod
    def keys_from_options(cls, given: Mapping[str, Any], cwd: Path) -> Keys:
        keys = super().keys_from_options(given, cwd)
        for key in keys.keys() & {"src", "tgt"}:
            keys[key] = keys[key].split(",")
        for key in keys.keys() & {"column", "reference_column"}:
            keys[key] = int(keys[key]) if keys[key].isdecimal() else keys[key]
        return keys

    @classmethod
    def keys_for_grading(cls, file: Path, given: Mapping[str, Any]) -> Keys:
        """The keys with which to grade a file. Its folder's name gives the default languages."""
        keys = super().keys_for_grading(file, given)
        pair = file.absolute().parent.name.lower().split("-")
        if len(pair) == 2 and set(pair) <= LANGUAGES.keys():
            return {"src": pair[0], "tgt": pair[1], **keys}
        if "tgt" not in keys:
            raise InputError(f"{file} is not in a SRC-TGT folder: pass --src and --tgt")
        return keys

    def _pairs(self) -> Iterator[tuple[str, str]]:
        return product(as_list(self.src or "en"), as_list(self.tgt or "en"))

    def _for_pair(self, src: str, tgt: str) -> Self:
        filled = {
            key: fill(getattr(self, key), {"src": src, "tgt": tgt})
            for key in ("data", "references", "data_config", "column", "reference_column")
            if isinstance(getattr(self, key), str)
        }
        return structs.replace(self, name=f"{self.name}-{src}-{tgt}", src=src, tgt=tgt, **filled)


@cache
def _chrf() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF(word_order=2)


def sentence_chrf(output: str, reference: str) -> float:
    """chrF++ on a scale from 0 to 1."""
    return float(_chrf().sentence_score(output, [reference]).score) / 100


@dataclass
class _CorpusTally(Tally):
    target: str = "en"
    # sacreBLEU's corpus scores need every sentence at once.
    _pairs: list[tuple[str, str]] = field(default_factory=list)
    _signatures: list[str] = field(default_factory=list)

    def measures(self, row: Row) -> Iterator[tuple[str, object]]:
        for name, value in super().measures(row):
            if name not in ("unparsed_rate", "mean_score"):
                yield name, value
        yield "wrong_script_rate", row["wrong_script"]
        if row.get("score") is not None:
            self._pairs.append((row["extracted"], row["reference"]))

    def figures(self) -> Metrics:
        from sacrebleu.metrics import BLEU

        figures = super().figures()
        if self._pairs:
            outputs, references = map(list, zip(*self._pairs, strict=True))
            # The default tokenizer does not split off the danda or Arabic punctuation.
            bleu = BLEU(tokenize="13a" if self.target == "en" else "intl", force=True)
            self._signatures = []
            for name, label, metric in (("chrf", "chrF++", _chrf()), ("bleu", "BLEU", bleu)):
                figures[name] = metric.corpus_score(outputs, [references]).score
                self._signatures.append(f"{label} signature: {metric.get_signature()}")
            figures["rows_with_reference"] = len(self._pairs)
        return figures

    def notes(self) -> list[str]:
        unscored = (
            "There are no references, so no chrF++ or BLEU: give bf16's outputs as references."
        )
        return super().notes() + (self._signatures if self._pairs else [unscored])


def _tsv_lines(rows: Iterable[Row], raw_cells: bool) -> str:
    lines = []
    for row in rows:
        cells = [str(row[column]) for column in _TSV_COLUMNS]
        buffer = io.StringIO()
        # The writer keeps its default line end, CR LF, so that it quotes cells with either one.
        csv.writer(buffer, delimiter="\t").writerow(cells if raw_cells else map(guarded, cells))
        lines.append(buffer.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


class Translation(Task):
    kind = "translation"
    spec: TranslationSpec
    spec_type = TranslationSpec
    export = Export(".tsv", _tsv_lines, header="\t".join(_TSV_COLUMNS) + "\n")
    default_max_tokens = 512
    graded_columns = ("output", "input", "reference")

    def read_items(self) -> Iterator[Item]:
        spec = self.spec
        src, tgt = str(spec.src), str(spec.tgt)
        template = require_placeholder(
            spec.template_text() or _TEMPLATE, "text", spec.template_file or "the template"
        )
        texts, references = self._texts_and_references()
        same = sum(bool(a) and a == b for a, b in zip(texts, references, strict=True))
        # A set may have been read twice in one language. A file is what its user says it is.
        if 2 * same > sum(map(bool, texts)) and not is_file(str(spec.references or spec.data)):
            raise InputError(
                f"{spec.name}: {same} of {len(texts)} references are the text to be translated. "
                f"Set `references` or `reference_column` to the {LANGUAGES[tgt].name} side."
            )
        names = {"source_lang": LANGUAGES[src].name, "target_lang": LANGUAGES[tgt].name}
        for index, (text, reference) in enumerate(zip(texts, references, strict=True)):
            id_ = f"{src}-{tgt}_{index}"
            fields = {"input": text, "reference": reference} if reference else {"input": text}
            if text:
                yield Item(id_, self.ask(id_, fill(template, {**names, "text": text})), fields)
            else:
                yield Item(id_, None, {**fields, "skipped": "no text"})

    def _texts_and_references(self) -> tuple[list[str], list[str]]:
        spec, src, tgt = self.spec, str(self.spec.src), str(self.spec.tgt)
        text_columns = _candidates(spec.column, src, _SOURCE_COLUMNS)
        ref_columns = _candidates(spec.reference_column, tgt, _REFERENCE_COLUMNS)
        # A table with numbered columns has no header in which to find the references.
        if spec.references or (text_columns[0].isdecimal() and not spec.reference_column):
            ref_columns = []
        data = self._parallel(spec.data)
        records = data.rows(src, [*text_columns, *ref_columns, "translation"])
        texts = [_cell(record, text_columns, "column") for record in records]
        if spec.references or (data.is_by_language and data.has(tgt)):
            found = aligned(records, self._reference_records())
            return texts, self._paired_references(records, found)
        key = "reference_column" if spec.reference_column else None
        return texts, [_cell(record, ref_columns, key) for record in records]

    def _parallel(self, source: str | None) -> ParallelSet:
        spec = self.spec
        return ParallelSet(str(source), str(spec.src), str(spec.tgt), spec.data_config, spec.split)

    def lacks_references(self) -> bool:
        asked = [item for item in self.items if item.prompt]
        lacking = [item.id for item in asked if "reference" not in item.fields]
        if 0 < len(lacking) < len(asked):
            raise InputError(
                f"{self.spec.name}: {len(lacking)} of {len(asked)} rows have no reference, such "
                f"as {lacking[0]}. The gate needs one for every row, or for none."
            )
        return bool(lacking)

    def reference_answer(self, row: Row) -> str | None:
        is_own = "reference" not in row and not row.get("skipped")
        return self.reply(text_of(row, "output"), row).strip() if is_own else None

    def file_stem(self, name: str | None, model: str) -> str:
        return f"{self.spec.src}-{self.spec.tgt}/{name or 'outputs'}"

    def read_outputs(self, path: Path) -> Iterator[Record]:
        spec, columns = self.spec, self.graded_columns
        rows = _restore_rows(path, list(super().read_outputs(path)), columns)
        if spec.references:
            found = _restore_rows(Path(spec.references), self._reference_records(), columns)
            references = self._paired_references(rows, _references_for_subset(rows, found))
            for record, reference in zip(rows, references, strict=True):
                record.fields["reference"] = reference
        for index, (place, row) in enumerate(rows):
            yield Record(place, {"problem_id": f"{spec.src}-{spec.tgt}_{index}", **row})

    def _reference_records(self) -> list[Record]:
        """Read `references`: a file of translations, or another run's outputs."""
        source = self._parallel(self.spec.references or self.spec.data)
        return source.rows(str(self.spec.tgt), [*self._reference_columns, "input"])

    def _paired_references(self, records: list[Record], found: list[Record]) -> list[str]:
        """The text of each reference, after checking that they line up with `records`."""
        spec, wanted = self.spec, self._reference_columns
        if len(found) != len(records):
            raise InputError(
                f"{spec.references or spec.data} has {len(found)} references for "
                f"{len(records)} texts"
            )
        if found and _blank_lines_differ(str(spec.data), str(spec.references)):
            raise InputError(f"{spec.references} has its blank lines elsewhere than the texts have")
        for record, other in zip(records, found, strict=True):
            ours, theirs = record.fields.get("input"), other.fields.get("input")
            if ours and theirs and str(ours).lstrip("'").split() != str(theirs).lstrip("'").split():
                raise InputError(f"{other.place} is for another input than {record.place}")
        return [self.reply(_cell(r, wanted, "reference_column"), r.fields).strip() for r in found]

    def row(self, item: Item, made: Generation) -> Row:
        meta = asdict(made.sampling)
        del meta["ignore_eos"], meta["logprobs"]
        return {
            "model_path": made.model,
            **item.fields,
            "input_token_length": made.prompt_tokens,
            "output": made.text,
            "output_token_length": made.n_tokens,
            "meta": json.dumps(meta, ensure_ascii=False),
        }

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        translation = text.strip()
        reference = text_of(row, "reference") if "reference" in row else ""
        outcome = "scored" if translation else "empty"
        return {
            "extracted": translation,
            "score": sentence_chrf(translation, reference) if reference else None,
            "wrong_script": is_mostly(translation, LANGUAGES[str(self.spec.tgt)].script) is False,
            "outcome": "truncated" if cut_off else outcome,
        }

    def tally(self) -> Tally:
        return _CorpusTally(target=str(self.spec.tgt))

    @property
    def _reference_columns(self) -> list[str]:
        usual = ("output", *_REFERENCE_COLUMNS, "text", "sentence")
        return _candidates(self.spec.reference_column, str(self.spec.tgt), usual)


def _blank_lines_differ(*sources: str) -> bool:
    """Whether two text files end on the same line, and have blank lines in different places."""
    if not all(is_file(source) and source.lower().endswith(".txt") for source in sources):
        return False
    ours, theirs = ([n for n, line in read_lines(Path(s)) if line.strip()] for s in sources)
    return ours[-1] == theirs[-1] and ours != theirs


def _candidates(chosen: str | int | None, code: str, usual: tuple[str, ...]) -> list[str]:
    return [str(chosen)] if chosen else [*columns_of(code), *usual]


def _cell(record: Record, columns: list[str], key: str | None) -> str:
    """The first of `columns` that the row has. If one is required, `key` is its setting."""
    nested = record.fields.get("translation")  # The Hub's usual shape: {"en": ..., "hi": ...}.
    fields = {**record.fields, **nested} if isinstance(nested, dict) else record.fields
    column = next((name for name in columns if name in fields), None)
    if column is None and key:
        raise InputError(
            f"{record.place}: no column named {' or '.join(columns)}. "
            f"Set `{key}` to one of: {', '.join(fields)}."
        )
    return Record(record.place, fields).optional_text(column) if column else ""


def _references_for_subset(rows: list[Record], references: list[Record]) -> list[Record]:
    """Pick the references of a run with a `limit`, by the row numbers in its ids.

    Returns them all unless each picked one contains its row's input or reference.
    """
    numbers = [str(row.fields.get("problem_id")).rpartition("_")[2] for row in rows]
    if not all(number.isdecimal() and int(number) < len(references) for number in numbers):
        return references
    picked = [references[int(number)] for number in numbers]
    for row, other in zip(rows, picked, strict=True):
        texts = {str(value).strip() for value in other.fields.values()}
        known = (row.fields.get("reference"), row.fields.get("input"))
        if texts.isdisjoint(known) and not row.fields.get("skipped"):
            return references
    return picked


def _restore_rows(path: Path, records: list[Record], columns: tuple[str, ...]) -> list[Record]:
    """Unescape a table's cells, and add the other columns from the JSON Lines file beside it."""
    has_outputs = bool(records) and "output" in records[0].fields
    if path.suffix.lower() not in (".tsv", ".csv") or not has_outputs:
        return records
    beside = path.with_suffix(".jsonl")
    known = list(read_records(beside, columns)) if beside.exists() else []
    whole = []
    for index, (place, row) in enumerate(records):
        same = known[index].fields if len(known) == len(records) else {}
        if not _is_cell_of(row.get("input"), same.get("input")):
            same = {}
        for column in {"input", "output"} & row.keys():
            verbatim = same.get(column)
            row[column] = verbatim if _is_cell_of(row[column], verbatim) else unguarded(row[column])
        whole.append(Record(place, same | row))
    return whole


def _is_cell_of(cell: object, text: object) -> bool:
    """Whether `text`, written to a table, is read back as `cell`."""
    forms = (text, guarded(text)) if isinstance(text, str) else ()
    return any(cell == re.sub(r"\r\n?", "\n", form) for form in forms)
