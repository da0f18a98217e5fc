"""Reading a task's output file back, and grading it row by row."""

from collections.abc import Iterator
from pathlib import Path

from quantgate.accuracy.batch.journal import Meta, meta_path
from quantgate.accuracy.tasks.base import Row, Task
from quantgate.data.records import Record
from quantgate.errors import InputError


def graded_rows(task: Task, path: Path) -> Iterator[Row]:
    empty = True
    for record in task.read_outputs(path):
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
