"""Faults in a vision-language model that its answers to text do not show."""

import json
import re
import shutil


def _scaled(pattern, factor):
    def plant(folder):
        from safetensors.torch import load_file, save_file

        tensors = load_file(folder / "model.safetensors")
        name = next(name for name in sorted(tensors) if re.search(pattern, name))
        tensors[name] = tensors[name] * factor
        (folder / "model.safetensors").unlink()
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return name

    return plant


def _other_mean(folder):
    file = next(f for f in folder.glob("*processor_config.json") if "image_mean" in f.read_text())
    config = json.loads(file.read_text())
    config.get("image_processor", config)["image_mean"] = [0.0, 0.0, 0.0]
    file.write_text(json.dumps(config))
    return file.name


# Each plants its fault, and returns what the first suspect should name.
FAULTS = {
    "tower": _scaled(r"vision.*layers\.1\.mlp\.fc2\.weight", 3),
    "projector": _scaled(r"(projector|connector).*weight", 0.5),
    "mean": _other_mean,
}


def with_fault(model, folder, fault):
    """Copy a model and damage the copy. Returns the right suspect."""
    return FAULTS[fault](shutil.copytree(model, folder))
