"""Finds where a model's output gives its final answer, whatever kind of answer that is.

An answer is either *marked*, by a box, a tag or words such as "the answer is", or is left to the
output's closing sentences. Checks, notes, questions and what-ifs are passed over in both. Every
function takes time in proportion to its text, since a broken build loops.
"""

import json
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice, pairwise
from typing import Any, Literal, NamedTuple

from quantgate.accuracy.tasks.prose import SENTENCE_END, is_aside
from quantgate.data.layouts import Row

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_NEW_QUESTION = re.compile(
    r"\n[ \t*#]{0,8}(?:Question|Problem|Q)(?: \d{1,3})?[ *]{0,3}:", re.IGNORECASE
)
_CONCLUDED = re.compile(
    r"####[ \t]*\S{0,2}\d|\\boxed|\banswer(?: is|\W{0,3}:) *\S|^A: ", re.IGNORECASE | re.MULTILINE
)
# "Answer" in the languages in which models most often close.
_ANSWER = "answer|respuesta|resposta|réponse|antwort|risposta|ответ|उत्तर|答案|答え|正解|정답"
# "The answer is", "Final answer:", "the correct option is", a heading "Answer", or a ticked choice.
_SAYS_ANSWER = re.compile(
    rf"(?:(?<![a-z])(?:{_ANSWER}|alternativa(?= correc?ta))"
    r"|\b(?:correct|right|best|final|my|selected) (?:choice|option|result))"
    r"(?: (?:final\w?|correc?t[ae]|to (?:this|the) (?:question|problem))|, [^,.\n]{1,80},(?= is ))?"
    r"[*_ ]{0,4}"
    r"(?:[:=]|->|[-—] |→|[是为은는は]:?|(?=\n)"
    r"|(?:is|est|es|é|ist|(?:would|should|must|will) be)\b:?)"
    r"|故选|^[-* ]{0,4}\[x\](?= \(?[a-j][.):])"
    r"|^[*#> ]{0,8}(?:result|choice|final|solution(?=\W*[^\n]{1,60}\s*\Z))[* ]{0,3}:",
    re.IGNORECASE | re.MULTILINE,
)
# `<answer>A</answer>`, and `"answer": "A"` in JSON.
_TAGS_ANSWER = re.compile(
    r"""<(?:final_)?answer>|["'](?:final[_ ]?|correct[_ ]?)?(?:answer|choice|result)["'] ?:""",
    re.IGNORECASE,
)
_JSON_VALUE = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^,}\n]*)""")
# GSM8K's answer lines. A Markdown heading such as "#### 1. Add the eggs" is not one.
_ANSWER_LINE = re.compile(
    r"####[ \t]*(?!\W{0,4}\d{1,2}[.):]\W{1,4}[^\W\d])([^\w\n]{0,4}\d[^\n]*)"
    r"|^A:([^\w\n]{0,4}\d[\d,./]*[^\d\n]{0,20})$",
    re.MULTILINE,
)
# What may stand between two boxes of one answer, once markup is gone: ", and x_2 =".
_JOINER = re.compile(r"(?:[,;]|and|or)+(?:[a-z]\w{0,2}=)?")
_LAYOUT = re.compile(r"\\(?:text\w{0,2}|q?quad|[^a-z])|[\s$*{}]")
_MOST_BOXES = 32
# What is struck out, an end-of-turn mark that was left in, and tags that close after the answer.
_NOISE = re.compile(r"~~[^~\n]{1,200}~~|<\|\w{1,30}\|>|</?(?:s|end_of_turn|eos)>")
_RETRACTS = re.compile(
    r"(?i)\b(?:(?:wait|actually|hmm|oops|sorry|hold on)[,.!:—]* (?:no\b|that(?:'s| is| was) "
    r"(?:wrong|not|incorrect)|I (?:forgot|missed|made|mis\w+|(?:over|double-)?counted))"
    r"|scratch that|correction:)[^\w(]*"
)
# Such as ½ and ².
_FRACTION, _SUPERSCRIPTS = re.compile("[¼-¾⅐-⅞]"), re.compile("[⁰¹²³⁴-⁹⁻]+")
_MOST_MARKS, _LONGEST_STATEMENT = 50, 400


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
            text = text[: match.start()]
            break
    text = _FRACTION.sub(lambda found: f" {found[0]}", _NOISE.sub("", text))
    text = _SUPERSCRIPTS.sub(lambda found: f"^{{{found[0]}}}", text)
    text = re.sub("[₀-₉]+", lambda found: f"_{{{found[0]}}}", text)
    text = re.sub(r"\\boxed +(-?[\w.]*\w)", r"\\boxed{\1}", text)
    return unicodedata.normalize("NFKC", text).replace("’", "'").replace("\u2044", "/")


def final_answer(text: str, find: Callable[[str], Found | None]) -> Found | None:
    """What `find` reads in a model's reply. An answer that it takes back yields to the next."""
    reply = own_reply(text)
    *earlier, corrected = _RETRACTS.split(reply)
    return (find(corrected) if earlier else None) or find(reply)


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


class Marked(NamedTuple):
    """Text that the model marked as its answer."""

    at: int
    # "words" is the rest of a line, which may go on about other things.
    by: Literal["box", "tag", "words"]
    text: str


def marked_answers(reply: str) -> list[Marked]:
    """The marked answers, the last one first: a model that corrects itself marks another."""
    found = [Marked(box.start, "box", box.content) for box in [*boxes(reply)][-_MOST_MARKS:]]
    for match in [*_ANSWER_LINE.finditer(reply)][-_MOST_MARKS:]:
        # An answer that loops may be cut within its last number.
        is_cut = match.end() == len(reply) and re.search(rf"{re.escape(match[0])}\d", reply)
        found += [] if is_cut else [Marked(match.start(), "tag", match[1] or match[2])]
    for match in [*_TAGS_ANSWER.finditer(reply)][-_MOST_MARKS:]:
        found.append(Marked(match.start(), "tag", _tagged(reply, match)))
    for match in [*_SAYS_ANSWER.finditer(reply)][-_MOST_MARKS:]:
        if text := _stated(reply, match):
            found.append(Marked(match.start(), "words", text))
    return sorted(found, reverse=True)


def _tagged(reply: str, mark: re.Match[str]) -> str:
    rest = reply[mark.end() : mark.end() + _LONGEST_STATEMENT]
    if mark[0].startswith("<"):
        return rest.partition("</")[0].strip()
    value = _JSON_VALUE.match(rest)
    return value[1].strip("\"'").replace("\\\\", "\\") if value else ""


def _stated(reply: str, mark: re.Match[str]) -> str:
    """What follows "the answer is". Empty if that is no assertion of the model's own answer."""
    before = SENTENCE_END.split(reply[max(mark.start() - _LONGEST_STATEMENT, 0) : mark.start()])[-1]
    clause = re.split(r"[,;:] (?:so|but|and|then)\b|[;:] ", before)[-1]
    is_reported = re.search(
        r"(?i)\b(?:tempting|naive|obvious|wrong|incorrect|suggested|would say)\b", clause
    )
    is_supposed = is_aside(before) and not re.search(r"(?i)\b(?:so|thus|therefore|final)\b", before)
    # The answer may be displayed on a line of its own.
    rest = reply[mark.end() : mark.end() + _LONGEST_STATEMENT]
    is_in_bold = (before + mark[0]).count("**") % 2
    lines = rest.replace("**", "", is_in_bold).splitlines()
    text = next((line for line in lines if re.search(r"[^\W_]", line)), "").strip()
    first = SENTENCE_END.split(text)[0]
    is_denied = re.match(r"(?i)[\W_]*(?:not|no longer|never)\b", text) or first.endswith("?")
    is_unfinished = text.count("{") > text.count("}")
    return "" if is_reported or is_supposed or is_denied or is_unfinished else text


def outcome_of(found: Found | None, is_right: bool, cut_off: bool) -> Row:
    """The graded columns. A cut-off output is `truncated` unless it marked its answer."""
    if cut_off and not (found and found.marked):
        return {"extracted": None, "correct": False, "outcome": "truncated"}
    if found is None:
        return {"extracted": None, "correct": False, "outcome": "unparsed"}
    outcome = "correct" if is_right else "wrong"
    return {"extracted": found.text, "correct": is_right, "outcome": outcome}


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
