"""Reads the number that a model's output gives as its answer, and grades it."""

import re
from fractions import Fraction

from text_to_num import alpha2digit

from quantgate.accuracy.tasks.answers import (
    Found,
    final_answer,
    final_boxes,
    marked_answers,
    outcome_of,
)
from quantgate.accuracy.tasks.prose import clauses, closing_sentences, sentences
from quantgate.data.layouts import Row
from quantgate.data.tables import FORMULA_ERROR
from quantgate.errors import InputError

# Longer numbers are not plausible answers, and Python refuses to convert very long ones.
_MAX_DIGITS = 100
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NUMBER = re.compile(
    # A dash after a word or a figure is a hyphen or a subtraction.
    r"(?P<sign>(?<![\w)])-[$€£₹]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,2}(?:,\d\d){1,20},\d{3}(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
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
# A minus that trails or stands apart, a dash for one, or an accountant's brackets. `_NUMBER` would
# read each as positive.
_UNREAD_MINUS = re.compile(
    r"[$€£]?(?:[\d.,]*\d ?-|(?:[–—] *|[-−] +)[$€£]?[\d.,]+|\([$€£]?[\d.,]+\))"
)
# A box or a sentence that is longer than this is a loop.
_LONGEST_SENTENCE = 1000
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*|\\(?:mathbf|textbf)\{([^}\n]{1,200})")
# Other ways to write one number, and how each becomes the plain way.
_SPELLINGS = (
    (r"<<[^<>]{0,200}>>|(?<=[a-z]) \[\d\]", ""),
    (r"(?<![\w)] )(?<![\w)])–(?=\$?\d)|(?<=\bis )–", "-"),
    (r"\b\d{1,3}(?:\.\d{3}){1,5}(?=,\d\d?\b)", lambda m: m[0].replace(".", "")),
    (r"(?<![\d,.])(\d+),(\d{1,2})(?![\d,]|\.\d)", r"\1.\2"),
    (r"(?<=\d)\.\\overline\{(\d{1,9})\}", lambda m: "." + m[1] * 9),
    (r"(?<![\d.,/])\d{1,3}(?:[ ']\d{3})+(?![\d/])", lambda m: re.sub("[ ']", "", m[0])),
    (r"(?i)(^|\b(?:is|was|be|of) )(?:minus|negative) (?=\d)", r"\1-"),
    (r"\b(?:a|one) dozen\b", "12"),
    (r"^\W*(\d{1,9}) ?(?:\\times|\\cdot|×) ?(\d{1,9})\W*$", lambda m: str(int(m[1]) * int(m[2]))),
    (r"(?<=\d)k\b", " thousand"),
    (r"(?<=\d) ?(?:\\times|\\cdot|[×x*]) ?10\^\{?(-?\d{1,2})\}?", r"e\1"),
    (r"(?<![\d.])(\d{1,9})\^\{?(\d{1,2})(?!\d)\}?", lambda m: str(int(m[1]) ** int(m[2]))),
    (r"\^\{?\\?\w{1,5}\}?", ""),
    (r"(?<![\d.])(\d{1,2}):00\b", r"\1"),
    (r"(?<![\d.])(\d{1,2}):(\d\d)\b", lambda m: f"{60 * int(m[1]) + int(m[2])}/60"),
    (
        r"(?<![\d./])(\d{1,9}) (\d)/(\d{1,2})\b",
        lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}",
    ),
)
# A number after one of these is a circumstance of the answer, as in "for the 5 days".
_CIRCUMSTANCE = re.compile(
    r"(?:\b(?i:in|for|over|on|per|after|before|from|during|across|among|between|than|within|all|the"
    r"|each|every|its|his|her|their|these|those|both|at|with|les|los|las|die|den|to \w+"
    r"|option|step|day|week|year|number|stop|room|floor|page)"
    r"|(?<!total )(?<!sum )(?<!profit )(?<!cost )(?<!average )(?<!value )(?<!speed )\bof)"
    r" [$€£₹\\(*]{0,4}$"
)


def final_number(reply: str) -> Found | None:
    """The last marked number, or else the one that the closing sentence is about."""
    marks = marked_answers(reply)
    for mark in marks:
        if mark.by == "box" and mark is marks[0]:
            joined = [_main_number(text, is_first=True) or "" for text in final_boxes(reply)]
            if len({frozenset(values_of(number)) for number in joined if number}) > 1:
                return Found(", ".join(joined), True)
        statement = sentences(mark.text)[:1] if mark.by == "words" else [mark.text]
        if statement and _is_hedged(statement[0]):
            return None
        if number := statement and _main_number(statement[0], is_first=True):
            return Found(number, True)
    # A reply may be the answer alone, with its reasons after it.
    opening = sentences(reply[:200])[:1]
    if opening and re.fullmatch(r"\W*[\d,]+(?:\.\d+)?\W*", alpha2digit(opening[0], "en", 0)):
        is_list = re.match(r"\W*[12][.)]\s", reply)
        if not is_list and (number := _main_number(opening[0])):
            return Found(number, False)
    for at, sentence in enumerate(closing_sentences(reply)):
        # "One" is too common a word to be looked for further back.
        if number := _main_number(sentence, in_words=at == 0):
            return None if _is_hedged(sentence) or not values_of(number) else Found(number, False)
    return None


def _is_hedged(sentence: str) -> bool:
    return bool(
        re.search(r"\beither \W{0,3}\d[^.]{0,30} or \W{0,3}\d|^\W*\d+ or \d+\W*$", sentence)
    )


def _main_number(sentence: str, is_first: bool = False, in_words: bool = True) -> str | None:
    """The number that a sentence asserts: one in bold, a sum's result, or its main clause's.

    Of several, a marked answer leads with its own, and a closing sentence ends on it.
    """
    text = _plain(sentence[-_LONGEST_SENTENCE:])
    if in_words:
        text = _with_figures(text)
    # Brackets that hold words, or that end the sentence, are a remark. Others are a part of a sum.
    text = re.sub(r"(?<=\S) \((?=[^()]*[^\W\d]{2})[^()]*\)|(?<=[\w*]) \([^()]*\)\W*$", "", text)
    # What is in bold is the answer, in whichever clause it stands.
    for clause in sorted(clauses(text), key=lambda one: not (is_first or _BOLD.search(one))):
        before, equals, result = clause.rpartition("=")
        bold = [number for number in map(_bold_number, _BOLD.finditer(result)) if number]
        if bold and not (is_first and re.match(r"[\W_]*\d", clause) and not equals):
            return bold[0 if is_first else -1]
        matches = [match for match in _NUMBER.finditer(result) if not _is_label(match)]
        totals = [match for match in matches if "total of" in result[: match.start()][-12:]]
        main = totals or [match for match in matches if not _is_circumstance(match)] or matches
        if main:
            is_led = is_first or (equals and re.match(r"[\W_]*\d", result))
            return _bare(main[0 if is_led else -1][0])
        if equals and (numbers := numbers_in(before)) and is_first:
            return numbers[0]
    return None


def _with_figures(text: str) -> str:
    """With numbers in words as figures. Beside figures, "one" is more often a pronoun."""
    if re.search(r"\d", text):
        text = re.sub(r"(?i)(?<![\w*-])one(?! (?:hundred|thousand|million))\b", "a", text)
    parts = re.split(rf"((?<=\d) (?:{'|'.join(_SCALES)}))", text)
    return "".join(part if at % 2 else alpha2digit(part, "en", 0) for at, part in enumerate(parts))


def _bold_number(bold: re.Match[str]) -> str | None:
    """A label, as in "**Step 3:**", is no answer."""
    text, following = bold[1] or bold[2], bold.string[bold.end() :][:1]
    if (
        (text + following).rstrip().endswith(":")
        or text.startswith("Step")
        or _is_circumstance(bold)
    ):
        return None
    return _main_number(text.replace("*", "").replace("bf{", ""), in_words=False)


def _is_circumstance(number: re.Match[str]) -> bool:
    before, after = number.string[: number.start()][-40:], number.string[number.end() :][:30]
    is_total = re.match(r"(?: \w+)? (?:total|in total|in all|altogether)\b", after)
    return bool(_CIRCUMSTANCE.search(before)) and not (is_total and before[-1:] == "$")


def _is_label(number: re.Match[str]) -> bool:
    """Whether it is an ordinal or a part of a compound, as in "a 330-page book"."""
    return bool(re.match(r"(?:st|nd|rd|th)\b|-[a-z]", number.string[number.end() :][:4]))


def _plain(text: str) -> str:
    text = re.sub(r"(?<=\d) ?(?=\\[dt]?frac)", " ", text)
    for pattern, plain in (*_LATEX, *_SPELLINGS):
        text = re.sub(pattern, plain, text)
    return text


def _bare(number: str) -> str:
    return re.sub(r"[,$€£₹]", "", number)


def numbers_in(text: str) -> list[str]:
    """Each number, without its currency sign and separators."""
    for pattern, plain in _LATEX:
        text = pattern.sub(plain, text)
    return [_bare(match[0]) for match in _NUMBER.finditer(text)]


def values_of(number: str) -> set[Fraction]:
    """The values that a number may mean: "1.5 million" is 1500000, or 1.5 if asked in millions."""
    match = _NUMBER.fullmatch(number)
    if match is None or len(number) > _MAX_DIGITS:
        return set()
    value = Fraction(match["digits"]) * Fraction(10) ** int(match["power"] or 0)
    value = (-value if match["sign"] else value) / int(match["under"] or 1)
    return {value, value * _SCALES.get(match["scale"], 1)}


def judge_number(text: str, gold: str, cut_off: bool) -> Row:
    expected, found = gold_number(gold), final_answer(text, final_number)
    is_right = bool(found and values_of(found.text) & values_of(expected))
    return outcome_of(found, is_right, cut_off)


def gold_number(answer: str) -> str:
    text = answer.rpartition("####")[2].strip()
    if _UNREAD_MINUS.fullmatch(text):
        raise InputError(f"the gold answer {text!r} looks negative: write it with '-' in front")
    numbers = numbers_in(text)
    if len(numbers) != 1 or FORMULA_ERROR.fullmatch(text):
        raise InputError(
            f"the gold answer {answer[-60:]!r} must be one number, or end in '#### NUMBER'"
        )
    return numbers[0]
