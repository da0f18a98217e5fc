"""What a checkpoint is: hashes of its weights, and its settings."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from quantgate.checkpoints.fetch import weight_files
from quantgate.checkpoints.gguf import shards
from quantgate.errors import InputError
from quantgate.files import digest, remembered
from quantgate.progress import Progress, ticking

_SHA256 = re.compile(r"[0-9a-f]{64}")


def weights_digest(checkpoint: Path, progress: Progress) -> str:
    files = weight_files(checkpoint) if checkpoint.is_dir() else shards(checkpoint)
    with ticking(progress, f"hashing the weights in {checkpoint.name}"):
        return digest([file_digest(file) for file in files])


def source_digest(checkpoint: Path, progress: Progress) -> str:
    """Of all that a build reads: the weights, the configuration and the tokenizer."""
    kinds = (".json", ".model", ".jinja", ".py")
    small = (
        sorted(f for f in checkpoint.iterdir() if f.suffix in kinds) if checkpoint.is_dir() else []
    )
    return digest([weights_digest(checkpoint, progress), {f.name: file_digest(f) for f in small}])


def file_digest(file: Path) -> str:
    """SHA-256, remembered until the file is touched: weights can take minutes to read."""
    real = file.resolve()
    if real.parent.name == "blobs" and _SHA256.fullmatch(real.name):
        return real.name  # The Hub's cache names large files by their hash.

    def read() -> str:
        with real.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return remembered("hashes", [real], read)


def read_config(checkpoint: Path) -> dict[str, Any]:
    file = checkpoint / "config.json"
    if not file.is_file():
        return {}
    try:
        config = json.loads(file.read_bytes())
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{file} does not hold a JSON object")
    return config
