"""Compares all the settings in a checkpoint's config with its model's, and excuses the harmless."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.checkpoints.declared import read_config

# These say how a model was stored or trained, or are compared elsewhere, as the end token is.
_IRRELEVANT = re.compile(
    r"(.*\.)?(_.*|.*(quantization|compression)(_config)?|(torch_|expert_)?dtype|.*_version|auto_map"
    r"|architectures|use_cache|.*dropout.*|.*pdrop|initializer_.*|.*loss_coef|.*jitter.*|output_.*"
    r"|return_dict|pretraining_tp|gradient_checkpointing|(bos|eos|pad|unk)_token_id|id2label|label2id"
    r"|transformers\.js_config|model_type)(\..*)?"
)
# Quantizers pad or untie weights. If the config did not fit them, they would not load.
_OF_WEIGHTS = re.compile(r"(.*\.)?(vocab_size|.*intermediate_size|tie_word_embeddings)")
UNSET = "unset"


class Setting(NamedTuple):
    """A setting that differs, with the model's value and the checkpoint's as text."""

    key: str
    before: str
    after: str
    is_harmless: bool


def changed_settings(model: Path, checkpoint: Path) -> Iterator[Setting]:
    """How two folders' configs differ, whichever versions of transformers wrote them."""
    if read_config(model) == read_config(checkpoint):
        return
    (ours, known), (theirs, _) = _settings(model), _settings(checkpoint)
    # A checkpoint may hold the text model alone.
    parts = {key.partition(".")[0] for key in ours} & {key.partition(".")[0] for key in theirs}
    for key in sorted(ours.keys() | theirs.keys()):
        before, after = ours.get(key), theirs.get(key)
        is_left_out = key.partition(".")[0] not in parts and re.match(
            r"(vision|audio)_config\.", key
        )
        if _is_same(before, after) or _IRRELEVANT.fullmatch(key) or is_left_out:
            continue
        # Tools add keys of their own, which the model's code does not read.
        is_foreign = None in (before, after) and key.partition(".")[0] not in known
        is_longer = key == "max_position_embeddings" and (after or 0) > (before or 0)
        is_harmless = bool(is_foreign or is_longer or _OF_WEIGHTS.fullmatch(key))
        yield Setting(key, as_text(before), as_text(after), is_harmless)


def changed_constants(model: Path, stated: Mapping[str, float]) -> Iterator[Setting]:
    """The differences from the numbers that a GGUF file states, by their names in a config."""
    ours, _ = _settings(model)
    for key, after in stated.items():
        if isinstance(before := ours.get(key), int | float) and not _is_same(before, after):
            is_longer = key == "max_position_embeddings" and after > before
            yield Setting(key, as_text(before), as_text(after), is_longer)


def as_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return UNSET if value is None else json.dumps(value, default=str)[:80]


def _is_same(before: object, after: object) -> bool:
    if isinstance(before, int | float) and isinstance(after, int | float):
        return math.isclose(before, after, rel_tol=1e-6)
    return before == after


def _settings(folder: Path) -> tuple[dict[str, Any], set[str]]:
    """Each setting by its dotted key, with the defaults, and the keys that the model reads."""
    from transformers import AutoConfig

    stated = read_config(folder)
    config, known = stated, {*_flat(stated)}
    # A model that transformers does not know is compared as it is stated.
    with suppress(Exception):
        loaded = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config, known = loaded.to_dict(), {*_flat(type(loaded)().to_dict())}
    return _flat(config), {key.partition(".")[0] for key in known} | {"rope_parameters"}


def _flat(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in config.items():
        if not isinstance(value, Mapping):
            found[f"{prefix}{key}"] = value
        elif key != "text_config":
            found |= _flat(value, f"{prefix}{key}.")
    for key in [*found]:
        if (new := _rope_key(key)) != key:
            found.setdefault(new, found.pop(key))
    if found.get("rope_parameters.rope_type") == "default":
        del found["rope_parameters.rope_type"]
    return found | (_flat(config["text_config"], prefix) if config.get("text_config") else {})


def _rope_key(key: str) -> str:
    """The name that transformers 5 gives a RoPE setting, which 4 may have named otherwise."""
    key = re.sub(r"^rope_scaling\.|^(?=rope_theta$)", "rope_parameters.", key)
    return "rope_parameters.rope_type" if key == "rope_parameters.type" else key
