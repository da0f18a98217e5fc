"""Everything about a loaded variant that could explain a change in its results, as flat keys."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantgate.allow_list import ENGINE_VARIABLE, stored_argument, stored_variable
from quantgate.checkpoints.build import source_of
from quantgate.checkpoints.cache import MANIFEST, file_digest, weights_digest
from quantgate.checkpoints.declared import LORA_CONFIG, LORA_WEIGHTS, read_config
from quantgate.checkpoints.fetch import fetch_lora
from quantgate.checkpoints.served_files import TOKENIZER_FILES
from quantgate.config.variant import Variant, portable_name
from quantgate.engines.protocol import EngineInfo
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.files import digest, read_json_object
from quantgate.masking import HIDDEN, hidden
from quantgate.progress import Progress, silent

# The value of a whole section, such as `env`, of which nothing is known.
NOT_RECORDED = "(not recorded)"
_BOOKKEEPING = {
    *("_name_or_path", "transformers_version", "transformers.js_config"),
    *("base_model_name_or_path", "peft_version", "auto_mapping"),
}
# The variables that only place a run.
_PLACEMENT = re.compile(
    r"VISIBLE_DEVICES|DEVICE_ORDER|NUM_THREADS|_BIND$|_(LOG|LOGS|LOGGING|USAGE)(_|$)"
    r"|_(PORT|HOST|IP|ADDR|IFNAME|DIR|(?<!LIBRARY_)PATH|HOME|ROOT|ID)$"
)
# A JSON file up to this size is recorded key by key.
_SMALL_FILE_BYTES = 2048


def provenance(
    variant: Variant, info: EngineInfo, weights: Path | None, tokenizer: Path, progress: Progress
) -> dict[str, str]:
    """The provenance of a loaded variant, with secrets hidden."""
    facts = {
        **_loaded_from(variant, weights, progress),
        "device_type": info.device_type,
        "device": info.device,
        "dtype": info.dtype,
        "quantization": info.quantization,
        "kernels": info.kernels,
        "version": info.versions,
        "setting": info.settings,
        **_asked_for(variant, weights),
        "file": _files(tokenizer, weights),
    }
    return _as_stored(facts)


def provenance_before_load(
    variant: Variant, weights: Path | None, progress: Progress
) -> dict[str, str]:
    """The part that is known of a variant that failed to load."""
    facts = {**_loaded_from(variant, weights, progress), **_asked_for(variant, weights)}
    return _as_stored(facts)


def whole_arguments(variant: Variant) -> dict[str, str]:
    """The `arg` keys of the provenance, with unlisted values too. They are only for hashing."""
    return dict(_flat(hidden({"arg": variant.args}), ""))


def stored_value(key: str, text: str) -> str:
    """One value of a provenance as it may be stored and shown."""
    return stored_argument(key, text) if key.startswith("arg.") else text


def _as_stored(facts: Mapping[str, Any]) -> dict[str, str]:
    return {key: stored_value(key, text) for key, text in _flat(hidden(facts), "")}


def model_weights(facts: Mapping[str, str], is_gguf: bool) -> str | None:
    """From a build's provenance, the hash of the model's own weights. None if that is unknown."""
    source = facts.get("source_weights")
    if "checkpoint" in facts:
        return None
    if source not in (None, NOT_RECORDED):
        return source
    # A repository may hold a GGUF file of each type.
    return None if is_gguf else facts.get("weights")


def _loaded_from(variant: Variant, weights: Path | None, progress: Progress) -> dict[str, Any]:
    # The Hub's cache keeps each commit in `snapshots/COMMIT`.
    commit = weights.name if weights and weights.parent.name == "snapshots" else None
    source = weights and source_of(variant, weights, progress)
    return {
        "weights": weights and weights_digest(weights, progress),
        "source_weights": source and weights_digest(source, progress),
        "checkpoint": variant.checkpoint,
        "revision": commit or variant.revision,
        "adapter": lora_facts(variant) if weights else variant.adapter,
    }


def lora_facts(variant: Variant) -> dict[str, Any]:
    """The hash of a variant's LoRA adapter, and the settings that scale it."""
    if not variant.adapter:
        return {}
    with suppress(InputError):
        folder = fetch_lora(variant.adapter, silent)
        config = read_json_object(folder / LORA_CONFIG).items()
        settings = {key: value for key, value in config if value and not isinstance(value, list)}
        return {
            "weights": file_digest(folder / LORA_WEIGHTS)[:16],
            **_without_bookkeeping(settings),
        }
    return {"weights": "(unreadable)"}


def _asked_for(variant: Variant, weights: Path | None) -> dict[str, Any]:
    return {
        "arg": variant.args,
        "chat_template_kwargs": variant.chat_template_kwargs,
        "config": _without_bookkeeping(read_config(weights) if weights else {}),
        "env": _environment(variant),
    }


def _without_bookkeeping(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _BOOKKEEPING}


def _environment(variant: Variant) -> dict[str, str]:
    """The variant's own variables, and those of engines that it inherits."""
    is_local = engine_spec(variant.engine).weights is not None
    inherited = {k: v for k, v in os.environ.items() if is_local and ENGINE_VARIABLE.fullmatch(k)}
    variables = sorted(hidden({**inherited, **variant.env}).items())
    return {
        name: stored_variable(name, value)
        for name, value in variables
        if not _PLACEMENT.search(name)
    }


def _files(tokenizer: Path, weights: Path | None) -> dict[str, Any]:
    """The tokenizer's files, and the checkpoint's own settings and code."""
    files = [tokenizer / name for name in TOKENIZER_FILES]
    if weights and weights.is_dir():
        own = (file for file in weights.iterdir() if file.suffix in (".json", ".py"))
        skipped = {*TOKENIZER_FILES, "config.json", MANIFEST}
        files += [f for f in own if f.name not in skipped and not f.name.endswith(".index.json")]
    return {
        file.name: _content(file) for file in sorted(files, key=lambda f: f.name) if file.is_file()
    }


def _content(file: Path) -> object:
    with suppress(InputError):
        if file.name.endswith("config.json") and file.stat().st_size <= _SMALL_FILE_BYTES:
            return _without_bookkeeping(read_json_object(file))
    with suppress(InputError):
        return f"(hash {file_digest(file)[:8]})"
    return "(unreadable)"


def _flat(facts: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in facts.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}.")
        elif value is not None:
            text = (
                portable_name(value) if isinstance(value, str) else json.dumps(value, default=str)
            )
            # Without its mark, a hash could not be told from one that covers the secret.
            is_kept = len(text) <= 120 or HIDDEN in text
            yield name, text if is_kept else f"(long; hash {digest(text)})"
