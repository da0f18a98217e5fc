"""The state that the tests of one pytest process share: its settings, its runner, its checks."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import pytest

from quantgate.checkpoints.fetch import detect_label
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.core.results import Check, CheckSpec, Kind
from quantgate.engines.engine import Engine
from quantgate.plugin.worker import Worker, WorkerStore
from quantgate.plugin.xdist_shim import is_worker
from quantgate.report.terminal import Status
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store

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


@dataclass
class ChecksOfTest:
    """The checks of one test, one for each measuring fixture that it uses."""

    specs: dict[Kind, CheckSpec]
    # Those that the test has measured for its own assertions, and those that have a verdict.
    observed: dict[Kind, Check] = field(default_factory=dict)
    judged: dict[Kind, Check] = field(default_factory=dict)
    # For a snapshot that waits for the end of its build: told whether it was stored.
    on_finish: dict[Kind, Callable[[bool], None]] = field(default_factory=dict)
    # Whether the test is expected to fail.
    is_excused: bool = False

    def so_far(self, kind: Kind) -> Check:
        return self.judged.get(kind) or self.observed.get(kind) or Check.begin(self.specs[kind])

    @property
    def open(self) -> list[Check]:
        """The checks that have no verdict yet."""
        return [self.so_far(kind) for kind in self.specs if kind not in self.judged]


class Run:
    """One pytest process's runner, and the checks of its tests."""

    def __init__(self, config: pytest.Config) -> None:
        self.settings = settings = settings_of(config)
        matrix = settings.matrix(detect_label)
        self.status = StatusLine(config)
        self.updates_all = config.getoption("--snapshot-update", False)
        self._updates_new = config.getoption("--snapshot-update-new-only", False)
        is_recording = self.updates_all or self._updates_new
        self.worker = Worker(config, self.status) if is_worker(config) else None
        store = Store(settings.snapshots, settings.out, matrix.history)
        if self.worker:
            store = WorkerStore(self.worker, settings, is_recording)
        engine_factory = self.worker.engine if self.worker else Engine
        options = settings.run_options(command_words(config))
        self.runner = Runner(matrix, store, self.status, options, engine_factory)
        config.add_cleanup(self.runner.close)
        tests = [[Path(place).name for place in config.args], config.option.deselect]
        selected = [config.option.keyword, config.option.markexpr, *tests]
        self.shard, self.variant_ids = self.runner.shard(is_recording, selected)
        self.matrix = self.runner.matrix
        self._checks: dict[pytest.Item, ChecksOfTest] = {}

    def to_record(self, variant: Variant, items: Sequence[pytest.Item]) -> list[str]:
        """The drift workloads whose snapshots these tests will write for `variant`."""
        if not self.updates_all and not self._updates_new:
            return []
        used = {workloads_of(i).get("drift") for i in items if variant_id(i) == variant.id}
        store = self.runner.store
        return [
            name
            for name in self.matrix.drift
            if name in used and (self.updates_all or not store.snapshot(variant, name).existing)
        ]

    def checks(self, item: pytest.Item) -> ChecksOfTest:
        if item not in self._checks:
            variant, names = self.matrix.variants[variant_id(item)], workloads_of(item)
            specs = {kind: CheckSpec.of(kind, variant, names[kind], item.nodeid) for kind in names}
            self._checks[item] = ChecksOfTest(specs)
        return self._checks[item]

    def finish_build(self, variant: str) -> list[Check]:
        """Pool and store after a variant's last test. Returns the results that this changed."""
        tests = [checks for item, checks in self._checks.items() if variant_id(item) == variant]
        made = [check for test in tests for check in test.judged.values()]
        made += self.worker.crashed_checks(variant) if self.worker else []
        excused = {check.id for test in tests if test.is_excused for check in test.judged.values()}
        finished = self.runner.finish(self.matrix.variants[variant], made, excused)
        final = {(check.id, check.kind): check for check in finished}
        for test in tests:  # A test that is run again finishes its build again.
            test.judged = {kind: final[check.id, kind] for kind, check in test.judged.items()}
            while test.on_finish:
                kind, tell = test.on_finish.popitem()
                tell(test.judged[kind].update == "stored")
        return [check for check in finished if check not in made]

    def reset_checks(self, item: pytest.Item) -> None:
        """Forget a test's verdicts, which it must not inherit if a plugin runs it again."""
        self._checks.pop(item, None)


def variant_id(item: pytest.Item) -> str:
    """The id of the variant that a test is for. Empty if it does not use quantgate."""
    return str(item.callspec.params.get("qg_variant", "")) if hasattr(item, "callspec") else ""


def workloads_of(item: pytest.Item) -> dict[Kind, str]:
    given = item.callspec.params if hasattr(item, "callspec") else {}
    return {kind: given[name] for kind, name in WORKLOAD_FIXTURES.items() if name in given}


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
