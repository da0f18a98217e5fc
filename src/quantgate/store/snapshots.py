"""Where snapshots are read from and written to."""

import filecmp
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec import Struct, json

from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.data.stored import Damaged
from quantgate.errors import InputError
from quantgate.files import shipped_root, shown
from quantgate.verdicts.gate import Judgement


@dataclass(frozen=True)
class Slot:
    """One snapshot's place: the project's own file, and the shipped one that stands in for it."""

    own: Path
    shipped: Path

    @property
    def existing(self) -> Path | None:
        return next((path for path in (self.own, self.shipped) if path.exists()), None)

    @property
    def is_shipped(self) -> bool:
        """By content, since a clone of quantgate holds the shipped files as its own."""
        found = self.existing
        return bool(found and self.shipped.exists() and filecmp.cmp(found, self.shipped, False))


def slot(root: Path, variant: Variant, workload: str, build: str) -> Slot:
    relative = variant.folder / workload / f"{build}.json"
    return Slot(root / relative, shipped_root() / "snapshots" / relative)


class Fingerprint(Struct, frozen=True):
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


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [
        f"{key}: {before.get(key, 'unset')} -> {after.get(key, 'unset')}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]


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
