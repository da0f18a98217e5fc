"""Reads quantgate's own JSON files, and checks their format name and version."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.text import file_size, read_utf8

MAX_STORED_BYTES = 2_000_000_000
T = TypeVar("T")


class Damaged(InputError):
    """The file cannot be read, so nothing is lost by recording it again."""


class OtherFormat(InputError):
    """The file is a valid quantgate file, but not of the format that was asked for."""


class _Header(msgspec.Struct):
    format: str
    version: int


def read_stored(
    path: Path,
    kind: type[T],
    name: str,
    version: int,
    migrate: Callable[[bytes], bytes] | None = None,
) -> T:
    """Read a file of format `name`. `migrate` brings an earlier version up to `version`."""
    if (size := file_size(path)) > MAX_STORED_BYTES:
        # Not `Damaged`: the file may be valid, and an update would overwrite it.
        raise InputError(
            f"{shown(path)} is {size:,} bytes, over the limit of {MAX_STORED_BYTES:,}. "
            "Move it away, and record a smaller workload."
        )
    try:
        data = read_utf8(path)
        header = msgspec.json.decode(data, type=_Header)
        if header.format != name:
            raise OtherFormat(
                f"{shown(path)} holds {header.format}, where {name} belongs. Move it away."
            )
        if header.version > version:
            raise InputError(
                f"{shown(path)} has format version {header.version}, and this quantgate reads up "
                f"to version {version}. Upgrade quantgate."
            )
        if migrate and header.version < version:
            data = _migrated(path, data, migrate)
        return msgspec.json.decode(data, type=kind)
    except UnicodeError:
        raise damaged(path, "it is not UTF-8 text") from None
    except (msgspec.DecodeError, RecursionError) as error:
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{shown(path)} is a Git LFS pointer. Run `git lfs pull`.") from None
        conflict = data.startswith(b"<<<<<<< ") or b"\n<<<<<<< " in data
        raise damaged(path, "it holds a merge conflict" if conflict else str(error)) from None


def _migrated(path: Path, data: bytes, migrate: Callable[[bytes], bytes]) -> bytes:
    try:
        return migrate(data)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise damaged(path, f"a field is missing or of the wrong type: {error}") from None


def damaged(path: Path, cause: str) -> Damaged:
    return Damaged(f"{shown(path)} is damaged ({cause}).")


def compact(value: object) -> str:
    return msgspec.json.encode(value).decode()
