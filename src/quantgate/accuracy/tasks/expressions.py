"""Reads the expression that a model's output gives as its answer, and grades it."""

import re

from text_to_num import alpha2digit

from quantgate.accuracy.tasks import answers
from quantgate.accuracy.tasks.answers import Found, outcome_of
from quantgate.accuracy.tasks.equivalence import TIME_LIMIT, Equivalence
from quantgate.accuracy.tasks.prose import clauses, closing_sentences, sentences
from quantgate.data.layouts import Row

_ORDINAL = re.compile(r"(?<=\d)\^?\{?(?:\\(?:text|mathrm)\{ ?)?(?:st|nd|rd|th)\b(?: ?\}){0,2}")
_IN_BASE = re.compile(r"\w[\w.]{0,99}?_\{?(\d{1,2})\}?")
_DELIMITED = re.compile(r"\$\$?([^$]+)\$|\\[(\[](.+?)\\[)\]]|\*\*([^*]+)\*\*")
# Figures and symbols with no words between them, but for those of functions.
_BARE = re.compile(
    r"[-−(\[]*(?:[\d√π∞]|\\[a-z]|\b[a-z](?= ?[=^+∈<>≤≥]))"
    r"(?:\\[a-z]+|[^a-zA-Z\n@]|\b(?:[b-z]|pi|sqrt)\b|(?<=\d)[a-z]\b)*"
)
# Plain text and Unicode, as the LaTeX that math-verify reads.
_AS_LATEX = (
    (r"(?<![\\a-zA-Z])pi\b|π", r"\\pi "),
    (r"(?:(?<!\\)\bsqrt|√)(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}"),
    (r"(?<=\d)\\[,!](?=\d{3})", ""),
    (r"\\langle(.*)\\rangle", r"(\1)"),
    (r"(?<!\d)(\d{1,30})\.(\d{0,30})\\overline\{(\d{1,30})\}", lambda m: _repeating(*m.groups())),
    (r"\\[bB]igg?[lr]?(?![a-z])|(?<!\\)\\ ", ""),
    (r"(?<=\d)\{,\}(?!\d{3}\b)", "."),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"_\{\\text\{(\d+)\}\}", r"_{\1}"),
    ("∪", r"\\cup "),
    ("∈", r"\\in "),
    ("≤", r"\\le "),
    ("≥", r"\\ge "),
    ("±", r"\\pm "),
    (r"\\mathrm\{([ei])\}", r"\1"),
    (r"\\tfrac", r"\\frac"),
    ("−", "-"),
    ("∞", r"\\infty "),
    ("°", r"^\\circ "),
    ("[×·]", r"\\cdot "),
)
_ROW_SPACING = re.compile(r"(?<=\\\\)\[\d+pt\]")
_COLUMN = re.compile(r"^\\begin\{[pb]matrix\}(.*)\\end\{[pb]matrix\}$")
# The first of Unicode's private characters, which stand for spans of text here.
_PRIVATE_USE = 0xE000
_WITH_COLON = re.compile(r"\d+:\d+")


def judge_expression(text: str, gold: str, cut_off: bool, equivalence: Equivalence) -> Row:
    gold, boxed = ", ".join(answers.final_boxes(gold)) or gold, answers.final_boxes(text)
    found = answers.final_answer(text, final_expression)
    if found is None or (cut_off and not found.marked):
        return outcome_of(None, False, cut_off)
    is_equal = _by_spelling(gold, found.text)
    if is_equal is None:
        is_equal = _is_equal(gold, found.text, equivalence)
    if is_equal is None:
        note = {"note": f"not shown to be equal within {TIME_LIMIT:g} s"}
        return outcome_of(found, False, cut_off) | note
    if len(boxed) > 1 and found.text == ", ".join(boxed) and not is_equal:
        # They may be one value in several forms.
        is_equal = all(_is_equal(gold, box, equivalence) for box in boxed)
    return outcome_of(found, is_equal, cut_off)


def _is_equal(gold: str, answer: str, equivalence: Equivalence) -> bool | None:
    """40% is 40 or 0.4. math-verify reads a percentage only with some versions of its parser."""
    pair = _as_latex(gold), _as_latex(answer)
    for percent in ("", "/100") if "%" in gold + answer else ("",):
        is_equal = equivalence.check(*(re.sub(r" ?\\?%", percent, one) for one in pair))
        if is_equal is not False:
            break
    return is_equal


def final_expression(reply: str) -> Found | None:
    """The last marked expression, or else the one that the closing sentence is about."""
    marks = answers.marked_answers(reply)
    if any(mark.by == "box" for mark in marks):
        # Words after a box restate it loosely, unless they give another as the final answer.
        marks = [one for one in marks if one.by != "words" or _is_final(one, reply)]
    for mark in marks:
        if mark.by == "box":
            return Found(", ".join(answers.final_boxes(reply)), True)
        if mark.by == "tag" and mark.text:
            return Found(mark.text.strip("$"), True)
        statement = " ".join(sentences(mark.text)[:1]).strip("*. ")
        is_short = statement and len(statement.split()) <= 2
        if text := _main_expression(statement, True) or (statement if is_short else None):
            return Found(text, True)
    for at, sentence in enumerate(closing_sentences(reply)):
        if text := _main_expression(sentence, False) or (None if at else _in_words(sentence)):
            return Found(text, False)
    return None


def _is_final(mark: answers.Marked, reply: str) -> bool:
    says_final = "final" in reply[max(mark.at - 8, 0) : mark.at + 8].lower()
    return says_final and "boxed" not in mark.text and bool(re.match(r"[*: ]*[$\\\d-]", mark.text))


def _main_expression(sentence: str, is_first: bool) -> str | None:
    """Of several, a marked answer leads with its own, and a closing sentence ends on it."""
    spans: list[str] = []

    def set_aside(span: re.Match[str]) -> str:
        if len(re.findall("[a-z]{2,} ", span[3] or "")) > 2:  # A whole sentence may be in bold.
            return span[3]
        spans.append(next(filter(None, span.groups())))
        return "" if spans[-1].rstrip().endswith(":") else f"@{chr(_PRIVATE_USE + len(spans) - 1)}"

    # Each delimited expression stands as one word, so that its commas end no clause.
    text = re.sub(
        r" \((?=[^()]*[a-z]{2,} )[^()]*\)", "", _DELIMITED.sub(set_aside, sentence.replace("@", ""))
    )
    # "The remainder when 7 is divided by 5 is 2" ends on its answer.
    ending = re.search(r"^(?:(?! is ).)* (?:when|after) .* is ([^a-z]+)$", text)
    for clause in [ending[1]] if ending else clauses(text):
        found = [
            spans[ord(one[0][1]) - _PRIVATE_USE] if one[0][0] == "@" else one[0]
            for one in re.finditer(rf"@.|{_BARE.pattern}", clause)
        ]
        if len(found) > 1 and re.fullmatch(r"[^@]*@.(?:(?:,|,? or|,? and) @.)+\W*", clause):
            return ", ".join(one.rpartition("=")[2] for one in found)
        # What is delimited comes before a bare figure, unless that follows "is".
        if "@" in clause and not re.search(r"\bis [^a-z@]*$", clause):
            found = [spans[ord(name) - _PRIVATE_USE] for name in re.findall("@(.)", clause)]
        if found:
            text = found[0 if is_first else -1].strip("*$.,;:!? ")
            # In a chain of equations, the last side is the result.
            return text.rpartition("=")[2] if text.count("=") > 1 and "," not in text else text
    return None


def _in_words(sentence: str) -> str | None:
    """A number or a simple fraction that is spelt out at the end of the sentence."""
    text = alpha2digit(sentence.replace("-", " "), "en", 0)
    found = re.search(
        r"(-?\d+)(?: (?:(\d+)(?:th|rd)s?|(half)))?\W*$", re.sub("(negative|minus) ", "-", text)
    )
    return found and f"{found[1]}/{found[2] or (2 if found[3] else 1)}"


def _by_spelling(gold: str, answer: str) -> bool | None:
    """Whether they are equal, where their spelling settles it."""
    left, right = (re.sub(r"\\text\w{0,2}|[\s{}$]", "", one) for one in (gold, answer))
    if "".join(gold.split()) == "".join(answer.split()):
        return True
    if "_" in left and left == right:
        return True
    if left.isalpha() and len(left) > 2 and right.isalpha():
        return left.lower() == right.lower()
    # math-verify would divide: a time of 2:15 would be one of 4:30.
    times = _WITH_COLON.match(left), _WITH_COLON.match(right)
    if times[0] and times[1]:
        return times[0][0] == times[1][0]
    plain = (one.strip("()") for one in (left, right))
    bases = {match[1] for match in map(_IN_BASE.fullmatch, plain) if match}
    return False if len(bases) == 2 else None


def _repeating(whole: str, steady: str, period: str) -> str:
    """A recurring decimal, as a fraction."""
    top = int(whole + steady + period) - int(whole + steady)
    return f"\\frac{{{top}}}{{{'9' * len(period)}{'0' * len(steady)}}}"


def _as_latex(text: str) -> str:
    def unbalanced(ordinal: re.Match[str]) -> str:
        return "}" * (ordinal[0].count("}") - ordinal[0].count("{"))

    text = _ORDINAL.sub(unbalanced, _ROW_SPACING.sub("", text))
    if "&" not in text:  # A column vector may be written as a tuple.
        text = _COLUMN.sub(lambda column: "({})".format(column[1].replace("\\\\", ",")), text)
    for pattern, latex in _AS_LATEX:
        text = re.sub(pattern, latex, text)
    # A unit or a noun after the value.
    return re.sub(r"(?<=[\d}i])(?: +[a-z]{2,})+\s*$", "", text)
