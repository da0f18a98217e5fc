"""Explains why a process failed, from its exit status and its log."""

import os
import re
import signal
from pathlib import Path

from quantgate.files import shown

_TAIL_LINES = 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCEPTION = re.compile(r"\b\w*(?:Error|Exception): \S.*")
# Errors that only say that another process failed.
_SECONDARY = re.compile(r"See (root cause|stack trace)|EngineDeadError")
_ADVICE = {
    r"(?i)out of memory|OutOfMemoryError|MemoryError|can(not|'t) allocate memory|bad_alloc": (
        "It ran out of memory: lower the batch size or the maximum length, or use a larger device."
    ),
    r"cpu_gemm_wna16": (
        "vLLM's W4A16 kernel for CPUs (cpu_gemm_wna16) needs AVX-512: "
        "use a GPU or such a CPU, or choose w8a8."
    ),
    r"trust_remote_code=True": (
        "The model brings its own code: set `trust_remote_code = true` if you trust it."
    ),
}


def exit_reason(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if -status == signal.SIGKILL:
        return (
            "was killed (SIGKILL, which is also how the system ends a process when memory runs out)"
        )
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def explain(headline: str, log: Path) -> str:
    """`headline`, the likely cause, and the end of the log."""
    lines = _last_lines(log)
    recent = "\n".join([*lines[-200:], headline])
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, recent)]
    parts = [" ".join([headline.rstrip(".") + ".", *advice])]
    if _SECONDARY.search(headline):
        primary = (line for line in lines if not _SECONDARY.search(line))
        errors = [match[0] for match in map(_EXCEPTION.search, primary) if match]
        parts[0] += f" Root cause: {errors[-1][:400]}" if errors else ""
    parts += [f"The end of {shown(log)}:"] if lines else []
    parts += [f"  | {line[:400]}" for line in lines[-_TAIL_LINES:]]
    return "\n".join(parts)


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
