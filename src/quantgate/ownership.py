"""Decides which files may be replaced or removed.

An output at a path that the user chooses is recognized by how it starts, which also holds for a
copy from another machine.

# Your files

quantgate replaces or removes only files that it wrote. Where you choose the path, as with `--out`
or `--html`, the file there must be missing, empty, or an earlier output of the same kind. Anything
else stops the command. Logs, graded answers and snapshots have paths that are made from a build's
name, and count as quantgate's by that name. `generate` never rewrites an export that you have
edited. A run locks its results folder, so a second run there is refused.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path

from quantgate.errors import InputError
from quantgate.files import digest, head_of, shown, write_atomic


class Busy(InputError):
    """Another run is writing the same file."""


def _stored(name: str, versions: str) -> bytes:
    """A file of a newer version is not recognized, since this release would lose a part of it."""
    return rf'\{{\s*"format": ?"quantgate-{name}",\s*"version": ?[{versions}]\b'.encode()


class Output(Enum):
    """A kind of file that quantgate writes: its name for messages, and how it starts."""

    RESULTS = "results", _stored("results", "12")
    GENERATION = "settings of a run", _stored("generation", "1")
    SELFTEST = "self-test results", _stored("selftest", "1")
    HTML = "HTML report", rb"(?is)\s*<!doctype html>.*<title>quantgate: "
    MARKDOWN = "Markdown report", rb"## \S+ quantgate: \w+\r?\n"
    CSV = "CSV report", rb"run,started,id,kind,"
    CARD = "section of a model card", rb"<!-- Written by quantgate: "
    COMPARISON = "comparison", rb'\{\n "label": ".*",\n "(verdict|prompts)": '
    TUNED_MATRIX = "tuned matrix", rb"# KL [\d.]+ at [\d.]+ bits a weight, on this matrix's"
    LEDGER = "list of snapshots", rb"(?s).*# The snapshots that quantgate|(\S+/){3}\S+\.json\s"
    # pytest writes this one, at the end of a run.
    JUNIT = "JUnit report", rb"(<\?xml[^>]*>\s*)?<testsuites\b"

    def __init__(self, description: str, start: bytes) -> None:
        self.description, self._start = description, re.compile(start)

    def is_at(self, path: Path) -> bool:
        """Whether `path` holds an earlier output of this kind."""
        if not (path.is_file() and self._start.match(head_of(path))):
            return False
        # People go on writing in a model card, and it is then theirs.
        text = path.read_text("utf-8", "replace") if self is Output.CARD else None
        return text is None or text == sealed(text.partition("\n")[2])

    def check_replaceable(self, path: Path) -> None:
        """Raise unless `path` is free, is empty, or holds an earlier output of this kind."""
        with suppress(OSError):  # Writing it gives the better message.
            is_free = not path.exists() or (path.is_file() and not path.stat().st_size)
            if not (is_free or self.is_at(path)):
                raise InputError(
                    f"{shown(path)} is not overwritten, since it does not hold quantgate's "
                    f"{self.description} in a version that this release writes. Move it away, "
                    "or choose another place."
                )

    def write(self, path: Path, text: str) -> None:
        self.check_replaceable(path)
        write_atomic(path, text)

    def discard(self, path: Path) -> bool:
        """Remove an earlier output of this kind, or else empty it. False if it is still there."""
        with suppress(OSError):
            if self.is_at(path):
                try:
                    path.resolve().unlink()
                except OSError:  # The folder is read-only, which the file may not be.
                    path.write_bytes(b"")
            return True
        return False


def sealed(markdown: str) -> str:
    """With a first line by which any later edit can be told."""
    return f"<!-- Written by quantgate: {digest(markdown)} -->\n{markdown}"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs of quantgate from writing `path`. Raises if one is doing so."""
    from filelock import FileLock, Timeout  # Slow to import, and some commands write nothing.

    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # A file of its own, because filelock truncates the file that it locks.
            stack.enter_context(FileLock(path.with_name(f".{path.name}.lock"), blocking=False))
        except Timeout:
            raise Busy(
                f"another process is writing {shown(path)}. Wait for it, or choose another place."
            ) from None
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        yield
