"""Parametrizing tests over the matrix, and ordering them so that each variant loads once."""

import pytest

from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.plugin.benchmark_hooks import benchmark_hooks
from quantgate.plugin.items import WORKLOAD_FIXTURES, checks_of, variant_id, workloads_of
from quantgate.plugin.outcomes import Outcomes
from quantgate.plugin.parallel.planning import make_plan
from quantgate.plugin.parallel.worker import Worker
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
            run = current_run(self._config)
        except InputError as error:
            # Raised here, it would be one collection error with a traceback for each file.
            self._problem = str(error)
            return
        # The parameters are strings, because pytest-benchmark stores them in its JSON.
        matrix, ids = run.matrix, run.variant_ids
        metafunc.parametrize("qg_variant", ids, indirect=True, scope="session")
        names = {
            "drift": [*matrix.drift],
            "speed": [*matrix.throughput],
            "accuracy": [*run.tasks.selected],
        }
        for kind, fixture in WORKLOAD_FIXTURES.items():
            if fixture in metafunc.fixturenames:
                # With none, pytest would make a skipped test. These are dropped instead.
                metafunc.parametrize(fixture, names[kind] or [""], indirect=True)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self._applies(item)]
        for item in items:
            if "speed" in workloads_of(item):
                use_engine_clock(item)

    # Not in `modifyitems`: `--ff` and pytest's own reordering come after that.
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        try:
            if self._problem:
                raise InputError(self._problem)
            self._begin(session)
        except InputError as error:
            if not hasattr(self._config, "workeroutput"):
                if not self._config.option.collectonly:
                    recorder(self._config).refuse(str(error))
                raise pytest.UsageError(str(error)) from None
            # An exception in a worker would reach the user as an internal error.
            self._config.workeroutput["quantgate_usage_error"] = str(error)
            session.items.clear()

    def _begin(self, session: pytest.Session) -> None:
        run = current_run(self._config)
        ours = [item for item in session.items if variant_id(item)]
        order = {name: at for at, name in enumerate(run.matrix.variants)}
        # Within a variant the order is the files', so `--ff` cannot move a reader of the
        # snapshot before the test that records it.
        ours.sort(
            key=lambda item: (order[variant_id(item)], item.location[0], item.location[1] or 0)
        )
        session.items[:] = [item for item in session.items if not variant_id(item)] + ours
        if self._config.option.collectonly or not ours:
            return
        if isinstance(run.peers, Worker):
            others = (item for item in session.items if not variant_id(item))
            if not any("benchmark" in getattr(item, "fixturenames", ()) for item in others):
                benchmark_hooks(self._config).hush_xdist_warning()
            run.peers.announce(make_plan(run, session.items))
        else:
            planned = [check for item in ours for check in checks_of(item).values()]
            recorder(self._config).begin(planned, run.shard)

    def _applies(self, item: pytest.Item) -> bool:
        """A test needs a workload, and a serving workload is for the engines that are servers."""
        if "" in workloads_of(item).values():
            return False
        if (name := workloads_of(item).get("speed")) is None:
            return True
        matrix = current_run(self._config).matrix
        engine = matrix.variants[variant_id(item)].engine
        return not matrix.throughput[name].streams or engine_spec(engine).streams


def collector(config: pytest.Config) -> Collector:
    found: Collector | None = config.pluginmanager.get_plugin(_NAME)
    if found is None:
        found = Collector(config)
        config.pluginmanager.register(found, _NAME)
        config.pluginmanager.register(Outcomes(), "quantgate-outcomes")
        benchmark_hooks(config)
    return found
