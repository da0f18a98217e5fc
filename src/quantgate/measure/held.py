"""What the checks that hold a variant to snapshots have in common."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Self, TypeVar

from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.gates.verdict import Judgement
from quantgate.results.store import Slot
from quantgate.stored import Damaged

T = TypeVar("T")


class ReferenceUnusable(InputError):
    """Only a run of the reference variant can put this right."""

    @classmethod
    def not_comparable(cls, path: Path, differences: list[str]) -> Self:
        return cls(f"this run is not comparable with {shown(path)}: {'; '.join(differences)}.")


@dataclass
class Outcome:
    judgement: Judgement
    _: KW_ONLY
    # What this run would store. It is written only if `write` is set.
    snapshot: str = ""
    write: bool = False
    changes: list[str] | None = None
    # "{update}" in a note stands for the command that records.
    notes: list[str] = field(default_factory=list)
    # Whether `--snapshot-update` is a way forward.
    can_update: bool = True


def read_reference(slot: Slot, read: Callable[[Path], T]) -> tuple[Path, T]:
    path = slot.existing
    if path is None:
        raise ReferenceUnusable(f"no reference snapshot at {shown(slot.own)}.")
    try:
        return path, read(path)
    except Damaged as error:
        raise ReferenceUnusable(f"{error} Restore it from git, or record it again.") from None


def replaceable(path: Path, read: Callable[[Path], T]) -> T | None:
    """What an update would replace. A newer format or another kind of file stops the update."""
    with suppress(Damaged):
        return read(path) if path.exists() else None
    return None
