"""Resolves the paths, Hub ids and programs that a matrix file or an option names."""

import os
import re
import shutil
from pathlib import Path

from quantgate.errors import InputError

# `name`, `owner/name` or `owner/name/FILE.gguf`.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/\w[\w./-]*\.gguf)?)?", re.ASCII)
_FILE_NAME = re.compile(r"([^/]*/)?[^/]*\.(gguf|jsonl?|[ct]sv|txt|parquet)", re.IGNORECASE)


def resolve_path(text: str, base: Path) -> Path:
    # Links are kept: a link's name keys the snapshots, and a virtual environment's python is one.
    return Path(os.path.normpath(base / Path(text).expanduser()))


def resolve_source(text: str, base: Path, what: str) -> str:
    """The absolute path, if `text` names something on disk; otherwise the Hub id."""
    path = resolve_path(text, base)
    if text and path.exists():
        return str(path)
    if _HUB_ID.fullmatch(text) and not _FILE_NAME.fullmatch(text):
        return text
    raise InputError(f"{what} {text!r} is not a Hub id, and there is nothing at {path}")


def resolve_program(text: str, base: Path) -> str:
    """A bare name is looked up on PATH. Whether it exists is checked when it is started."""
    return str(resolve_path(text, base)) if "/" in text else shutil.which(text) or text
