"""The plugin's options and fixtures. The rest is imported only once a test uses a fixture."""

from __future__ import annotations

import argparse
import os
import re
import signal
import threading
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from quantgate.config import options
from quantgate.plugin.xdist_shim import Node, keeps_results, open_channel

if TYPE_CHECKING:
    from pytest_benchmark.fixture import BenchmarkFixture

    from quantgate.config.variant import Variant
    from quantgate.engines.engine import Engine
    from quantgate.plugin.parallel.controller import Controller
    from quantgate.plugin.run import Run
    from quantgate.plugin.summary import Summary
    from quantgate.plugin.values import SnapshotGate, Throughput
    from quantgate.runner.build import Build

# Each fixture below depends on this one. A project's own `engine` fixture does not, which is how
# its tests are left alone.
VARIANT = "qg_variant"
_TEST_OF_A_GATE = re.compile(rb"def test\w*\([^)]*\b(drift|accuracy|throughput)\b")


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    group = parser.getgroup("quantgate", "quantized LLM gates")
    for name, spec in options.ALL.items():
        group.addoption(f"--qg-{name}", dest=options.dest(name), **spec)
    # Set by `quantgate run` to its own command line.
    group.addoption("--qg-launched-as", help=argparse.SUPPRESS)
    # Not in `pytest_configure`, which a bad option or conftest.py keeps pytest from reaching.
    if config := pluginmanager.get_plugin("pytestconfig"):
        assert isinstance(config, pytest.Config)
        hooks = LazyHooks(config)
        pluginmanager.register(hooks, "quantgate-lazy-hooks")
        config.add_cleanup(hooks.supersede_results)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "qg_tasks_optional: this accuracy test may check nothing, if there is no task"
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if VARIANT in metafunc.fixturenames:
        from quantgate.plugin.collection import Collector
        from quantgate.plugin.run import plugin_of

        plugin_of(metafunc.config, Collector).parametrize(metafunc)


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_benchmark_compare_machine_info(compared_benchmark: dict[str, Any]) -> None:
    # This runs before any engine has loaded, so our part would always count as a difference.
    compared_benchmark.get("machine_info", {}).pop("quantgate", None)


class LazyHooks:
    """Starts the summary and the xdist controller once a run is known to be quantgate's."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._controller: Controller | None = None
        self._workers_in_touch: set[Node] = set()
        self._lock = threading.Lock()
        self._has_run, self._pid = False, os.getpid()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None]:
        """A conftest.py may import for minutes, and a run that is killed then must not pass."""
        if self._has_own_option():
            self.supersede_results()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_termination)
            self._config.add_cleanup(self.pytest_collection_finish)
        return (yield)

    def pytest_collection_finish(self) -> None:
        """By now it is known whether the run is quantgate's."""
        if signal.getsignal(signal.SIGTERM) == self._on_termination:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _on_termination(self, number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        try:
            if os.getpid() == self._pid:  # A forked child inherits the handler.
                self.supersede_results()
        finally:
            signal.raise_signal(number)

    def pytest_sessionstart(self) -> None:
        if self._has_own_option() and keeps_results(self._config):
            self._summary()

    def _has_own_option(self) -> bool:
        return any(str(word).startswith("--qg-") for word in self._config.invocation_params.args)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Record a file of gates that is skipped or cannot be imported. Only its text can tell."""
        if report.passed or not keeps_results(self._config):
            return
        path = self._config.rootpath / report.fspath
        if path.is_file() and _TEST_OF_A_GATE.search(path.read_bytes()):
            self._summary().add_uncollected(report)

    def pytest_runtest_logstart(self) -> None:
        self._has_run = True

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._has_run |= exitstatus == pytest.ExitCode.OK

    def supersede_results(self) -> None:
        """Void the last results if no test ran, as the run may have been meant for the gates."""
        config = self._config
        is_recorded = config.pluginmanager.has_plugin("quantgate-Summary")
        if self._has_run or is_recorded or not keeps_results(config):
            return
        from quantgate.config.settings import Settings
        from quantgate.store.recorder import Recorder

        words = [*map(str, config.invocation_params.args)]
        given = {
            name: getattr(config.known_args_namespace, options.dest(name), None)
            or options.value_in(words, f"--qg-{name}")
            for name in ("config", "out", "launched-as")
        }
        root = None if given["launched-as"] else config.rootpath
        out = Settings.at(given, config.invocation_params.dir, root).out
        Recorder(out).supersede("pytest ended before it ran any test: see its output.")

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Node) -> None:
        def answer(message: tuple[Any, ...]) -> object:
            from quantgate.plugin.parallel.controller import Controller

            with self._lock:
                self._controller = self._controller or Controller(self._config)
            self._workers_in_touch.add(node)
            return self._controller.answer(node, *message)

        open_channel(node, answer)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Node) -> None:
        if self._controller and node in self._workers_in_touch:
            self._controller.take_over(node)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "quantgate") and keeps_results(self._config):
            self._summary().add(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Node) -> None:
        # Set by a worker that collected a quantgate test: the usage error, or else empty.
        problem = getattr(node, "workeroutput", {}).get("quantgate_usage_error")
        if problem is not None and keeps_results(self._config):
            summary = self._summary()
            summary.usage_error = problem or summary.usage_error

    def _summary(self) -> Summary:
        from quantgate.plugin.run import plugin_of
        from quantgate.plugin.summary import Summary

        return plugin_of(self._config, Summary)


def _run(request: pytest.FixtureRequest) -> Run:
    from quantgate.plugin.run import Run, plugin_of

    return plugin_of(request.config, Run)


def _parameter(request: pytest.FixtureRequest) -> str:
    if not hasattr(request, "param"):
        pytest.fail("name quantgate's fixtures as arguments of the test or its fixtures", False)
    return str(request.param)


@pytest.fixture(scope="session")
def qg_variant(request: pytest.FixtureRequest) -> Variant:
    """Each build of the matrix in turn, without loading it."""
    name = _parameter(request)
    return _run(request).matrix.variants[name]


@pytest.fixture(scope="session")
def _qg_build(request: pytest.FixtureRequest, qg_variant: Variant) -> Iterator[Build]:
    run = _run(request)
    with run.runner.load(qg_variant, run.to_record(qg_variant, request.session.items)) as build:
        yield build


@pytest.fixture(scope="session")
def engine(_qg_build: Build) -> Engine:
    """Each build of the matrix in turn, loaded once: `engine.generate(["Hello"])`."""
    return _qg_build.engine


_qg_drift_workload = pytest.fixture(_parameter, name="_qg_drift_workload")
_qg_speed_workload = pytest.fixture(_parameter, name="_qg_speed_workload")
_qg_task = pytest.fixture(_parameter, name="_qg_task")


@pytest.fixture
def accuracy(request: pytest.FixtureRequest, _qg_build: Build, _qg_task: str) -> SnapshotGate:
    """A build's scores, on each task of the matrix: `assert accuracy == snapshot`."""
    from quantgate.plugin.values import SnapshotGate

    return SnapshotGate("accuracy", request.node, _qg_build)


@pytest.fixture
def drift(
    request: pytest.FixtureRequest, _qg_build: Build, _qg_drift_workload: str
) -> SnapshotGate:
    """A build's drift from its reference, on each drift workload: `assert drift == snapshot`."""
    from quantgate.plugin.values import SnapshotGate

    return SnapshotGate("drift", request.node, _qg_build)


@pytest.fixture
def throughput(
    request: pytest.FixtureRequest,
    benchmark: BenchmarkFixture,
    _qg_build: Build,
    _qg_speed_workload: str,
) -> Throughput:
    """Times a variant through pytest-benchmark, on each workload: `throughput.measure()`."""
    from quantgate.plugin.values import Throughput

    return Throughput(request.node, _qg_build, benchmark)
