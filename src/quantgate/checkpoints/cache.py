"""Built checkpoints, kept so that no reader ever sees half of one."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from quantgate.data.stored import Damaged, compact, read_stored
from quantgate.errors import InputError
from quantgate.files import cache_root, digest, write_atomic
from quantgate.progress import Progress, ticking

FORMAT, VERSION = "quantgate-checkpoint", 1
MANIFEST = "quantgate-checkpoint.json"


class _Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    # The weights, the recipe and the tool's version.
    key: dict[str, Any]
    sizes: dict[str, int]


def cached(
    label: str, key: Mapping[str, Any], build: Callable[[Path], None], progress: Progress
) -> Path:
    """The folder for `key`. If it is not there whole, `build` fills an empty one, under a lock."""
    folder = cache_root() / "checkpoints" / f"{label}-{digest([VERSION, key])}"
    if _is_whole(folder):
        return folder
    draft = folder.with_name(f"{folder.name}.partial")
    lock = FileLock(folder.with_name(f"{folder.name}.lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with ticking(progress, f"waiting for another process to build {label}"):
            lock.acquire()
        try:
            if not _is_whole(folder):
                for stale in (draft, folder):
                    shutil.rmtree(stale, ignore_errors=True)
                draft.mkdir()
                build(draft)
                write_atomic(
                    draft / MANIFEST, compact(_Manifest(key=dict(key), sizes=_sizes(draft)))
                )
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise InputError(
            f"cannot build in {folder.parent}: {error.strerror}. QUANTGATE_CACHE moves the cache."
        ) from None
    return folder


def _is_whole(folder: Path) -> bool:
    """A cache restored by CI, or tidied by hand, may have lost files since it was built."""
    if not (folder / MANIFEST).is_file():
        return False
    try:
        manifest = read_stored(folder / MANIFEST, _Manifest, FORMAT, VERSION)
    except Damaged:
        return False
    return manifest.sizes.items() <= _sizes(folder).items()


def _sizes(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
