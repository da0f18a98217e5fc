"""Gathers the tests' checks into `results.json`, the closing table and the exit status."""

from collections.abc import Generator
from pathlib import Path

import msgspec
import pytest

from quantgate.core.results import Check
from quantgate.files import shown
from quantgate.ownership import Output
from quantgate.plugin.benchmark_shim import Benchmarks
from quantgate.plugin.run import plugin_of, settings_of
from quantgate.report.failure import failure_note
from quantgate.report.figures import printable
from quantgate.report.terminal import closing_lines
from quantgate.store.recorder import FAILED, Recorder


class Summary:
    """The hooks of the process that reports, which under xdist is the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, settings_of(config)
        self.recorder = Recorder(self._settings.out)
        config.add_cleanup(self.recorder.close)
        self.recorder.results.allowed += self._settings.allowed_verdicts
        self.recorder.claim()
        if junit := config.getoption("xmlpath", None):  # pytest replaces it only at the very end.
            Output.JUNIT.discard(config.invocation_params.dir / Path(junit).expanduser())
        # Set under xdist, where raising `UsageError` would be reported as an internal error.
        self.usage_error: str | None = None
        self._were_skipped: list[bool] = []
        self._was_stopped = False
        # The failures that no test has shown, such as a verdict across tasks.
        self._late: list[Check] = []

    def add(self, report: pytest.TestReport) -> None:
        """Record the checks of a test, or at a teardown, those that its build's end changed."""
        checks = msgspec.json.decode(report.quantgate, type=list[Check])
        if report.when == "teardown":
            failing, known = self._settings.failing_verdicts, self.recorder.results.checks
            seen = {(check.id, check.kind) for check in known if check.verdict in failing}
            self._late += [c for c in checks if c.verdict in failing and (c.id, c.kind) not in seen]
        elif checks and not report.failed:
            self._were_skipped.append(all(check.verdict == "skipped" for check in checks))
        else:
            self._were_skipped.append(report.skipped and not hasattr(report, "wasxfail"))
        self.recorder.add(checks)
        if timing := getattr(report, "quantgate_timing", ""):
            plugin_of(self._config, Benchmarks).add_worker_timing(timing)

    def add_uncollected(self, report: pytest.CollectReport) -> None:
        """Record a file of gates that was skipped as a whole, or could not be imported."""
        results = self.recorder.results
        is_allowed = report.skipped and "skipped" not in self._settings.failing_verdicts
        skip = report.longrepr
        cause = skip[2] if isinstance(skip, tuple) else "it could not be imported"
        found = results.warnings if is_allowed else results.problems
        found.append(f"No check of {report.nodeid} was made ({cause}).")

    def pytest_keyboard_interrupt(self) -> None:
        self._was_stopped = True

    # Before the JUnit file is written.
    @pytest.hookimpl(tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_late_failures(self, session: pytest.Session) -> None:
        """Report each failure that no test holds as a test of its own."""
        plugins = self._config.pluginmanager
        # `--lf` could never run it again, and so never forget it.
        caches = filter(None, map(plugins.get_plugin, ("lfplugin", "stepwiseplugin")))
        report = plugins.subset_hook_caller("pytest_runtest_logreport", [*caches])
        for check in self._late:
            path, _, name = check.id.partition("::")
            place, note = (path, None, name), failure_note(check)
            report(report=pytest.TestReport(check.id, place, {}, "failed", note, "call"))
            session.exitstatus = session.exitstatus or FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.usage_error:
            self.recorder.refuse(self.usage_error)
        all_skipped = set(self._were_skipped) == {True}
        status = int(session.exitstatus)
        if self._was_stopped and session.testsfailed:  # `pytest.exit` can ask for a status of 0.
            status = status or FAILED
        session.exitstatus = self.recorder.finish(status, all_skipped)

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
        for warning in results.warnings:
            terminal.write_line(printable(f"Warning: {warning}"), yellow=True)
        for problem in results.problems:
            terminal.write_line(f"ERROR: {problem}" if self.usage_error else problem, red=True)
