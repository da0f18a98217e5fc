"""From a Hub id or a path to files on disk."""

from pathlib import Path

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


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def fetch(source: str, revision: str | None, patterns: list[str], progress: Progress) -> Path:
    if Path(source).is_absolute():
        if revision:
            raise InputError(f"{source} is a folder, so it has no revision {revision!r}")
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        with ticking(progress, f"fetching {source}"):
            return Path(
                snapshot_download(
                    source, revision=revision, allow_patterns=patterns, ignore_patterns=_REPEATS
                )
            )
    except Exception as error:  # The Hub's errors and its HTTP client's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        at = f" at revision {revision}" if revision else ""
        raise InputError(
            f"{source}{at} is not a folder here, and the Hub did not serve it ({cause}). "
            "Check the name; a gated or private model needs `hf auth login`."
        ) from None
