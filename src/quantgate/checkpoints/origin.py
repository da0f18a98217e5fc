"""Finds the model that a quantized checkpoint says it was made from."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantgate.checkpoints.declared import read_config
from quantgate.checkpoints.fetch import fetch_description, fetch_gguf, weight_files
from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.progress import Progress

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def base_model(source: str, progress: Progress) -> str | None:
    """A Hub id or a folder, from the model card or the checkpoint's own metadata.

    None if they disagree: a card that was copied from the model names the model's own base.
    """
    if is_gguf(Path(source)):
        file = fetch_gguf(source, None, "", progress) or Path(source)
        if Path(source).is_absolute() and weight_files(file.parent):
            return str(file.parent)  # The converter writes into the model's own folder.
        home = str(file.parent) if Path(source).is_absolute() else "/".join(source.split("/")[:2])
        folder, own = fetch_description(home), read_gguf(file).base_model
    else:
        folder = fetch_description(source)
        own = read_config(folder).get("_name_or_path")
    card = _card(folder)
    named, relation = card.get("base_model"), card.get("base_model_relation")
    named = named[0] if isinstance(named, list) and len(named) == 1 else named
    claims = [named, own]
    if relation is not None:  # The card of a fine-tune names the model that it was trained from.
        claims = [named if relation == "quantized" else own]
    names = {name for name in claims if isinstance(name, str) and name != source}
    found = [name for name in names if _HUB_ID.fullmatch(name) or _is_model(name)]
    return found[0] if len(found) == 1 else None


def _card(folder: Path) -> dict[str, Any]:
    """The metadata at the top of the model card. Empty if there is none that can be read."""
    import yaml
    from huggingface_hub import metadata_load

    with suppress(OSError, ValueError, yaml.YAMLError):
        return metadata_load(folder / "README.md") or {}
    return {}


def _is_model(name: str) -> bool:
    return Path(name).is_absolute() and Path(name, "config.json").is_file()
