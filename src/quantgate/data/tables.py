"""Reads CSV and TSV files, and escapes cells for spreadsheets.

Cells are never converted: `NA` and `007` stay text.

# Encodings and tables

Files are UTF-8, with or without a byte order mark. Any other encoding is refused: in Excel, save as
"CSV UTF-8", and in PowerShell, pass `-Encoding utf8`.

Every reader takes any line end, commas, semicolons or tabs, blank rows, a title above the header,
column names in any case or spacing, and a JSON array named `.jsonl`. Cells stay text, so `NA` and
`007` are read as typed.

These are refused, because they are ambiguous or are not data:

- a negative gold answer written as `3-`, `- 3` or `(3)`;
- `1,125` or `1.125` in a file with semicolons, where either could be a decimal fraction;
- a row of totals;
- a spreadsheet's error, such as `#DIV/0!`, as a gold number.

The limits are 16 million characters a line, 4 million a prompt, 4 million values in an item of a
large JSON array, and 64 levels of nesting.

In a TSV that quantgate writes, a cell that a spreadsheet would run as a formula gets a leading
apostrophe, unless you give `--raw-cells`. JSON Lines are always verbatim.
"""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from quantgate.errors import InputError
from quantgate.text import MAX_LINE, column_key, read_lines

# How many rows are examined to find the header and the delimiter.
_HEAD_ROWS = 20
_DELIMITERS = ",;\t|"
# Leading apostrophes match too, so that escaping can always be undone.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])")
_PLAIN_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?")
# Spreadsheets write semicolons where the decimal mark is a comma, but so may any script.
_THOUSANDS_OR_DECIMALS = re.compile(r"(.*#### *)?\D*([1-9]\d{0,2}[.,]|0,)\d{3}\D*", re.DOTALL)
_TOTAL = re.compile(r"(?i)((grand|sub)[ -]?)?(totals?|sum|average|mean)( \(.*\))?:?")
_AMOUNT = re.compile(r"[$€£]?([+-]?\d[\d,]*(?:\.\d+)?) ?[%€]?")
FORMULA_ERROR = re.compile(r"#(N/A|DIV/0!|NAME\?|(NULL|NUM|REF|VALUE|SPILL|CALC)!)|Err:\d+")
_FEWEST_SUMMED = 3
_LABEL = re.compile(r"[^\W\d]+( [^\W\d]+)?:?")


class _Row(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]
    # The lines that it was parsed from: several, if a quoted cell holds a line break.
    source: list[str]

    @property
    def last_line(self) -> int:
        return self.line + len(self.source) - 1

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def matches(self, columns: Collection[str]) -> int:
        """How many cells name one of `columns`."""
        keys = {column_key(name) for name in columns}
        return sum(column_key(cell) in keys for cell in self.cells)


class _Totals:
    """Finds a spreadsheet's row of totals: a short label, and nothing else but numbers."""

    def __init__(self) -> None:
        # Among rows that are all labels, one may equal a sum by chance.
        self._rows, self._has_sentences = 0, False
        self._sums: dict[int, float] = defaultdict(float)
        self._largest: dict[int, float] = defaultdict(float)

    def is_total(self, cells: list[str]) -> bool:
        """Takes each row in turn. A label in another language is told by its sums."""
        amounts = {at: _AMOUNT.fullmatch(cell) for at, cell in enumerate(cells) if cell}
        numbers = {at: float(found[1].replace(",", "")) for at, found in amounts.items() if found}
        labels = [at for at in amounts if at not in numbers]
        totals = {at: value for at, value in numbers.items() if labels and at > labels[0]}
        self._rows += 1
        if totals and len(labels) == 1 and self._rows > 1:
            label = cells[labels[0]]
            is_sum = self._rows > _FEWEST_SUMMED and all(
                math.isclose(value, self._sums[at]) and value > 2 * self._largest[at] > 0
                for at, value in totals.items()
            )
            if _TOTAL.fullmatch(label) or (
                is_sum and self._has_sentences and _LABEL.fullmatch(label)
            ):
                return True
        self._has_sentences |= not all(_LABEL.fullmatch(cells[at]) for at in labels)
        for at, value in numbers.items():
            self._sums[at] += value
            self._largest[at] = max(self._largest[at], value)
        return False


class _MalformedQuotes(InputError):
    pass


def read_table(
    path: Path, columns: Collection[str], numeric: Collection[str] = ()
) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row with its line number. If a column is a number, the file has no header.

    A cell in one of the `numeric` columns is refused if it could be either of two numbers.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    is_tsv = path.suffix.lower() != ".csv"
    if any(name.isdecimal() for name in columns):
        header = _numbered_header(path, "\t" if is_tsv else _DELIMITERS)
    else:
        header = _find_header(path, columns, "\t,;|" if is_tsv else _DELIMITERS)
    names = [cell.strip() for cell in header.cells]
    if header.delimiter == "\t" and not _uses_quoting(path, header):
        rows = _unquoted_rows(path, header.last_line)
    else:
        # A header typed as "id, prompt" shows that a space belongs to each delimiter.
        spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
        rows = _quoted_rows(path, header.last_line, header.delimiter, spaced)
    totals, numeric_keys = _Totals(), {*map(column_key, numeric)}
    read = [n for n, name in enumerate(names) if column_key(name) in {*map(column_key, columns)}]
    doubtful = [n for n, name in enumerate(names) if column_key(name) in numeric_keys]
    for number, delimiter, cells, _ in rows:
        stripped = [cell.strip() for cell in cells]
        if any(stripped[len(names) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells under {len(names)} columns. "
                f"Put quotes around a cell that holds {delimiter!r}."
            )
        for cell in (stripped[n] for n in read if n < len(cells)):
            if FORMULA_ERROR.fullmatch(cell):
                raise InputError(f"{path}, line {number}: {cell} is a formula's error, not a value")
        for cell in (stripped[n] for n in doubtful if delimiter == ";" and n < len(cells)):
            if _THOUSANDS_OR_DECIMALS.fullmatch(cell):
                raise InputError(
                    f"{path}, line {number}: in a file with semicolons, {cell!r} could be "
                    f"{re.sub('[.,]', '', cell)} or a decimal fraction. Write whole numbers with "
                    "no separator, or save the file with commas between its cells."
                )
        if totals.is_total(stripped):
            raise InputError(
                f"{path}, line {number}: this looks like a row of totals. Delete it, "
                "or if it is a question, word it as one."
            )
        repeats_header = bool(header.source) and len(names) > 1 and stripped == names
        if any(stripped) and not repeats_header:
            padded = cells + [""] * (len(names) - len(cells))
            yield number, {name: cell for name, cell in zip(names, padded, strict=False) if name}


def _find_header(path: Path, columns: Collection[str], delimiters: str) -> _Row:
    """The first row that names one of `columns`, and is not a title."""
    skip = 0
    for _ in range(_HEAD_ROWS):
        readings = [row for d in delimiters for row in _first_rows(path, skip, d, 1)]
        if not readings:
            break
        row = max(readings, key=lambda row: (row.matches(columns), row.filled))
        if row.matches(columns) and not _is_title(path, row, columns):
            keys = [column_key(cell) for cell in row.cells if cell.strip()]
            if len(set(keys)) < len(keys):
                twice = max(keys, key=keys.count)
                raise InputError(f"{path}, line {row.line}: two columns are named {twice!r}")
            return row
        # A line that is inside a quoted cell, under any delimiter, is not a row.
        skip = max(row.last_line for row in readings)
    if not skip:
        raise InputError(f"{path} is empty")
    _, first_line = next(read_lines(path))
    raise InputError(
        f"{path}: no header in the first {_HEAD_ROWS} rows has a column such as "
        f"{' or '.join(list(columns)[:3])}. The first line is {first_line.strip()[:80]!r}."
    )


def _is_title(path: Path, row: _Row, columns: Collection[str]) -> bool:
    """Whether `row` is a title such as "Text", with a wider and better header right below it."""
    following = _first_rows(path, row.last_line, row.delimiter, _HEAD_ROWS)
    below = next((other for other in following if other.filled), None)
    if below is None or below.matches(columns) <= row.matches(columns):
        return False
    if row.filled == 1:
        return True
    if below.line > row.last_line + 1:
        raise InputError(
            f"{path}: lines {row.line} and {below.line} could both be the header. "
            "Delete what is above the header, or the blank line below it."
        )
    return False


def _numbered_header(path: Path, delimiters: str) -> _Row:
    """Columns named 1, 2, 3 and so on, split by the delimiter that every row has most of."""
    heads = {d: [r for r in _first_rows(path, 0, d, _HEAD_ROWS) if r.filled] for d in delimiters}
    delimiter = max(heads, key=lambda d: min((len(row.cells) for row in heads[d]), default=0))
    rows = heads[delimiter]
    if delimiter == "\t":
        rows += islice(_unquoted_rows(path, 0), _HEAD_ROWS)
    width = max((len(row.cells) for row in rows), default=0)
    return _Row(1, delimiter, [str(number) for number in range(1, width + 1)], source=[])


def _first_rows(path: Path, skip: int, delimiter: str, count: int) -> Iterator[_Row]:
    """Up to `count` rows after line `skip`. A line with a stray quote is a row of its own."""
    for _ in range(count):
        try:
            row = next(_quoted_rows(path, skip, delimiter), None)
        except _MalformedQuotes:
            number, line = next(islice(read_lines(path), skip, None))
            row = _Row(number, delimiter, next(csv.reader([line], delimiter=delimiter)), [line])
        if row is None:
            return
        yield row
        skip = row.last_line


def _unquoted_rows(path: Path, skip: int) -> Iterator[_Row]:
    """TSV rows after line `skip`, with quotes taken as part of the text."""
    for number, line in islice(read_lines(path), skip, None):
        yield _Row(number, "\t", line.rstrip("\n").split("\t"), [line])


def _quoted_rows(path: Path, skip: int, delimiter: str, spaced: bool = False) -> Iterator[_Row]:
    """Rows after line `skip`, by CSV's rules for quotes."""
    source: list[str] = []

    def lines() -> Iterator[str]:
        for _, line in islice(read_lines(path), skip, None):
            source.append(line)
            yield line

    number = skip + 1
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, strict=True, skipinitialspace=spaced):
            yield _Row(number, delimiter, cells, source.copy())
            number += len(source)
            source.clear()
    except csv.Error as error:
        raise _MalformedQuotes(
            f"{path}, line {number}: a quoted cell is malformed ({error})"
        ) from None


def _uses_quoting(path: Path, header: _Row) -> bool:
    """Whether the quotes in a TSV file are CSV quoting, rather than part of the text.

    They are quoting if they are well formed, no unquoted cell holds one, and some were needed.
    """
    width = len(header.cells)
    needed = len(header.source) > 1 or any(line.startswith('"') for line in header.source)
    commas_quoted: set[bool] = set()
    ambiguous_line = None
    try:
        for number, _, cells, source in _quoted_rows(path, header.last_line, "\t"):
            text, at = "".join(source), 0
            for cell in cells:
                quoted = text.startswith('"', at)
                at += len(cell) + 1
                if quoted:  # Its two quotes, and each inner one is doubled.
                    at += 2 + cell.count('"')
                if '"' in cell and not quoted:
                    return False
                if "," in cell:
                    commas_quoted.add(quoted)
                needed |= quoted and ('"' in cell or (len(source) == 1 and "\t" in cell))
            if len(source) > 1:
                # Without quoting, each of these lines would be a whole row too.
                if all(line.count("\t") == width - 1 for line in source if line.strip()):
                    ambiguous_line = ambiguous_line or number
                else:
                    needed = True
    except _MalformedQuotes:
        return False
    if ambiguous_line and not needed:
        raise InputError(
            f"{path}, line {ambiguous_line}: this quote may open a cell of several lines, or be "
            "part of the text. Save the file as .csv, or as .txt if it has one text a line."
        )
    # Spreadsheets quote every cell that holds a comma.
    return needed or commas_quoted == {True}


def guarded(cell: str) -> str:
    """Add an apostrophe to a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell


def unguarded(cell: str) -> str:
    return cell[1:] if guarded(cell[1:]) == cell else cell
