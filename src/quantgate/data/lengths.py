"""Reads the token counts of requests from a serving log or a trace."""

import heapq
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quantgate.data.layouts import parsed_cell
from quantgate.data.prompts import random_rank
from quantgate.data.records import Record, located, read_records
from quantgate.errors import InputError

# As named by OpenAI's two APIs, by quantgate and vLLM, and by the Mooncake, Azure and BurstGPT
# traces.
_COLUMNS = (
    ("prompt_tokens", "completion_tokens"),
    ("input_tokens", "output_tokens"),
    ("input_len", "output_len"),
    ("input_length", "output_length"),
    ("ContextTokens", "GeneratedTokens"),
    ("Request tokens", "Response tokens"),
)
# The keys under which responses, batch files and proxies keep them.
_ENVELOPES = ("response", "body", "usage")
_LONGEST = 2**24


def sample_lengths(path: str, count: int, seed: int | None) -> list[tuple[int, int]]:
    """The input and output tokens of the first `count` requests, or with `seed`, as many at random.

    A request with no output has failed, and is passed over.
    """
    rows = enumerate(_lengths(Path(path)))
    if seed is None:
        chosen = list(islice(rows, count))
    else:
        chosen = sorted(heapq.nsmallest(count, rows, key=lambda row: random_rank(seed, row[0])))
    if not chosen:
        raise InputError(f"{path} holds no request with both input and output tokens")
    return [lengths for _, lengths in chosen]


def _lengths(path: Path) -> Iterator[tuple[int, int]]:
    for record in read_records(path, [*(n for pair in _COLUMNS for n in pair), *_ENVELOPES]):
        with located(record.place):
            given, made = _counts(record)
        if given and made:
            yield given, made


def _counts(record: Record) -> tuple[int, int]:
    fields = dict(record.fields)
    for key in _ENVELOPES:
        inner = parsed_cell(fields.get(key))
        fields |= inner if isinstance(inner, dict) else {}
    for given, made in _COLUMNS:
        if given in fields and made in fields:
            return _count(given, fields[given]), _count(made, fields[made])
    if fields.get("error") or fields.get("usage", True) in (None, ""):
        return 0, 0
    raise InputError(
        "it needs two counts, such as `prompt_tokens` and `completion_tokens`. For a log of "
        'texts, use `prompts` with output_len = "logged".'
    )


def _count(name: str, value: Any) -> int:
    # A spreadsheet or a data frame may have written 512 as 512.0.
    text = "0" if value is None else str(value).strip().removesuffix(".0") or "0"
    if not (text.isdecimal() and len(text) < 10 and int(text) <= _LONGEST):
        raise InputError(f"{name} must be a number of tokens, not {text[:40]!r}")
    return int(text)
