"""The values of the `drift`, `accuracy` and `throughput` fixtures. Each runs one check."""

from typing import Any

import pytest

from quantgate.core.payloads import Metrics
from quantgate.core.results import Kind
from quantgate.plugin.benchmark_shim import Benchmarks
from quantgate.plugin.outcomes import conclude
from quantgate.plugin.run import Run, plugin_of
from quantgate.plugin.syrupy_shim import Snapshot
from quantgate.runner.build import Build


class _FixtureValue:
    def __init__(self, kind: Kind, item: pytest.Item, build: Build) -> None:
        self._run, self._item, self._build = plugin_of(item.config, Run), item, build
        self._checks = self._run.checks(item)
        self._spec = self._checks.specs[kind]

    def __repr__(self) -> str:
        return f"<{self._spec.kind} of {self._spec.variant} on {self._spec.workload}>"


class SnapshotGate(_FixtureValue):
    """Drift or accuracy, measured on first use. Public: `== snapshot` and `metrics`."""

    @property
    def metrics(self) -> Metrics:
        """The figures that `results.json` holds."""
        kind, checks = self._spec.kind, self._checks
        if not checks.so_far(kind).metrics:
            checks.observed[kind] = self._run.runner.observe(self._spec, self._build)
        return dict(checks.so_far(kind).metrics or checks.observed[kind].metrics)

    def __eq__(self, other: object) -> bool:
        """Run the check. A failure ends the test here, as pytest would cut a diff short."""
        __tracebackhide__ = True
        runner, spec = self._run.runner, self._spec
        file = runner.store.snapshot(self._build.variant, spec.workload)
        snapshot = Snapshot(other, file)
        check = runner.run(spec, self._build, snapshot.wants_update)
        if check.update == "pending":  # Whether it is written is known once the build has finished.
            self._checks.on_finish[spec.kind] = snapshot.report
        elif check.metrics:
            snapshot.report(passed=check.verdict not in runner.options.failing_verdicts)
        conclude(self._item, check)
        return True


class Throughput(_FixtureValue):
    """Times a build. Public: `measure()`."""

    def __init__(self, item: pytest.Item, build: Build, benchmark: Any) -> None:
        super().__init__("speed", item, build)
        self._benchmark = benchmark

    def measure(self) -> Metrics:
        """Run the rounds, and return the figures that `results.json` holds."""
        __tracebackhide__ = True
        runner, item, spec = self._run.runner, self._item, self._spec
        # A job may pass --snapshot-update-new-only every night, so that begins no history.
        update, benchmark = self._run.updates_all, self._benchmark
        if benchmark is None:
            check = runner.run(spec, self._build, update)
        else:
            benchmarks = plugin_of(item.config, Benchmarks)
            check = runner.run(spec, self._build, update, benchmarks.timer(item, benchmark, spec))
            check = runner.worded(benchmarks.add_result(item, benchmark, check))
        conclude(item, check)
        return dict(check.metrics)
