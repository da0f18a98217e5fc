"""Reads rows from JSON Lines, JSON, CSV, TSV and text files, and from `datasets`."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.data.tables import read_table
from quantgate.errors import InputError, located, nearest
from quantgate.text import column_key, file_size, open_text, open_utf8, read_lines, read_text

MAX_JSON_DOCUMENT = 256_000_000
MAX_NESTING = 64
_TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"
# A JSON array of more bytes than this is read an item at a time, at any size.
_STREAMED = 16_000_000
_MOST_VALUES = 4_000_000
_LEVEL_CHANGES = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_DATASETS_ONLY = {".parquet": "parquet", ".arrow": "arrow"}


class Record(NamedTuple):
    # The file and the line or item, for messages.
    place: str
    fields: dict[str, Any]

    def optional_text(self, column: str) -> str:
        with located(self.place):
            return text_of(self.fields, column).strip() if column in self.fields else ""

    def required_text(self, column: str) -> str:
        with located(self.place):
            if text := text_of(self.fields, column).strip():
                return text
            raise InputError(f"{column!r} is empty")


def text_of(row: dict[str, Any], column: str) -> str:
    """A cell as text, even if JSON stored it as a number."""
    if column not in row:
        raise InputError(f"no column {column!r}. {nearest(column, row) if row else ''}")
    value = row[column]
    if isinstance(value, dict | list):
        raise InputError(f"{column!r} must be text, not a {type(value).__name__}")
    return "" if value is None else str(value)


def read_records(
    path: Path, columns: Collection[str], numeric: Collection[str] = ()
) -> Iterator[Record]:
    """Yield the rows of `path`, in the format that its suffix names.

    `columns` are the names that the caller knows. They find the header of a table, and keys that
    differ from one only in case or spacing are renamed to it. A line of plain text, or a bare
    JSON string, goes under the first. `numeric` are those that will be read as numbers.
    """
    suffix = path.suffix.lower()
    rows: Iterator[tuple[str, object]]
    if suffix in (".csv", ".tsv", ".tab"):
        rows = ((f"line {number}", row) for number, row in read_table(path, columns, numeric))
    elif suffix in (".json", ".jsonl", ".ndjson"):
        rows = _json(path)
    elif suffix in (".txt", ".text", "", ".dev", ".devtest"):  # The last two are FLORES's.
        rows = ((f"line {n}", line.rstrip("\n")) for n, line in read_lines(path) if line.strip())
    else:
        raise InputError(f"{path}: cannot read {suffix} files. Use .jsonl .json .csv .tsv or .txt")
    for where, row in rows:
        yield _named_record(f"{path}, {where}", row, columns)


def _named_record(place: str, row: object, columns: Collection[str]) -> Record:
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
    if head.startswith("[") and file_size(path) > _STREAMED:
        yield from _streamed_array(path)
        return
    if head.startswith("[") or re.match(r"\{\s*\n", head):
        document = parse_json(read_text(path, MAX_JSON_DOCUMENT), path)
        items = document if isinstance(document, list) else [document]
        yield from ((f"item {n}", item) for n, item in enumerate(items, 1))
        return
    for number, line in read_lines(path):
        if line.strip():
            yield f"line {number}", parse_json(line.rstrip("\n"), path, number)


def _streamed_array(path: Path) -> Iterator[tuple[str, Any]]:
    import ijson

    number = 0
    with open_utf8(path) as file:
        # Event by event, so that an item is refused before it has been built.
        events = ijson.basic_parse(file, use_float=True)
        try:
            next(events)
            for first in events:
                if first[0] != "end_array":
                    with located(f"{path}, item {number + 1}"):
                        item = _built(ijson.ObjectBuilder(), chain([first], events))
                    number += 1
                    yield f"item {number}", item
        except (ijson.JSONError, UnicodeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path}, after item {number}: not valid JSON ({cause})") from None


def _built(builder: Any, events: Iterable[tuple[str, Any]]) -> Any:
    """The one JSON value that these parser events begin with."""
    levels = 0
    for event, value in islice(events, _MOST_VALUES):
        builder.event(event, value)
        levels += _LEVEL_CHANGES.get(event, 0)
        if levels > MAX_NESTING:
            raise InputError(_TOO_DEEP)
        if not levels:
            return builder.value
    raise InputError(f"it holds over {_MOST_VALUES:,} values")


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    place = f"{path}, line {first_line}"
    too_deep = f"{place}: {_TOO_DEEP}"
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


def read_source(
    source: str,
    columns: Collection[str],
    *,
    config: str | None = None,
    split: str = "train",
    stream: bool = False,
    numeric: Collection[str] = (),
) -> Iterator[Record]:
    """Yield the rows of a file, a folder or a Hub data set. A local path must be absolute."""
    path = _config_table(source, config) or Path(source)
    if is_file(str(path)) and path.suffix.lower() not in _DATASETS_ONLY:
        yield from read_records(path, columns, numeric)
        return
    with _using_datasets(source) as datasets:
        rows = datasets.load_dataset(**_load_arguments(source, config, split), streaming=stream)
        for number, row in enumerate(rows, 1):
            yield _named_record(f"{source}, row {number}", row, columns)


def configs_of(source: str) -> list[str]:
    """The configurations of a folder or a Hub data set, as `read_source` takes them."""
    if _is_plain_folder(source):
        return sorted(path.name for path in Path(source).iterdir() if path.is_dir())
    with _using_datasets(source) as datasets:
        return list(datasets.get_dataset_config_names(source))


def splits_of(source: str, config: str | None) -> list[str]:
    if _config_table(source, config):
        return []
    arguments = _load_arguments(source, config, "")
    name, folder = arguments.get("name"), arguments.get("data_dir")
    with _using_datasets(source) as datasets:
        return list(datasets.get_dataset_split_names(source, name, data_dir=folder))


def _config_table(source: str, config: str | None) -> Path | None:
    """A folder's `CONFIG.csv`. Through `datasets`, a cell that says "None" or "NA" is lost."""
    table = Path(source, f"{config}.csv")
    return table if config and table.is_absolute() and table.is_file() else None


@contextmanager
def _using_datasets(source: str) -> Iterator[Any]:
    import datasets

    datasets.disable_progress_bars()
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # `datasets`, Arrow and the Hub share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = (
            "Name one file of it instead."
            if Path(source).is_absolute()
            else f"If it is gated, accept its terms at https://huggingface.co/datasets/{source} "
            "and run `hf auth login`. A local copy can be given as `data`."
        )
        raise InputError(f"cannot load the data set {source} ({cause}). {advice}") from None


def _is_plain_folder(source: str) -> bool:
    """Whether it is a folder with no data set card that lists configurations."""
    card = Path(source, "README.md")
    return card.is_absolute() and not (card.is_file() and b"config_name" in card.read_bytes())


def is_file(source: str) -> bool:
    return Path(source).is_absolute() and not Path(source).is_dir()


def _load_arguments(source: str, config: str | None, split: str) -> dict[str, Any]:
    path = Path(source)
    if is_file(source):
        return {"path": _DATASETS_ONLY[path.suffix.lower()], "data_files": source, "split": "train"}
    if _is_plain_folder(source):  # There, `config` can only name a subfolder.
        folder = config if config and (path / config).is_dir() else None
        return {"path": source, "data_dir": folder, "split": split}
    return {"path": source, "name": config, "split": split}
