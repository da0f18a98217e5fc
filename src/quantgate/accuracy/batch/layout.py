"""Where each task's rows go, and the files that are derived from them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from quantgate.accuracy.batch.journal import Journal, Meta, meta_path
from quantgate.accuracy.tasks.base import Row
from quantgate.accuracy.tasks.translation import TSV_COLUMNS
from quantgate.config.task_spec import TaskSpec
from quantgate.config.variant import Variant
from quantgate.data.cells import guarded
from quantgate.errors import InputError
from quantgate.files import shown, write_atomic


@dataclass(frozen=True)
class Layout:
    out: Path
    # The file's name without its suffix, if the user chose one.
    name: str | None = None
    raw_cells: bool = False

    def rows_path(self, spec: TaskSpec, variant: Variant, run: int) -> Path:
        again = f"_run{run}" if run else ""
        if spec.kind == "translation":
            return self.out / f"{spec.src}-{spec.tgt}" / f"{self.name or 'outputs'}{again}.jsonl"
        if spec.kind == "greedy":
            return self.out / f"{self.name or spec.name}{again}.jsonl"
        if spec.kind != "health_literacy":
            return self.out / f"{self.name or spec.name}_run{run}.jsonl"
        if self.name:
            return self.out / f"{self.name}{again}.jsonl"
        parts = (Path(variant.model_name).name, Path(str(spec.data)).stem)
        stem = "_".join(re.sub(r"[^\w.-]", "_", part) for part in parts)
        return (
            self._unfinished(stem, again)
            or self.out / f"{stem}_{datetime.now():%Y%m%d_%H%M%S}{again}.jsonl"
        )

    def export_path(self, spec: TaskSpec, rows: Path) -> Path | None:
        suffix = {"translation": ".tsv", "greedy": ".json"}.get(spec.kind)
        return rows.with_suffix(suffix) if suffix else None

    def refuse_foreign_export(self, spec: TaskSpec, rows: Path) -> None:
        export = self.export_path(spec, rows)
        if export and export.exists() and not rows.exists():
            raise InputError(
                f"{shown(export)} exists and is not overwritten. Choose another --out."
            )

    def export(self, spec: TaskSpec, journal: Journal, added: Sequence[Row] | None = None) -> None:
        """Bring a TSV up to date: with the rows just `added`, or else from scratch."""
        path = self.export_path(spec, journal.path)
        if path is None or spec.kind != "translation":
            return
        if added is None:
            write_atomic(path, "\t".join(TSV_COLUMNS) + "\n" + self._tsv(journal.rows()))
        else:
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._tsv(added))

    def conclude(self, spec: TaskSpec, journal: Journal) -> None:
        path = self.export_path(spec, journal.path)
        if path and spec.kind == "greedy":
            keys = ("text", "token_ids", "error")
            named = {r["problem_id"]: {k: r[k] for k in keys if k in r} for r in journal.rows()}
            lines = (
                f" {json.dumps({name: row}, ensure_ascii=False)[1:-1]}"
                for name, row in named.items()
            )
            write_atomic(path, "{\n" + ",\n".join(lines) + "\n}\n")

    def _tsv(self, rows: Iterable[Row]) -> str:
        lines = []
        for row in rows:
            cells = [str(row[column]) for column in TSV_COLUMNS]
            buffer = io.StringIO()
            # With the default line end, the writer quotes cells that hold either half of it.
            csv.writer(buffer, delimiter="\t").writerow(
                cells if self.raw_cells else map(guarded, cells)
            )
            lines.append(buffer.getvalue().removesuffix("\r\n") + "\n")
        return "".join(lines)

    def _unfinished(self, stem: str, again: str) -> Path | None:
        """A name with the time in it differs on each start, so an interrupted run is looked for."""
        for path in sorted(
            self.out.glob(f"{stem}_{'[0-9]' * 8}_{'[0-9]' * 6}{again}.jsonl"), reverse=True
        ):
            with suppress(InputError):
                if Meta.read(meta_path(path)).finished is None:
                    return path
        return None
