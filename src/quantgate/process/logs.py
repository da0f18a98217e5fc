"""Writes a process's log with its secrets masked, and explains a failure from it."""

import math
import os
import re
import select
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from quantgate.files import shown
from quantgate.masking import masker

_TAIL_LINES = 20
_LONGEST_LINE = 1_000_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): \S.*")
# Errors that only say that another process failed.
_SECONDARY = re.compile(r"See (root cause|stack trace)|EngineDeadError")
_ADVICE = {
    r"(?i)out of memory|OutOfMemoryError|MemoryError|can(not|'t) allocate memory|bad_alloc": (
        "It ran out of memory: use a larger device, or lower an engine argument: `batch_size` on "
        "transformers, `max_model_len` or `max_num_seqs` on vLLM, `context` on llama.cpp."
    ),
    r"cpu_gemm_wna16": (
        "vLLM's W4A16 kernel for CPUs (cpu_gemm_wna16) needs AVX-512: "
        "use a GPU or such a CPU, or choose w8a8."
    ),
    r"trust_remote_code=True": (
        "The model brings its own code: set `trust_remote_code = true` if you trust it."
    ),
}


class LogWriter:
    """Appends what is written to `pipe` to a log. No secret is on the disk at any moment."""

    def __init__(self, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        self._file = log.open("ab", buffering=0)
        self._source, self.pipe = os.pipe()
        self._mask, self._deadline = masker(), math.inf
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Flush and close the log. Returns once all that was written is in the file."""
        # A process that has escaped its group may keep the pipe open for ever.
        self._deadline = time.monotonic() + 2
        os.close(self.pipe)
        self._thread.join()
        os.close(self._source)
        self._file.close()

    def _copy(self) -> None:
        pending = b""
        # Not `select.select`, which takes no descriptor over 1023.
        poll = select.poll()
        poll.register(self._source, select.POLLIN)
        while time.monotonic() < self._deadline:
            if not poll.poll(500):
                continue
            chunk = os.read(self._source, 65_536)
            if not chunk:
                break
            pending += chunk
            # Whole lines only, as a secret may arrive in two pieces.
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            end = len(pending) if len(pending) - end > _LONGEST_LINE else end
            self._write(pending[:end])
            pending = pending[end:]
        self._write(pending)

    def _write(self, data: bytes) -> None:
        text = self._mask(data.decode(errors="surrogateescape"))
        with suppress(OSError):  # On a full disk, the process must not block on its output.
            self._file.write(text.encode(errors="surrogateescape"))


def exit_reason(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if -status == signal.SIGKILL:
        return (
            "was killed (SIGKILL, which is also how the system ends a process when memory runs out)"
        )
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def quoting_log(headline: str, log: Path) -> str:
    """Word an error: `headline`, the likely cause, and the end of the log."""
    lines = _last_lines(log)
    recent = "\n".join([*lines[-200:], headline])
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, recent)]
    sentences = [headline.rstrip(".") + ".", *advice]
    if _SECONDARY.search(headline):
        primary = (line for line in lines if not _SECONDARY.search(line))
        if errors := [match[0] for match in map(_EXCEPTION.search, primary) if match]:
            sentences.append(f"Root cause: {errors[-1][:400]}")
    if not lines:
        return " ".join(sentences)
    tail = [f"  | {line[:400]}" for line in lines[-_TAIL_LINES:]]
    return "\n".join([" ".join(sentences), f"The end of {shown(log)}:", *tail])


def _last_lines(log: Path) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 128_000))
            text = file.read().decode(errors="replace")
    except OSError:
        return []
    # A progress bar redraws its line after a carriage return: only the last drawing counts.
    lines = (line.rstrip().rpartition("\r")[2] for line in _COLOUR.sub("", text).split("\n"))
    return ["".join(c if c.isprintable() else " " for c in line) for line in lines if line]
