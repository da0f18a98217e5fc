"""Which writing system a text is in."""

import unicodedata
from functools import cache


@cache
def _script(character: str) -> str | None:
    """None for digits, punctuation and anything else that is not part of a word."""
    if unicodedata.category(character)[0] not in "LM":
        return None
    return unicodedata.name(character, "UNKNOWN").partition(" ")[0]


def is_mostly(text: str, script: str) -> bool | None:
    """Whether at least half of the letters are of `script`. None if there are no letters."""
    scripts = [found for character in text if (found := _script(character))]
    return 2 * scripts.count(script) >= len(scripts) if scripts else None
