"""Reads UTF-8, UTF-16 and UTF-32 text files, with limits on their size."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path

from quantgate.errors import InputError, trying_to

MAX_LINE = 16_000_000
_MAX_CHARACTER_BYTES = 4


class NotUnicode(InputError):
    """The file is in another encoding, such as Latin-1, or is not text."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIOWrapper]:
    """Open a text file. Every kind of line end is read as a line feed."""
    try:
        with trying_to(f"read {path}"), path.open("rb") as raw:
            # charset-normalizer 3.5 and chardet 7.7 guess, and misread some short files silently.
            encoding = json.detect_encoding(raw.peek(4))
            with TextIOWrapper(raw, encoding) as file:
                yield file
    except UnicodeError:
        line = _first_bad_line(path, encoding)
        raise NotUnicode(f"{path}, line {line}: not UTF-8 or UTF-16. Save it as UTF-8.") from None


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


def read_utf8(path: Path) -> bytes:
    """Read a whole file as UTF-8 bytes. A file that is UTF-8 already is not decoded or checked."""
    with open_text(path) as file:
        if file.encoding not in ("utf-8", "utf-8-sig"):
            return file.read().encode()
        # Skip a byte order mark before reading, because cutting it off would copy the file.
        with path.open("rb", buffering=0) as raw:
            raw.seek(len(codecs.BOM_UTF8) if file.encoding == "utf-8-sig" else 0)
            return raw.read()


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


def _numbered_lines(file: TextIOWrapper) -> Iterator[tuple[int, str]]:
    return enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1)


def _first_bad_line(path: Path, encoding: str) -> int:
    with path.open(encoding=encoding, errors="replace") as file:
        return next((number for number, line in _numbered_lines(file) if "\ufffd" in line), 1)


def _has_nul(path: Path, line: int) -> NotUnicode:
    return NotUnicode(
        f"{path}, line {line}: a NUL byte, so this is not text, or is UTF-16 with no byte order "
        "mark. Save it as UTF-8."
    )
