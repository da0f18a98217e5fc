"""Where quantgate's files live, and how they are written."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantgate.errors import InputError, trying_to

_HEAD_BYTES = 500


def shipped_root() -> Path:
    """The folder with the shipped `benchmarks`, `fixtures` and `snapshots`."""
    package = Path(__file__).parent
    packed = package / "_shipped"
    # An editable install has no packed copy, so it uses the checkout's folders.
    return packed if packed.is_dir() else package.parents[1]


def cache_root() -> Path:
    from platformdirs import user_cache_path

    chosen = os.environ.get("QUANTGATE_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("quantgate")


def write_atomic(path: Path, text: str | Iterable[str]) -> None:
    """Replace `path` in one step with a string, or with pieces that are written as they come."""
    with trying_to(f"write {path}"):
        path = path.resolve() if path.is_symlink() else path  # The link is the user's.
        draft = path.with_name(f".{secrets.token_hex(6)}.tmp")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("x", encoding="utf-8", newline="") as file:
                file.writelines([text] if isinstance(text, str) else text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def read_json_object(file: Path) -> dict[str, Any]:
    """Read a JSON file that holds an object. A missing file reads as empty."""
    if not file.is_file():
        return {}
    try:
        with trying_to(f"read {file}"):
            found = json.loads(file.read_text("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{file} does not hold a JSON object")
    return found


def head_of(path: Path) -> bytes:
    """The start of a file, where each of quantgate's own says what it is. Empty if unreadable."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def remembered(kind: str, files: Sequence[Path], work_out: Callable[[], str]) -> str:
    """A fact about `files`, kept in the cache until one of them is touched."""
    try:
        stats = [(str(file.resolve()), file.stat()) for file in files]
        key = digest(
            [[name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns] for name, s in stats]
        )
        note = cache_root() / kind / key
        with suppress(OSError):
            return note.read_text()
        found = work_out()
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    with suppress(InputError):  # A read-only cache only costs time.
        write_atomic(note, found)
    return found


def digest(value: object) -> str:
    """A short hash of plain data, the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def shown(path: Path) -> str:
    """A path as a person would type it from the current folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
