"""The cache of built checkpoints, and the hashes that key it. A partial build is never used."""

import hashlib
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import FileLock

from quantgate.checkpoints.fetch import weight_files
from quantgate.checkpoints.gguf import shards
from quantgate.data.stored import Damaged, compact, read_stored
from quantgate.errors import InputError, trying_to
from quantgate.files import cache_root, digest, remembered, write_atomic
from quantgate.masking import hidden, masked
from quantgate.progress import Progress, ticking

T = TypeVar("T")
FORMAT, VERSION = "quantgate-checkpoint", 1
MANIFEST = "quantgate-checkpoint.json"
_SHA256 = re.compile(r"[0-9a-f]{64}")


class _Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    # The weights, the recipe and the tool's version.
    key: dict[str, Any]
    sizes: dict[str, int]


def cached(
    label: str, key: Mapping[str, Any], build: Callable[[Path], None], progress: Progress
) -> Path:
    """The folder of the build with this key. If it is not whole, `build` fills it under a lock."""
    folder = cache_root() / "checkpoints" / f"{label}-{digest([VERSION, key])}"
    if _is_complete(folder):
        return folder
    draft = folder.with_name(f"{folder.name}.partial")
    lock = FileLock(folder.with_name(f"{folder.name}.lock"))
    with trying_to(f"build in {folder.parent}", "QUANTGATE_CACHE moves the cache."):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with ticking(progress, f"waiting for another process to build {label}"):
            lock.acquire()
        try:
            if not _is_complete(folder):
                for stale in (draft, folder):
                    shutil.rmtree(stale, ignore_errors=True)
                draft.mkdir()
                build(draft)
                manifest = _Manifest(key=masked(hidden(key)), sizes=_sizes(draft))
                write_atomic(draft / MANIFEST, compact(manifest))
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.release()
    return folder


def cached_value(folder: str, key: object, kind: type[T], work_out: Callable[[], T]) -> T:
    """A result that is kept as JSON in a folder of the cache, and worked out if it is not there."""
    file = cache_root() / folder / f"{digest(key)}.json"
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=kind)
    result = work_out()
    with suppress(InputError):  # A read-only cache only costs time.
        write_atomic(file, compact(result))
    return result


def _is_complete(folder: Path) -> bool:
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


def weights_digest(checkpoint: Path, progress: Progress) -> str:
    """A hash of the weight files of a model folder or a GGUF file."""
    files = weight_files(checkpoint) if checkpoint.is_dir() else shards(checkpoint)
    with ticking(progress, f"hashing the weights in {checkpoint.name}"):
        return digest([file_digest(file) for file in files])


def source_digest(checkpoint: Path, progress: Progress) -> str:
    """A hash of all that a build reads: the weights, the configuration and the tokenizer."""
    kinds = (".json", ".model", ".jinja", ".py")
    small = [file for file in checkpoint.glob("*") if file.suffix in kinds]
    return digest([weights_digest(checkpoint, progress), {f.name: file_digest(f) for f in small}])


def file_digest(file: Path) -> str:
    """The SHA-256 of a file, cached until the file changes: weights can take minutes to read."""
    real = file.resolve()
    if real.parent.name == "blobs" and _SHA256.fullmatch(real.name):
        return real.name  # The Hub's cache names large files by their hash.

    def read() -> str:
        with real.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return remembered("hashes", [real], read)
