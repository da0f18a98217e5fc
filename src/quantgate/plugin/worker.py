"""An xdist worker's side: it asks the controller for its devices, the history and snapshots."""

import os
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pytest

from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.core.results import Check
from quantgate.engines.devices import Devices, confined_to, gpus_needed
from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.plugin.xdist_shim import worker_channel
from quantgate.progress import Progress
from quantgate.store.history import History
from quantgate.store.snapshots import SnapshotFile, Store


class Worker:
    """This process's line to the controller."""

    def __init__(self, config: pytest.Config, progress: Progress) -> None:
        self._channel, is_remote = worker_channel(config)
        self.progress = progress
        # On another host, a copy of the controller's snapshots. The checkout's are left alone.
        self.mirror: Path | None = None
        if is_remote:
            folder = tempfile.TemporaryDirectory(prefix="controller-")
            config.add_cleanup(folder.cleanup)
            self.mirror = Path(folder.name, "snapshots")

    def ask(self, verb: str, *arguments: object) -> Any:
        self._channel.send((verb, *arguments))
        problem, value = self._channel.receive()
        if problem:
            raise InputError(problem)
        return value

    def crashed_checks(self, variant: str) -> list[Check]:
        """The variant's checks that an earlier worker crashed in. They make its build red."""
        return msgspec.json.decode(self.ask("crashed", variant), type=list[Check])

    def engine(self, variant: Variant, logs: Path, progress: Progress) -> Engine:
        """An engine that is confined to this worker's devices."""
        env = {"OMP_NUM_THREADS": str(len(self._devices.cores))}
        if self._devices.gpus or not gpus_needed(variant):
            env |= confined_to(self._devices.gpus[: gpus_needed(variant)])
        return Engine(replace(variant, env={**env, **variant.env}), logs, progress)

    @cached_property
    def _devices(self) -> Devices:
        devices = msgspec.json.decode(self.ask("devices"), type=Devices)
        if sys.platform == "linux":
            os.sched_setaffinity(0, devices.cores)  # Engines inherit it.
        return devices


class WorkerStore(Store):
    def __init__(self, worker: Worker, settings: Settings, is_recording: bool) -> None:
        super().__init__(worker.mirror or settings.snapshots, settings.out)
        self._worker, self._is_recording = worker, is_recording

    @cached_property
    def history(self) -> History:
        return msgspec.json.decode(self._worker.ask("history"), type=History)

    def reference_snapshot(self, variant: Variant, workload: str) -> SnapshotFile:
        # The reference may still be recording, on another worker.
        must_wait = self._is_recording and not variant.is_reference
        while must_wait and not self._worker.ask("is_recorded", variant.reference_id):
            self._worker.progress(f"waiting for {variant.reference_id} to be recorded")
            time.sleep(0.2)
        return super().reference_snapshot(variant, workload)

    @cached_property
    def recorded(self) -> set[str]:
        return {*self._worker.ask("recorded")}

    def _own_file(self, relative: Path) -> Path:
        file = self.snapshots / relative
        content = self._worker.ask("read_snapshot", str(relative)) if self._worker.mirror else None
        if content is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return file

    def is_withheld(self, variant: str, workload: str) -> bool:
        return self._is_recording and self._worker.ask("is_withheld", variant, workload)

    def write_snapshot(self, file: SnapshotFile, pieces: Iterable[str]) -> None:
        super().write_snapshot(file, pieces)
        self._send("write_snapshot", file.own, self.snapshots)

    def publish(self, output: Path) -> None:
        self._send("write_output", output, self.out)

    def _send(self, verb: str, path: Path, root: Path) -> None:
        if self._worker.mirror and path.is_file():
            text = path.read_text("utf-8", errors="replace")
            self._worker.ask(verb, str(path.relative_to(root)), text)
