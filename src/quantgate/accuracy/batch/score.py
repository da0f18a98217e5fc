"""Reading a task's output file back, and grading it row by row."""

from collections.abc import Iterator
from pathlib import Path

from quantgate.accuracy.batch.journal import Meta, meta_path
from quantgate.accuracy.tasks.base import Row, Task
from quantgate.data.cells import guarded, unguarded
from quantgate.data.records import Record, read_records
from quantgate.errors import InputError

_COMMON = ("problem_id", "finish_reason", "n_tokens", "error", "skipped")


def graded_rows(task: Task, path: Path) -> Iterator[Row]:
    records = read_records(path, (*task.graded_columns, *_COMMON))
    if task.spec.kind == "translation":
        records = _translations(task, path, records)
    empty = True
    for record in records:
        empty = False
        yield task.grade(_typed(record))
    if empty:
        raise InputError(f"{path} holds no rows")


def unfinished(path: Path, rows: int) -> str | None:
    """A warning, if the run that wrote `path` meant it to have more rows."""
    if not meta_path(path).exists():
        return None
    try:
        planned = Meta.read(meta_path(path)).rows
    except InputError:  # Another tool's meta file.
        return None
    return (
        f"{path} has {rows} of its {planned} rows: its run did not finish."
        if rows < planned
        else None
    )


def _typed(record: Record) -> Record:
    """A table's cells are all text."""
    row = record.fields
    count = row.get("n_tokens", row.get("output_token_length"))
    if isinstance(count, str) and count.strip().isdecimal() and len(count) < 12:
        row["n_tokens"] = int(count)
    return record


def _translations(task: Task, path: Path, records: Iterator[Record]) -> Iterator[Record]:
    """`outputs.tsv` has six fixed columns. The rest of a row is in the JSONL beside it."""
    from quantgate.accuracy.tasks.translation import Translation

    assert isinstance(task, Translation)
    rows = _whole(path, list(records), task.graded_columns)
    if task.spec.references:
        others = _whole(Path(task.spec.references), task.reference_records(), task.graded_columns)
        others = _for_subset(rows, others)
        for record, reference in zip(rows, task.paired_references(rows, others), strict=True):
            record.fields["reference"] = reference
    for index, (place, row) in enumerate(rows):
        yield Record(place, {"problem_id": f"{task.spec.src}-{task.spec.tgt}_{index}", **row})


def _for_subset(rows: list[Record], references: list[Record]) -> list[Record]:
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


def _whole(path: Path, records: list[Record], columns: tuple[str, ...]) -> list[Record]:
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
