"""Reading text files as people save them."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from quantgate.errors import InputError

MAX_LINE = 16_000_000
# UTF-32 goes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(path: Path) -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32 text; every kind of line end reads as a line feed."""
    try:
        with path.open("rb") as file:
            head = file.read(256)
        return path.open(encoding=_encoding(head))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path, max_characters: int) -> str:
    with open_text(path) as file:
        try:
            text = file.read(max_characters + 1)
        except UnicodeError:
            raise undecodable(path) from None
    if len(text) > max_characters:
        raise InputError(f"{path} is over the limit of {max_characters:,} characters")
    return text


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    with open_text(path) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE:,} characters long")
                if "\0" in line:
                    raise InputError(f"{path}, line {number}: a NUL byte; this is not a text file")
                # Files joined with `cat` carry a byte order mark at each joint.
                yield number, line.removeprefix("\ufeff")
        except UnicodeError:
            raise undecodable(path) from None


def undecodable(path: Path) -> InputError:
    with path.open("rb") as file:
        bad = (n for n, line in enumerate(file, 1) if "\ufffd" in line.decode(errors="replace"))
        return InputError(f"{path}, line {next(bad, 1)}: not UTF-8 or UTF-16. Save it as UTF-8.")


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    # With no mark, UTF-16 shows in the zero half of its ASCII characters.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
