"""The folders that a session reads its baselines from and writes its outputs to."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from quantgate.config.variant import Variant
from quantgate.data.stored import MAX_STORED_BYTES
from quantgate.errors import InputError
from quantgate.files import shipped_root, shown, write_atomic
from quantgate.store.history import History, read_history
from quantgate.store.snapshots import SnapshotFile


class Store:
    """On this machine's disk. An xdist worker's subclass goes through the controller."""

    def __init__(self, snapshots: Path, out: Path, history: Path | None = None) -> None:
        self.snapshots, self.out, self._history_folder = snapshots, out, history

    @cached_property
    def history(self) -> History:
        return read_history(self._history_folder) if self._history_folder else History()

    def snapshot(self, variant: Variant, workload: str, build: str) -> SnapshotFile:
        """The snapshot of `build`, which is `variant`'s own or that of its reference."""
        relative = variant.folder / workload / f"{build}.json"
        return SnapshotFile(self.snapshots / relative, shipped_root() / "snapshots" / relative)

    def write_snapshot(self, file: SnapshotFile, pieces: Iterable[str]) -> None:
        write_atomic(file.own, _within_size_limit(pieces, file.own))

    def publish(self, output: Path) -> None:
        """Called when a file under `out` is complete."""


def _within_size_limit(pieces: Iterable[str], path: Path) -> Iterator[str]:
    """Stops the write of a snapshot that no run could read."""
    size = 0
    for piece in pieces:
        size += len(piece.encode())
        if size > MAX_STORED_BYTES:
            raise InputError(
                f"{shown(path)} would be over the limit of {MAX_STORED_BYTES:,} bytes. "
                "Split the workload, or lower `max_prompts` or `max_tokens`."
            )
        yield piece
