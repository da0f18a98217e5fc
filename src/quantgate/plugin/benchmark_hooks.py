"""Makes pytest-benchmark's machine info and `--benchmark-compare-fail` tell the truth."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from quantgate.engines.engine import Engine
from quantgate.gates.verdict import Judgement


class BenchmarkHooks:
    def __init__(self, config: pytest.Config) -> None:
        # pytest-benchmark 5.3 has no public way to the runs being compared with.
        self._session: Any = config._benchmarksession  # type: ignore[attr-defined]
        self._engines: dict[str, dict[str, Any]] = {}
        self._reported: set[str] = set()

    def note_engine(self, engine: Engine) -> None:
        info = engine.info
        self._engines[engine.variant.id] = {"device": info.device, "versions": dict(info.versions)}

    def compare(self, benchmark: Any) -> Iterator[Judgement]:
        """Apply `--benchmark-compare-fail` inside the test, where JUnit sees it.

        pytest-benchmark's own check passes when nothing was saved under this id, and compares
        rounds that did different work.
        """
        if not self._session.compare_fail:
            return
        runs = self._session.compared_mapping.values()
        saved = [run[benchmark.fullname] for run in runs if benchmark.fullname in run]
        if not saved:
            yield Judgement(
                "invalid", "the saved benchmarks have no timing of this test to compare"
            )
        for entry in saved:
            rules = self._session.compare_fail
            failures = [f for rule in rules if (f := rule.fails(benchmark.stats, entry["stats"]))]
            self._reported.update(failures)
            if entry["extra_info"].get("work") != benchmark.extra_info["work"]:
                yield Judgement(
                    "invalid", "the saved timing was of another workload: save a new one"
                )
            else:
                yield from (
                    Judgement("fail", f"slower than the saved timing: {f}") for f in failures
                )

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


def benchmark_hooks(config: pytest.Config) -> BenchmarkHooks:
    hooks: Any = config.pluginmanager.get_plugin("quantgate-benchmark")
    assert isinstance(hooks, BenchmarkHooks)
    return hooks
