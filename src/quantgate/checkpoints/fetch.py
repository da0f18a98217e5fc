"""From a Hub id or a path to files on disk."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantgate.checkpoints.gguf import is_gguf, pick_gguf
from quantgate.errors import InputError
from quantgate.progress import Progress, ticking

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "*.yaml"]
# Subfolders and `consolidated` files repeat the weights for other runtimes.
_REPEATS = ["*/*", "consolidated*"]


def fetch_settings(source: str, revision: str | None, progress: Progress) -> Path:
    """The folder with the configuration and the tokenizer, which may lack the weights."""
    return fetch(source, revision, _SMALL_FILES, progress)


def fetch_weights(source: str, revision: str | None, progress: Progress) -> Path:
    folder = fetch(source, revision, [*_SMALL_FILES, "*.safetensors"], progress)
    if not weight_files(folder):
        folder = fetch(source, revision, ["pytorch_model*.bin"], progress)
    if not (folder / "config.json").is_file() or not weight_files(folder):
        raise InputError(f"{source} is not a model: it needs config.json and .safetensors weights")
    return folder


def fetch_gguf(source: str, revision: str | None, kind: str, progress: Progress) -> Path | None:
    """A ready-made GGUF file: named outright, or of type `kind` in a folder or repository."""
    if is_gguf(Path(source)):
        if Path(source).is_absolute():
            return Path(source)
        owner, repository, name = source.split("/", 2)
        pattern = name.replace("-00001-of-", "-*-of-")
        file = fetch(f"{owner}/{repository}", revision, [pattern], progress) / name
        if not file.is_file():
            raise InputError(f"{owner}/{repository} has no file {name}")
        return file
    patterns = [f"*{spelling}*.gguf" for spelling in (kind.upper(), kind.lower())]
    return pick_gguf(fetch(source, revision, ["config.json", *patterns], progress), kind)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def fetch(source: str, revision: str | None, patterns: list[str], progress: Progress) -> Path:
    if Path(source).is_absolute():
        if revision:
            raise InputError(f"{source} is a folder, so it has no revision {revision!r}")
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        with ticking(progress, f"fetching {source}"), _without_bars():
            return Path(
                snapshot_download(
                    source,
                    revision=revision,
                    allow_patterns=patterns,
                    ignore_patterns=None if patterns[-1].endswith(".gguf") else _REPEATS,
                )
            )
    except Exception as error:  # The Hub's errors and its HTTP client's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{source}{at} is not a folder here, and the Hub did not serve it ({cause}). "
            "Check the name; a gated or private model needs `hf auth login`."
        ) from None


@contextmanager
def _without_bars() -> Iterator[None]:
    """The Hub draws its bars even for files that are cached. The user's own setting is kept."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    ours = "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ and not are_progress_bars_disabled()
    if ours:
        disable_progress_bars()
    try:
        yield
    finally:
        if ours:
            enable_progress_bars()
