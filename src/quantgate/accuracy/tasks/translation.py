"""Translation between English and Indian languages, scored with sacreBLEU."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec import structs

from quantgate.accuracy.tasks.answers import after_thinking
from quantgate.accuracy.tasks.base import Figures, Generation, Item, Row, Tally, Task
from quantgate.accuracy.tasks.languages import LANGUAGES, is_mostly, language_code
from quantgate.accuracy.tasks.spec import Keys, Options, TemplateSpec
from quantgate.accuracy.tasks.translation_files import TSV, references_for_subset, restore_rows
from quantgate.config.options import option
from quantgate.config.schema import Count, Text, Texts, as_list
from quantgate.data.prompts import fill, require_placeholder
from quantgate.data.records import Record, text_of
from quantgate.errors import InputError

_TEMPLATE = (
    "Translate this {source_lang} text into {target_lang}. "
    "Reply with the translation and nothing else.\n\n{text}"
)
_SOURCE_COLUMNS = ("text", "source", "src", "input", "sentence")
_REFERENCE_COLUMNS = ("reference", "target", "tgt", "ref")


class TranslationSpec(TemplateSpec, frozen=True, kw_only=True):
    src: Text | Texts | None = None
    tgt: Text | Texts | None = None
    column: Text | Count | None = None
    references: Text | None = None
    reference_column: Text | Count | None = None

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

    def check(self) -> None:
        self.require_data()
        super().check()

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
        """The languages default to those in the name of the file's folder."""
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
            key: fill(text, {"src": src, "tgt": tgt})
            for key in ("data", "references", "data_config", "column", "reference_column")
            if isinstance(text := getattr(self, key), str)
        }
        return structs.replace(self, name=f"{self.name}-{src}-{tgt}", src=src, tgt=tgt, **filled)


def chrf_metric() -> Any:
    from sacrebleu.metrics import CHRF

    return CHRF(word_order=2)


@dataclass
class _Corpus(Tally):
    target: str = "en"
    # sacreBLEU's corpus scores need every sentence at once.
    _pairs: list[tuple[str, str]] = field(default_factory=list)
    _signatures: list[str] = field(default_factory=list)

    def measures(self, row: Row) -> Iterator[tuple[str, object]]:
        yield from (
            (k, v) for k, v in super().measures(row) if k not in ("unparsed_rate", "mean_score")
        )
        yield "wrong_script_rate", row["wrong_script"]
        if row.get("score") is not None:
            self._pairs.append((row["extracted"], row["reference"]))

    def figures(self) -> Figures:
        from sacrebleu.metrics import BLEU

        figures = super().figures()
        if self._pairs:
            outputs, references = map(list, zip(*self._pairs, strict=True))
            # The default tokenizer does not split off the danda or Arabic punctuation.
            bleu = BLEU(tokenize="13a" if self.target == "en" else "intl", force=True)
            self._signatures = []
            for name, label, metric in (("chrf", "chrF++", chrf_metric()), ("bleu", "BLEU", bleu)):
                figures[name] = metric.corpus_score(outputs, [references]).score
                self._signatures.append(f"{label} signature: {metric.get_signature()}")
            figures["rows_with_reference"] = len(self._pairs)
        return figures

    def notes(self) -> list[str]:
        unscored = (
            "There are no references, so no chrF++ or BLEU: give bf16's outputs as references."
        )
        return super().notes() + (self._signatures if self._pairs else [unscored])


class Translation(Task):
    kind = "translation"
    spec: TranslationSpec
    spec_type = TranslationSpec
    export = TSV
    default_max_tokens = 512
    graded_columns = ("output", "input", "reference")

    def read_items(self) -> Iterator[Item]:
        spec = self.spec
        src, tgt = str(spec.src), str(spec.tgt)
        template = require_placeholder(
            spec.template_text() or _TEMPLATE, "text", spec.template_file or "the template"
        )
        wanted = _candidates(spec.column, src, _SOURCE_COLUMNS)
        beside = (
            [] if spec.references else _candidates(spec.reference_column, tgt, _REFERENCE_COLUMNS)
        )
        if _is_numbered(wanted) and not spec.reference_column:
            beside = []
        records = list(
            self.records(str(spec.data), [*wanted, *beside, "translation"], None, "test")
        )
        texts = [_cell(record, wanted, "column") for record in records]
        if spec.references:
            references = self._paired_references(records, self._reference_records())
        else:
            key = "reference_column" if spec.reference_column else None
            references = [_cell(record, beside, key) for record in records]
        names = {"source_lang": LANGUAGES[src].name, "target_lang": LANGUAGES[tgt].name}
        for index, (text, reference) in enumerate(zip(texts, references, strict=True)):
            id_ = f"{src}-{tgt}_{index}"
            fields = {"input": text, **({"reference": reference} if reference else {})}
            prompt = self.ask(id_, fill(template, {**names, "text": text})) if text else None
            yield Item(id_, prompt, fields if text else {**fields, "skipped": "no text"})

    def lacks_references(self) -> bool:
        asked = [item for item in self.items if item.prompt]
        lacking = [item.id for item in asked if "reference" not in item.fields]
        if 0 < len(lacking) < len(asked):
            raise InputError(
                f"{self.spec.name}: {len(lacking)} of {len(asked)} rows have no reference, such "
                f"as {lacking[0]}. The gate needs one for every row, or for none."
            )
        return bool(lacking)

    def file_stem(self, name: str | None, model: str) -> str:
        return f"{self.spec.src}-{self.spec.tgt}/{name or 'outputs'}"

    def read_outputs(self, path: Path) -> Iterator[Record]:
        spec, columns = self.spec, self.graded_columns
        rows = restore_rows(path, list(super().read_outputs(path)), columns)
        if spec.references:
            found = restore_rows(Path(spec.references), self._reference_records(), columns)
            references = self._paired_references(rows, references_for_subset(rows, found))
            for record, reference in zip(rows, references, strict=True):
                record.fields["reference"] = reference
        for index, (place, row) in enumerate(rows):
            yield Record(place, {"problem_id": f"{spec.src}-{spec.tgt}_{index}", **row})

    def _reference_records(self) -> list[Record]:
        """A file of reference translations, or another run's outputs."""
        columns = [*self._reference_columns, "input"]
        return list(self.records(str(self.spec.references), columns, None, "test"))

    def _paired_references(self, records: list[Record], found: list[Record]) -> list[str]:
        spec, wanted = self.spec, self._reference_columns
        if len(found) != len(records):
            raise InputError(
                f"{spec.references} has {len(found)} references for {len(records)} texts"
            )
        lines = [[record.place.rpartition(" ")[2] for record in side] for side in (records, found)]
        plain = (
            Path(str(spec.data)).suffix.lower()
            == Path(str(spec.references)).suffix.lower()
            == ".txt"
        )
        if plain and found and lines[0][-1] == lines[1][-1] and lines[0] != lines[1]:
            raise InputError(f"{spec.references} has its blank lines elsewhere than the texts have")
        for record, other in zip(records, found, strict=True):
            ours, theirs = record.fields.get("input"), other.fields.get("input")
            if ours and theirs and str(ours).lstrip("'").split() != str(theirs).lstrip("'").split():
                raise InputError(f"{other.place} is for another input than {record.place}")
        return [after_thinking(_cell(r, wanted, "reference_column")).strip() for r in found]

    def row(self, item: Item, made: Generation) -> Row:
        meta = {
            k: v for k, v in asdict(made.sampling).items() if k not in ("ignore_eos", "logprobs")
        }
        return {
            "model_path": made.model,
            **item.fields,
            "input_token_length": made.prompt_tokens,
            "output": made.text,
            "output_token_length": made.n_tokens,
            "meta": json.dumps(meta, ensure_ascii=False),
        }

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        translation = after_thinking(text).strip()
        reference = text_of(row, "reference") if "reference" in row else ""
        score = (
            self._chrf.sentence_score(translation, [reference]).score / 100 if reference else None
        )
        return {
            "extracted": translation,
            "score": score,
            "wrong_script": is_mostly(translation, LANGUAGES[str(self.spec.tgt)].script) is False,
            "outcome": "truncated" if cut_off else "scored" if translation else "empty",
        }

    def tally(self) -> Tally:
        return _Corpus(target=str(self.spec.tgt))

    @property
    def _reference_columns(self) -> list[str]:
        usual = ("output", *_REFERENCE_COLUMNS, "text")
        return _candidates(self.spec.reference_column, str(self.spec.tgt), usual)

    @cached_property
    def _chrf(self) -> Any:
        return chrf_metric()


def _candidates(chosen: str | int | None, code: str, usual: tuple[str, ...]) -> list[str]:
    return [str(chosen)] if chosen else [code, LANGUAGES[code].name, *usual]


def _is_numbered(columns: list[str]) -> bool:
    return columns[0].isdecimal()


def _cell(record: Record, columns: list[str], key: str | None) -> str:
    """The first of `columns` that the row has. `key` is set if it must have one."""
    nested = record.fields.get("translation")  # The Hub's usual shape: {"en": ..., "hi": ...}.
    fields = {**record.fields, **nested} if isinstance(nested, dict) else record.fields
    column = next((name for name in columns if name in fields), None)
    if column is None and key:
        raise InputError(
            f"{record.place}: no column named {' or '.join(columns)}. "
            f"Set `{key}` to one of: {', '.join(fields)}."
        )
    return Record(record.place, fields).optional_text(column) if column else ""
