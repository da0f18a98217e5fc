"""Turns a task's output layout into paths, and writes its export."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from quantgate.accuracy.batch.journal import Journal, Meta, append_text, meta_path
from quantgate.accuracy.tasks.base import TIME, Row, Task
from quantgate.errors import InputError
from quantgate.files import shown, write_atomic

_ANY_TIME = "[0-9]" * 8 + "_" + "[0-9]" * 6


@dataclass(frozen=True)
class Layout:
    out: Path
    # The file's name without its suffix, if the user chose one.
    name: str | None = None
    raw_cells: bool = False

    def rows_path(self, task: Task, model: str, run: int) -> Path:
        suffix = f"_run{run}" if run or task.numbers_run_zero else ""
        file = f"{task.file_stem(self.name, model)}{suffix}.jsonl"
        if TIME not in file:
            return self.out / file
        # The time differs on each start, so look for an interrupted run to resume.
        for path in sorted(self.out.glob(file.replace(TIME, _ANY_TIME)), reverse=True):
            with suppress(InputError):
                if Meta.read(meta_path(path)).finished is None:
                    return path
        return self.out / file.replace(TIME, f"{datetime.now():%Y%m%d_%H%M%S}")

    def update_export(self, task: Task, journal: Journal, added: Sequence[Row] | None) -> None:
        """Append the rows just `added` to a streamed export. With None, write it from scratch."""
        if not task.export or task.export.header is None:
            return
        path = export_path(task, journal.path)
        if added is None:
            write_atomic(
                path, task.export.header + task.export.text(journal.rows(), self.raw_cells)
            )
        else:
            append_text(path, task.export.text(added, self.raw_cells))

    def finish_export(self, task: Task, journal: Journal) -> None:
        if task.export and task.export.header is None:
            text = task.export.text(journal.rows(), self.raw_cells)
            write_atomic(export_path(task, journal.path), text)


def export_path(task: Task, rows: Path) -> Path:
    """The task's export, or the rows themselves if it has none."""
    return rows.with_suffix(task.export.suffix) if task.export else rows


def check_export_is_ours(task: Task, rows: Path) -> None:
    export = export_path(task, rows)
    if export.exists() and not rows.exists():
        raise InputError(f"{shown(export)} exists and is not overwritten. Choose another --out.")
