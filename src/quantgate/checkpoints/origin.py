"""Finds the model that a quantized checkpoint says it was made from."""

import re
from contextlib import suppress
from pathlib import Path

from quantgate.checkpoints.declared import read_config
from quantgate.checkpoints.fetch import fetch_description, fetch_gguf
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.progress import Progress

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def base_model(source: str, progress: Progress) -> str | None:
    """A Hub id or a folder, from the model card or else the checkpoint's own metadata."""
    if is_gguf(Path(source)):
        file = fetch_gguf(source, None, "", progress) or Path(source)
        home = str(file.parent) if Path(source).is_absolute() else "/".join(source.split("/")[:2])
        folder, own = fetch_description(home), read_gguf(file).base_model
    else:
        folder = fetch_description(source)
        own = read_config(folder).get("_name_or_path")
    names = (name for name in (_in_card(folder), own) if isinstance(name, str) and name != source)
    return next((name for name in names if _HUB_ID.fullmatch(name) or _is_model(name)), None)


def _in_card(folder: Path) -> object:
    """The card's `base_model`, unless the card is that of a fine-tune, a merge or an adapter."""
    import yaml
    from huggingface_hub import metadata_load

    with suppress(OSError, ValueError, yaml.YAMLError):
        card = metadata_load(folder / "README.md") or {}
        named = card.get("base_model")
        if card.get("base_model_relation", "quantized") == "quantized":
            return named[0] if isinstance(named, list) and len(named) == 1 else named
    return None


def _is_model(name: str) -> bool:
    return Path(name).is_absolute() and Path(name, "config.json").is_file()
