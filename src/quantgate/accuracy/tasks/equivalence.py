"""Checks answers with math-verify, under a hard time limit.

Its own limit is an alarm signal, which cannot interrupt one huge integer operation such as
9^9^9^9. So it runs in a child process, which can be killed.
"""

import cmath
import logging
import resource
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from quantgate.errors import EngineError
from quantgate.process.remote import Remote, Wait
from quantgate.progress import silent

TIME_LIMIT = 5.0
_MEMORY_LIMIT = 4 << 30
# Two numbers that are this close, relative to their size, differ only by rounding.
_ROUNDING = 1e-4


def _prepare_child() -> None:
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    # The parser builds its tables on first use, which must not count against an answer.
    _check_in_child(r"\frac{1}{\sqrt{2}}", r"(x + 1)^2 \cdot \sin \pi")
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))


def _check_in_child(gold: str, answer: str) -> bool:
    from math_verify import parse, verify

    expected, found = (parse(f"\\boxed{{{one}}}", parsing_timeout=None) for one in (gold, answer))
    if not verify(expected, found, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    # math-verify rounds to six decimals, at which all small numbers are equal.
    with suppress(TypeError, ValueError, OverflowError, IndexError):
        left, right = complex(expected[0]), complex(found[0])
        return abs(left) > 0.01 or cmath.isclose(left, right, rel_tol=_ROUNDING)
    return True


class Equivalence:
    """Compares expressions in a child process, started on first use and after each timeout."""

    def __init__(self) -> None:
        self._open = ExitStack()
        self._child: Remote | None = None

    def check(self, gold: str, answer: str) -> bool | None:
        """Whether two expressions in LaTeX are equal. None if time ran out."""
        child = self._child = self._child or self._start()
        wait = Wait("grading", TIME_LIMIT, "")
        try:
            reply = child.call(f"{__name__}:_check_in_child", gold, answer, wait=wait)
        except EngineError:
            self.close()
            return None
        return bool(reply.value)

    def close(self) -> None:
        self._child = None
        self._open.close()

    def _start(self) -> Remote:
        folder = self._open.enter_context(tempfile.TemporaryDirectory())
        child = Remote("math-verify", Path(folder, "math-verify.log"), silent)
        self._open.callback(child.close)
        child.call(f"{__name__}:_prepare_child", wait=Wait("starting", 300, ""))
        return child
