"""The steps that every kind of check provides, and that `Session` calls in order."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantgate.engines.engine import Engine
from quantgate.store.snapshots import Store
from quantgate.verdicts.check import Check, GateResult
from quantgate.verdicts.thresholds import Thresholds


@dataclass(frozen=True)
class Context:
    """What one check has to work with."""

    engine: Engine
    workload: str
    store: Store
    thresholds: Thresholds
    # Whether this run is to become the new baseline.
    update: bool
    # Lives as long as the engine, so that two checks of one workload share a measurement.
    cache: dict[Any, Any]
    # Whether an update also accepts the differences in a checkpoint's own files.
    accepts_files: bool = False


class Steps(ABC):
    """One check of one kind. A step may raise `QuantgateError`, which ends the check."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.engine, self.variant = context.engine, context.engine.variant
        # The provenance of the snapshot or the run that this one was compared with.
        self.baseline_provenance: dict[str, str] = {}

    @abstractmethod
    def read_baseline(self) -> None:
        """Read the snapshots or the history to compare with."""

    @abstractmethod
    def measure(self) -> None:
        """Run the workload on the engine."""

    @abstractmethod
    def judge(self) -> list[GateResult]:
        """Apply the gates to all that has been measured so far."""

    @abstractmethod
    def measure_more(self, gates: Sequence[GateResult]) -> bool:
        """Add evidence for a gate that is undecided. False if there is none to add."""

    @abstractmethod
    def store(self) -> None:
        """Make the measurement the new baseline. Called only on an update that no gate failed."""

    @abstractmethod
    def describe(self, check: Check) -> None:
        """Fill in the check's metrics and details."""

    def close(self) -> None:  # noqa: B027 (most checks hold nothing)
        """Release what `measure_more` has kept loaded."""

    def observe(self, check: Check) -> None:
        """Measure and describe, for a test that makes its own assertions on the metrics."""
        self.read_baseline()
        self.measure()
        self.describe(check)
