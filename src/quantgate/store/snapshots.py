"""The `Store` that a session reads and writes, and what drift and accuracy snapshots share."""

import filecmp
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from json import dumps
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec import Struct, json, to_builtins

from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.data.stored import MAX_STORED_BYTES, Damaged
from quantgate.engines.provenance import LATER_SECTIONS, RECORDS
from quantgate.errors import InputError
from quantgate.files import shipped_root, shown, write_atomic
from quantgate.masking import differ, hidden_text
from quantgate.store.history import History, read_history

T = TypeVar("T")
UNSET = "unset"


class ReferenceUnusable(InputError):
    """The reference snapshot is missing, damaged or stale. Recording it again is the remedy."""


class NotComparable(ReferenceUnusable):
    def __init__(self, path: Path, differences: list[str]) -> None:
        super().__init__(
            f"this run is not comparable with {shown(path)}: {'; '.join(differences)}."
        )


class NotAccepted(InputError):
    """The accepted snapshot is missing, damaged or stale. Accepting again is the remedy."""


@dataclass(frozen=True)
class SnapshotFile:
    """One snapshot: the project's own file, and the shipped one that is read if there is none."""

    own: Path
    shipped: Path

    @property
    def existing(self) -> Path | None:
        return next((path for path in (self.own, self.shipped) if path.exists()), None)

    @property
    def is_shipped(self) -> bool:
        """Decided by content, since a clone of quantgate holds the shipped files as its own."""
        found = self.existing
        return bool(found and self.shipped.exists() and filecmp.cmp(found, self.shipped, False))

    def read_reference(self, read: Callable[[Path], T]) -> tuple[Path, T]:
        path = self.existing
        if path is None:
            raise ReferenceUnusable(f"no reference snapshot at {shown(self.own)}.")
        try:
            return path, read(path)
        except Damaged as error:
            raise ReferenceUnusable(f"{error} Restore it from git, or record it again.") from None

    def read_before_update(self, read: Callable[[Path], T]) -> T | None:
        """What an update would replace. A newer format or another kind of file raises."""
        with suppress(Damaged):
            return read(self.own) if self.own.exists() else None
        return None


class Setup(Struct, frozen=True):
    """The part of a drift snapshot that says what it was recorded on."""

    provenance: dict[str, str]
    # A fingerprint of each tensor. Empty in a snapshot from before they were kept.
    tensors: dict[str, str] = {}


class Fingerprint(Struct, frozen=True):
    """What must be equal for a run to be comparable with a snapshot."""

    # The version of the rules that turn answers into figures.
    scorer: int | str
    tokenizer: str
    sampling: dict[str, Any]
    # A hash of each prompt's token ids, by the prompt's id.
    prompts: dict[str, str]

    @classmethod
    def of(
        cls, scorer: int | str, tokenizer: str, sampling: Sampling, prompts: dict[str, str]
    ) -> Self:
        # Through JSON, so that it equals the one that was stored.
        return cls(scorer, tokenizer, json.decode(json.encode(sampling)), prompts)

    def differences(self, now: "Fingerprint") -> list[str]:
        found = []
        if self.scorer != now.scorer:
            found.append(f"scorer version {self.scorer} -> {now.scorer}")
        if self.tokenizer != now.tokenizer:
            found.append("the tokenizer's vocabulary changed")
        found += changes(self.sampling, now.sampling)
        for what, ids in {
            "added": [i for i in now.prompts if i not in self.prompts],
            "removed": [i for i in self.prompts if i not in now.prompts],
            "with other token ids or answers (the text or the chat template changed)": [
                i for i, ids in now.prompts.items() if self.prompts.get(i, ids) != ids
            ],
        }.items():
            if ids:
                more = f" and {len(ids) - 3} more" if len(ids) > 3 else ""
                found.append(f"prompts {what}: {', '.join(map(repr, ids[:3]))}{more}")
        return found


def changed_values(
    before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, tuple[str, str]]:
    """What differs, secrets aside. A file from an earlier release may hold them in clear."""
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    if RECORDS in keys:
        keys = [key for key in keys if key.partition(".")[0] not in (RECORDS, *LATER_SECTIONS)]
    before, after = (
        {k: hidden_text(k, v) if isinstance(v, str) else v for k, v in facts.items() if k in keys}
        for facts in (before, after)
    )
    return {
        key: (str(before.get(key, UNSET)), str(after.get(key, UNSET)))
        for key in keys
        if differ(before.get(key), after.get(key))
    }


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """In words. A setting that only follows the argument of its name is left out."""
    found = changed_values(before, after)
    arguments = {key.replace("arg.", "setting.", 1) for key in found if key.startswith("arg.")}
    return [f"{key}: {old} -> {new}" for key, (old, new) in found.items() if key not in arguments]


def document(
    name: str, version: int, head: dict[str, Any], key: str, rows: Iterable[str]
) -> Iterator[str]:
    """A snapshot's text, in pieces. To diff well it has an indented head, then a row a line."""
    fields = to_builtins({"format": name, "version": version, **head})
    opening = dumps(fields, indent=1, ensure_ascii=False, allow_nan=False).removesuffix("\n}")
    yield f'{opening},\n "{key}": [\n'
    for number, row in enumerate(rows):
        yield f",\n{row}" if number else row
    yield "\n ]\n}\n"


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
