"""Extracts the final answer from a model's output, and grades numbers and choices.

Every function takes time in proportion to its text, since a broken build loops.
"""

import json
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice, pairwise
from typing import Any, NamedTuple

from quantgate.data.layouts import Row
from quantgate.data.tables import FORMULA_ERROR
from quantgate.errors import InputError

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_NEW_QUESTION = re.compile(
    r"\n[ \t*#]{0,8}(?:Question|Problem|Q)(?: \d{1,3})?[ *]{0,3}:", re.IGNORECASE
)
_CONCLUDED = re.compile(
    r"####[ \t]*\S{0,2}\d|\\boxed|\banswer(?: is|\W{0,3}:) *\S|^A: ", re.IGNORECASE | re.MULTILINE
)
# "The answer is", "Final answer:", "the correct option is".
_SAYS_ANSWER = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:choice|option))"
    r"[*_ ]{0,4}(?::|=|is\b:?|would be\b|should be\b)",
    re.IGNORECASE,
)
# `<answer>A</answer>`, and `"answer": "A"` in JSON.
_TAGS_ANSWER = re.compile(r"""<answer>|["'](?:final[_ ]?)?answer["'] ?:""", re.IGNORECASE)
# What may stand between two boxes of one answer, once markup is gone: ", and x_2 =".
_JOINER = re.compile(r"(?:[,;]|and|or)+(?:[a-z]\w{0,2}=)?")
_LAYOUT = re.compile(r"\\(?:text\w{0,2}|q?quad|[^a-z])|[\s$*{}]")
_MOST_BOXES = 32
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[.!?]\*\*)\s|\n")
_ORDINAL = re.compile(r"(?<=\d)\^?\{?(?:\\(?:text|mathrm)\{ ?)?(?:st|nd|rd|th)\b(?: ?\}){0,2}")
_IN_BASE = re.compile(r"\w[\w.]{0,99}?_\{?(\d{1,2})\}?")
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
# GSM8K's answer line. A Markdown heading such as "#### 1. Add the eggs" is not one.
_HASHES = re.compile(r"####[ \t]*([^\w\n]{0,4}\d[^\n]*)")
_HEADING = re.compile(r"\W{0,4}\d{1,2}[.):]\W{1,4}[^\W\d]")
_SHORT_A = re.compile(r"^A:([^\w\n]{0,4}\d[\d,./]*[^\d\n]{0,20})$", re.MULTILINE)
# A minus that trails or stands apart, a dash for one, or an accountant's brackets. `_NUMBER` would
# read each as positive.
_UNREAD_MINUS = re.compile(
    r"[$€£]?(?:[\d.,]*\d ?-|(?:[–—] *|[-−] +)[$€£]?[\d.,]+|\([$€£]?[\d.,]+\))"
)
_SUM = re.compile(r"^[\d\s$.,()*/+×÷x\\-]*\d[\s)]*=")


class Found(NamedTuple):
    text: str
    # Whether the model marked this as its answer, as with a box or "the answer is".
    marked: bool


def own_reply(text: str) -> str:
    """The reply, without a further question that the model went on to ask itself."""
    concluded = _CONCLUDED.search(text)
    for match in _NEW_QUESTION.finditer(text):
        last_line = text[max(0, match.start() - 300) : match.start()].rstrip().rpartition("\n")[2]
        ends_on_figure = bool(re.search(r"\d", last_line)) and last_line[-1] in ".!0123456789"
        has_concluded = concluded is not None and concluded.end() <= match.start()
        if has_concluded or (ends_on_figure and not last_line.startswith("#")):
            return text[: match.start()]
    return text


class Box(NamedTuple):
    start: int
    end: int
    content: str


def boxes(text: str) -> Iterator[Box]:
    """Each outermost `\\boxed{...}` that is closed, with the positions of its braces."""
    opens = {match.end() - 1 for match in _BOX.finditer(text)}
    if not opens:
        return
    stack: list[int] = []
    found: list[tuple[int, int]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            stack.append(brace.start())
        elif brace[0] == "}" and stack:
            start = stack.pop()
            if start in opens:
                while found and found[-1][0] > start:
                    found.pop()
                found.append((start, brace.start()))
    for start, end in found:
        if content := text[start + 1 : end].strip():
            yield Box(start, end, content)


def final_boxes(text: str) -> list[str]:
    """The last box, and those joined to it by a comma, "and" or "or". Each is given once."""
    found = [*boxes(text)][-_MOST_BOXES:]
    joined = found[-1:]
    for later, earlier in pairwise(reversed(found)):
        gap = text[earlier.end + 1 : later.start].rpartition("\\")[0]
        if len(gap) > 100 or not _JOINER.fullmatch(_LAYOUT.sub("", gap)):
            break
        joined.insert(0, earlier)
    return list(dict.fromkeys(box.content for box in joined))


def without_ordinal(answer: str) -> str:
    """Remove ordinal suffixes, so that `15^{\\text{th}}` is 15."""

    def unbalanced(match: re.Match[str]) -> str:
        return "}" * (match[0].count("}") - match[0].count("{"))

    return _ORDINAL.sub(unbalanced, answer)


def in_other_bases(left: str, right: str) -> bool:
    """Whether both are numerals with a base, as in `41_7`, and the bases differ."""
    plain = (re.sub(r"\\text\w{0,2}|[\s{}()]", "", text) for text in (left, right))
    bases = {match[1] for match in map(_IN_BASE.fullmatch, plain) if match}
    return len(bases) == 2


def stated_answers(text: str) -> Iterator[str]:
    """What follows each "the answer is", up to the end of its line: the last one first."""
    matches = [*_SAYS_ANSWER.finditer(text), *_TAGS_ANSWER.finditer(text)]
    ends = sorted((match.end() for match in matches), reverse=True)
    for following in dict.fromkeys(text[end : end + 400] for end in ends):
        lines = following.partition("</answer>")[0].splitlines()
        # The answer may be displayed on a line of its own.
        yield next((line for line in lines if re.search(r"[^\W_]", line)), "").strip()


def _last_sentence(text: str, holding: str) -> str:
    """The last sentence near the end of `text` in which the pattern `holding` occurs."""
    sentences = reversed(_SENTENCE_END.split(text[-2000:]))
    return next((sentence for sentence in sentences if re.search(holding, sentence)), "")


def outcome_of(found: Found | None, is_right: bool, cut_off: bool) -> Row:
    """The graded columns. A cut-off output is `truncated` unless it marked its answer."""
    if cut_off and not (found and found.marked):
        return {"extracted": None, "correct": False, "outcome": "truncated"}
    if found is None:
        return {"extracted": None, "correct": False, "outcome": "unparsed"}
    outcome = "correct" if is_right else "wrong"
    return {"extracted": found.text, "correct": is_right, "outcome": outcome}


_MARKUP = re.compile(r"\\(?:text|textbf|mathbf|mathrm)|\\[()\[\]]|[*_$`{}\"]")
_LEAD = r"\s*(?:(?i:option|choice|letter)\s+)?"
# "A" and "I" before an ordinary word are English, not choices.
_AS_WORD = r"(?![AI] (?!(?:is|because|since|as|which)\b)[a-z])"
_CHOOSES = r"\b(?:is|be|choose|select|pick|with|to|matches):? +(?:option |choice )?"


def final_choice(reply: str, letters: str) -> Found | None:
    """The chosen letter: from a box, a stated answer, the start of a line or the last sentence."""
    either_case = letters + letters.lower()
    # "(b)", or the start of "(B. False, True)".
    bracketed = rf"[(\[]([{either_case}])[)\]]|[(\[]([{letters}])[.:] "
    alone = rf"([{either_case}])[.)]?\s*$|'([{either_case}])'"
    stated = re.compile(rf"{_LEAD}(?:{bracketed}|{alone}|{_AS_WORD}([{letters}])(?![\w'-]))")
    hedged = re.compile(rf"\s*(?:,|/|or|and)\s*\(?[{letters}]\b(?! [a-z])")
    boxed = [box.content for box in boxes(reply)][::-1]
    joined = (stated.match(_MARKUP.sub("", text)) for text in final_boxes(reply))
    if len({_letter(match, True) for match in joined if match}) > 1:
        return None
    for text in dict.fromkeys([*boxed, *stated_answers(reply)]):
        plain = _MARKUP.sub("", text)
        if match := stated.match(plain):
            return None if hedged.match(plain, match.end()) else _letter(match, marked=True)
    sentence = _last_sentence(reply, r"\w")
    named = rf"(?:\(|\*\*\(?)([{letters}])(?:\)|\.?\*\*)"
    chosen = re.search(_CHOOSES + named, sentence)
    if chosen and len(set(re.findall(named, sentence))) == 1:
        is_denied = re.search(r"\b(?:not|never|cannot)\b|n't", sentence[: chosen.start()])
        return None if is_denied else _letter(chosen, marked=False)
    lines = [line for line in _MARKUP.sub("", reply).splitlines() if line.strip()]
    opening = re.compile(rf"\s*+(?:{bracketed}|{alone}|([{letters}])[.):]\s)")
    # A reply that goes through the choices one by one has not chosen.
    matches = [match for match in map(opening.match, lines) if match]
    if len(matches) == 1 and matches[0].string in (lines[0], lines[-1]):
        return _letter(matches[0], marked=False)
    return None


def _letter(match: re.Match[str], marked: bool) -> Found:
    return Found(next(filter(None, match.groups())).upper(), marked)


_OPENING = re.compile(r"[{\[]")
# Each attempt can read to the end of the text, so their number is bounded.
_ATTEMPTS = 200


def _refuse_constant(constant: str) -> None:
    raise ValueError(constant)


def json_values(text: str) -> Iterator[Any]:
    """Each outermost valid object or array, whether in a code fence or among prose."""
    reached = 0
    decoder = json.JSONDecoder(parse_constant=_refuse_constant)
    for match in islice((m for m in _OPENING.finditer(text) if m.start() >= reached), _ATTEMPTS):
        try:
            value, reached = decoder.raw_decode(text, match.start())
            json.dumps(value, ensure_ascii=False).encode()  # A lone surrogate cannot be stored.
        except json.JSONDecodeError as error:
            reached = error.pos  # What is nested in a broken value is not an answer.
        except (ValueError, RecursionError):
            continue
        else:
            yield value


def same_json(left: Any, right: Any) -> bool:
    """Whether two JSON values are equal. Unlike in Python, true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same_json(left[k], right[k]) for k in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same_json, left, right))
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)


def final_number(reply: str) -> Found | None:
    """The numeric answer: from a box or `####`, else a stated answer, else the last sentence."""
    strong = [(box.start, box.content) for box in boxes(reply)]
    hashes = [(m.start(), m[1]) for m in _HASHES.finditer(reply) if not _HEADING.match(m[1])]
    if strong and strong[-1] > max(hashes, default=(-1, "")):
        joined = [n for text in final_boxes(reply) for n in _result_in(text)[:1]]
        if len({frozenset(values_of(number)) for number in joined}) > 1:
            return Found(", ".join(joined), True)
    for text in dict.fromkeys(text for _, text in sorted(strong + hashes, reverse=True)):
        if numbers := _result_in(text):
            return Found(numbers[0], True)
    for text in [*stated_answers(reply), *reversed(_SHORT_A.findall(reply))]:
        while match := _SUM.match(text):  # "The answer is 3 + 4 = 7".
            text = text[match.end() :]
        if numbers := numbers_in(text):
            bold = None if re.match(r"[\W_]*\d", text) else _bold_number(text)
            return Found(bold or numbers[0], True)
    if bold := _bold_number(_last_sentence(reply, r"\d")):
        return Found(bold, False)
    numbers = numbers_in(reply)
    return Found(numbers[-1], False) if numbers else None


def _result_in(text: str) -> list[str]:
    return numbers_in(text.rpartition("=")[2])


def _bold_number(sentence: str) -> str | None:
    """The last figure that is set in bold. A label, as in "**Step 3:**", is not one."""
    for bold in reversed([*_BOLD.finditer(sentence)]):
        rest = sentence[bold.end() :]
        is_label = (bold[1] + rest[:1]).rstrip().endswith(":") or bold[1].startswith("Step")
        numbers = _result_in(bold[1])
        # In "**6** x 9 = 54" it is a term.
        if len(numbers) == 1 and not is_label and "=" not in rest:
            return numbers[0]
    return None


def numbers_in(text: str) -> list[str]:
    """Each number, without its currency sign and separators."""
    for pattern, plain in _LATEX:
        text = pattern.sub(plain, text)
    return [re.sub(r"[,$€£₹]", "", match[0]) for match in _NUMBER.finditer(text)]


def values_of(number: str) -> set[Fraction]:
    """The values that a number may mean: "1.5 million" is 1500000, or 1.5 if asked in millions."""
    match = _NUMBER.fullmatch(number)
    if match is None or len(number) > _MAX_DIGITS:
        return set()
    value = Fraction(match["digits"]) * Fraction(10) ** int(match["power"] or 0)
    value = (-value if match["sign"] else value) / int(match["under"] or 1)
    return {value, value * _SCALES.get(match["scale"], 1)}


def judge_number(text: str, gold: str, cut_off: bool) -> Row:
    expected, found = gold_number(gold), final_number(own_reply(text))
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


def judge_choice(text: str, gold: str, cut_off: bool, letters: str) -> Row:
    letter = gold.strip().strip("()").upper()
    if len(letter) != 1 or letter not in letters:
        raise InputError(
            f"'gold_answer' must be a letter from A to {letters[-1]}. A file that holds the "
            "answer's text is from a run whose model never saw the choices: generate it again."
        )
    found = final_choice(own_reply(text), letters)
    return outcome_of(found, bool(found and found.text == letter), cut_off)
