"""Parametrizes tests over the matrix, and orders them so that each variant loads once."""

from pathlib import Path

import pytest

from quantgate.config.settings import matrix_above
from quantgate.data.stored import compact
from quantgate.errors import InputError
from quantgate.plugin.benchmark_shim import Benchmarks, has_benchmark
from quantgate.plugin.outcomes import Outcomes
from quantgate.plugin.parallel.scheduler import make_plan
from quantgate.plugin.run import WORKLOAD_FIXTURES, Run, plugin_of, variant_id, workloads_of
from quantgate.plugin.summary import Summary
from quantgate.plugin.syrupy_shim import NoSyrupy
from quantgate.plugin.xdist_shim import is_worker, keeps_results


class Collector:
    """The collection hooks, registered once a test uses one of quantgate's fixtures."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        if is_worker(config):
            config.workeroutput["quantgate_usage_error"] = ""  # type: ignore[attr-defined]
        elif keeps_results(config):
            plugin_of(config, Summary)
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
        self._problem = self._overlooked_matrix(metafunc.definition)
        # The parameters are strings, because pytest-benchmark stores them in its JSON.
        metafunc.parametrize("qg_variant", self._run.variant_ids, indirect=True, scope="session")
        for kind, fixture in WORKLOAD_FIXTURES.items():
            if fixture in metafunc.fixturenames:
                # With none, pytest would make a skipped test. These are dropped instead.
                names = self._run.runner.workloads.names(kind) or [""]
                metafunc.parametrize(fixture, names, indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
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
                if keeps_results(self._config):
                    plugin_of(self._config, Summary).recorder.refuse(str(error))
                raise pytest.UsageError(str(error)) from None
            # An exception in a worker would reach the user as an internal error.
            self._config.workeroutput["quantgate_usage_error"] = str(error)  # type: ignore[attr-defined]
            session.items.clear()

    def _begin(self, session: pytest.Session) -> None:
        run = self._run
        warnings = [*run.matrix.warnings, *self._tests_without_tasks(session.items)]
        ours = [item for item in session.items if variant_id(item) and self._has_workloads(item)]
        others = [item for item in session.items if not variant_id(item)]
        order = {name: at for at, name in enumerate(run.matrix.variants)}
        # Within a variant the order is the files', so `--ff` cannot move a reader of the
        # snapshot before the test that records it.
        ours.sort(key=lambda i: (order[variant_id(i)], i.location[0], i.location[1] or 0))
        session.items[:] = others + ours
        if self._config.option.collectonly or not ours:
            return
        if not run.worker:
            planned = [spec for item in ours for spec in run.checks(item).specs.values()]
            if keeps_results(self._config):
                recorder = plugin_of(self._config, Summary).recorder
                recorder.begin(planned, run.shard, run.matrix.history, warnings)
            return
        others_time = any("benchmark" in getattr(item, "fixturenames", ()) for item in others)
        if self._benchmarks and not others_time:
            self._benchmarks.hide_xdist_warning()
        run.worker.ask("plan", compact(make_plan(run, session, warnings)))

    def _overlooked_matrix(self, test: pytest.Item) -> InputError | None:
        """The error if the shipped matrix would stand in for one that lies beside the tests."""
        if self._config.option.qg_launched_as or not self._run.settings.is_default_matrix:
            return None
        if file := matrix_above(test.path.parent):
            return InputError(
                f"{file} is the matrix of {test.nodeid}, but it is not in or above this folder: "
                f"run pytest in {file.parent}, or give --qg-config and --qg-snapshots"
            )
        return None

    def _tests_without_tasks(self, items: list[pytest.Item]) -> list[str]:
        """Refuse a selected accuracy test that has nothing to check, or if skips may pass, warn."""
        idle = [item for item in items if workloads_of(item).get("accuracy") == ""]
        names = dict.fromkeys(i.nodeid.partition("[")[0] for i in idle if self._needs_task(i))
        found = [
            f"{name} checks nothing, because the matrix has no task: add one under [[tasks]], or "
            "deselect the test with -k"
            for name in names
        ]
        if found and "skipped" in self._run.settings.failing_verdicts:
            raise InputError(found[0])
        return found

    def _needs_task(self, item: pytest.Item) -> bool:
        """Whether an accuracy test should have a task: it is not optional, or was asked for."""
        files = [Path(arg).name for arg in self._config.args if ".py" in arg]
        is_asked_for = any("accuracy" in words for words in [self._config.option.keyword, *files])
        return is_asked_for or item.get_closest_marker("qg_tasks_optional") is None

    def _has_workloads(self, item: pytest.Item) -> bool:
        variant = self._run.matrix.variants[variant_id(item)]
        names = self._run.runner.workloads.names
        return all(name in names(kind, variant) for kind, name in workloads_of(item).items())


class _WithoutBenchmark:
    """Stands in for pytest-benchmark under `-p no:benchmark`, so that speed is still gated."""

    @pytest.fixture
    def benchmark(self, request: pytest.FixtureRequest) -> None:
        _refuse_other_tests(request, "pytest-benchmark")


class _WithoutSyrupy:
    """Stands in for syrupy under `-p no:syrupy`, so that snapshots are still compared."""

    @pytest.fixture
    def snapshot(self, request: pytest.FixtureRequest) -> NoSyrupy:
        _refuse_other_tests(request, "syrupy")
        return NoSyrupy()


def _refuse_other_tests(request: pytest.FixtureRequest, plugin: str) -> None:
    if not workloads_of(request.node):
        pytest.fail(f"`{request.fixturename}` needs {plugin}, which is switched off", False)
