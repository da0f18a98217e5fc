"""Makes pytest-benchmark tell the truth: in its machine info, its comparisons and under xdist."""

import json
from collections.abc import Generator, Iterator
from types import SimpleNamespace
from typing import Any

import pytest
from pytest_benchmark.stats import Metadata

from quantgate.engines.engine import Engine
from quantgate.verdicts.gate import Judgement

TIMING = pytest.StashKey[str]()


class BenchmarkHooks:
    def __init__(self, config: pytest.Config) -> None:
        # pytest-benchmark 5.3 has no public way to the runs being compared with.
        self._session: Any = config._benchmarksession  # type: ignore[attr-defined]
        self._engines: dict[str, dict[str, Any]] = {}
        self._reported: set[str] = set()
        self._is_worker = hasattr(config, "workerinput")

    def note_timing(self, item: pytest.Item, benchmark: Any, engine: Engine) -> None:
        info = engine.info
        ran = {engine.variant.id: {"device": info.device, "versions": dict(info.versions)}}
        self._engines |= ran
        if self._is_worker:
            # Each worker would write the one JSON file, so the controller is given the rounds.
            self._session.benchmarks.remove(benchmark.stats)
            item.stash[TIMING] = json.dumps([benchmark.stats.as_dict(), ran], default=str)

    def hush_xdist_warning(self) -> None:
        """pytest-benchmark says at exit that nothing was timed, which is not so for our tests."""
        self._session.xdist_benchmark_found = False

    def gather(self, timing: str) -> None:
        """On the controller: add a worker's timing, as if it had been made here."""
        made, ran = json.loads(timing)
        self._engines |= ran
        fixture = SimpleNamespace(**made, cprofile_stats=None, has_error=False)
        stats = Metadata(fixture, made["stats"]["iterations"], made["options"])
        for seconds in made["stats"]["data"]:
            stats.update(seconds)
        self._session.benchmarks.append(stats)
        # The worker has held it to `--benchmark-compare-fail` already.
        self._session.compare_fail = []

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
    hooks: BenchmarkHooks | None = config.pluginmanager.get_plugin("quantgate-benchmark")
    if hooks is None:
        hooks = BenchmarkHooks(config)
        config.pluginmanager.register(hooks, "quantgate-benchmark")
    return hooks
