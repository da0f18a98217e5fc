"""The only code that touches pytest-benchmark. `tests/plugin/test_shims.py` checks its reliances.

It times rounds by the engine's clock, adds engine metadata, and makes timing work under xdist.
"""

import json
from collections.abc import Callable, Generator, Iterator
from types import SimpleNamespace
from typing import Any

import pytest
from pytest_benchmark.stats import Metadata

from quantgate.errors import Unsupported
from quantgate.plugin.xdist_shim import is_worker
from quantgate.speed.measure import Timer
from quantgate.verdicts.check import Check, GateResult, Verdict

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

    def timer(self, item: pytest.Item, benchmark: Any, check: Check) -> Timer:
        if timing_is_off(self._config):
            raise Unsupported("timing is switched off (--benchmark-disable)")
        # pytest-benchmark switches itself off under xdist. Here each worker has its own devices.
        benchmark.disabled = False
        benchmark.group = benchmark.group or f"{check.model} {check.workload}"

        def run_rounds(timed_round: Callable[[], float], rounds: int) -> None:
            def advance_clock() -> None:
                item.stash[_CLOCK].seconds += timed_round()

            benchmark.pedantic(advance_clock, rounds=rounds)

        return run_rounds

    def add_result(self, item: pytest.Item, benchmark: Any, check: Check) -> None:
        """Give pytest-benchmark the check's figures, and the check pytest-benchmark's gates."""
        if not (check.timing and check.ran):
            return
        benchmark.extra_info.update(check.metrics, work=check.timing.work)
        ran = {check.variant: {"device": check.ran.device, "versions": dict(check.ran.versions)}}
        self._engines |= ran
        if is_worker(self._config):
            # Each worker would write the one JSON file, so the controller is given the rounds.
            self._session.benchmarks.remove(benchmark.stats)
            item.stash[TIMING] = json.dumps([benchmark.stats.as_dict(), ran], default=str)
        if self._session.compare_fail:
            check.set_gates([*check.gates, *self._compare(benchmark)])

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

    def _compare(self, benchmark: Any) -> Iterator[GateResult]:
        """Apply `--benchmark-compare-fail` inside the test, where JUnit sees it.

        pytest-benchmark's own check passes when nothing was saved under this id, and compares
        rounds that did different work.
        """

        def gate(verdict: Verdict, message: str) -> GateResult:
            return GateResult(name="saved_timing", verdict=verdict, details={"message": message})

        runs = self._session.compared_mapping.values()
        saved = [run[benchmark.fullname] for run in runs if benchmark.fullname in run]
        if not saved:
            yield gate("invalid", "the saved benchmarks have no timing of this test to compare")
        for entry in saved:
            rules = self._session.compare_fail
            failures = [f for rule in rules if (f := rule.fails(benchmark.stats, entry["stats"]))]
            self._reported.update(failures)
            if entry["extra_info"].get("work") != benchmark.extra_info["work"]:
                yield gate("invalid", "the saved timing was of another workload: save a new one")
            else:
                yield from (gate("fail", f"slower than the saved timing: {f}") for f in failures)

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
