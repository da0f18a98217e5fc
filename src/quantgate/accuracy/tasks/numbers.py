"""Numeric answers: finding them, and comparing them as numbers."""

import re
from fractions import Fraction

from quantgate.accuracy.tasks.answers import Found, boxes, stated_answers

# A number that long is no answer, and Python refuses to convert far longer ones.
_MAX_DIGITS = 100
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    # A dash after a word or a figure is a hyphen or a subtraction.
    r"(?P<sign>(?<![\w)])-[$€£₹]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,2}(?:,\d\d)+,\d{3}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:[eE](?P<power>[+-]?\d{1,2})(?!\w))?"
    r"(?:/(?P<under>[1-9]\d*)(?![.,]?\d))?"
    rf"(?: (?P<scale>{'|'.join(_SCALES)})\b)?"
)
_LATEX = (
    (re.compile(r"\\[dt]?frac\s*\{(-?\d+)\}\s*\{(\d+)\}"), r"\1/\2"),
    (re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u202f\u2009])(?=\d{3})"), ","),
    (re.compile(r"\\\$"), "$"),
    (re.compile("\u2212"), "-"),
)
# Alone on its line but for units, unlike a Markdown heading such as "#### 1. Add the eggs".
_HASHES = re.compile(r"####[ \t]*([^\w\n]{0,4}\d[^\n]*)")
_HEADING = re.compile(r"\W{0,4}\d{1,2}[.):]\W{1,4}[^\W\d]")
_SHORT_A = re.compile(r"^A:([^\w\n]{0,4}\d[\d,./]*[^\d\n]{0,20})$", re.MULTILINE)
_SUM = re.compile(r"^[\d\s$.,()*/+×÷x\\-]*\d[\s)]*=")


def final_number(reply: str) -> Found | None:
    """A box or `####`; failing that a stated answer; failing that the last number."""
    strong = [*boxes(reply)]
    strong += [(m.start(), m[1]) for m in _HASHES.finditer(reply) if not _HEADING.match(m[1])]
    for _, text in sorted(strong, reverse=True):
        if numbers := numbers_in(text.rpartition("=")[2]):
            return Found(numbers[0], True)
    for text in [*stated_answers(reply), *reversed(_SHORT_A.findall(reply))]:
        while match := _SUM.match(text):  # "The answer is 3 + 4 = 7".
            text = text[match.end() :]
        if numbers := numbers_in(text):
            return Found(numbers[0], True)
    numbers = numbers_in(reply)
    return Found(numbers[-1], False) if numbers else None


def numbers_in(text: str) -> list[str]:
    """Each number, without its currency sign and separators."""
    for pattern, plain in _LATEX:
        text = pattern.sub(plain, text)
    return [re.sub(r"[,$€£₹]", "", match[0]) for match in _NUMBER.finditer(text)]


def values_of(number: str) -> set[Fraction]:
    """ "1.5 million" has two: a question may ask for the count, or for the millions."""
    match = _NUMBER.fullmatch(number)
    if match is None or len(number) > _MAX_DIGITS:
        return set()
    value = Fraction(match["digits"]) * Fraction(10) ** int(match["power"] or 0)
    value = (-value if match["sign"] else value) / int(match["under"] or 1)
    return {value, value * _SCALES.get(match["scale"], 1)}


def same_number(left: str, right: str) -> bool:
    return not values_of(left).isdisjoint(values_of(right))
