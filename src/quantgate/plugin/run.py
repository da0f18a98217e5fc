"""The state that the tests of one pytest process share: its settings, its session, its checks."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import pytest

from quantgate.checkpoints.fetch import detect_label
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.engines.engine import Engine
from quantgate.plugin.parallel.worker import Worker, WorkerStore
from quantgate.plugin.xdist_shim import is_worker
from quantgate.report.commands import Command
from quantgate.report.terminal import Status
from quantgate.session import Session
from quantgate.store.snapshots import Store
from quantgate.verdicts.check import Check, Kind

WORKLOAD_FIXTURES: dict[Kind, str] = {
    "drift": "_qg_drift_workload",
    "speed": "_qg_speed_workload",
    "accuracy": "_qg_task",
}
T = TypeVar("T")


def plugin_of(config: pytest.Config, kind: Callable[[pytest.Config], T]) -> T:
    """The one instance of `kind` in this process. Its hooks are registered on first use."""
    name = f"quantgate-{kind.__name__}"
    if not config.pluginmanager.has_plugin(name):
        config.pluginmanager.register(kind(config), name)
    return config.pluginmanager.get_plugin(name)  # type: ignore[return-value]


def settings_of(config: pytest.Config) -> Settings:
    # Under `quantgate run`, pytest's root is inside the installed package.
    root = None if config.option.qg_launched_as else config.rootpath
    return Settings.of(config.option, config.invocation_params.dir, root)


def command_words(config: pytest.Config) -> list[str]:
    launched, arguments = config.option.qg_launched_as, config.invocation_params.args
    return shlex.split(launched) if launched else ["pytest", *map(str, arguments)]


class Run:
    def __init__(self, config: pytest.Config) -> None:
        self.settings = settings = settings_of(config)
        matrix = settings.matrix(detect_label)
        self.status = StatusLine(config)
        self._updates_all = config.getoption("--snapshot-update", False)
        self._updates_new = config.getoption("--snapshot-update-new-only", False)
        is_recording = self._updates_all or self._updates_new
        self.worker = Worker(config, self.status) if is_worker(config) else None
        store = Store(settings.snapshots, settings.out, matrix.history)
        if self.worker:
            store = WorkerStore(self.worker, settings, is_recording)
        engine_factory = self.worker.engine if self.worker else Engine
        self.session = Session(matrix, store, self.status, settings.given, engine_factory)
        config.add_cleanup(self.session.close)
        self.shard, self.variant_ids = self.session.shard(settings.given.get("shard"), is_recording)
        self.matrix = self.session.matrix
        variants = [*self.matrix.variants, *(v.id for v in matrix.standby)]
        self.command = Command(command_words(config), variants)
        self._checks: dict[pytest.Item, dict[Kind, Check]] = {}

    def to_record(self, variant: Variant, items: Sequence[pytest.Item]) -> list[str]:
        """The drift workloads whose snapshots these tests will write for `variant`."""
        if not self._updates_all and not self._updates_new:
            return []
        used = {workloads_of(i).get("drift") for i in items if variant_id(i) == variant.id}
        store = self.session.store
        return [
            name
            for name in self.matrix.drift
            if name in used
            and (self._updates_all or not store.snapshot(variant, name, variant.build).existing)
        ]

    def checks(self, item: pytest.Item) -> dict[Kind, Check]:
        """One for each measuring fixture that the test uses. A check with no reason is open."""
        if item not in self._checks:
            variant = self.matrix.variants[variant_id(item)]
            self._checks[item] = {
                kind: Check.planned(item.nodeid, kind, variant, workload)
                for kind, workload in workloads_of(item).items()
            }
        return self._checks[item]

    def reset_checks(self, item: pytest.Item) -> None:
        """A test that a plugin runs again must not inherit its earlier verdicts."""
        self._checks.pop(item, None)


def variant_id(item: pytest.Item) -> str:
    """Empty for a test that does not use quantgate."""
    return _parameters(item).get("qg_variant", "")


def workloads_of(item: pytest.Item) -> dict[Kind, str]:
    given = _parameters(item)
    return {kind: given[name] for kind, name in WORKLOAD_FIXTURES.items() if name in given}


def _parameters(item: pytest.Item) -> dict[str, str]:
    callspec = getattr(item, "callspec", None)
    return callspec.params if callspec else {}


class StatusLine(Status):
    """Progress, written past pytest's capture."""

    def __init__(self, config: pytest.Config) -> None:
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        super().__init__(self._write, live=bool(self._terminal and self._terminal.isatty()))

    def _write(self, text: str) -> None:
        if self._terminal is None:
            return
        with self._capture.global_and_fixture_disabled() if self._capture else nullcontext():
            writer = self._terminal.config.get_terminal_writer()
            if not self.showing and writer.width_of_current_line:
                writer.line()
            writer.write(text, flush=True)
