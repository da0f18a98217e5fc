"""Parametrizing tests over the matrix, and ordering them so that each variant loads once."""

import pytest

from quantgate.engines.registry import engine_kind
from quantgate.errors import InputError
from quantgate.plugin.benchmark_hooks import BenchmarkHooks
from quantgate.plugin.items import WORKLOAD_FIXTURES, variant_id, workloads_of
from quantgate.plugin.outcomes import Outcomes
from quantgate.plugin.recorder import recorder
from quantgate.plugin.run import current_run
from quantgate.plugin.throughput import use_engine_clock

_NAME = "quantgate-collector"


class Collector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._problem: str | None = None

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        try:
            matrix = current_run(self._config).matrix
        except InputError as error:
            # Raised here, it would be one collection error with a traceback for each file.
            self._problem = str(error)
            return
        # The parameters are strings, because pytest-benchmark stores them in its JSON.
        ids = list(matrix.variants)
        metafunc.parametrize("qg_variant", ids, indirect=True, scope="session")
        names = {
            "drift": [*matrix.drift],
            "speed": [*matrix.throughput],
            "accuracy": [*matrix.tasks],
        }
        for kind, fixture in WORKLOAD_FIXTURES.items():
            if fixture in metafunc.fixturenames:
                # With none, pytest would make a skipped test. These are dropped instead.
                metafunc.parametrize(fixture, names[kind] or [""], indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._applies(item)]
        for item in items:
            if name := variant_id(item):
                variant = current_run(self._config).matrix.variants[name]
                if self._config.pluginmanager.hasplugin("xdist"):
                    item.add_marker(pytest.mark.xdist_group("-".join(variant.folder.parts)))
                if "speed" in workloads_of(item):
                    use_engine_clock(item)

    # Not in `modifyitems`: `--ff` and pytest's own reordering come after that.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        ours = [item for item in session.items if variant_id(item)]
        if problem := self._problem or self._xdist_problem(ours):
            if not hasattr(self._config, "workeroutput"):
                raise pytest.UsageError(problem)
            # An exception in a worker would reach the user as an internal error.
            self._config.workeroutput["quantgate_usage_error"] = problem
            session.items.clear()
            return
        if not ours:
            return
        order = {name: at for at, name in enumerate(current_run(self._config).matrix.variants)}
        # Within a variant the order is the files', so `--ff` cannot move a reader of the
        # snapshot before the test that records it.
        ours.sort(
            key=lambda item: (order[variant_id(item)], item.location[0], item.location[1] or 0)
        )
        session.items[:] = [item for item in session.items if not variant_id(item)] + ours
        if not self._config.option.collectonly and not hasattr(self._config, "workerinput"):
            try:
                recorder(self._config).save()
            except InputError as error:
                raise pytest.UsageError(str(error)) from None

    def _applies(self, item: pytest.Item) -> bool:
        """A test needs a workload, and a serving workload is for the engines that are servers."""
        if "" in workloads_of(item).values():
            return False
        if (name := workloads_of(item).get("speed")) is None:
            return True
        matrix = current_run(self._config).matrix
        engine = matrix.variants[variant_id(item)].engine
        return not matrix.throughput[name].streams or engine_kind(engine).serves

    def _xdist_problem(self, items: list[pytest.Item]) -> str | None:
        option = self._config.option
        worker = hasattr(self._config, "workerinput")
        if not items or not (worker or getattr(option, "dist", "no") != "no"):
            return None
        timing_off = option.benchmark_skip or (
            option.benchmark_disable and not option.benchmark_enable
        )
        if not timing_off and any("speed" in workloads_of(item) for item in items):
            return (
                "throughput cannot be timed under pytest-xdist, where pytest-benchmark switches "
                "itself off. Drop -n and --dist, or leave the timing out with --benchmark-skip."
            )
        if worker and not getattr(option, "loadgroup", False):
            return (
                "under pytest-xdist, add --dist loadgroup: without it a variant loads on every "
                "worker, and may run before its reference."
            )
        return None


def collector(config: pytest.Config) -> Collector:
    found: Collector | None = config.pluginmanager.get_plugin(_NAME)
    if found is None:
        found = Collector(config)
        config.pluginmanager.register(found, _NAME)
        config.pluginmanager.register(Outcomes(), "quantgate-outcomes")
        config.pluginmanager.register(BenchmarkHooks(config), "quantgate-benchmark")
    return found
