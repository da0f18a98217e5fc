"""The controller's side: it schedules the workers, and serves them snapshots and history."""

from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec import structs

from quantgate.core.results import Check, Problem
from quantgate.data.stored import compact
from quantgate.engines.devices import Devices, contended, share_out
from quantgate.errors import InputError, QuantgateError
from quantgate.files import write_atomic
from quantgate.plugin.parallel.scheduler import (
    VariantScheduling,
    WorkerPlan,
    in_order,
    matrix_digest,
)
from quantgate.plugin.run import plugin_of, settings_of
from quantgate.plugin.summary import Summary
from quantgate.plugin.xdist_shim import Node, is_stopping, replace_scheduler, worker_name
from quantgate.store.history import History, read_history
from quantgate.store.ledger import recorded_in, update_ledger


class Controller:
    """Answers the workers, in xdist's receiving threads. Its hooks run in the main one."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, settings_of(config)
        self._plans: dict[Node, WorkerPlan] = {}
        self._scheduler: VariantScheduling | None = None
        self._history = History()
        # The checks of the tests that a worker crashed in.
        self._crashed: list[Check] = []

    def answer(self, node: Node, verb: str, *arguments: Any) -> tuple[str | None, Any]:
        """Serve a worker's request. Returns a problem or None, and the value."""
        try:
            return None, getattr(self, f"_on_{verb}")(node, *arguments)
        except QuantgateError as error:
            return str(error), None
        except Exception as error:  # Raised here, it would leave the worker waiting for ever.
            return f"the controller failed: {error!r}", None

    def _on_plan(self, node: Node, plan: str) -> None:
        self._plans[node] = msgspec.json.decode(plan, type=WorkerPlan)

    def _on_devices(self, node: Node) -> str:
        return compact(self._running.shares[node])

    def _on_is_recorded(self, node: Node, reference: str) -> bool:
        plan = self._plans[node]
        tests = [index for unit in plan.units if unit.variant == reference for index in unit.tests]
        # Its snapshots are stored after its last test.
        is_recording = any(spec.kind != "speed" for index in tests for spec in plan.checks[index])
        if not is_recording or self._running.done.issuperset(tests):
            return True
        if is_stopping(self._config):
            raise InputError(f"the run is stopping, and {reference} has not been recorded")
        return False

    def _on_is_withheld(self, node: Node, variant: str, workload: str) -> bool:
        checks = plugin_of(self._config, Summary).recorder.results.checks
        refused = (check for check in checks if check.update == "refused" and check.kind != "speed")
        return any((check.variant, check.workload) == (variant, workload) for check in refused)

    def _on_crashed(self, node: Node, variant: str) -> str:
        return compact([check for check in self._crashed if check.variant == variant])

    def _on_history(self, node: Node) -> str:
        return compact(self._history)

    def _on_read_snapshot(self, node: Node, relative: str) -> bytes | None:
        path = _within(self._settings.snapshots, relative)
        return path.read_bytes() if path.exists() else None

    def _on_write_snapshot(self, node: Node, relative: str, text: str) -> None:
        write_atomic(_within(self._settings.snapshots, relative), text)
        update_ledger(self._settings.snapshots)

    def _on_recorded(self, node: Node) -> list[str]:
        return [*recorded_in(self._settings.snapshots)]

    def _on_write_output(self, node: Node, relative: str, text: str) -> None:
        write_atomic(_within(self._settings.out, relative), text)

    def take_over(self, node: Node) -> None:
        """Replace xdist's scheduler, now that these are known to be quantgate's tests."""

        def make(workers: int) -> VariantScheduling:
            self._scheduler = VariantScheduling(workers, self._plans[node].units, self._start)
            return self._scheduler

        if self._scheduler is None:
            self._config.pluginmanager.register(self)
            replace_scheduler(self._config, make)

    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        index = (self._running.collection or []).index(crashitem)
        specs = next(iter(self._plans.values())).checks.get(index)
        if specs is not None:
            message = f"the worker {worker_name(report.node)} crashed in this test"
            checks = [Check.begin(spec).stopped_by(Problem("input", message)) for spec in specs]
            self._crashed += checks
            report.quantgate = compact([structs.replace(c, reason=message) for c in checks])

    @property
    def _running(self) -> VariantScheduling:
        assert self._scheduler
        return self._scheduler

    def _start(self, collections: dict[Node, list[str]]) -> dict[Node, Devices] | None:
        summary = plugin_of(self._config, Summary)
        try:
            shares, folder = self._shares(collections), self._settings.history
            self._history = read_history(folder) if folder else History()
            plan = next(iter(self._plans.values()))
            planned = [check for checks in plan.checks.values() for check in checks]
            summary.recorder.begin(planned, plan.shard, folder, plan.warnings)
        except InputError as error:
            summary.usage_error = str(error)
            return None
        return shares

    def _shares(self, collections: dict[Node, list[str]]) -> dict[Node, Devices]:
        nodes = in_order(collections)
        for node in nodes:
            plan = self._plans.get(node)
            if plan is None or collections[node] != collections[nodes[0]]:
                raise InputError(f"worker {worker_name(node)} collected other tests than the rest")
            if plan.matrix != matrix_digest(self._settings):
                raise InputError(
                    f"worker {worker_name(node)} on {plan.devices.host} has another matrix file "
                    "than this process: bring its checkout up to date"
                )
        plan, seen = self._plans[nodes[0]], [self._plans[node].devices for node in nodes]
        shares = share_out(seen, [unit.gpus for unit in plan.units])
        local = [unit for unit in plan.units if unit.is_local]
        on_cpu = any(not unit.gpus for unit in local) or not all(devices.gpus for devices in seen)
        device = contended(shares, on_cpu)
        if plan.is_timed and local and device:
            most = min(len(devices.gpus) or len(devices.cores) for devices in seen)
            raise InputError(
                f"throughput cannot be timed here: two workers would share {device}. Use at most "
                f"{most} on that host (-n {most}), or leave the timing out with "
                "-k 'not throughput'."
            )
        return dict(zip(nodes, shares, strict=True))


def _within(root: Path, relative: str) -> Path:
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        raise InputError(f"a worker named {relative!r}, which is outside {root}")
    return root / relative
