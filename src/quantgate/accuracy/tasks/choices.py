"""Reads the letter that a model's output gives as its choice, and grades it."""

import re
from collections.abc import Iterator
from functools import partial

from quantgate.accuracy.tasks.answers import (
    Found,
    final_answer,
    final_boxes,
    marked_answers,
    outcome_of,
)
from quantgate.accuracy.tasks.prose import closing_sentences, sentences
from quantgate.data.layouts import Row
from quantgate.errors import InputError

_MARKUP = re.compile(r"\\(?:textbf|text|mathbf|mathrm)|\\[()\[\]]|[*_$`{}\"]")
_OPTION = r"(?:option|choice|letter|answer|statement|antwort|opción|réponse|(?:a )?letra|选项)"
# A letter before one of these words is a choice. Before any other, "A" and "I" are English, and
# the rest name something, as in "B cells".
_VERBS = (
    r"(?:is|was|are|because|since|as|which|would|should|must|and|or|best|correct|it|here|then|for"
    r"|can|cannot|only|over|the|(?!cells|atoms|bonds|ions)[a-z]{2,}s)\b"
)
# A letter after a noun names something too, as in "vitamin D". These words are no nouns.
_LEADS = re.compile(
    rf"(?i)(?:^|[^a-z ]|\b(?:{_OPTION}s?|is|are|be|its|with|to|for|in|on|by|of|and|or|but|so|only"
    r"|than|that|thus|hence|therefore|choose|select|pick|say|think|towards?|la|ist|est|es|not"
    r"|leaves|leaving|makes|gives|matches|supports?|get|[a-z]+ly|[a-z]+ing)) *$"
)
_CLAUSE_END = re.compile(
    r"(?i)[;:] |,? (?=(?:but|although|while|whereas|because|since|so|rather than|instead of|than"
    r"|compared (?:to|with)|and not|not)\b)|, (?!(?:and |or )?\(?[a-j]\b\)?(?:,| and| or| are))"
)
_REJECTS = re.compile(
    r"(?i)\b(?:not|never|no|cannot|neither|none|wrong|incorrect|ruled? out|eliminat(?:es?|ed|ing)"
    r"|fails?|nowhere|than|instead of|compared|although|though|while|whereas|runner-up|tempting"
    r"|at first|too|violat\w+|false|miss(?:es)?|lacks?|ignores?|including)\b|n't|❌|不正确"
)
# What stands just before or just after a letter that is being chosen.
_CHOOSES = re.compile(
    rf"(?i)\b(?:is|ist|est|es|remains|it'?s|(?:must|should|to|will) be|go(?:ing)? with|choose"
    rf"|select|pick|leaves|leaving|left with|matches"
    rf"|(?:corresponds?|closest|points?(?: \w+ly)?) to)"
    rf"(?: {_OPTION})?:? [(*]*$"
)
_IS_CHOSEN = re.compile(
    r"(?i)[)*]* (?:best|(?:is |seems )?(?:the |my )?\W?(?:correct|right|best|most|answer|closest))"
)


def final_choice(reply: str, letters: str) -> Found | None:
    """The last marked letter, or else the one that the reply leads with or settles on."""
    if len({_leading(text, letters, True) for text in final_boxes(reply)} - {None}) > 1:
        return None
    for mark in marked_answers(reply):
        text = _MARKUP.sub("", mark.text)
        if re.match(rf"\W*[{letters}]\)?\s*(?:,|/|or|and)\s*\(?[{letters}]\b(?! [a-z])", text):
            return None
        letter = _leading(text, letters, True)
        if not letter and mark.by != "box":
            first = " ".join(sentences(mark.text)[:1])
            letter = _chosen(first, letters, True) or _chosen(first, letters, False)
        if letter:
            return Found(letter, True)
    closing = [*closing_sentences(reply)]
    lines = [line for line in reply.splitlines() if line.strip()]
    listed = [line for line in lines if _leading(line, letters)]
    approved = {_leading(line, letters) for line in listed if _approves(line)}
    # Where it goes through the choices one by one, what it says of one of them is no choice.
    each = listed[-len(letters) :] if len(listed) > 1 else []
    unlisted = [one for one in closing if not any(one in line for line in each)]
    # A sentence that plainly chooses comes before a later one that only names a letter.
    found = (_chosen(one, letters, plainly) for plainly in (True, False) for one in unlisted)
    letter = next(filter(None, found), None)
    if closing and len(listed) == 1 and listed[0] in (lines[0], lines[-1]):
        is_discussed = re.search(
            r"^[^)]{0,12}\)\W* (?:is|fails|would|can'?(?:no)?t|does)\b", listed[0]
        )
        letter = letter if is_discussed else _leading(listed[0], letters)
    letter = letter or (approved.pop() if len(approved) == 1 else None)
    return Found(letter, False) if letter else None


def _leading(text: str, letters: str, is_answer: bool = False) -> str | None:
    """The choice that `text` begins with: "(b)", "C) 12 eV", or in an answer, also "C because"."""
    either = letters + letters.lower()
    forms = [
        rf"\[?[(\[']([{either}])[)\]']",
        rf"[(\[]([{letters}])[.:] ",
        rf"([{either}])(?:[.):]?\s*$|[.)]\s+)",
        rf"([{letters}]):\s",
    ]
    if is_answer:  # What an operator or another word follows is a formula or a name.
        forms.append(
            rf"([{letters}])(?=[,.;!]|[^\x00-\u2fff]|\s+[—–(-]|\s*[^\w\s=\\<>≈∝^/+'-]| {_VERBS})"
        )
    start = rf"[\s>#•✅❌-]*(?:(?i:{_OPTION}|la)\s+)?"
    found = re.match(rf"{start}(?:{'|'.join(forms)})", _MARKUP.sub("", text[:200]))
    return next(filter(None, found.groups())).upper() if found else None


def _approves(line: str) -> bool:
    return bool(re.search(r"(?i)\b(?:correct|true|yes)\b|[✅✓✔]", line)) and not _REJECTS.search(
        line
    )


def _chosen(sentence: str, letters: str, plainly: bool) -> str | None:
    """The last letter that a sentence `plainly` chooses, or else that a clause names alone."""
    small = rf"(?<=\()[{letters.lower()}](?=\))|(?<=[Oo]ption )[{letters.lower()}]\b(?! [a-z])"
    sentence = re.sub(small, lambda letter: letter[0].upper(), sentence)
    if re.search(rf"\b[{letters}]\W{{0,3}} or (?:\w+ )?\W{{0,3}}[{letters}]\b", sentence):
        return None
    chosen = None
    for clause in [sentence] if plainly else _CLAUSE_END.split(sentence):
        named = [*_mentions(clause, letters)]
        if plainly:
            chosen = next((one[0] for one in reversed(named) if _is_plainly_chosen(one)), None)
        elif len({one[0] for one in named}) == 1 and not _REJECTS.search(clause):
            chosen = named[0][0]
    return chosen


def _is_plainly_chosen(letter: re.Match[str]) -> bool:
    before, after = letter.string[: letter.start()][-60:], letter.string[letter.end() :][:40]
    verb = _CHOOSES.search(before)
    is_denied = verb and re.search(
        r"(?:\bnot|n't|never|\bif \w+|thought \w+) $", before[: verb.start()]
    )
    return bool(_IS_CHOSEN.match(after) or (verb and not is_denied))


def _mentions(clause: str, letters: str) -> Iterator[re.Match[str]]:
    """Each letter that names a choice."""
    for found in re.finditer(rf"(?<![A-Za-z0-9°\\'-])[{letters}](?![A-Za-z0-9'_^-])", clause):
        before, after = clause[: found.start()][-30:], clause[found.end() :][:30]
        is_set_off = re.search(rf"(?i)(?:{_OPTION} ?[(*]*|\*\*\(?|\(|\[)$", before)
        is_article = found[0] in "AI" and re.match(
            r" (?!is|it is|has|was|fits|gives|matches|and|or)[a-z]", after
        )
        is_name = re.match(rf" (?!{_VERBS})[a-z]| ?[=<>≈∝]", after) and not _CHOOSES.search(before)
        if is_set_off or not (is_article or is_name or not _LEADS.search(before)):
            yield found


def judge_choice(text: str, gold: str, cut_off: bool, letters: str) -> Row:
    letter = gold.strip().strip("()").upper()
    if len(letter) != 1 or letter not in letters:
        raise InputError(
            f"'gold_answer' must be a letter from A to {letters[-1]}. A file that holds the "
            "answer's text is from a run whose model never saw the choices: generate it again."
        )
    found = final_answer(text, partial(final_choice, letters=letters))
    return outcome_of(found, bool(found and found.text == letter), cut_off)
