"""The `Store` that a run reads and writes, and what drift and accuracy snapshots share.

# Recording

`--snapshot-update` records the reference, and accepts each other build against it. A build's
snapshots are stored after its last check, and only if none of its checks is red. If the reference
is withheld for that reason, the other builds are `invalid`. A new reference makes each accepted
snapshot `invalid` until it is accepted again. An update never deletes a file, and never accepts
drift over budget.

It refuses these, unless you add `--accept-regression`:

- a quantized build whose `kl_regression` or `decode_gap` does not pass;
- a reference on which any gate but `layer_trace` does not pass;
- task scores for which a fall is not ruled out, whatever the grader and `max_tokens`;
- a changed workload that shares no prompt or item with the old one, so that nothing can be
  compared;
- a build whose snapshot is missing or damaged, though `snapshots/recorded.txt` or git's last commit
  lists it.

It also refuses a reference with over half of its answers empty, and a run with fewer logprobs than
the snapshot that it would replace. If you mean the latter, delete that file and add
`--accept-regression`.

A check is `invalid` unless the prompts' token ids, the tokenizer, the sampling and the lengths are
as recorded. An update of a build is `invalid` if the model's weights have changed since the
reference was recorded, as when a branch on the Hub moves. Against a shipped snapshot from another
type of device, only the budget applies.
"""

import filecmp
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from json import dumps
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from msgspec import Struct, json, to_builtins

from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.core.results import Problem
from quantgate.data.stored import MAX_STORED_BYTES, Damaged
from quantgate.engines.provenance import NOT_RECORDED, stored_value
from quantgate.errors import InputError, ReferenceUnusable, SnapshotLost, some
from quantgate.files import shipped_root, shown, write_atomic
from quantgate.masking import differ, hidden_text
from quantgate.ownership import Output
from quantgate.store import ledger
from quantgate.store.history import History, read_history
from quantgate.store.migrations import VERSION, FormatName

T = TypeVar("T")
UNSET = "unset"
# What a snapshot begins with, for the reader of its diff: the headline figures, then their origin.
Summary = dict[str, float | str]


class NotComparable(ReferenceUnusable):
    """This run asks other things than the reference snapshot holds."""

    def __init__(self, path: Path, differences: list[str]) -> None:
        super().__init__(
            f"this run is not comparable with {shown(path)}: {'; '.join(differences)}. "
            "If you did not intend that change, undo it."
        )


class ReferenceSnapshot(Protocol):
    @property
    def hash(self) -> str:
        """What an accepted snapshot names it by."""


class AcceptedSnapshot(Protocol):
    @property
    def reference(self) -> str | None:
        """The hash of the reference that it was measured against."""

    @property
    def provenance(self) -> dict[str, str]:
        """What it was recorded on."""


R = TypeVar("R", bound=ReferenceSnapshot)
A = TypeVar("A", bound=AcceptedSnapshot)


@dataclass(frozen=True)
class Snapshots(Generic[R, A]):
    """The baseline of a drift or accuracy check."""

    # None only while the reference is being recorded, with none to replace.
    reference: R | None
    # The build's own snapshot, if it was accepted against that reference.
    accepted: A | None = None
    # On an update, the build's own snapshot, whichever reference it was accepted against.
    replaced: A | None = None
    # Why there is no accepted snapshot. The build is compared with the reference all the same.
    problem: Problem | None = None
    # What the build's own snapshot was recorded on.
    provenance: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class SnapshotFile:
    """One snapshot: the project's own file, and the shipped one that is read if there is none."""

    own: Path
    shipped: Path
    # Whether `own` was recorded, and is gone. The shipped one then does not stand in for it.
    is_lost: bool = False
    # Whether an update may replace a lost or damaged file, with nothing to compare with.
    may_start_over: bool = False

    @property
    def existing(self) -> Path | None:
        paths = [self.own] if self.is_lost else [self.own, self.shipped]
        return next((path for path in paths if path.exists()), None)

    @property
    def is_shipped(self) -> bool:
        """Whether it is the shipped one, by content: a clone of quantgate has those as its own."""
        found = self.existing
        return bool(found and self.shipped.exists() and filecmp.cmp(found, self.shipped, False))

    def read_reference(self, read: Callable[[Path], T]) -> tuple[Path, T]:
        """The path and the content of a reference snapshot, which a check cannot do without."""
        path = self.existing
        if path is None and not self.is_lost:
            raise ReferenceUnusable(
                f"no reference snapshot at {shown(self.own)}. If you have recorded one before, "
                "check that it was committed."
            )
        return path or self.own, self._read(path or self.own, read)

    def read_accepted(
        self, reference: R, read: Callable[[Path], A], update: bool
    ) -> Snapshots[R, A]:
        """The baseline of a quantized build: `reference`, and what was accepted against it."""
        path, own = self.own if self.is_lost else self.existing, shown(self.own)
        try:
            replaced = self.read_before_update(read) if update else None
            accepted = replaced if update else path and self._read(path, read)
        except SnapshotLost as error:
            return Snapshots(reference, problem=Problem("not_accepted", str(error), is_lost=True))
        except InputError as error:
            if update:
                raise
            return Snapshots(reference, problem=Problem.of(error))
        if accepted and accepted.reference == reference.hash:
            return Snapshots(reference, accepted, replaced, provenance=accepted.provenance)
        message = f"no accepted snapshot at {own}."
        if path == self.own:
            message = f"{own} was accepted against a reference that has since been replaced."
        problem = None if update else Problem("not_accepted", message)
        return Snapshots(reference, replaced=replaced, problem=problem)

    def read_before_update(self, read: Callable[[Path], T]) -> T | None:
        """What an update would replace. A newer format or another kind of file raises."""
        try:
            return self._read(self.own, read) if self.is_lost or self.own.exists() else None
        except SnapshotLost:
            if self.may_start_over:
                return None
            raise

    def _read(self, path: Path, read: Callable[[Path], T]) -> T:
        if not path.exists():
            raise SnapshotLost(f"{shown(path)} was recorded, and is now missing.")
        try:
            return read(path)
        except Damaged as error:
            raise SnapshotLost(str(error)) from None


class Setup(Struct, frozen=True):
    """The part of a drift snapshot that says what it was recorded on."""

    provenance: dict[str, str]
    # A fingerprint of each tensor. Empty if they could not be read.
    tensors: dict[str, str] = {}


class WorkloadFingerprint(Struct, frozen=True):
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

    def differences(self, now: "WorkloadFingerprint") -> list[str]:
        """In words, why a run with the fingerprint `now` is not comparable with this one."""
        found = []
        if self.scorer != now.scorer:
            found.append(f"the grading rules have changed ({self.scorer} -> {now.scorer})")
        if self.tokenizer != now.tokenizer:
            found.append("the tokenizer's vocabulary changed")
        found += changes(self.sampling, now.sampling)
        for what, ids in {
            "added": [i for i in now.prompts if i not in self.prompts],
            "removed": [i for i in self.prompts if i not in now.prompts],
            "whose text, chat template or gold answer changed": [
                i for i, ids in now.prompts.items() if self.prompts.get(i, ids) != ids
            ],
        }.items():
            if ids:
                found.append(f"prompts {what}: {some([*map(repr, ids)])}")
        return found


def changed_values(
    before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, tuple[str, str]]:
    """By key, the old and the new value of each fact that differs in more than a secret."""
    facts = [*before.items(), *after.items()]
    unknown = {key for key, value in facts if value == NOT_RECORDED}
    changed = {}
    for key in dict(facts):
        if before.get(key) == after.get(key) or key.partition(".")[0] in unknown:
            continue
        old, new = _shown(key, before.get(key)), _shown(key, after.get(key))
        if differ(old, new):
            changed[key] = (UNSET if old is None else str(old), UNSET if new is None else str(new))
    return changed


def _shown(key: str, value: object) -> object:
    return stored_value(key, hidden_text(key, value)) if isinstance(value, str) else value


def changes(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> list[str]:
    """`changed_values` in words, for the keys that start with `prefix`.

    A setting that only follows the argument of its name is left out.
    """
    found = changed_values(before, after)
    echoes = {key.replace("arg.", "setting.", 1) for key in found if key.startswith("arg.")}
    return [
        f"{key}: {old} -> {new}"
        for key, (old, new) in found.items()
        if key.startswith(prefix) and key not in echoes
    ]


def summary_of(figures: Mapping[str, float | str | None], provenance: Mapping[str, str]) -> Summary:
    """A snapshot's summary: these figures, the hash of the weights, and the versions."""
    origin = {k: v for k, v in provenance.items() if k == "weights" or k.startswith("version.")}
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in figures.items()}
    return {key: value for key, value in (rounded | origin).items() if value is not None}


def document(
    name: FormatName, head: Mapping[str, object], key: str, rows: Iterable[str]
) -> Iterator[str]:
    """A snapshot's text, in pieces. To diff well it has an indented head, then a row a line."""
    fields = to_builtins({"format": name, "version": VERSION, **head})
    opening = dumps(fields, indent=1, ensure_ascii=False, allow_nan=False).removesuffix("\n}")
    yield f'{opening},\n "{key}": [\n'
    for number, row in enumerate(rows):
        yield f",\n{row}" if number else row
    yield "\n ]\n}\n"


class Store:
    """A run's snapshots, history and outputs. An xdist worker's subclass asks the controller."""

    def __init__(self, snapshots: Path, out: Path, history: Path | None = None) -> None:
        self.snapshots, self.out, self._history_folder = snapshots, out, history
        # By variant and workload, whether this run's update declined to store the snapshot.
        self.withheld: dict[tuple[str, str], bool] = {}

    @cached_property
    def history(self) -> History:
        return read_history(self._history_folder) if self._history_folder else History()

    def snapshot(self, variant: Variant, workload: str) -> SnapshotFile:
        """The variant's own snapshot."""
        return _fitting(variant, self._file(variant.folder / workload / f"{variant.build}.json"))

    def _file(self, relative: Path) -> SnapshotFile:
        own = self._own_file(relative)
        is_lost = not own.exists() and relative.as_posix() in self.recorded
        return SnapshotFile(own, shipped_root() / "snapshots" / relative, is_lost)

    def reference_snapshot(self, variant: Variant, workload: str) -> SnapshotFile:
        """The snapshot of the variant's reference."""
        folder = variant.on_reference_engine.folder
        return _fitting(variant, self._file(folder / workload / f"{variant.reference}.json"))

    @cached_property
    def recorded(self) -> set[str]:
        """The snapshots that had been recorded before this run."""
        return ledger.recorded_in(self.snapshots)

    def was_recorded(self, variant: Variant) -> bool:
        """Whether the variant had any snapshot before this run."""
        own = variant.folder, f"{variant.build}.json"
        return any((path.parent.parent, path.name) == own for path in map(Path, self.recorded))

    def is_withheld(self, variant: str, workload: str) -> bool:
        return self.withheld.get((variant, workload), False)

    def write_snapshot(self, file: SnapshotFile, pieces: Iterable[str]) -> None:
        Output.LEDGER.check_replaceable(self.snapshots / ledger.NAME)
        write_atomic(file.own, _within_size_limit(pieces, file.own))
        ledger.update_ledger(self.snapshots)

    def publish(self, output: Path) -> None:
        """Called when a file under `out` is complete."""

    def _own_file(self, relative: Path) -> Path:
        return self.snapshots / relative


def _fitting(variant: Variant, file: SnapshotFile) -> SnapshotFile:
    """The shipped snapshots are of models with no adapter."""
    return replace(file, shipped=file.shipped.with_suffix(".none")) if variant.adapter else file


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
