"""The syrupy extension: one file at a place that quantgate chooses, which nothing deletes."""

from pathlib import Path
from typing import Any

from syrupy.assertion import SnapshotAssertion
from syrupy.data import SnapshotCollection, SnapshotCollections
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from quantgate.files import write_atomic
from quantgate.store.snapshots import Slot


class _Extension(SingleFileSnapshotExtension):
    file_extension = "json"
    _write_mode = WriteMode.TEXT

    def discover_snapshots(self, **_: Any) -> SnapshotCollections:
        # syrupy deletes what it discovers and no test used: a skipped or crashed variant's files.
        return SnapshotCollections()

    @classmethod
    def matches_test_location(cls, **_: Any) -> bool:
        return True

    @classmethod
    def write_snapshot_collection(
        cls, *, snapshot_collection: SnapshotCollection, name_order: object = None
    ) -> None:
        # syrupy 7.0's own writer leaves the file readable by its owner alone.
        write_atomic(Path(snapshot_collection.location), str(next(iter(snapshot_collection)).data))


def assert_through(
    snapshot: SnapshotAssertion, slot: Slot, text: str, *, within_limits: bool, write: bool
) -> None:
    """Put a judged measurement through syrupy, which stores it if `write` is set.

    The verdict is reached beforehand, because syrupy turns any exception inside a comparison
    into a plain mismatch, and under `--snapshot-update` writes on any mismatch.
    """
    path = slot.own if write else slot.existing or slot.own

    class Bound(_Extension):
        @classmethod
        def get_location(cls, **_: Any) -> str:
            return str(path)

        def read_snapshot_data_from_location(self, **_: Any) -> str | None:
            return path.read_bytes().decode(errors="replace") if path.exists() else None

        def matches(self, *, serialized_data: object, snapshot_data: object) -> bool:
            return serialized_data == snapshot_data if write else within_limits

    assertion = snapshot.use_extension(Bound)
    assertion.update_snapshots = write
    assertion.update_new_snapshots_only = False
    if assertion != text and (error := assertion.executions[0].exception):
        raise error


def wants_update(snapshot: SnapshotAssertion, slot: Slot) -> bool:
    return snapshot.update_snapshots or (snapshot.update_new_snapshots_only and not slot.existing)
