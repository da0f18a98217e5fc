"""The values of the `drift`, `accuracy` and `throughput` fixtures. Each runs one check."""

from typing import Any

import pytest

from quantgate.engines.engine import Engine
from quantgate.plugin.benchmark_shim import Benchmarks
from quantgate.plugin.outcomes import conclude
from quantgate.plugin.run import Run, plugin_of
from quantgate.plugin.syrupy_shim import Snapshot
from quantgate.verdicts.check import ACCEPTABLE, Kind, Metrics


class _FixtureValue:
    def __init__(self, kind: Kind, item: pytest.Item, engine: Engine) -> None:
        self._run, self._item, self._engine = plugin_of(item.config, Run), item, engine
        self._check = self._run.checks(item)[kind]

    def __repr__(self) -> str:
        return f"<{self._check.kind} of {self._check.variant} on {self._check.workload}>"


class SnapshotGate(_FixtureValue):
    """Drift or accuracy, measured on first use. Public: `== snapshot` and `metrics`."""

    @property
    def metrics(self) -> Metrics:
        """The figures that `results.json` holds."""
        if not self._check.metrics:
            self._run.session.measure(self._check, self._engine)
        return dict(self._check.metrics)

    def __eq__(self, other: object) -> bool:
        """True, or the test fails here with the full note: pytest would cut a diff short."""
        __tracebackhide__ = True
        check, session, variant = self._check, self._run.session, self._engine.variant
        file = session.store.snapshot(variant, check.workload, variant.build)
        snapshot = Snapshot(other, file)
        session.run_check(check, self._engine, snapshot.wants_update)
        if check.metrics:
            snapshot.report(passed=check.verdict in ACCEPTABLE)
        conclude(self._item, check)
        return True


class Throughput(_FixtureValue):
    """Public: `measure()`."""

    def __init__(self, item: pytest.Item, engine: Engine, benchmark: Any) -> None:
        super().__init__("speed", item, engine)
        self._benchmark = benchmark

    def measure(self) -> Metrics:
        """Run the rounds, and return the figures that `results.json` holds."""
        __tracebackhide__ = True
        check, session = self._check, self._run.session
        accept = bool(self._run.settings.given.get("accept_speed"))
        if self._benchmark is None:
            session.run_check(check, self._engine, accept)
        else:
            benchmarks = plugin_of(self._item.config, Benchmarks)
            timer = benchmarks.timer(self._item, self._benchmark, check)
            session.run_check(check, self._engine, accept, timer)
            benchmarks.add_result(self._item, self._benchmark, check)
        conclude(self._item, check)
        return dict(check.metrics)
