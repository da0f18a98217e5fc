"""Runs a command in a process group of its own, so that it ends together with its children."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from quantgate.errors import EngineError, InputError
from quantgate.process.child import FALLBACK_PATH
from quantgate.process.logs import LogWriter, exit_reason, quoting_log
from quantgate.progress import Progress, ticking

# Packages that a child under another interpreter imports from this one. All are pure Python.
# These come before the child's own. httpx-sse 0.4.0 splits a line at U+2028, which JSON may hold.
_LENT = ("quantgate", "httpx_sse")
# These come after the child's own, in case its engine needs another version.
_LENT_IF_MISSING = ("tenacity",)


class ProcessGroup:
    """Runs `command` with its output appended to `log`, and with quantgate importable."""

    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str],
        pass_fds: Sequence[int] = (),
    ) -> None:
        # Links let another interpreter import a few packages without the rest of our site-packages.
        self._scratch = Path(tempfile.mkdtemp(prefix="quantgate-"))
        fallback = self._scratch / "fallback-packages"
        _link_packages(_LENT, self._scratch)
        _link_packages(_LENT_IF_MISSING, fallback)
        environment = {**os.environ, **env, "PYTHONUNBUFFERED": "1", FALLBACK_PATH: str(fallback)}
        paths = [str(self._scratch), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        guard = Path(__file__).with_name("guard.py")
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", guard, str(os.getpid()), self._scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._output = ExitStack()
        try:
            pipe = self._output.enter_context(closing(LogWriter(log))).pipe
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                env=environment,
                pass_fds=pass_fds,
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._end_group()
            self._output.close()
            raise InputError(
                f"cannot start {command[0]}: {error.strerror} ({error.filename})"
            ) from None

    def close(self, grace: float = 0.0) -> None:
        """Give the command `grace` seconds to exit, then kill whatever is left and wait for it."""
        if self._guard.returncode is not None:
            return
        workers = [member for member in self._members() if member.pid != self.process.pid]
        try:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace)
        finally:
            self._end_group()
            _signal(workers, signal.SIGKILL)
            self._output.close()
        self.process.wait()
        # A device's memory is free only once the last worker has gone.
        for _ in range(600):
            if not psutil.wait_procs(list(filter(_alive, workers)), timeout=0.05)[1]:
                break

    def pauser(self) -> Callable[[], AbstractContextManager[None]]:
        """Make a reusable context manager that suspends the command and its present workers."""
        members = self._members()

        @contextmanager
        def paused() -> Iterator[None]:
            try:
                _signal(members, signal.SIGSTOP)
                yield
            finally:
                _signal(members, signal.SIGCONT)

        return paused

    def pids(self) -> set[int]:
        return {process.pid for process in self._members()}

    def resident_bytes(self) -> int:
        total = 0
        for process in self._members():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def _members(self) -> list[psutil.Process]:
        """The command, its group's workers even if orphaned, and descendants that have left it."""
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self._guard.pid and pid != self._guard.pid:
                    found.append(psutil.Process(pid))
        if self.process.poll() is None:
            with suppress(psutil.Error):
                command = psutil.Process(self.process.pid)
                found += [command, *command.children(recursive=True)]
        return list(dict.fromkeys(found))

    def _end_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        self._guard.communicate()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _link_packages(names: Sequence[str], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name in names:
        spec = find_spec(name)
        if spec and spec.origin:
            (folder / name).symlink_to(Path(spec.origin).parent)


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def run_command(
    command: Sequence[str],
    doing: str,
    log: Path,
    env: Mapping[str, str],
    timeout: float,
    progress: Progress,
) -> None:
    """Run a tool to its end. A failure or a timeout is an error that quotes its log."""
    try:
        with closing(ProcessGroup(command, log, env)) as group, ticking(progress, doing):
            status = group.process.wait(timeout)
    except subprocess.TimeoutExpired:  # The group is closed by now, so its log is whole.
        raise EngineError(quoting_log(f"{doing} took over {timeout:g} s", log)) from None
    if status:
        raise EngineError(quoting_log(f"{doing}: the tool {exit_reason(status)}", log))
