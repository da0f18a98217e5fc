"""Surface measures of a rewritten text. None of them knows any medicine."""

import re
from fractions import Fraction

from quantgate.accuracy.tasks.numbers import numbers_in, values_of

SUBCLAIM_CHARACTERS = 15
_COVERED_SHARE = 0.5
_STEM_LETTERS = 6
_SENTENCE_END = re.compile(r"(?:(?<=[.!?।])|(?<=[.!?][\"')\]”]))\s+(?![a-z])")
_ABBREVIATION = re.compile(r"\b(?:Dr|Mrs?|Ms|Prof|St|vs|No|Fig|approx|al|e\.g|i\.e)\.$")
_BULLET = re.compile(r"^[ \t]*(?:[-*•#]+|\d{1,2}[.)])[ \t]+", re.MULTILINE)
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[^\s\d!-/:-@\[-`{-~“”‘’–—…।]+(?:['’][a-z]+)?")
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


def sentences(text: str) -> list[str]:
    """A line break ends a sentence too, so a list without full stops is not one long sentence."""
    found: list[str] = []
    for line in _BULLET.sub("", text).splitlines():
        start = len(found)
        for piece in _SENTENCE_END.split(line.strip()):
            if len(found) > start and _ABBREVIATION.search(found[-1][-12:]):
                found[-1] += f" {piece}"
            elif _WORD.search(piece):
                found.append(piece)
    return found


def subclaims(summary: str) -> list[str]:
    return [sentence for sentence in sentences(summary) if len(sentence) >= SUBCLAIM_CHARACTERS]


def reading_grade(text: str) -> float | None:
    """The Flesch-Kincaid grade of English text."""
    parts = sentences(text)
    words = [word for sentence in parts for word in _WORD.findall(sentence)]
    if not words:
        return None
    return 0.39 * len(words) / len(parts) + 11.8 * sum(map(syllables, words)) / len(words) - 15.59


def syllables(word: str) -> int:
    """An estimate from the spelling: runs of vowels, less silent endings, plus split pairs."""
    word = word.lower()
    count = len(re.findall(r"[aeiouy]+", word))
    count -= bool(
        re.search(
            r"(?:[^aeiouyl]e|[aeiouy]le|[^aeiouytd]ed|[^aeiouyscgxzhl]es|[^aeiouy]e(?:ly|ful|ments?))$",
            word,
        )
    )
    count += len(re.findall(r"[^cgst]i[aou]|[^gq]ua|[aeiouy]ing$|ism$", word))
    return max(count, 1)


def coverage(claims: list[str], text: str) -> float | None:
    """The share of claims of which at least half of the content words are in `text`."""
    present = _stems(text)
    wanted = [stems for stems in map(_stems, claims) if stems]
    if not wanted:
        return None
    return sum(len(stems & present) >= _COVERED_SHARE * len(stems) for stems in wanted) / len(
        wanted
    )


def unsupported_numbers(text: str, source: str) -> list[str]:
    """Figures in `text` that `source` has neither as digits nor as words. Signs are ignored."""
    known = {value for number in _figures(source) for value in values_of(number)}
    for tens, small in _SPELLED.findall(source):
        if tens or small:
            value = 20 + 10 * _TENS.index(tens.lower()) if tens else 0
            known.add(Fraction(value + (_SMALL_NUMBERS.index(small.lower()) if small else 0)))
    figures = _figures(_BULLET.sub("", text))
    return list(dict.fromkeys(number for number in figures if known.isdisjoint(values_of(number))))


def _figures(text: str) -> list[str]:
    # "3/40" in a trial report is two counts.
    return numbers_in(re.sub(r"[-/\u2212]", " ", text))


def _stems(text: str) -> set[str]:
    words = (word.casefold() for word in _WORD.findall(text))
    plain = (
        re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", w) for w in words if w not in _FUNCTION_WORDS
    )
    return {word[:_STEM_LETTERS] for word in plain}
