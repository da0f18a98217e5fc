"""Rows from JSON Lines, JSON, CSV, TSV and plain text, read one at a time."""

import json
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.data.tables import read_table
from quantgate.errors import InputError
from quantgate.text import column_key, open_text, read_lines, read_text

MAX_JSON_DOCUMENT = 256_000_000
MAX_NESTING = 64
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class Record(NamedTuple):
    # The file and the line or item, for messages.
    place: str
    fields: dict[str, Any]


def read_records(path: Path, columns: Collection[str]) -> Iterator[Record]:
    """Yield the rows of `path`, whose format is told by its suffix.

    `columns` are the names that the caller knows. They find the header of a table, and keys that
    differ from one only in case or spacing are renamed to it. A line of plain text, or a bare
    JSON string, goes under the first.
    """
    suffix = path.suffix.lower()
    rows: Iterator[tuple[str, object]]
    if suffix in (".csv", ".tsv", ".tab"):
        rows = ((f"line {number}", row) for number, row in read_table(path, columns))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _json(path)
    elif suffix in (".txt", ".text", ""):
        rows = ((f"line {n}", line.rstrip("\n")) for n, line in read_lines(path) if line.strip())
    else:
        raise InputError(f"{path}: cannot read {suffix} files. Use .jsonl .json .csv .tsv or .txt")
    for where, row in rows:
        yield named_record(f"{path}, {where}", row, columns)


def named_record(place: str, row: object, columns: Collection[str]) -> Record:
    if isinstance(row, str):
        return Record(place, {next(iter(columns)): row})
    if not isinstance(row, dict):
        raise InputError(f"{place}: expected an object, found {type(row).__name__}")
    keys = _renamed(tuple(row), tuple(columns))
    fields = dict(zip(keys, row.values(), strict=True))
    if len(fields) < len(row):
        raise InputError(f"{place}: two keys differ only in case or spacing: {', '.join(row)}")
    return Record(place, fields)


@lru_cache(maxsize=64)
def _renamed(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[str]:
    known = {column_key(name): name for name in columns}
    return [key if key in columns else known.get(column_key(key), key) for key in keys]


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        head = file.read(4096).lstrip()
    if head.startswith("[") or re.match(r"\{\s*\n", head):
        document = parse_json(read_text(path, MAX_JSON_DOCUMENT), path)
        items = document if isinstance(document, list) else [document]
        yield from ((f"item {n}", item) for n, item in enumerate(items, 1))
        return
    for number, line in read_lines(path):
        if line.strip():
            yield f"line {number}", parse_json(line.rstrip("\n"), path, number)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    place = f"{path}, line {first_line}"
    too_deep = f"{place}: nested more than {MAX_NESTING} levels deep"
    try:
        value = json.loads(text, object_pairs_hook=_unique)
        if _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{path}, line {line}, column {error.colno}: not valid JSON ({error.msg})"
        ) from None
    except UnicodeError:
        raise InputError(f"{place}: a \\u escape is half of a character") from None
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    if text.count("[") + text.count("{") > MAX_NESTING and _deeper_than(value, MAX_NESTING):
        raise InputError(too_deep)
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(fields, key=keys.count)!r} is given twice")
    return fields


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(item, levels - 1) for item in items)
