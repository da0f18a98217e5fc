"""Reads requests from a serving log or a trace that has their token counts, and no text.

# Logs of token counts

`lengths` names a log in JSON Lines, JSON, CSV or TSV. A row has `prompt_tokens` and
`completion_tokens`, `input_tokens` and `output_tokens`, `input_len` and `output_len`, or the
columns of `vllm bench --save-detailed` or of the Mooncake, Azure or BurstGPT traces. They may be
under `usage`, `response` or `body`. Failed requests are skipped.

The first `requests` rows are used, or with `subset = "random"` a seeded sample. A shorter file is
repeated.

With `request_rate = "logged"`, a row's time is its `arrival_time`, `start_time`, `timestamp` or
`created`: in ISO 8601, in any unit since 1970, or in seconds from any start. `timestamp_ms` and the
Mooncake traces are in milliseconds. The replayed rows may span an hour.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.data.arrivals import TIME_COLUMNS, seconds_of, time_column
from quantgate.data.layouts import BODIES, parsed_cell
from quantgate.data.prompts import take_subset
from quantgate.data.records import Record, read_records
from quantgate.errors import InputError, located

# As named by OpenAI's two APIs, by quantgate and vLLM, and by the Mooncake, Azure and BurstGPT
# traces.
_COLUMNS = (
    ("prompt_tokens", "completion_tokens"),
    ("input_tokens", "output_tokens"),
    ("input_len", "output_len"),
    ("input_lens", "output_lens"),
    ("input_length", "output_length"),
    ("ContextTokens", "GeneratedTokens"),
    ("Request tokens", "Response tokens"),
)
# The keys under which responses, batch files and proxies keep them.
_ENVELOPES = ("response", "body", "usage")
_CACHED = ("cache_read_input_tokens", "cache_creation_input_tokens")
_LONGEST = 2**24


class LoggedRequest(NamedTuple):
    input_len: int
    output_len: int
    # In seconds, if it was asked for.
    arrival: float = 0.0
    # The ids of the prompt's blocks of tokens. Prompts that begin with the same ids share a prefix.
    blocks: tuple[str, ...] = ()


def sample_lengths(
    path: str, count: int, seed: int | None, with_arrivals: bool = False
) -> list[LoggedRequest]:
    """The first `count` requests, or with `seed`, as many at random.

    A request with an error or no output has failed, and is passed over.
    """
    chosen = take_subset(_logged(Path(path), with_arrivals), count, seed)
    if not chosen:
        raise InputError(f"{path} holds no request with both input and output tokens")
    return chosen


def _logged(path: Path, with_arrivals: bool) -> Iterator[LoggedRequest]:
    names = [name for pair in _COLUMNS for name in pair]
    columns = [*names, *(f"usage.{name}" for name in names), *_ENVELOPES, "hash_ids"]
    for record in read_records(path, [*columns, *(TIME_COLUMNS if with_arrivals else ())]):
        with located(record.place):
            fields = _unwrapped(record)
            blocks = parsed_cell(fields.get("hash_ids")) or []
            if not isinstance(blocks, list):
                raise InputError("`hash_ids` must be a list")
            for at, counts in enumerate(_counts(fields)):
                if all(counts):
                    arrival = _arrival(fields, at) if with_arrivals else 0.0
                    yield LoggedRequest(*counts, arrival, tuple(map(str, blocks)))


def _arrival(fields: dict[str, Any], at: int) -> float:
    column = time_column(fields)
    value = fields[column]
    if isinstance(value, list):
        value = value[at] if at < len(value) else None
    # Mooncake's traces count milliseconds. Qwen's have the same columns, a `chat_id` and seconds.
    is_mooncake = column == "timestamp" and "input_length" in fields and "chat_id" not in fields
    return seconds_of(column, value, is_mooncake)


def _unwrapped(record: Record) -> dict[str, Any]:
    # A data frame flattens an object into columns such as `usage.prompt_tokens`.
    fields = {name.rpartition("usage.")[2]: value for name, value in record.fields.items()}
    for key in _ENVELOPES:
        inner = parsed_cell(fields.get(key))
        if isinstance(inner, dict):
            fields |= inner
    return fields


def _counts(fields: dict[str, Any]) -> list[tuple[int, int]]:
    """A row is one request, or in the results of `vllm bench`, all of them."""
    if fields.get("error") or fields.get("usage", True) is None:
        return []
    # Anthropic's API counts these apart from `input_tokens`.
    cached = sum(_count(name, fields.get(name)) for name in _CACHED)
    for input_column, output_column in _COLUMNS:
        if input_column in fields and output_column in fields:
            inputs, outputs = fields[input_column], fields[output_column]
            if not (isinstance(inputs, list) and isinstance(outputs, list)):
                inputs, outputs = [inputs], [outputs]
            return [
                (_count(input_column, read) + cached, _count(output_column, written))
                for read, written in zip(inputs, outputs, strict=False)
            ]
    if fields.get("usage") == "":
        return []
    problem = "it needs two counts, such as `prompt_tokens` and `completion_tokens`."
    if fields.keys() & {*BODIES, "conversations"}:
        problem += ' For a log of texts, use `prompts` with output_len = "logged".'
    raise InputError(problem)


def _count(name: str, value: Any) -> int:
    # A spreadsheet or a data frame may have written 512 as 512.0 or as 5.12E+02.
    text = "0" if value is None else str(value).strip().removesuffix(".0") or "0"
    if re.fullmatch(r"\d(\.\d+)?[eE]\+?0?\d", text):
        text = str(float(text)).removesuffix(".0")
    if not (text.isdecimal() and len(text) < 10 and int(text) <= _LONGEST):
        raise InputError(f"{name} must be a number of tokens, not {text[:40]!r}")
    return int(text)
