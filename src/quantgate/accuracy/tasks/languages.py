"""The languages of the translation task, and detection of the script that a text is in."""

import unicodedata
from functools import cache
from typing import NamedTuple

from quantgate.errors import InputError, nearest


class Language(NamedTuple):
    name: str
    # The first word of the Unicode names of its letters.
    script: str


LANGUAGES = {
    "as": Language("Assamese", "BENGALI"),
    "bn": Language("Bengali", "BENGALI"),
    "en": Language("English", "LATIN"),
    "gu": Language("Gujarati", "GUJARATI"),
    "hi": Language("Hindi", "DEVANAGARI"),
    "kn": Language("Kannada", "KANNADA"),
    "ml": Language("Malayalam", "MALAYALAM"),
    "mr": Language("Marathi", "DEVANAGARI"),
    "ne": Language("Nepali", "DEVANAGARI"),
    "or": Language("Odia", "ORIYA"),
    "pa": Language("Punjabi", "GURMUKHI"),
    "sa": Language("Sanskrit", "DEVANAGARI"),
    "ta": Language("Tamil", "TAMIL"),
    "te": Language("Telugu", "TELUGU"),
    "ur": Language("Urdu", "ARABIC"),
}


def language_code(text: str) -> str:
    """Look up a language by its code or English name, in any letter case."""
    for code, language in LANGUAGES.items():
        if text.strip().lower() in (code, language.name.lower()):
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
    scripts = [found for character in text if (found := _script(character))]
    return 2 * scripts.count(script) >= len(scripts) if scripts else None
