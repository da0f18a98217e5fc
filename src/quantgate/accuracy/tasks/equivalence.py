"""Checks answers with math-verify, under a hard time limit.

Its own limit is an alarm signal, which cannot interrupt one huge integer operation such as
9^9^9^9. So it runs in a child process, which can be killed.
"""

import logging
import resource
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from quantgate.errors import EngineError, Unsupported
from quantgate.process.remote import Remote, Wait
from quantgate.progress import ignore_steps, silent

TIME_LIMIT = 5.0
_MEMORY_LIMIT = 4 << 30


@dataclass(frozen=True)
class _Start:
    progress: Callable[[int, int], None] = ignore_steps


class Checker:
    """Runs in the child process."""

    def __init__(self, start: _Start) -> None:
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        # The parser builds its tables on first use, which must not count against an answer.
        self.check(r"\frac{1}{\sqrt{2}}", r"\boxed{(x + 1)^2 \cdot \sin \pi}")
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))

    def check(self, gold: str, answer: str) -> tuple[str | None, bool]:
        from math_verify import parse, verify

        expected = parse(f"\\boxed{{{gold}}}", parsing_timeout=None)
        found = parse(answer, parsing_timeout=None)
        return str(found[-1]) if found else None, verify(expected, found, timeout_seconds=None)


class Equivalence:
    """Starts the child process on first use, and again after a timeout."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._child: Remote | None = None

    def check(self, gold: str, answer: str) -> tuple[str | None, bool] | None:
        """What was read from `answer`, and whether it equals `gold`. None if time ran out."""
        child = self._child = self._child or self._start()
        try:
            reply = child.call("check", gold, answer, wait=Wait("grading", TIME_LIMIT, ""))
        except EngineError:
            self.close()
            return None
        checked: tuple[str | None, bool] = reply.value
        return checked

    def close(self) -> None:
        self._child = None
        self._open.close()

    def _start(self) -> Remote:
        folder = self._open.enter_context(tempfile.TemporaryDirectory())
        child = Remote(
            "math-verify",
            python=None,
            env={},
            log=Path(folder, "math-verify.log"),
            progress=silent,
            on_missing=lambda module: Unsupported(
                f"{module} is not installed: reinstall quantgate"
            ),
        )
        self._open.callback(child.close)
        child.build(f"{__name__}:Checker", _Start(), Wait("starting", 300, ""))
        return child
