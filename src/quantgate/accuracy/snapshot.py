"""A task's snapshots: each item's id, hash and scores. They never hold the questions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta, Struct, structs, to_builtins

from quantgate.data.stored import compact, damaged
from quantgate.files import digest
from quantgate.store.migrations import Format, read_migrated
from quantgate.store.snapshots import WorkloadFingerprint, document

REFERENCE: Format = "quantgate-task-reference"
ACCEPTED: Format = "quantgate-task-accepted"


class ItemScores(Struct, frozen=True, omit_defaults=True):
    id: str
    # Of the prompt's token ids and the gold answer.
    hash: str
    # One of each for every run. An item with named `metrics` has no `scores`.
    scores: list[Annotated[float, Meta(ge=0, le=1)]]
    outcomes: Annotated[list[str], Meta(min_length=1)]
    # The reference's answer, kept only where the data has none to score against.
    output: str | None = None
    # Means over the runs: the tokens in an answer, and each metric with any weight other than 1.
    tokens: Annotated[float, Meta(ge=0)] | None = None
    metrics: dict[str, float] = {}
    weights: dict[str, Annotated[float, Meta(ge=0)]] = {}
    # For F1 and MCC: the gold class and the chosen one.
    labels: tuple[int, ...] = ()
    # Its subtask, in a group.
    part: str = ""


class TaskScores(Struct, frozen=True):
    # Its `prompts` are left empty: each item carries its own hash.
    fingerprint: WorkloadFingerprint
    # In an accepted file, a hash of the reference's items.
    reference: str | None
    provenance: dict[str, str]
    items: list[ItemScores]

    @classmethod
    def read(cls, path: Path, name: Format) -> Self:
        stored = read_migrated(path, cls, name)
        if len({item.id for item in stored.items}) != len(stored.items) or not stored.items:
            raise damaged(path, "its items are missing or repeated")
        if any(len(i.scores) != (0 if i.metrics else len(i.outcomes)) for i in stored.items):
            raise damaged(path, "its scores and outcomes do not line up")
        return stored

    @property
    def hash(self) -> str:
        """The hash by which an accepted snapshot names its reference."""
        return digest(to_builtins([self.fingerprint, self.items]))

    def lost_runs(self, runs: int) -> str | None:
        """The difference, if `runs` sampled runs are fewer than it holds, and so can see less."""
        stored = len(self.items[0].outcomes)
        is_sampled = self.fingerprint.sampling.get("temperature")
        return f"runs: {stored} -> {runs}" if is_sampled and runs < stored else None

    def text(self, name: Format) -> Iterator[str]:
        head = structs.asdict(self)
        del head["items"]
        return document(name, head, "items", map(compact, self.items))

    def differences(self, fingerprint: WorkloadFingerprint, hashes: dict[str, str]) -> list[str]:
        """Why a run is not comparable with this. It may have fewer items, but no others."""
        stored = {item.id: item.hash for item in self.items if item.id in hashes}
        ours = structs.replace(self.fingerprint, prompts=stored)
        return ours.differences(structs.replace(fingerprint, prompts=hashes))
