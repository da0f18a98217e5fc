"""Tells a reasoning model's reply from its reasoning, and finds the marks that part the two.

# Reasoning models

Every task grades the reply, and not the reasoning before it. The marks between the two are found in
the model's chat template and special tokens: `<think>`, `[THINK]`, harmony's channels, or any pair
that the template writes. Reasoning that the prompt opens is handled too.

- An answer that is cut off while reasoning is `truncated` and earns nothing, so set `max_tokens` to
  suit the model.
- The marks stay in `output`, even where they are special tokens.
- Outputs from another tool are read by the usual marks. If some rows of a file close reasoning that
  they never opened, the prompt is taken to have opened it.
- A server that returns no token ids may drop marks that are special tokens. Harmony's bare
  `analysis` and `assistantfinal` are still read.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

# A control mark such as `<think>`, `<|end|>` or `[ARGS]`.
MARK = r"<[^<>\n]{1,60}>|\[/?[A-Z_][A-Z_ ]{1,40}\]|◁[^◁▷]{1,30}▷"
_ATOM = re.compile(rf"{MARK}|(?:(?!{MARK})\S)+")
_ABOUT_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
# How an opening mark is spelt, and how its closing mark is.
_PAIRINGS = ((r"^(\W\|?)", r"\1/"), ("START", "END"), ("start", "end"), ("begin", "end"))
_CHANNEL_TOKEN = re.compile(r"<\|\w{1,30}\|>")


class Marks(NamedTuple):
    """The delimiters that open a model's reasoning, and its reply."""

    # Empty where the prompt has opened the reasoning.
    start: str
    reply: str
    # What ends the reasoning, if a message other than the reply may follow, as a tool call does.
    end: str = ""


# For stored outputs, which come with no tokenizer.
USUAL = (
    Marks("<think>", "</think>"),
    Marks("<thinking>", "</thinking>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel|>analysis<|message|>", "<|channel|>final<|message|>", "<|end|>"),
    Marks("<|channel>thought", "<channel|>"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("◁think▷", "◁/think▷"),
)
# Harmony's channels, as they read once their special tokens are dropped.
_BARE_START, _BARE_REPLY = r"\A(?-i:analysis(?=[^a-z\s,.:;_/-].{8}))", "(?-i:assistantfinal)"
# Its final channel, where that names a format.
_CONSTRAINED_REPLY = r"<\|channel\|>final ?<\|constrain\|>\w{1,30}<\|message\|>"


@cache
def _patterns(own: Marks | None) -> tuple[re.Pattern[str], re.Pattern[str]]:
    every = [*USUAL, own] if own else USUAL
    starts = [_BARE_START, *(re.escape(marks.start) for marks in every if marks.start)]
    replies = [_BARE_REPLY, _CONSTRAINED_REPLY, *(re.escape(marks.reply) for marks in every)]
    return re.compile("|".join(starts), re.I), re.compile("|".join(replies), re.I)


def reply_of(output: str, own: Marks | None = None) -> str:
    """Remove the reasoning from `output`, by the usual marks and the model's `own`.

    Empty if the reasoning never ended.
    """
    text = _unreasoned(output, own)
    return text if text == output else _CHANNEL_TOKEN.sub("", text)


def _unreasoned(output: str, own: Marks | None) -> str:
    start, reply = _patterns(own)
    *reasoning, text = reply.split(output)
    if own and not own.start and not reasoning:  # The prompt opened it, and it never ended.
        return ""
    return start.split(text, maxsplit=1)[0]


def after_reasoning(output: str, own: Marks | None) -> str:
    """Remove the reasoning, and keep the marks and any further messages, such as tool calls."""
    if not (own and own.end):
        return _unreasoned(output, own)
    first, *rest = output.split(own.start) if own.start else ("", output)
    return first + "".join(text.partition(own.end)[2] for text in rest)


def unopened_mark(output: str) -> str | None:
    """Find a closing mark with no opening one, a sign that the prompt opened the reasoning."""
    start, reply = _patterns(None)
    found = reply.search(output)
    if not found or "final" in found[0]:  # An output may begin with its final channel.
        return None
    return None if start.search(output) else found[0]


def marks_around(before: str, between: str, plain: str = "") -> Marks | None:
    """Infer the marks from a turn's text `before` its reasoning, and `between` that and a reply.

    `plain` is the text before a reply with no reasoning. Marks in ordinary words are found by it.
    """
    start, reply = _own_ending(before, between), _own_ending(between, before)
    if not re.search(MARK, added := before.removeprefix(plain).strip()) and plain and added:
        start = added
    reply = reply or between.strip()
    if not (start and reply):
        return None
    first = _ATOM.findall(between)[0]
    usual = (
        marks for marks in USUAL if marks.reply.endswith(reply) and marks.start.endswith(start)
    )
    return next(usual, Marks(start, reply, "" if first == reply else first))


def _own_ending(text: str, other: str) -> str | None:
    """The shortest ending of `text` that has a mark, and that `other` does not hold."""
    endings = (text[atom.start() :].rstrip() for atom in reversed([*_ATOM.finditer(text)]))
    return next((one for one in endings if re.search(MARK, one) and one not in other), None)


def marks_among(texts: Iterable[str]) -> Marks | None:
    """A pair of reasoning marks among a tokenizer's special tokens and its template's source."""
    found = sorted({mark for text in texts for mark in re.findall(MARK, text)})
    for marks in USUAL:
        if marks.start in found or marks.reply in found:
            return marks
    for start in filter(_ABOUT_THINKING.search, found):
        for opening, closing in _PAIRINGS:
            reply = re.sub(opening, closing, start)
            if reply != start and reply in found:
                return Marks(start, reply)
    return None
