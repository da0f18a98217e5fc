"""Starts Python subprocesses as forks of the test's process, which has their imports loaded.

A fork is a real process, with its own id, streams, environment and limits, and it saves about two
seconds of importing transformers and SciPy. It shows nothing about what a program imports, or
about the interpreter's own start and exit: those need a fresh one.
"""

import gc
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from itertools import dropwhile

from _pytest.assertion.rewrite import AssertionRewritingHook

# Flags of the interpreter that make no difference to a fork.
_IGNORED = ("-u", "-B", "-P")


class ForkingPopen(subprocess.Popen):
    """Runs `python -m` and `python -c` in the fork that `Popen` makes, in place of its exec."""

    def __init__(self, args, **options):
        program, *words = map(str, args)
        words = list(dropwhile(_IGNORED.__contains__, words))
        if program == sys.executable and words[0][:2] in ("-m", "-c"):
            run = partial(_run_and_exit, words, options)
            options = {**options, "preexec_fn": run, "restore_signals": False}
        super().__init__(args, **options)


def _run_and_exit(words, options):
    status = 1
    try:
        if options.get("preexec_fn"):
            options["preexec_fn"]()
        _start_afresh(options.get("env"), options.get("pass_fds", ()))
        _run(*words)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
            os._exit(status)
        finally:
            os._exit(120)  # As Python does if it cannot flush.


def _start_afresh(env, pass_fds):
    # Objects of the parent must never be collected: they would close descriptors now reused.
    gc.freeze()
    # This also closes the pipe on which `Popen` waits for the exec.
    for descriptor in {*map(int, os.listdir("/dev/fd"))} - {0, 1, 2, *pass_fds}:  # noqa: PTH208
        os.closerange(descriptor, descriptor + 1)
    if env is not None:
        os.environ.clear()
        os.environ.update(env)
    sys.dont_write_bytecode |= bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    sys.meta_path[:] = [f for f in sys.meta_path if not isinstance(f, AssertionRewritingHook)]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", 1 if os.environ.get("PYTHONUNBUFFERED") else -1, closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, closefd=False)


def _run(flag, *words):
    # pytester writes `-mpytest` as one word.
    sys.argv = [flag[2:], *words] if flag[2:] else list(words)
    if flag.startswith("-m"):
        # runpy cannot run a module that pytest's import hook loaded, as it does from a wheel.
        if not hasattr(sys.modules.get(sys.argv[0]), "__path__"):
            sys.modules.pop(sys.argv[0], None)
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        exec(sys.argv[0], {"__name__": "__main__"})
