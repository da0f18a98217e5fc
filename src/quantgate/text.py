"""Reads UTF-8 text files, with limits on their size. A byte order mark is skipped."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from quantgate.errors import InputError, trying_to

MAX_LINE = 16_000_000
_MAX_CHARACTER_BYTES = 4


class NotUnicode(InputError):
    """The file is in another encoding than UTF-8, or is not text."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a text file. Every kind of line end is read as a line feed."""
    try:
        with trying_to(f"read {path}"), path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise _not_utf8(path) from None


@contextmanager
def open_utf8(path: Path) -> Iterator[BinaryIO]:
    """Open a text file for a parser that takes bytes. Only its start is checked to be UTF-8."""
    with open_text(path) as text:
        text.read(1)
    # Unbuffered, so that reading the whole file makes one copy of it.
    with trying_to(f"read {path}"), path.open("rb", buffering=0) as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        yield file


def read_utf8(path: Path) -> bytes:
    with open_utf8(path) as file:
        return file.read()


def read_text(path: Path, max_characters: int) -> str:
    """Read a whole file. One that is too large to be within the limit is refused unread."""
    too_long = InputError(f"{path} is over the limit of {max_characters:,} characters")
    # One more, for a byte order mark.
    if file_size(path) > _MAX_CHARACTER_BYTES * (max_characters + 1):
        raise too_long
    with open_text(path) as file:
        text = file.read(max_characters + 1)
    if len(text) > max_characters:
        raise too_long
    if "\0" in text:
        raise _has_nul(path, text.count("\n", 0, text.index("\0")) + 1)
    return text


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number."""
    with open_text(path) as file:
        for number, line in _numbered_lines(file):
            if len(line) > MAX_LINE:
                raise InputError(f"{path}, line {number}: over {MAX_LINE:,} characters long")
            if "\0" in line:
                raise _has_nul(path, number)
            # Files joined with `cat` have a byte order mark at each joint.
            yield number, line.removeprefix("\ufeff")


def file_size(path: Path) -> int:
    with trying_to(f"read {path}"):
        return path.stat().st_size


def column_key(name: str) -> str:
    """A column's name without case or spacing, for comparing names."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def _numbered_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    return enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1)


def _not_utf8(path: Path) -> NotUnicode:
    with path.open(encoding="utf-8", errors="replace") as file:
        line = next((number for number, text in _numbered_lines(file) if "\ufffd" in text), 1)
    return NotUnicode(
        f"{path}, line {line}: not UTF-8, but perhaps UTF-16 or Windows-1252. Save it as UTF-8."
    )


def _has_nul(path: Path, line: int) -> NotUnicode:
    return NotUnicode(
        f"{path}, line {line}: a NUL byte, so this is UTF-16, or is not text. Save it as UTF-8."
    )
