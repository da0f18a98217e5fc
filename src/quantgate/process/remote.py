"""Calls functions and methods in a child process, with timeouts and readable errors."""

import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.errors import EngineError, QuantgateError, missing_extra
from quantgate.process import child
from quantgate.process.group import ProcessGroup
from quantgate.process.logs import exit_reason, quoting_log
from quantgate.progress import Countdown, Progress

_SHUTDOWN_GRACE = 15.0


class Reply(NamedTuple):
    value: Any
    # Measured in the child, so it excludes pickling and transfer.
    seconds: float


class Wait(NamedTuple):
    """The timeout of a call, and its description in messages."""

    # Completes "while ...".
    doing: str
    # The seconds without progress after which the child counts as hung, and their matrix key.
    timeout: float
    setting: str


class Remote:
    """A child process. After a failure it is killed, and every call raises the same error."""

    def __init__(
        self,
        label: str,
        log: Path,
        progress: Progress,
        python: str | None = None,
        env: Mapping[str, str] | None = None,
        extra: str | None = None,
    ) -> None:
        """`extra` is the extra of this package that installs what the child imports."""
        self._label, self._log, self._progress = label, log, progress
        self._python, self._extra, env = python, extra, env or {}
        self._failure: QuantgateError | None = None
        self._busy = False
        self._socket, theirs = socket.socketpair()
        # `Connection` needs blocking sockets, whatever `socket.setdefaulttimeout` was given.
        for end in (self._socket, theirs):
            end.setblocking(True)
        # -P: a `vllm` folder in the user's project must not hide the installed package.
        command = [python or sys.executable, "-P", "-m", child.__name__, str(theirs.fileno())]
        env = {**env, "PATH": _search_path(python, env)}
        try:
            with theirs:
                self.group = ProcessGroup(command, log, env, [theirs.fileno()])
        except BaseException:
            self._socket.close()
            raise
        self._channel = Connection(os.dup(self._socket.fileno()))

    def call(
        self, name: str, *arguments: object, wait: Wait, meanwhile: Callable[[], object] = tuple
    ) -> Reply:
        """Call "module:function", or a method of the object that was built.

        The call "build" makes that object from "module:Class", arguments and a `StepProgress`.
        `meanwhile` runs in this process while the child works.
        """
        if self._failure:
            raise self._failure
        if self._busy:  # The next reply would belong to the abandoned call.
            raise self._fail("was interrupted in an earlier call")
        self._busy = True
        try:
            self._limit_stalls(wait.timeout)
            child.send(self._channel, (name, arguments))
            meanwhile()
            kind, payload = self._await_reply(wait)
        except (TimeoutError, BlockingIOError):
            self.group.process.send_signal(signal.SIGUSR1)
            time.sleep(0.3)
            raise self._fail(
                f"hung while {wait.doing}: no progress for {wait.timeout:g} s "
                f"(if it is only slow, raise `{wait.setting}` in the matrix)"
            ) from None
        except (EOFError, OSError):
            status = None
            with suppress(subprocess.TimeoutExpired):
                status = self.group.process.wait(5)
            how = "stopped answering" if status is None else exit_reason(status)
            raise self._fail(f"{how} while {wait.doing}") from None
        if kind == "failed":
            raise self._fail(f"failed while {wait.doing}: {payload}")
        if kind == "missing":
            self._failure = missing_extra(payload, self._extra, self._python)
            self.close()
            raise self._failure
        self._busy = False
        if kind == "refused":
            raise payload
        return Reply(*payload)

    def close(self) -> None:
        # An idle child exits when its channel closes. One that was interrupted would not notice.
        grace = 0.0 if self._busy else _SHUTDOWN_GRACE
        self._failure = self._failure or EngineError(f"{self._label} has been closed")
        self._channel.close()
        self._socket.close()
        self.group.close(grace)

    def _limit_stalls(self, seconds: float) -> None:
        """Make a read or write that stalls mid-message raise `BlockingIOError`."""
        microseconds = max(1, int(min(seconds, 2**31 - 1) * 1e6))
        timeval = struct.pack("ll", *divmod(microseconds, 1_000_000))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def _await_reply(self, wait: Wait) -> tuple[str, Any]:
        status = f"{self._label}: {wait.doing}"
        last_message, countdown = time.monotonic(), Countdown()
        while True:
            if self._channel.poll(0.5):
                kind, payload = self._channel.recv()
                if kind != "progress":
                    return kind, payload
                last_message = time.monotonic()
                status = f"{self._label}: {wait.doing}, {countdown.describe(*payload)}"
            elif self.group.process.poll() is not None:
                raise EOFError  # The child is dead, but a worker that it forked holds the socket.
            elif time.monotonic() - last_message > wait.timeout:
                raise TimeoutError
            self._progress(status)

    def _fail(self, what: str) -> QuantgateError:
        self.close()
        self._failure = EngineError(quoting_log(f"{self._label} {what}", self._log))
        return self._failure


def _search_path(python: str | None, env: Mapping[str, str]) -> str:
    """PATH with the interpreter's own tools, such as the ninja that FlashInfer compiles with."""
    path = env.get("PATH", os.environ.get("PATH", os.defpath))
    folder = Path(python or sys.executable).parent
    if not folder.is_absolute():
        return path
    # Another environment is entered as if it were activated. Ours keeps the user's order.
    return os.pathsep.join([str(folder), path] if python else [path, str(folder)])
