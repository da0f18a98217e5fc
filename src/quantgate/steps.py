"""The steps that every kind of check provides, and that the runner calls in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

from quantgate.checkpoints.gguf import is_gguf
from quantgate.config.selection import plain_reference
from quantgate.config.settings import RunOptions
from quantgate.config.variant import Variant
from quantgate.core.results import Check, Problem, Remedy
from quantgate.core.rule import Gate, GateName
from quantgate.core.thresholds import Thresholds
from quantgate.engines.engine import Engine
from quantgate.engines.provenance import model_weights
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError, ReferenceUnusable, SnapshotLost
from quantgate.files import shown
from quantgate.store.snapshots import SnapshotFile, Store

# Starts a variant in a process of its own, beside or in place of the check's engine.
Reload = Callable[[Variant], AbstractContextManager[Engine]]


class HasProvenance(Protocol):
    @property
    def provenance(self) -> Mapping[str, str]:
        """What the baseline was recorded on. Empty if there is none."""


A = TypeVar("A", bound=HasProvenance)


@dataclass(frozen=True)
class OwnSnapshot(Generic[A]):
    """What a build was accepted as, for a check that compares it with nothing else."""

    # None if there is nothing to hold the build to.
    accepted: A | None = None
    problem: Problem | None = None
    provenance: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Context:
    """What one check has to work with."""

    engine: Engine
    workload: str
    store: Store
    thresholds: Thresholds
    # Whether this run is to become the new baseline.
    update: bool = False
    options: RunOptions = field(default_factory=RunOptions)
    # The variant that the build is compared with, if the matrix lists it.
    listed_reference: Variant | None = None

    @property
    def reference(self) -> Variant:
        """The variant that the build is compared with."""
        variant = self.engine.variant
        return (
            variant if variant.is_reference else self.listed_reference or plain_reference(variant)
        )

    @property
    def is_first_look(self) -> bool:
        """Whether the build has to show that it is sound, and not only that it is unchanged."""
        return self.update or self.options.is_standalone

    @property
    def file(self) -> SnapshotFile:
        """The build's own snapshot."""
        file = self.store.snapshot(self.engine.variant, self.workload)
        return replace(file, may_start_over=self.options.accept_regression)

    @property
    def reference_file(self) -> SnapshotFile:
        """The reference's snapshot. Nothing is judged against one that was to be replaced."""
        variant = self.engine.variant
        file = self.store.reference_snapshot(variant, self.workload)
        if not variant.is_reference and self.store.is_withheld(variant.reference_id, self.workload):
            raise InputError(
                f"{variant.reference} was not recorded, since one of its checks is red. Fix that "
                "check, or leave it out with -k."
            )
        return file

    def read_own(self, read: Callable[[Path], A]) -> OwnSnapshot[A]:
        """The baseline of a check that has no reference."""
        if self.options.is_standalone:
            return OwnSnapshot()
        file = replace(self.file, may_start_over=self.starts_over)
        try:
            stored = file.read_before_update(read)
        except SnapshotLost as error:
            return OwnSnapshot(problem=Problem("not_accepted", str(error), is_lost=True))
        if stored is None:
            missing = Problem("not_accepted", f"no accepted snapshot at {shown(file.own)}.")
            return OwnSnapshot(problem=None if self.update else missing)
        return OwnSnapshot(None if self.starts_over else stored, provenance=stored.provenance)

    @property
    def starts_over(self) -> bool:
        """Whether this run replaces the snapshot, however much worse the build has become."""
        return self.update and self.options.accept_regression

    def nothing_in_common(self, units: str) -> Problem:
        """The problem of an update that shares no prompt or item with the snapshot it replaces."""
        message = (
            f"none of these {units} is in {shown(self.file.own)} with the same id and tokens, so "
            "the update cannot show that the build is no worse. If you have replaced them all, or "
            "changed the chat template, add --accept-regression."
        )
        return Problem("input", message)

    def require_weights_of(self, reference: HasProvenance) -> None:
        """On an update, raise if the model's weights are no longer those of its reference."""
        engine, other = self.engine, self.reference
        is_shared = (engine.variant.model, engine.variant.revision) == (other.model, other.revision)
        if not (self.update and is_shared and engine.weights):
            return
        then = model_weights(reference.provenance, engine_spec(other.engine).weights == "gguf")
        now = model_weights(engine.provenance, is_gguf(engine.weights))
        if then and now and then != now:
            raise ReferenceUnusable(
                f"the weights of {engine.variant.model_name} have changed since "
                f"{engine.variant.reference} was recorded ({then} -> {now}), as when a branch on "
                "the Hub moves. Restore them, which on the Hub is done with `revision`, or record "
                "the reference again."
            )


class Comparison(NamedTuple):
    """A measurement against its baseline: the gates to decide, and any unmet precondition."""

    gates: Sequence[Gate]
    problem: Problem | None = None

    def joined(self, other: "Comparison") -> "Comparison":
        """The gates of both, and the first problem."""
        return Comparison([*self.gates, *other.gates], self.problem or other.problem)


B = TypeVar("B", bound=HasProvenance)
M = TypeVar("M")


class Steps(ABC, Generic[B, M]):
    """One kind of check, with its type of baseline `B` and of measurement `M`.

    A step may raise `QuantgateError`, which ends the check.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.engine, self.variant = context.engine, context.engine.variant

    @abstractmethod
    def load(self) -> B:
        """Read the snapshots or the history to compare with."""

    @abstractmethod
    def measure(self, baseline: B) -> M:
        """Run the workload on the engine."""

    @abstractmethod
    def compare(self, measurement: M, baseline: B) -> Comparison:
        """Work out each gate's estimate and limits."""

    @abstractmethod
    def describe(self, check: Check, measurement: M, baseline: B) -> Check:
        """Return the judged `check` with its metrics, payload and remedy."""

    def measure_more(self, check: Check, measurement: M, baseline: B) -> M | None:
        """A larger measurement, if one could settle or confirm the verdict of `check`."""
        return None

    def snapshot(self, measurement: M, baseline: B) -> Iterable[str] | None:
        """The text of the snapshot that an update stores. None if there is nothing to write."""
        return None

    def observe(self, check: Check) -> Check:
        """Measure and describe with no verdict, for a test that makes its own assertions."""
        baseline = self.load()
        return self.describe(check, self.measure(baseline), baseline)

    def close(self) -> None:
        """Release what `measure_more` has kept loaded."""


def failing(gates: Iterable[Gate]) -> list[Gate]:
    return [gate for gate in gates if gate.verdict == "fail"]


def not_passing(gates: Iterable[Gate]) -> list[Gate]:
    return [gate for gate in gates if gate.verdict != "pass"]


def snapshot_remedy(check: Check, refused: set[GateName]) -> Remedy | None:
    """What to do about a drift or accuracy check. `refused` are the gates that an update fails."""
    if check.cause == "lost_logprobs":
        return "restore_logprobs"
    if check.cause in ("input", "engine") or check.misbehaves:
        return None
    if check.is_reference:
        return "record_all"
    if refused - {"files"} == {"decode_gap"}:
        return "raise_decode_gap"
    if refused - {"files"}:
        return "raise_budget"
    return "accept_files" if refused else "accept"
