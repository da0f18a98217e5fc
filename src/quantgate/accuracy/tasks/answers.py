"""Extracts the final answer from a model's text: boxed, stated, multiple-choice or JSON."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

_THINK_END = re.compile(r"</think(?:ing)?>", re.IGNORECASE)
_THINK_START = re.compile(r"<think(?:ing)?>", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_NEW_QUESTION = re.compile(
    r"\n[ \t*#]{0,8}(?:Question|Problem|Q)(?: \d{1,3})?[ *]{0,3}:", re.IGNORECASE
)
_CONCLUDED = re.compile(
    r"####[ \t]*\S{0,2}\d|\\boxed|\banswer(?: is|\W{0,3}:) *\S|^A: ", re.IGNORECASE | re.MULTILINE
)
# "The answer is", "Final answer:", "the correct option is".
SAYS_ANSWER = re.compile(
    r"\b(?:answer|(?:correct|right|best) (?:choice|option))"
    r"[*_ ]{0,4}(?::|=|is\b:?|would be\b|should be\b)",
    re.IGNORECASE,
)


class Found(NamedTuple):
    text: str
    # Whether the model said that this is its answer, rather than only ending on it.
    marked: bool


def after_thinking(output: str) -> str:
    """The reply without its reasoning. A template may have opened `<think>` in the prompt."""
    return _THINK_START.split(_THINK_END.split(output)[-1], maxsplit=1)[0]


def own_reply(output: str) -> str:
    """The reply, without reasoning or a further question that the model went on to ask itself."""
    text = after_thinking(output)
    concluded = _CONCLUDED.search(text)
    for match in _NEW_QUESTION.finditer(text):
        last_line = text[max(0, match.start() - 300) : match.start()].rstrip().rpartition("\n")[2]
        ends_on_figure = re.search(r"\d", last_line) and last_line[-1] in ".!0123456789"
        if (concluded and concluded.end() <= match.start()) or (
            ends_on_figure and not last_line.startswith("#")
        ):
            return text[: match.start()]
    return text


def boxes(text: str) -> Iterator[tuple[int, str]]:
    """The position and content of each outermost `\\boxed{...}` that is closed."""
    opens = {match.end() - 1 for match in _BOX.finditer(text)}
    if not opens:
        return
    stack: list[int] = []
    found: list[tuple[int, int]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            stack.append(brace.start())
        elif brace[0] == "}" and stack and (start := stack.pop()) in opens:
            while found and found[-1][0] > start:
                found.pop()
            found.append((start, brace.start()))
    for start, end in found:
        if content := text[start + 1 : end].strip():
            yield start, content


def stated_answers(text: str) -> Iterator[str]:
    """What follows each "the answer is", up to the end of its line: the last one first."""
    for match in reversed(list(SAYS_ANSWER.finditer(text))):
        lines = text[match.end() : match.end() + 400].splitlines()
        # The answer may be displayed on a line of its own.
        yield next((line for line in lines if re.search(r"[^\W_]", line)), "").strip()


def outcome_of(found: Found | None, is_right: bool, cut_off: bool) -> dict[str, object]:
    if cut_off and not (found and found.marked):
        return {"extracted": None, "correct": False, "outcome": "truncated"}
    if found is None:
        return {"extracted": None, "correct": False, "outcome": "unparsed"}
    return {
        "extracted": found.text,
        "correct": is_right,
        "outcome": "correct" if is_right else "wrong",
    }


_MARKUP = re.compile(r"\\(?:text|textbf|mathbf|mathrm)|\\[()\[\]]|[*_$`{}\"]")
_LEAD = r"\s*(?:(?i:option|choice|letter)\s+)?"
# "A" and "I" before an ordinary word are English, not choices.
_AS_WORD = r"(?![AI] (?!(?:is|because|since|as|which)\b)[a-z])"


def final_choice(reply: str, letters: str) -> Found | None:
    """A box, a stated answer, or a reply that opens with its letter."""
    either_case = letters + letters.lower()
    bracketed = rf"[(\[]([{either_case}])[)\]]"
    alone = rf"([{either_case}])[.)]?\s*$"
    stated = re.compile(rf"{_LEAD}(?:{bracketed}|{alone}|{_AS_WORD}([{letters}])(?![\w'-]))")
    hedged = re.compile(rf"\s*(?:,|/|or|and)\s*\(?[{letters}]\b(?! [a-z])")
    for text in [*(content for _, content in reversed(list(boxes(reply)))), *stated_answers(reply)]:
        plain = _MARKUP.sub("", text)
        if match := stated.match(plain):
            return None if hedged.match(plain, match.end()) else _letter(match, marked=True)
    lines = [line for line in _MARKUP.sub("", reply).splitlines() if line.strip()]
    opening = re.compile(rf"\s*(?:{bracketed}|{alone}|([{letters}])[.):]\s)")
    # A reply that goes through the choices one by one has not chosen.
    matches = [match for line in lines if (match := opening.match(line))]
    if len(matches) == 1 and matches[0].string in (lines[0], lines[-1]):
        return _letter(matches[0], marked=False)
    return None


def _letter(match: re.Match[str], marked: bool) -> Found:
    return Found(next(filter(None, match.groups())).upper(), marked)


_OPENING = re.compile(r"[{\[]")
# Each attempt can read to the end of the text, so their number is bounded.
_ATTEMPTS = 200


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def json_values(output: str) -> Iterator[Any]:
    """Each outermost valid object or array, whether in a code fence or among prose."""
    text, decoder, reached = after_thinking(output), json.JSONDecoder(parse_constant=_refuse), 0
    for match in islice((m for m in _OPENING.finditer(text) if m.start() >= reached), _ATTEMPTS):
        try:
            value, reached = decoder.raw_decode(text, match.start())
            json.dumps(value, ensure_ascii=False).encode()  # Half a character cannot be stored.
        except json.JSONDecodeError as error:
            reached = error.pos  # What is nested in a broken value is not an answer.
        except (ValueError, RecursionError):
            continue
        else:
            yield value
