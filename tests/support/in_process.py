"""Runs the scripted engines in the test's own process, because a child is slow to start.

Calls are still pickled and go through the code of both ends. A variant that needs a process
gets one, and so does every variant in a test that uses the `child_processes` fixture.
"""

import os
import pickle
import time
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

from quantgate import EngineError
from quantgate.engines import loading
from quantgate.process import child
from quantgate.process.remote import Remote

ADAPTERS = {"support.scripted:Scripted", "support.solver:Solver"}
# Arguments of the scripted engine that end, stall or start a process.
PROCESS_ARGUMENTS = {"fault", "delay", "helper"}


def load(variant, log, progress, adapter):
    """Stands in for `loading.load`."""
    needs_process = (
        variant.python
        or variant.env
        or PROCESS_ARGUMENTS & variant.args.keys()
        or "SOLVER_KILLS_PARENT_AT" in os.environ
    )
    in_process = adapter in ADAPTERS and not needs_process
    with patch.object(loading, "Remote", InProcess if in_process else Remote):
        return loading.load(variant, log, progress, adapter)


class InProcess(Remote):
    """A `Remote` that serves each call itself, where it would wait for the child's reply."""

    def __init__(self, label, log, progress, python, env, extra):
        self._label, self._log, self._progress = label, log, progress
        self._python, self._extra = python, extra
        self._failure, self._busy = None, False
        self._channel = Mailbox()
        self._server = child._Server(Mailbox())
        self._clock = time.perf_counter
        self.group = SimpleNamespace(pauser=lambda: nullcontext, resident_bytes=lambda: 0, pids=set)

    def close(self):
        self._failure = self._failure or EngineError(f"{self._label} has been closed")

    def _limit_stalls(self, seconds):
        pass

    def _await_reply(self, wait):
        with (
            self._log.open("a") as log,
            redirect_stdout(log),
            redirect_stderr(log),
            # A scripted engine may replace the clock, and pytest must not see that.
            patch.object(time, "perf_counter", self._clock),
        ):
            child.send(self._channel, self._server._call(*self._channel.recv()))
            self._clock = time.perf_counter
        return self._channel.recv()


class Mailbox:
    """A connection that holds the last message sent."""

    def send_bytes(self, message):
        self._message = message

    def recv(self):
        return pickle.loads(self._message)
