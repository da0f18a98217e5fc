"""The entry point. Until a test asks for one of these fixtures, nothing else is imported."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from quantgate.config import options

if TYPE_CHECKING:
    from pytest_benchmark.fixture import BenchmarkFixture

    from quantgate.config.variant import Variant
    from quantgate.engines.engine import Engine
    from quantgate.plugin.accuracy import Accuracy
    from quantgate.plugin.drift import Drift
    from quantgate.plugin.run import Run
    from quantgate.plugin.throughput import Throughput

# Each fixture below depends on this one. A project's own `engine` fixture does not, which is how
# its tests are left alone.
VARIANT = "qg_variant"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("quantgate", "quantized LLM gates")
    for declared in options.GROUPS.values():
        for name, spec in declared.items():
            group.addoption(f"--qg-{name}", dest=options.dest(name), **spec)
    # Set by `quantgate run` to its own command line.
    group.addoption("--qg-launched-as", help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Doorman(config), "quantgate-doorman")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if VARIANT in metafunc.fixturenames:
        from quantgate.plugin.collection import collector

        collector(metafunc.config).parametrize(metafunc)


@pytest.hookimpl(tryfirst=True, optionalhook=True)
def pytest_benchmark_compare_machine_info(compared_benchmark: dict[str, Any]) -> None:
    # This runs before any engine has loaded, so our part would always count as a difference.
    compared_benchmark.get("machine_info", {}).pop("quantgate", None)


class _Doorman:
    """Starts the recorder when the first word of quantgate arrives, here or from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._spoken: set[Any] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """Give each xdist worker a line to this process. Unrelated tests never use it."""
        channel, spec = node.gateway.newchannel(), node.gateway.spec

        def answer(message: tuple[Any, ...]) -> None:
            from quantgate.plugin.parallel.controller import controller

            self._spoken.add(node)
            channel.send(controller(self._config).answer(node, *message))

        channel.setcallback(answer)
        node.workerinput["quantgate_channel"] = channel
        node.workerinput["quantgate_is_remote"] = bool(not spec.popen or spec.chdir)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any) -> None:
        if node in self._spoken:
            from quantgate.plugin.parallel.controller import take_over

            take_over(self._config, node)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "quantgate") and not hasattr(self._config, "workerinput"):
            from quantgate.plugin.recorder import recorder

            recorder(self._config).add(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if problem := getattr(node, "workeroutput", {}).get("quantgate_usage_error"):
            from quantgate.plugin.recorder import recorder

            recorder(self._config).usage_error = problem


def _run(request: pytest.FixtureRequest) -> Run:
    from quantgate.plugin.run import current_run

    return current_run(request.config)


def _parameter(request: pytest.FixtureRequest) -> str:
    if not hasattr(request, "param"):
        pytest.fail("name quantgate's fixtures as arguments of the test or its fixtures", False)
    return str(request.param)


@pytest.fixture(scope="session")
def qg_variant(request: pytest.FixtureRequest) -> Variant:
    """Each variant of the matrix in turn, without loading it."""
    name = _parameter(request)
    return _run(request).matrix.variants[name]


@pytest.fixture(scope="session")
def engine(request: pytest.FixtureRequest, qg_variant: Variant) -> Iterator[Engine]:
    """Each variant of the matrix in turn, loaded once: `engine.generate(["Hello"])`."""
    with _run(request).load(qg_variant) as loaded:
        yield loaded


@pytest.fixture
def _qg_drift_workload(request: pytest.FixtureRequest) -> str:
    return _parameter(request)


@pytest.fixture
def _qg_speed_workload(request: pytest.FixtureRequest) -> str:
    return _parameter(request)


@pytest.fixture
def _qg_task(request: pytest.FixtureRequest) -> str:
    return _parameter(request)


@pytest.fixture
def accuracy(request: pytest.FixtureRequest, engine: Engine, _qg_task: str) -> Accuracy:
    """A variant's scores, on each task of the matrix: `assert accuracy == snapshot`."""
    from quantgate.plugin.accuracy import Accuracy

    return Accuracy(_run(request), request.node, engine, _qg_task)


@pytest.fixture
def drift(request: pytest.FixtureRequest, engine: Engine, _qg_drift_workload: str) -> Drift:
    """A variant's drift from its reference, on each drift workload: `assert drift == snapshot`."""
    from quantgate.plugin.drift import Drift

    return Drift(_run(request), request.node, engine, _qg_drift_workload)


@pytest.fixture
def throughput(
    request: pytest.FixtureRequest,
    benchmark: BenchmarkFixture,
    engine: Engine,
    _qg_speed_workload: str,
) -> Throughput:
    """Times a variant through pytest-benchmark, on each workload: `throughput.measure()`."""
    from quantgate.plugin.throughput import Throughput

    return Throughput(_run(request), request.node, engine, _qg_speed_workload, benchmark)
