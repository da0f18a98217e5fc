"""Multiple-choice answers."""

import re

from quantgate.tasks.answers import Found, boxes, stated_answers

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
