"""Processes that slow the machine down, on the cores of the process that starts them."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

# Each is busy for about the share of the time that it is given.
_LOOP = """
import random, sys, time
{prepare}
while True:
    end = time.monotonic() + (burst := random.expovariate(1 / {burst}))
    while time.monotonic() < end:
        {work}
    time.sleep(burst * (1 / float(sys.argv[1]) - 1))
"""
_COPYING = {"prepare": "data = bytearray(2**26)", "work": "bytes(data)"}
KINDS = {
    "bursts": _LOOP.format(prepare="", work="pass", burst=0.05),
    "memory": _LOOP.format(**_COPYING, burst=0.2),
    "visits": _LOOP.format(prepare="", work="pass", burst=2),
}


@contextmanager
def neighbours(kind, count, share):
    with ExitStack() as stack:
        for _ in range(count):
            command = [sys.executable, "-c", KINDS[kind], str(share)]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield
