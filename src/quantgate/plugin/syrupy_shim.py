"""The only code that touches syrupy. `tests/plugin/test_shims.py` checks what it relies on."""

from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from quantgate.store.snapshots import SnapshotFile


class NoSyrupy:
    """The `snapshot` fixture's value when syrupy is switched off. Nothing is updated then."""


class Snapshot:
    """The right side of `drift == snapshot`: says whether to update, and gets the outcome.

    The runner judges and writes, because syrupy turns any error inside a comparison into a plain
    mismatch, and under `--snapshot-update` writes on any mismatch.
    """

    def __init__(self, fixture: object, file: SnapshotFile) -> None:
        if not isinstance(fixture, SnapshotAssertion | NoSyrupy):
            raise TypeError("compare with the `snapshot` fixture; for figures, use `.metrics`")
        self._assertion = fixture if isinstance(fixture, SnapshotAssertion) else None
        self._file, self._before = file, _version(file)

    @property
    def wants_update(self) -> bool:
        if self._assertion is None:
            return False
        is_new = self._assertion.update_new_snapshots_only and self._before is None
        return bool(self._assertion.update_snapshots or is_new)

    def report(self, passed: bool) -> None:
        """Count the check in syrupy's summary, as passed, failed, generated or updated."""
        if self._assertion is None:
            return
        before, path = self._before, self._file.existing or self._file.own
        was_written = _version(self._file) != before

        class Extension(_Inert):
            @classmethod
            def get_location(cls, **_: Any) -> str:
                return str(path)

            def read_snapshot_data_from_location(self, **_: Any) -> str | None:
                return None if before is None and was_written else "stored"

        assertion = self._assertion.use_extension(Extension)
        assertion.update_snapshots, assertion.update_new_snapshots_only = was_written, False
        assertion.__eq__("stored" if passed and not was_written else "changed")


def _version(file: SnapshotFile) -> int | None:
    """Its inode, which changes when it is written: a write replaces the file."""
    return file.existing.stat().st_ino if file.existing else None


class _Inert(SingleFileSnapshotExtension):
    """An extension that neither writes nor deletes."""

    file_extension = "json"
    _write_mode = WriteMode.TEXT

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        # syrupy deletes what it discovers and no test used: a skipped or crashed variant's files.
        return SnapshotCollections()

    @classmethod
    def matches_test_location(cls, **_: Any) -> bool:
        return True

    @classmethod
    def write_snapshot_collection(cls, **_: Any) -> None:
        pass
