"""The main program of a child process: builds one object and calls its methods on request."""

import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from quantgate.errors import InputError, QuantgateError, Unsupported

# The variable that names a folder of packages for the end of the child's `sys.path`.
FALLBACK_PATH = "_QUANTGATE_FALLBACK_PATH"


def send(channel: Connection, message: object) -> None:
    # `Connection.send` uses this Python's default protocol, and the other end may be older.
    channel.send_bytes(pickle.dumps(message, protocol=5))


class _Server:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._reported = 0.0
        self._served: Any = None

    def serve(self) -> None:
        verbs: dict[str, Callable[..., tuple[Any, float]]] = {
            "require": self._require,
            "build": self._build,
            "call": self._call,
            "notify": self._notify,
        }
        while True:
            verb, *arguments = self._channel.recv()
            self._answer(partial(verbs[verb], *arguments))

    def _require(self, target: str, argument: Any) -> tuple[None, float]:
        if check := getattr(pkgutil.resolve_name(target), "require", None):
            check(argument)
        return None, 0.0

    def _notify(self, method: str, argument: Any) -> tuple[Any, float]:
        return self._call(method, (argument,)) if hasattr(self._served, method) else (None, 0.0)

    def _build(self, target: str, argument: Any) -> tuple[None, float]:
        factory = pkgutil.resolve_name(target)
        start = time.perf_counter()
        self._served = factory(replace(argument, progress=self._progress))
        return None, time.perf_counter() - start

    def _call(self, method: str, arguments: tuple[Any, ...]) -> tuple[Any, float]:
        function = getattr(self._served, method)
        start = time.perf_counter()
        value = function(*arguments)
        return value, time.perf_counter() - start

    def _answer(self, work: Callable[[], tuple[Any, float]]) -> None:
        reply: tuple[str, object]
        try:
            reply = ("done", work())
        except (InputError, Unsupported) as error:
            reply = ("refused", error)
        except QuantgateError as error:
            reply = ("failed", str(error))
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, ModuleNotFoundError) and "." not in (error.name or "."):
                reply = ("missing", error.name)
            else:
                first_line = str(error).strip().partition("\n")[0]
                reply = ("failed", f"{type(error).__name__}: {first_line}")
        with self._lock:
            send(self._channel, reply)

    def _progress(self, done: int, total: int) -> None:
        with self._lock:
            if (now := time.monotonic()) - self._reported >= 0.25:
                self._reported = now
                send(self._channel, ("progress", (done, total)))


def main(descriptor: int) -> None:
    sys.path.append(os.environ.pop(FALLBACK_PATH))
    faulthandler.enable()
    # Sent on a hang, so that the log ends with where it happened.
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    with suppress(OSError):
        # When memory runs out, Linux should end this process rather than pytest.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as channel:
        _Server(channel).serve()


if __name__ == "__main__":
    main(int(sys.argv[1]))
