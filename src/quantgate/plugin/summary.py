"""Gathers the tests' checks into `results.json`, the closing table and the exit status."""

from collections.abc import Generator

import msgspec
import pytest

from quantgate.files import shown
from quantgate.plugin.benchmark_shim import Benchmarks
from quantgate.plugin.run import plugin_of, settings_of
from quantgate.report.terminal import closing_lines
from quantgate.store.recorder import Recorder
from quantgate.verdicts.check import Check


class Summary:
    """Lives in the process that reports, which under xdist is the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.recorder = Recorder(settings_of(config).out)
        # Set under xdist, where raising `UsageError` would be reported as an internal error.
        self.usage_error: str | None = None
        self._were_skipped: list[bool] = []

    def add(self, report: pytest.TestReport) -> None:
        self._were_skipped.append(report.skipped and not hasattr(report, "wasxfail"))
        self.recorder.add(msgspec.json.decode(report.quantgate, type=list[Check]))
        if timing := getattr(report, "quantgate_timing", ""):
            plugin_of(self._config, Benchmarks).add_worker_timing(timing)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.usage_error:
            self.recorder.refuse(self.usage_error)
        all_skipped = set(self._were_skipped) == {True}
        session.exitstatus = self.recorder.finish(int(session.exitstatus), all_skipped)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        try:
            yield
        finally:
            self._write(terminalreporter)

    def _write(self, terminal: pytest.TerminalReporter) -> None:
        results = self.recorder.results
        if results.checks:
            terminal.write_sep("=", "quantgate")
            for line in closing_lines(results.checks, terminal.hasmarkup):
                terminal.write_line(line)
            where = shown(self.recorder.path)
            terminal.write_line(f"Results: {where}, with the engines' logs beside it.")
        for problem in results.problems:
            terminal.write_line(f"ERROR: {problem}" if self.usage_error else problem, red=True)
