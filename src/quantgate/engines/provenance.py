"""What is under test, as flat names and values: recorded, and shown as suspects on a failure."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from quantgate.checkpoints.identity import read_config, weights_digest
from quantgate.engines.protocol import EngineInfo
from quantgate.files import digest
from quantgate.matrix.variant import Variant, portable_name
from quantgate.progress import Progress

_SECRET = re.compile(r"(?i)(^|[._-])(token|key|secret|password)$")
_BOOKKEEPING = {"_name_or_path", "transformers_version", "transformers.js_config"}


def provenance(
    variant: Variant, info: EngineInfo, weights: Path | None, progress: Progress
) -> dict[str, str]:
    config = read_config(weights) if weights else {}
    # The Hub's cache keeps each commit in `snapshots/COMMIT`.
    commit = weights.name if weights and weights.parent.name == "snapshots" else None
    facts = {
        "weights": weights and weights_digest(weights, progress),
        "checkpoint": variant.checkpoint,
        "revision": commit or variant.revision,
        "device_type": info.device_type,
        "device": info.device,
        "dtype": info.dtype,
        "quantization": info.quantization,
        "kernels": info.kernels,
        "version": info.versions,
        "setting": info.settings,
        "arg": variant.args,
        "config": {key: value for key, value in config.items() if key not in _BOOKKEEPING},
    }
    return dict(_flat(facts, ""))


def _flat(facts: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for key, value in facts.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _flat(value, f"{name}.")
        elif _SECRET.search(name):
            yield name, "(hidden)"
        elif value is not None:
            text = (
                portable_name(value) if isinstance(value, str) else json.dumps(value, default=str)
            )
            yield name, text if len(text) <= 120 else f"(long; hash {digest(text)})"
