"""Writes the translation task's `outputs.tsv`, and reads it back."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from quantgate.accuracy.tasks.base import Export, Row
from quantgate.data.records import Record, read_records
from quantgate.data.tables import guarded, unguarded

_COLUMNS = ("model_path", "input", "input_token_length", "output", "output_token_length", "meta")


def _tsv_lines(rows: Iterable[Row], raw_cells: bool) -> str:
    lines = []
    for row in rows:
        cells = [str(row[column]) for column in _COLUMNS]
        buffer = io.StringIO()
        # Only with its default line end, CR LF, does the writer quote cells that hold either one.
        csv.writer(buffer, delimiter="\t").writerow(cells if raw_cells else map(guarded, cells))
        lines.append(buffer.getvalue().removesuffix("\r\n") + "\n")
    return "".join(lines)


TSV = Export(".tsv", _tsv_lines, header="\t".join(_COLUMNS) + "\n")


def references_for_subset(rows: list[Record], references: list[Record]) -> list[Record]:
    """A run with a `limit` has only some of the rows, and its ids say which.

    They are trusted only where each row shows that it has met its own reference.
    """
    numbers = [str(row.fields.get("problem_id")).rpartition("_")[2] for row in rows]
    if not all(number.isdecimal() and int(number) < len(references) for number in numbers):
        return references
    picked = [references[int(number)] for number in numbers]
    for row, other in zip(rows, picked, strict=True):
        texts = {str(value).strip() for value in other.fields.values()}
        known = (row.fields.get("reference"), row.fields.get("input"))
        if texts.isdisjoint(known) and not row.fields.get("skipped"):
            return references
    return picked


def restore_rows(path: Path, records: list[Record], columns: tuple[str, ...]) -> list[Record]:
    """Unescape a table's cells, and add the other columns from the JSON Lines file beside it."""
    if path.suffix.lower() not in (".tsv", ".csv") or not any(
        "output" in r.fields for r in records[:1]
    ):
        return records
    beside = path.with_suffix(".jsonl")
    known = list(read_records(beside, columns)) if beside.exists() else []
    whole = []
    for index, (place, row) in enumerate(records):
        same = known[index].fields if len(known) == len(records) else {}
        if not _is_cell_of(row.get("input"), same.get("input")):
            same = {}
        for column in {"input", "output"} & row.keys():
            verbatim = same.get(column)
            row[column] = verbatim if _is_cell_of(row[column], verbatim) else unguarded(row[column])
        whole.append(Record(place, same | row))
    return whole


def _is_cell_of(cell: object, text: object) -> bool:
    if not isinstance(text, str):
        return False
    return cell in [
        form.replace("\r\n", "\n").replace("\r", "\n") for form in (text, guarded(text))
    ]
