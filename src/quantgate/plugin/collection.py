"""Parametrizes tests over the matrix, and orders them so that each variant loads once."""

import pytest

from quantgate.errors import InputError
from quantgate.plugin.benchmark_shim import Benchmarks, has_benchmark
from quantgate.plugin.outcomes import Outcomes
from quantgate.plugin.parallel.plan import make_plan
from quantgate.plugin.run import WORKLOAD_FIXTURES, Run, plugin_of, variant_id, workloads_of
from quantgate.plugin.summary import Summary
from quantgate.plugin.syrupy_shim import NoSyrupy
from quantgate.plugin.xdist_shim import is_worker


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        # Raised while parametrizing, it would be a traceback for each test file.
        self._problem: InputError | None = None
        try:
            self._run = plugin_of(config, Run)
        except InputError as error:
            self._problem = error
            return
        plugin_of(config, Outcomes)
        self._benchmarks = plugin_of(config, Benchmarks) if has_benchmark(config) else None
        if not self._benchmarks:
            config.pluginmanager.register(_WithoutBenchmark())
        if not hasattr(config.option, "update_snapshots"):
            config.pluginmanager.register(_WithoutSyrupy())

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        if self._problem:
            return
        # The parameters are strings, because pytest-benchmark stores them in its JSON.
        metafunc.parametrize("qg_variant", self._run.variant_ids, indirect=True, scope="session")
        for kind, fixture in WORKLOAD_FIXTURES.items():
            if fixture in metafunc.fixturenames:
                # With none, pytest would make a skipped test. These are dropped instead.
                names = self._run.session.workloads(kind) or [""]
                metafunc.parametrize(fixture, names, indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._has_workloads(item)]
        for item in items:
            if "speed" in workloads_of(item) and self._benchmarks:
                self._benchmarks.use_engine_clock(item)

    # Not in `modifyitems`: `--ff` and pytest's own reordering come after that.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            if self._problem:
                raise self._problem
            self._begin(session)
        except InputError as error:
            if not is_worker(self._config):
                if not self._config.option.collectonly:
                    plugin_of(self._config, Summary).recorder.refuse(str(error))
                raise pytest.UsageError(str(error)) from None
            # An exception in a worker would reach the user as an internal error.
            self._config.workeroutput["quantgate_usage_error"] = str(error)  # type: ignore[attr-defined]
            session.items.clear()

    def _begin(self, session: pytest.Session) -> None:
        run = self._run
        ours = [item for item in session.items if variant_id(item)]
        others = [item for item in session.items if not variant_id(item)]
        order = {name: at for at, name in enumerate(run.matrix.variants)}
        # Within a variant the order is the files', so `--ff` cannot move a reader of the
        # snapshot before the test that records it.
        ours.sort(key=lambda i: (order[variant_id(i)], i.location[0], i.location[1] or 0))
        session.items[:] = others + ours
        if self._config.option.collectonly or not ours:
            return
        if not run.worker:
            planned = [check for item in ours for check in run.checks(item).values()]
            plugin_of(self._config, Summary).recorder.begin(planned, run.shard, run.matrix.history)
            return
        others_time = any("benchmark" in getattr(item, "fixturenames", ()) for item in others)
        if self._benchmarks and not others_time:
            self._benchmarks.hide_xdist_warning()
        run.worker.announce(make_plan(run, session))

    def _has_workloads(self, item: pytest.Item) -> bool:
        return all(
            name in self._run.session.workloads(kind, self._run.matrix.variants[variant_id(item)])
            for kind, name in workloads_of(item).items()
        )


class _WithoutBenchmark:
    """Under `-p no:benchmark`, throughput is timed and gated all the same."""

    @pytest.fixture
    def benchmark(self, request: pytest.FixtureRequest) -> None:
        _refuse_other_tests(request, "pytest-benchmark")


class _WithoutSyrupy:
    """Under `-p no:syrupy`, snapshots are compared all the same."""

    @pytest.fixture
    def snapshot(self, request: pytest.FixtureRequest) -> NoSyrupy:
        _refuse_other_tests(request, "syrupy")
        return NoSyrupy()


def _refuse_other_tests(request: pytest.FixtureRequest, plugin: str) -> None:
    if not workloads_of(request.node):
        pytest.fail(f"`{request.fixturename}` needs {plugin}, which is switched off", False)
