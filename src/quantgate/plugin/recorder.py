"""Gathers the checks of a run into `results.json`, the closing table and the exit status."""

from collections.abc import Generator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import msgspec
import pytest

from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.plugin.benchmark_hooks import benchmark_hooks
from quantgate.plugin.places import history_folder, out_folder
from quantgate.report.terminal import closing_lines
from quantgate.store.history import add_to_history
from quantgate.store.results import Check, Results, Shard, fill_relative_speeds

_NAME = "quantgate-recorder"


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._path = out_folder(config) / "results.json"
        started = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.results = Results(quantgate=version("pytest-quantgate"), started=started)
        self.usage_error: str | None = None
        self._problem: str | None = None
        self._judged = self._skipped = 0
        self._is_refused = False
        self._order: dict[tuple[str, str], int] = {}
        self._history: Path | None = None

    def begin(self, planned: Sequence[Check], shard: Shard | None) -> None:
        self._order = {(check.id, check.kind): at for at, check in enumerate(planned)}
        self._history, self.results.shard = history_folder(self._config), shard
        self.save()

    def refuse(self, problem: str) -> None:
        """The run will not start. An earlier run's results must not pass for this one's."""
        self.results.problems, self.results.exit_status = [problem], pytest.ExitCode.USAGE_ERROR
        self._is_refused = True
        self._try_to_save()

    def add(self, report: pytest.TestReport) -> None:
        checks = msgspec.json.decode(report.quantgate, type=list[Check])
        if report.skipped and not hasattr(report, "wasxfail"):
            self._skipped += 1
        else:
            self._judged += 1
        again = {(check.id, check.kind) for check in checks}
        self.results.checks = [
            c for c in self.results.checks if (c.id, c.kind) not in again
        ] + checks
        self.results.checks.sort(key=lambda check: self._order.get((check.id, check.kind), 0))
        fill_relative_speeds(self.results.checks)
        if timing := getattr(report, "quantgate_timing", ""):
            benchmark_hooks(self._config).gather(timing)
        self._try_to_save()

    def save(self) -> None:
        """Called at the start and after every check, so the file is never an earlier run's."""
        self.results.write(self._path)
        # Shards join the history when they are merged: none may count for another's earlier run.
        if self._history and self.results.checks and not self.results.shard:
            add_to_history(self._history, self.results)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.usage_error:
            self.refuse(self.usage_error)
        if self._is_refused:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            return
        # For shards that is decided when they are merged.
        if self._skipped and not self._judged and not self.results.shard:
            self._problem = "Nothing was judged: every quantgate test was skipped."
        elif missing := len(self._order.keys() - {(c.id, c.kind) for c in self.results.checks}):
            self._problem = f"{missing} of {len(self._order)} checks were never made."
        for _ in range(2):  # The second pass records a failure to save in the exit status.
            if self._problem and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            self.results.problems = [self._problem] if self._problem else []
            self.results.exit_status = int(session.exitstatus)
            if self._try_to_save():
                break

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> Generator[None]:
        try:
            yield
        finally:
            self._summarize(terminalreporter)

    def _summarize(self, terminal: pytest.TerminalReporter) -> None:
        if self.usage_error:
            terminal.write_line(f"ERROR: {self.usage_error}", red=True)
            return
        if self.results.checks:
            terminal.write_sep("=", "quantgate")
            for line in closing_lines(self.results.checks, terminal.hasmarkup):
                terminal.write_line(line)
            terminal.write_line(f"Results: {shown(self._path)}, with the engines' logs beside it.")
        if self._problem:
            terminal.write_line(self._problem, red=True)

    def _try_to_save(self) -> bool:
        try:
            self.save()
        except InputError as error:
            self._problem = str(error)
            return False
        return True


def recorder(config: pytest.Config) -> Recorder:
    found: Recorder | None = config.pluginmanager.get_plugin(_NAME)
    if found is None:
        found = Recorder(config)
        config.pluginmanager.register(found, _NAME)
    return found
