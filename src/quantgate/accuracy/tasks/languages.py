"""The languages of the translation task, and detection of the script that a text is in."""

import unicodedata
from functools import cache
from typing import NamedTuple

from quantgate.errors import InputError, nearest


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
