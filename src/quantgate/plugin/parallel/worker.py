"""A worker's side. `Alone` is the same for a process that has no controller."""

import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pytest

from quantgate.config.variant import Variant
from quantgate.data.stored import compact
from quantgate.engines.devices import Devices, gpus_needed
from quantgate.errors import InputError
from quantgate.plugin.places import history_folder, out_folder, snapshot_folder
from quantgate.progress import Progress
from quantgate.store.history import History, read_history


class Alone:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.snapshots = snapshot_folder(config)

    @cached_property
    def history(self) -> History:
        folder = history_folder(self._config)
        return read_history(folder) if folder else History()

    def placed(self, variant: Variant) -> Variant:
        """`variant`, confined to this process's devices."""
        return variant

    def await_reference(self, reference: str, progress: Progress) -> None:
        """Return once the variant with this id has recorded all that it is going to."""

    def fetch_snapshots(self, paths: Sequence[Path]) -> None:
        """Bring these files up to date."""

    def return_snapshot(self, path: Path) -> None:
        """This file has been recorded."""

    def return_outputs(self, paths: Sequence[Path]) -> None:
        """These files in the results folder are finished."""


class Worker(Alone):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__(config)
        given: dict[str, Any] = config.workerinput  # type: ignore[attr-defined]
        self._channel, self._is_remote = given["quantgate_channel"], given["quantgate_is_remote"]
        if self._is_remote:
            # The controller's snapshots are the ones that count. This checkout's are not touched.
            mirror = tempfile.TemporaryDirectory(prefix="controller-")
            config.add_cleanup(mirror.cleanup)
            self.snapshots = Path(mirror.name, "snapshots")

    def ask(self, verb: str, *arguments: object) -> Any:
        self._channel.send((verb, *arguments))
        problem, value = self._channel.receive()
        if problem:
            raise InputError(problem)
        return value

    def announce(self, plan: object) -> None:
        self.ask("plan", compact(plan))

    @cached_property
    def history(self) -> History:
        return msgspec.json.decode(self.ask("history"), type=History)

    def placed(self, variant: Variant) -> Variant:
        env = {"OMP_NUM_THREADS": str(len(self._devices.cores))}
        if self._devices.gpus or not gpus_needed(variant):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._devices.gpus[: gpus_needed(variant)])
        return replace(variant, env={**env, **variant.env})

    def await_reference(self, reference: str, progress: Progress) -> None:
        while not self.ask("is_recorded", reference):
            progress(f"waiting for {reference} to be recorded")
            time.sleep(0.2)

    def fetch_snapshots(self, paths: Sequence[Path]) -> None:
        for path in paths if self._is_remote else ():
            content = self.ask("read_snapshot", str(path.relative_to(self.snapshots)))
            if content is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def return_snapshot(self, path: Path) -> None:
        if self._is_remote:
            self.ask(
                "write_snapshot", str(path.relative_to(self.snapshots)), path.read_text("utf-8")
            )

    def return_outputs(self, paths: Sequence[Path]) -> None:
        for path in (path for path in paths if self._is_remote and path.is_file()):
            relative = str(path.relative_to(out_folder(self._config)))
            self.ask("write_output", relative, path.read_bytes().decode(errors="replace"))

    @cached_property
    def _devices(self) -> Devices:
        devices = msgspec.json.decode(self.ask("devices"), type=Devices)
        if sys.platform == "linux":
            os.sched_setaffinity(0, devices.cores)  # Engines inherit it.
        return devices
