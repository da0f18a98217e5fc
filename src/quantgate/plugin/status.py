"""Progress, written past pytest's capture."""

from contextlib import nullcontext

import pytest

from quantgate.report.terminal import Status


class StatusLine(Status):
    def __init__(self, config: pytest.Config) -> None:
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        super().__init__(self._write, live=bool(self._terminal and self._terminal.isatty()))

    def _write(self, text: str) -> None:
        if self._terminal is None:
            return
        with self._capture.global_and_fixture_disabled() if self._capture else nullcontext():
            writer = self._terminal.config.get_terminal_writer()
            if not self.showing and writer.width_of_current_line:
                writer.line()
            writer.write(text, flush=True)
