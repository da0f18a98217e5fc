"""A loaded build, and what has been measured on it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

from quantgate.accuracy.measure import AccuracyProbe
from quantgate.config.quantizations import default_kl
from quantgate.config.variant import Variant
from quantgate.core.thresholds import Thresholds
from quantgate.drift.accepted import read_setup, under_another_label
from quantgate.drift.probe import DriftProbe, HarmlessLoad
from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.progress import Progress, ticking
from quantgate.runner.workloads import Workloads
from quantgate.store.snapshots import Setup, Store

# Starts a variant, with its log in a folder.
Start = Callable[[Variant, Path], AbstractContextManager[Engine]]


class Build:
    """One variant's engine, with a probe for each workload. Its checks share what those measure."""

    def __init__(
        self,
        engine: Engine,
        workloads: Workloads,
        start: Start,
        progress: Progress,
        harmless: Mapping[str, HarmlessLoad] | None = None,
    ) -> None:
        self.engine, self.variant = engine, engine.variant
        self._workloads, self._start, self._progress = workloads, start, progress
        self._harmless = harmless or {}
        self._drift: dict[str, DriftProbe] = {}
        self._tasks: dict[str, AccuracyProbe] = {}

    @property
    def thresholds(self) -> Thresholds:
        """The variant's thresholds. Its default KL budget follows the format that was loaded."""
        variant, found = self.variant, self.engine.info.format
        thresholds = self._workloads.thresholds(variant)
        # A GGUF type's own budget stands: its label names a mix of tensor types.
        is_by_label = variant.is_reference or variant.scheme.builder == "gguf"
        if not found or is_by_label or thresholds.source("kl") == "user":
            return thresholds
        return replace(thresholds, budget=replace(thresholds.budget, kl=default_kl(found)))

    def drift_probe(self, name: str) -> DriftProbe:
        if name not in self._drift:
            workload, harmless = self._workloads.drift(name, self.engine), self._harmless.get(name)
            self._drift[name] = DriftProbe(self.engine, workload, self.reload, harmless)
        return self._drift[name]

    def accuracy_probe(self, name: str) -> AccuracyProbe:
        if name not in self._tasks:
            task = self._workloads.tasks.selected[name]
            with ticking(self._progress, f"loading {name}"):
                _ = task.items
            self._tasks[name] = AccuracyProbe(self.engine, task)
        return self._tasks[name]

    def reload(self, variant: Variant) -> AbstractContextManager[Engine]:
        """Start a further engine for one of this build's checks."""
        return self._start(variant, self.engine.log.parent / "again" / self.variant.id)

    def recorded_setups(self, store: Store, first: str) -> Iterator[Setup]:
        """What each of the build's drift snapshots was recorded on, from the workload `first`."""
        variant = self.variant
        for name in sorted(self._workloads.names("drift", variant), key=lambda name: name != first):
            own = store.snapshot(variant, name).existing
            path = own or under_another_label(store, variant, name)
            if path:
                with suppress(InputError):
                    yield read_setup(path, variant.is_reference)
