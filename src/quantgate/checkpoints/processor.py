"""The settings with which a vision-language model's processor prepares an image."""

import json
import re
from pathlib import Path
from typing import Any

from quantgate.checkpoints.declared import read_config
from quantgate.files import read_json_object

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def takes_images(folder: Path) -> bool:
    return "vision_config" in read_config(folder) and bool(image_settings(folder))


def may_take_images(folder: Path) -> bool:
    """Whether its config names a part for images, in any layout."""
    keys = re.findall(r'"(\w+)": [{"]', json.dumps(read_config(folder)))
    return any(re.match(r"(mm_)?(vision|visual)|img_processor", key) for key in keys)


def image_settings(folder: Path) -> dict[str, tuple[str, Any]]:
    """By key, the file that sets it and its value. transformers 5 writes them all in the second."""
    found: dict[str, tuple[str, Any]] = {}
    for name in PROCESSOR_FILES:
        own = read_json_object(folder / name)
        nested = own.pop("image_processor", None)
        found |= {key: (name, value) for key, value in (own | (nested or {})).items()}
    if not any(key.startswith(("image_processor", "image_mean")) for key in found):
        return {}
    # Names of classes change between releases, and other inputs have settings of their own.
    ends = ("_type", "_class", "_processor", "_extractor", "auto_map")
    return {key: value for key, value in found.items() if not key.endswith(ends)}
