"""The languages of the translation task, their scripts, and their rows in a translation set.

A set, such as IN22 or FLORES, has a column for each language, or else a configuration, a file or a
run of rows for each.
"""

import unicodedata
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from quantgate.data.records import Record, configs_of, is_file, read_source, splits_of
from quantgate.errors import InputError, nearest

# The split to take if none is named. `gen` and `conv` are IN22's.
_SPLITS = ("test", "devtest", "gen", "conv", "validation", "dev")


class Language(NamedTuple):
    name: str
    # The first word of the Unicode names of its letters.
    script: str
    # Its code in FLORES and IN22.
    flores: str


LANGUAGES = {
    "as": Language("Assamese", "BENGALI", "asm_Beng"),
    "bn": Language("Bengali", "BENGALI", "ben_Beng"),
    "en": Language("English", "LATIN", "eng_Latn"),
    "gu": Language("Gujarati", "GUJARATI", "guj_Gujr"),
    "hi": Language("Hindi", "DEVANAGARI", "hin_Deva"),
    "kn": Language("Kannada", "KANNADA", "kan_Knda"),
    "ml": Language("Malayalam", "MALAYALAM", "mal_Mlym"),
    "mr": Language("Marathi", "DEVANAGARI", "mar_Deva"),
    "ne": Language("Nepali", "DEVANAGARI", "npi_Deva"),
    "or": Language("Odia", "ORIYA", "ory_Orya"),
    "pa": Language("Punjabi", "GURMUKHI", "pan_Guru"),
    "sa": Language("Sanskrit", "DEVANAGARI", "san_Deva"),
    "ta": Language("Tamil", "TAMIL", "tam_Taml"),
    "te": Language("Telugu", "TELUGU", "tel_Telu"),
    "ur": Language("Urdu", "ARABIC", "urd_Arab"),
}


def find_language(text: str) -> str | None:
    """Look up a language by its code, its FLORES code or its English name, in any letter case."""
    for code, language in LANGUAGES.items():
        if text.strip().lower() in (code, language.name.lower(), language.flores.lower()):
            return code
    return None


def language_code(text: str) -> str:
    if code := find_language(text):
        return code
    raise InputError(f"unknown language {text!r}. {nearest(text, LANGUAGES)}")


@cache
def _script(character: str) -> str | None:
    """The script of a letter or a combining mark. None for any other character."""
    if unicodedata.category(character)[0] not in "LM":
        return None
    return unicodedata.name(character, "UNKNOWN").partition(" ")[0]


def is_mostly(text: str, script: str) -> bool | None:
    """Whether at least half of the letters are of `script`. None if there are no letters."""
    scripts = [found for found in map(_script, text) if found]
    return 2 * scripts.count(script) >= len(scripts) if scripts else None


def columns_of(code: str) -> list[str]:
    """The names under which a table may hold this language."""
    language = LANGUAGES[code]
    return [code, language.name, language.flores, f"sentence_{language.flores}"]


class ParallelSet:
    """A file, a folder or a Hub data set, for translating from `src` to `tgt`."""

    def __init__(
        self, source: str, src: str, tgt: str, config: str | None, split: str | None
    ) -> None:
        self._source, self._config, self._split = source, config, split
        self._pair = [LANGUAGES[code].flores for code in (src, tgt)]
        # Whether the rows last read were one language's, so that the other has rows of its own.
        self.is_by_language = False
        self._row_languages: set[str | None] = set()

    def has(self, code: str) -> bool:
        is_listed = code in map(find_language, self._configs) or code in self._row_languages
        return is_listed or bool(self._file_of(code))

    def rows(self, code: str, columns: Collection[str]) -> list[Record]:
        """The rows that hold the language `code`."""
        if file := self._file_of(code):
            self.is_by_language = True
            return [*read_source(str(file), columns)]
        config = self._config_of(code)
        found = [*read_source(self._source, columns, config=config, split=self._split_of(config))]
        self._row_languages = {*map(_language_of, found)}
        self.is_by_language = bool(find_language(config or "")) or len(self._row_languages) > 1
        if len(self._row_languages) < 2:
            return found
        if code not in self._row_languages:
            raise InputError(f"{self._source} has no rows in {LANGUAGES[code].flores}")
        return [record for record in found if _language_of(record) == code]

    def _file_of(self, code: str) -> Path | None:
        """A language's file in a download of FLORES, such as `SPLIT/CODE.jsonl`."""
        folder, name = Path(self._source), f"{LANGUAGES[code].flores}.*"
        if not (folder.is_absolute() and folder.is_dir()):
            return None
        places = [folder / split for split in ([self._split] if self._split else _SPLITS)]
        return next((f for place in [*places, folder] for f in sorted(place.glob(name))), None)

    def _config_of(self, code: str) -> str | None:
        """The configuration that holds a language: the user's, unless that is another's."""
        if is_file(self._source) or (self._config and not find_language(self._config)):
            return self._config
        own = [name for name in self._configs if find_language(name) == code]
        if self._config:
            # A set of pairs with English may file each under its other language.
            languages = {find_language(name) for name in self._configs}
            has_each = all(find_language(name) in languages for name in self._pair)
            return own[0] if own and has_each else self._config
        shared = [name for name in ("-".join(self._pair), "all") if name in self._configs]
        if shared:
            return shared[0]
        return own[0] if all(name in self._configs for name in self._pair) else None

    def _split_of(self, config: str | None) -> str:
        if self._split or is_file(self._source):
            return self._split or _SPLITS[0]
        splits = splits_of(self._source, config)
        if len(splits) == 1:
            return splits[0]
        return next((split for split in _SPLITS if split in splits), _SPLITS[0])

    @cached_property
    def _configs(self) -> list[str]:
        return [] if is_file(self._source) else configs_of(self._source)


def _language_of(record: Record) -> str | None:
    """A row's language, if the row names it, as those of FLORES+ do."""
    parts = [record.fields.get(key) for key in ("iso_639_3", "iso_15924")]
    code = "_".join(map(str, parts))
    return (find_language(code) or code) if all(parts) else None


def aligned(texts: Sequence[Record], references: list[Record]) -> list[Record]:
    """The references in the order of the texts, if both sides have the same distinct ids."""
    by_id = {str(record.fields.get("id")): record for record in references}
    wanted = [str(record.fields.get("id")) for record in texts]
    if len(by_id) == len(references) == len(wanted) and by_id.keys() == set(wanted):
        return [by_id[id_] for id_ in wanted]
    return references
