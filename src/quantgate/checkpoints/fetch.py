"""Finds a model's tokenizer, config and weights on disk, downloading them from the Hub."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from quantgate.checkpoints.gguf import is_gguf, pick_gguf
from quantgate.config.variant import Variant
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError
from quantgate.progress import Progress, ticking

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.yaml"]
# Subfolders and `consolidated` files repeat the weights for other runtimes.
_REPEATS = ["*/*", "consolidated*"]


def load_tokenizer(variant: Variant, progress: Progress) -> Tokenizer:
    source = variant.tokenizer or variant.model
    revision = None if variant.tokenizer else variant.revision
    if is_gguf(Path(source)):
        raise InputError(
            f"{source} is a GGUF file: give it as `checkpoint` of the model that it was made "
            "from, or set `tokenizer` to that model"
        )
    folder = _fetch(source, revision, _SMALL_FILES, progress)
    with ticking(progress, f"{variant.id}: loading the tokenizer"):
        return Tokenizer(folder, variant.trust_remote_code, variant.chat_template_kwargs)


def fetch_weights(source: str, revision: str | None, progress: Progress) -> Path:
    folder = _fetch(source, revision, [*_SMALL_FILES, "*.safetensors"], progress)
    if not weight_files(folder):
        folder = _fetch(source, revision, ["pytorch_model*.bin"], progress)
    if not (folder / "config.json").is_file() or not weight_files(folder):
        raise InputError(f"{source} is not a model: it needs config.json and .safetensors weights")
    return folder


def fetch_gguf(source: str, revision: str | None, kind: str, progress: Progress) -> Path | None:
    """A ready-made GGUF file: given by name, or of type `kind` in a folder or repository."""
    if is_gguf(Path(source)):
        if Path(source).is_absolute():
            return Path(source)
        owner, repository, name = source.split("/", 2)
        pattern = name.replace("-00001-of-", "-*-of-")
        file = _fetch(f"{owner}/{repository}", revision, [pattern], progress) / name
        if not file.is_file():
            raise InputError(f"{owner}/{repository} has no file {name}")
        return file
    patterns = [f"*{spelling}*.gguf" for spelling in (kind.upper(), kind.lower())]
    return pick_gguf(_fetch(source, revision, ["config.json", *patterns], progress), kind)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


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


def _fetch(source: str, revision: str | None, patterns: list[str], progress: Progress) -> Path:
    if Path(source).is_absolute():
        if revision:
            raise InputError(f"{source} is a folder, so it has no revision {revision!r}")
        return Path(source)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    # The Hub draws its bars even for files that are cached. The user's own setting is kept.
    quiet = nullcontext if "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ else disable_progress_bars
    ignored = None if patterns[-1].endswith(".gguf") else _REPEATS
    try:
        with ticking(progress, f"fetching {source}"), quiet():
            folder = snapshot_download(
                source, revision=revision, allow_patterns=patterns, ignore_patterns=ignored
            )
    except Exception as error:  # The Hub's errors and its HTTP client's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{source}{at} is not a folder here, and the Hub did not serve it ({cause}). "
            "Check the name; a gated or private model needs `hf auth login`."
        ) from None
    return Path(folder)
