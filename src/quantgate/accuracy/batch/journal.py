"""A JSON Lines file that grows as answers come, and that an interrupted run takes up again."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import msgspec

from quantgate.accuracy.tasks.base import Row
from quantgate.data.stored import compact, damaged, read_stored
from quantgate.errors import InputError
from quantgate.files import shown, write_atomic
from quantgate.store.snapshots import changes

FORMAT, VERSION = "quantgate-generation", 1


class Meta(msgspec.Struct, kw_only=True):
    """`NAME_meta.json`, beside the rows."""

    format: str = FORMAT
    version: int = VERSION
    quantgate: str
    started: str
    finished: str | None = None
    rows: int
    # What decides the answers. A run resumes only with the same.
    settings: dict[str, Any]
    # What else ran: versions, device, engine arguments.
    provenance: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_stored(path, cls, FORMAT, VERSION)


def meta_path(rows: Path) -> Path:
    return rows.with_name(f"{rows.stem}_meta.json")


def check_resumable(path: Path, settings: dict[str, Any]) -> Meta | None:
    """The run that `path` belongs to, if there is one. `settings` may be only some of them."""
    if not path.exists() or not path.stat().st_size:
        return None
    elsewhere = "Choose another --out."
    if not meta_path(path).exists():
        raise InputError(
            f"{shown(path)} exists with no meta file, and is not overwritten. {elsewhere}"
        )
    meta = Meta.read(meta_path(path))
    # Through JSON, so that a tuple equals the list that it was stored as.
    now = msgspec.json.decode(msgspec.json.encode(settings))
    if changed := changes({key: meta.settings.get(key) for key in now}, now):
        raise InputError(
            f"{shown(path)} was made with other settings ({'; '.join(changed)}). {elsewhere}"
        )
    return meta


def append_text(path: Path, text: str) -> None:
    """Add to a file, and wait until it is on the disk."""
    try:
        with path.open("ab") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


class Journal:
    """Holds a lock on the file until closed. `done` rows are there already."""

    def __init__(
        self, path: Path, ids: Sequence[str], settings: dict[str, Any], provenance: dict[str, str]
    ) -> None:
        from filelock import FileLock, Timeout  # Slow to import, and `score` has no use for it.

        self.path = path
        # A file of its own, because filelock truncates the file that it locks.
        self._lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            path.touch()
        except Timeout:
            raise InputError(f"another process is writing {shown(path)}") from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._meta = check_resumable(path, settings) or Meta(
                quantgate=version("pytest-quantgate"),
                started=_now(),
                rows=len(ids),
                settings=settings,
                provenance=provenance,
            )
            self.done = self._keep_whole_rows(ids)
            self._meta.finished = self._meta.finished if self.done == len(ids) else None
            self._save_meta()
        except BaseException:
            self.close()
            raise

    def append(self, rows: Sequence[Row]) -> None:
        append_text(self.path, "".join(compact(row) + "\n" for row in rows))
        self.done += len(rows)

    def rows(self) -> Iterator[Row]:
        with self.path.open("rb") as file:
            yield from map(msgspec.json.decode, file)

    def finish(self) -> None:
        self._meta.finished = self._meta.finished or _now()
        self._save_meta()

    def close(self) -> None:
        self._lock.release()

    def _keep_whole_rows(self, ids: Sequence[str]) -> int:
        """Drop a last line that was cut short, and count the rest. Other damage is an error."""
        count = size = 0
        with self.path.open("r+b") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break
                try:
                    in_place = msgspec.json.decode(line)["problem_id"] == ids[count]
                except (msgspec.DecodeError, LookupError, TypeError):
                    in_place = False
                if not in_place:
                    raise damaged(self.path, f"line {count + 1} is not the row that belongs there")
                count, size = count + 1, size + len(line)
            file.truncate(size)
        return count

    def _save_meta(self) -> None:
        text = msgspec.json.format(msgspec.json.encode(self._meta), indent=1).decode()
        write_atomic(meta_path(self.path), text + "\n")


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
