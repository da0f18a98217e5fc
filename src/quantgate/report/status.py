"""A line of progress: redrawn on a terminal, repeated now and then in a log."""

import shutil
import time
from collections.abc import Callable

from quantgate.report.figures import printable

_ERASE = "\r\x1b[K"


class Status:
    """A `Progress`. Work that ends within two seconds shows nothing."""

    def __init__(self, write: Callable[[str], object], live: bool) -> None:
        self._emit, self._live = write, live
        self.showing = False
        self._start = self._due = 0.0
        self.clear()

    def __call__(self, status: str) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        line = f"{printable(status)} ({now - self._start:.0f} s)"
        if self._live:
            self._emit(_ERASE + line[-(shutil.get_terminal_size().columns - 1) :])
            self.showing = True
        else:
            self._emit(f"  {line}\n")
        self._due = now + (0.5 if self._live else 15.0)

    def clear(self) -> None:
        """End one piece of work and start the clock for the next."""
        if self.showing:
            self._emit(_ERASE)
        self.showing = False
        self._start = time.monotonic()
        self._due = self._start + 2.0
