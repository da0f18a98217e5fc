"""Splits a model's prose into sentences and clauses, and tells which of them assert its answer."""

import re
from collections.abc import Iterator

SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\bi\.e\.)(?<!\be\.g\.)(?<!\bvs\.)(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\bDr\.)\s"
    r"|(?<=[.!?]\*\*)\s|(?<=。)|\n"
)
# How a sentence begins that is about something other than the answer.
_ASIDE = re.compile(
    r"(?i)[\W_]*(?:(?:and|but|so|now|also),? )?(?:(?:if|had|unless|otherwise|note|tip|indeed|please"
    r"|confidence|references?|fun fact|by the way|time taken|why not|generated)\b|n\.b\.|p\.s\."
    r"|(?:(?:sanity|quick|double|to|as a|let'?s|let me|let us|we can|you can)[ -]){0,3}"
    r"(?:check|v[eé]rif|confirm)|let me know|feel free|i hope|sources?:|a common (?:mistake|error)"
    r"|for (?:comparison|reference)|you (?:said|suggested|claimed)|many (?:students|people))"
)
# After one of these, the rest of the paragraph is no answer either.
_OPENS_ASIDE = re.compile(
    r"(?i)[\W_]*(?:(?:[a-z]+[ -]){0,2}(?:check|v[eé]rification|verify|note)(?:\W{0,3}:|\**$)"
    r"|why (?:not |are )?the other|(?:the )?other (?:options|choices)\W*$)"
)
_DECLINES = re.compile(
    r"(?i)\b(?:can(?:not|'t)|could(?: not|n't)|unable to|impossible to|won't|not able to) (?:be )?"
    r"(?:determin|tell|say|choos|decid|pick|comput|calculat|work|answer|solv|help|give|find"
    r"|distinguish)"
    r"|\bnot enough information|\binsufficient (?:information|data)"
)
_BREAKS_OFF = re.compile(r"(?:[=+×/:,({-]|\b(?:to|the|is|of|and|an?|by|we|that|for))$")
# From one of these on, a sentence explains its answer or compares it.
_ELABORATES = re.compile(
    r"(?i)[,;—–] *(?:(?:which|who|since|because|as|with|but|although|though|while|whereas|where"
    r"|an? (?:half|third|quarter|(?:four|fif|six|seven|eigh|nin|ten)th) of"
    r"|\S+ of (?:which|whom|them)"
    r"|when|not|after|before|compared|given|made up|attained|achieved|reached|or about|up from"
    r"|down from|from|enough|so that|the|[a-z]+ing|\S+ (?:fewer|more|less))\b|i\.e\.)"
    r"| (?:because|since|when|after|(?:before|by|for) [a-z]+ing|rather than|instead of"
    r"|compared (?:to|with)|and not|and before)\b|,?而不是|(?<=[a-z]): (?=\W{0,3}\d.* and )"
)
_CONCLUDES = re.compile(
    r"(?i)[,;] *(?:and )?(?:so(?! that)|thus|therefore|hence|(?:which )?"
    r"(?:mak(?:es|ing)|leav(?:es|ing)|giv(?:es|ing)|means|meaning|totall?ing|bringing))\b"
)
# A clause that sets the scene, as in "After 3 days,".
_OPENING = re.compile(
    r"(?i)^\W*(?:(?:so|thus|therefore) )?(?:(?:after|over|since|although|though|while|when|in"
    r"|assuming|given|because|out of|with)\b(?:[^,]|,\d){1,120}, (?=.*\w)){1,3}"
)
_CLOSING_CHARACTERS = 2000


def sentences(text: str) -> list[str]:
    return [one.strip() for one in SENTENCE_END.split(text) if re.search(r"[^\W_]", one)]


def is_aside(sentence: str) -> bool:
    """Whether it is a question, a check, a note or a what-if."""
    is_bracketed = re.fullmatch(r"[*_]*\([^()]{12,}\)[*_.]*|\[\d\] .*", sentence)
    return sentence.rstrip("*_ ").endswith("?") or bool(is_bracketed or _ASIDE.match(sentence))


def closing_sentences(reply: str) -> Iterator[str]:
    """The sentences that may hold an answer with no mark, the last one first.

    They end at one in which the model declines to answer. A reply that breaks off has none.
    """
    if _BREAKS_OFF.search(reply.rstrip()[-20:].rstrip("*")):
        return
    kept: list[str] = []
    for paragraph in reply[-_CLOSING_CHARACTERS:].split("\n\n"):
        for sentence in sentences(paragraph):
            if _OPENS_ASIDE.match(sentence) and kept:
                break
            if _DECLINES.search(sentence) or not is_aside(sentence):
                kept.append(sentence)
    for sentence in reversed(kept):
        if _DECLINES.search(sentence):
            return
        yield sentence


def clauses(sentence: str) -> Iterator[str]:
    """The parts of a sentence, in the order in which they are likely to hold its answer."""
    for part in reversed(_CONCLUDES.split(sentence)):
        part = re.sub(r"(?i)^(\W*)(?:so|thus|therefore|hence|finally|overall|well),", r"\1", part)
        opening = _OPENING.match(part)
        main, *rest = _ELABORATES.split(part[opening.end() if opening else 0 :])
        yield from (main, *reversed(rest), *([opening[0]] if opening else []))
