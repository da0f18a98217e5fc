"""The main program of a child process: calls functions, or one object's methods, on request."""

import faulthandler
import gc
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from quantgate.errors import InputError, QuantgateError, Unsupported

# The variable that names a folder of packages for the end of the child's `sys.path`.
FALLBACK_PATH = "_QUANTGATE_FALLBACK_PATH"


def send(channel: Connection, message: object) -> None:
    # `Connection.send` uses this Python's default protocol, and the other end may be older.
    channel.send_bytes(pickle.dumps(message, protocol=5))


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage less often. Collection slows importing torch or transformers by a fifth."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class _Server:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._reported = 0.0
        # Calls go to this server until `build` has made the object that takes its place.
        self._served: Any = self

    def serve(self) -> None:
        while True:
            reply = self._call(*self._channel.recv())
            with self._lock:
                send(self._channel, reply)

    def build(self, target: str, *arguments: object) -> None:
        self._served = pkgutil.resolve_name(target)(*arguments, self._progress)

    def _call(self, name: str, arguments: tuple[Any, ...]) -> tuple[str, object]:
        try:
            function = pkgutil.resolve_name(name) if ":" in name else getattr(self._served, name)
            start = time.perf_counter()
            return "done", (function(*arguments), time.perf_counter() - start)
        except (InputError, Unsupported) as error:
            return "refused", error
        except QuantgateError as error:
            return "failed", str(error)
        except Exception as error:
            traceback.print_exc()
            if isinstance(error, ModuleNotFoundError) and "." not in (error.name or "."):
                return "missing", error.name
            first_line = str(error).strip().partition("\n")[0]
            return "failed", f"{type(error).__name__}: {first_line}".removesuffix(": ")

    def _progress(self, done: float, total: int) -> None:
        with self._lock:
            now = time.monotonic()
            if now - self._reported >= 0.25:
                self._reported = now
                send(self._channel, ("progress", (done, total)))


def main(descriptor: int) -> None:
    sys.path.append(os.environ.pop(FALLBACK_PATH))
    faulthandler.enable()
    # The parent sends this on a hang, so that the log ends with a stack trace.
    faulthandler.register(signal.SIGUSR1, all_threads=True)
    with suppress(OSError):
        # When memory runs out, Linux should end this process rather than pytest.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(descriptor, False)
    with suppress(EOFError, ConnectionError), Connection(descriptor) as channel:
        _Server(channel).serve()
    gc.freeze()  # Python would spend seconds on collecting objects that are about to vanish.


if __name__ == "__main__":
    main(int(sys.argv[1]))
