"""The only code that touches pytest-benchmark. `tests/plugin/test_shims.py` checks its reliances.

It times rounds by the engine's clock, adds engine metadata, and makes timing work under xdist.
"""

import json
from collections.abc import Callable, Generator
from types import SimpleNamespace
from typing import Any

import pytest
from pytest_benchmark.stats import Metadata

from quantgate.core.payloads import SavedTimingBasis
from quantgate.core.results import Check, CheckSpec, Problem
from quantgate.core.rule import Estimate, Gate, Limits, decide
from quantgate.errors import Unsupported
from quantgate.plugin.xdist_shim import is_worker
from quantgate.speed.measure import Timer

# A worker's timing as JSON, to be sent to the controller with the test's report.
TIMING = pytest.StashKey[str]()


class _EngineClock:
    """A timer for pytest-benchmark that advances only by the time taken inside the engine."""

    __name__ = "engine_clock"

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self) -> float:
        return self.seconds


_CLOCK = pytest.StashKey[_EngineClock]()


def has_benchmark(config: pytest.Config) -> bool:
    return hasattr(config, "_benchmarksession")


def timing_is_off(config: pytest.Config) -> bool:
    def given(name: str) -> bool:
        return bool(config.getoption(f"benchmark_{name}", False))

    return given("skip") or (given("disable") and not given("enable"))


class Benchmarks:
    """Runs timings through pytest-benchmark, and adds to what it saves and compares."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session: Any = config._benchmarksession  # type: ignore[attr-defined]
        self._engines: dict[str, dict[str, Any]] = {}
        self._reported: set[str] = set()

    def use_engine_clock(self, item: pytest.Item) -> None:
        clock = item.stash[_CLOCK] = _EngineClock()
        theirs = item.get_closest_marker("benchmark")
        settings = {**(theirs.kwargs if theirs else {}), "timer": clock}
        item.add_marker(pytest.mark.benchmark(**settings), append=False)

    def timer(self, item: pytest.Item, benchmark: Any, spec: CheckSpec) -> Timer:
        """A timer that runs the rounds through pytest-benchmark."""
        if timing_is_off(self._config):
            raise Unsupported("timing is switched off (--benchmark-disable)")
        # pytest-benchmark switches itself off under xdist. Here each worker has its own devices.
        benchmark.disabled = False
        benchmark.group = benchmark.group or f"{spec.model} {spec.workload}"

        def run_rounds(timed_round: Callable[[], float], rounds: int) -> None:
            def advance_clock() -> None:
                item.stash[_CLOCK].seconds += timed_round()

            benchmark.pedantic(advance_clock, rounds=rounds)

        return run_rounds

    def add_result(self, item: pytest.Item, benchmark: Any, check: Check) -> Check:
        """Give pytest-benchmark the check's figures, and the check pytest-benchmark's gates."""
        if not (check.timing and check.ran):
            return check
        benchmark.extra_info.update(check.metrics, work=check.timing.work)
        ran = {check.variant: {"device": check.ran.device, "versions": dict(check.ran.versions)}}
        self._engines |= ran
        if is_worker(self._config):
            # Each worker would write the one JSON file, so the controller is given the rounds.
            self._session.benchmarks.remove(benchmark.stats)
            item.stash[TIMING] = json.dumps([benchmark.stats.as_dict(), ran], default=str)
        return self._with_saved_timings(check, benchmark) if self._session.compare_fail else check

    def add_worker_timing(self, timing: str) -> None:
        made, ran = json.loads(timing)
        self._engines |= ran
        fixture = SimpleNamespace(**made, cprofile_stats=None, has_error=False)
        stats = Metadata(fixture, made["stats"]["iterations"], made["options"])
        for seconds in made["stats"]["data"]:
            stats.update(seconds)
        self._session.benchmarks.append(stats)
        # The worker has applied `--benchmark-compare-fail` already.
        self._session.compare_fail = []

    def hide_xdist_warning(self) -> None:
        """pytest-benchmark warns that nothing was timed, which is not so for our tests."""
        self._session.xdist_benchmark_found = False

    def _with_saved_timings(self, check: Check, benchmark: Any) -> Check:
        """Apply `--benchmark-compare-fail` inside the test, where JUnit sees it.

        pytest-benchmark's own check passes when nothing was saved under this id, and compares
        rounds that did different work.
        """
        runs, rules = self._session.compared_mapping.values(), self._session.compare_fail
        saved = [run[benchmark.fullname] for run in runs if benchmark.fullname in run]
        gates = []
        unmet = None if saved else "the saved benchmarks have no timing of this test to compare"
        for entry in saved:
            found = (rule.fails(benchmark.stats, entry["stats"]) for rule in rules)
            failures = [failure for failure in found if failure]
            self._reported.update(failures)
            if entry["extra_info"].get("work") != benchmark.extra_info["work"]:
                unmet = "the saved timing was of another workload: save a new one"
            else:
                estimate, limits = Estimate.exact(len(failures)), Limits.budget(0, "user")
                basis = SavedTimingBasis("; ".join(failures))
                gates.append(decide(Gate("saved_timing", estimate, limits, basis=basis)))
        problem = Problem("input", unmet) if unmet else None
        return check.judged([*check.gates, *gates], check.problem or problem)

    def pytest_benchmark_update_machine_info(self, machine_info: dict[str, Any]) -> None:
        if self._engines:
            machine_info["quantgate"] = self._engines

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self) -> Generator[None]:
        # These have failed their tests. Left in, they would end the run in a traceback.
        found = self._session.performance_regressions
        found[:] = [(name, failure) for name, failure in found if failure not in self._reported]
        if self._engines and not self._session.compared_mapping:
            self._session.compare_fail = []
        yield
