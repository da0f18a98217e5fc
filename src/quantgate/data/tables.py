"""CSV and TSV as people save them. Cells are never converted: `NA` and `007` stay text."""

import csv
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from quantgate.errors import InputError
from quantgate.text import MAX_LINE, column_key, read_lines

_HEADER_SEARCH = 20
_DELIMITERS = ",;\t|"
Row = tuple[int, list[str]]


def read_table(path: Path, columns: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Rows by line number. If a column is asked for by its number, the file has no header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    head = [line for _, line in islice(read_lines(path), _HEADER_SEARCH)]
    tabs = path.suffix.lower() != ".csv"
    delimiters = "\t" + _DELIMITERS if tabs else _DELIMITERS
    if any(name.isdecimal() for name in columns):
        skip, (delimiter, header) = 0, _numbered(head, "\t" if tabs else delimiters)
    else:
        skip, delimiter, header = _header(path, head, columns, delimiters)
    as_typed = delimiter == "\t" and not _is_quoted(path, skip, len(header), head[skip - 1 : skip])
    rows = _typed_rows(path, skip) if as_typed else _quoted_rows(path, skip, delimiter)
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under {len(header)} columns. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        repeated_header = len(header) > 1 and [cell.strip() for cell in cells] == header
        if any(cell.strip() for cell in cells) and not (skip and repeated_header):
            padded = cells + [""] * (len(header) - len(cells))
            yield number, {name: cell for name, cell in zip(header, padded, strict=False) if name}


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _header(
    path: Path, head: list[str], columns: Collection[str], delimiters: str
) -> tuple[int, str, list[str]]:
    """The line and delimiter that show the most known columns; a title above it is skipped."""
    known = {column_key(name) for name in columns}
    candidates = [(n, d, _cells(line, d)) for n, line in enumerate(head, 1) for d in delimiters]

    def merit(cells: list[str]) -> tuple[int, int]:
        return sum(column_key(cell) in known for cell in cells), sum(map(bool, cells))

    number, delimiter, header = max(candidates, key=lambda c: merit(c[2]), default=(0, "", []))
    if not merit(header)[0]:
        raise InputError(
            f"{path}: no header in the first {_HEADER_SEARCH} lines has a column such as "
            f"{' or '.join(list(columns)[:3])}. "
            f"The first line is {''.join(head[:1]).strip()[:80]!r}."
        )
    named = [column_key(cell) for cell in header if cell]
    if len(set(named)) < len(named):
        raise InputError(
            f"{path}, line {number}: two columns are named {max(named, key=named.count)!r}"
        )
    return number, delimiter, header


def _numbered(head: list[str], delimiters: str) -> tuple[str, list[str]]:
    lines = [line for line in head if line.strip()] or [""]
    delimiter = max(delimiters, key=lambda d: min(len(_cells(line, d)) for line in lines))
    width = max(
        len(line.split("\t") if delimiter == "\t" else _cells(line, delimiter)) for line in lines
    )
    return delimiter, [str(number) for number in range(1, width + 1)]


def _typed_rows(path: Path, skip: int) -> Iterator[Row]:
    return ((n, line.rstrip("\n").split("\t")) for n, line in islice(read_lines(path), skip, None))


def _quoted_rows(
    path: Path, skip: int, delimiter: str, raw: list[str] | None = None
) -> Iterator[Row]:
    """`raw` is kept filled with the lines of the current row."""
    taken = [] if raw is None else raw

    def lines() -> Iterator[str]:
        for _, line in islice(read_lines(path), skip, None):
            taken.append(line)
            yield line

    number = skip + 1
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, strict=True):
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error as error:
        raise _Malformed(f"{path}, line {number}: a quoted cell is malformed ({error})") from None


class _Malformed(InputError):
    pass


def _is_quoted(path: Path, skip: int, width: int, header: list[str]) -> bool:
    """Whether the quotes in a TSV file are a writer's, or part of the text as it was typed.

    They are a writer's if they are well formed, leave no stray quote, and some were needed.
    """
    needed = any(line.startswith('"') for line in header)
    commas: set[bool] = set()
    span = None
    raw: list[str] = []
    try:
        for number, cells in _quoted_rows(path, skip, "\t", raw):
            text, at = "".join(raw), 0
            for cell in cells:
                quoted = text.startswith('"', at)
                at += len(cell) + 1 + (cell.count('"') + 2 if quoted else 0)
                if '"' in cell and not quoted:
                    return False
                if "," in cell:
                    commas.add(quoted)
                needed |= quoted and ('"' in cell or (len(raw) == 1 and "\t" in cell))
            if len(raw) > 1:
                # Read as typed, each of these lines would be a whole row too.
                if all(line.count("\t") == width - 1 for line in raw if line.strip()):
                    span = span or number
                else:
                    needed = True
    except _Malformed:
        return False
    if span and not needed and width == 1:
        raise InputError(
            f"{path}, line {span}: this quote may open a cell of several lines, or be part of the "
            "text. Name the file .txt for one row a line, or save it as .csv."
        )
    # Spreadsheets quote every cell that holds a comma.
    return needed or (commas == {True} and not span)
