"""Injects the self-test's faults into a scratch copy of a model. The original is never written."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantgate.checkpoints.builders import rounded
from quantgate.checkpoints.fetch import read_config
from quantgate.errors import Unsupported, missing_extra

_LAYER = re.compile(r"\.(?:layers|h|blocks)\.(\d+)\.")
_SCALES = (".weight_scale", ".weight_scale_inv", ".scales", ".weight.absmax")


class CannotPlant(Unsupported):
    """The fault does not apply to this model, or to this format of its weights."""


class ModelCopy:
    """A folder of links to the files of `source`. An edited file replaces its link."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True)
        for file in source.iterdir():
            (folder / file.name).symlink_to(file.resolve())

    def scale_down_proj(self, factor: float) -> None:
        names = [name for name in self._middle_layer() if ".down_proj." in name]
        scales = [name for name in names if name.endswith(_SCALES)]
        chosen = scales or [name for name in names if name.endswith(".weight")]
        self._edit(chosen, lambda tensor: tensor * factor, "down_proj")

    def round_layer(self, bits: int) -> None:
        names = [name for name in self._middle_layer() if re.search(r"proj\.weight$", name)]
        self._edit(names, lambda tensor: rounded(tensor, bits), "plain projection weights")

    def zero_head(self) -> None:
        config = read_config(self.folder)
        heads = config.get("text_config", config).get("num_attention_heads", 1)

        def zeroed(tensor: Any) -> Any:
            tensor[:, : tensor.shape[1] // heads] = 0
            return tensor

        names = [name for name in self._middle_layer() if name.endswith(".o_proj.weight")]
        self._edit(names, zeroed, "plain o_proj weight")

    def round_lm_head(self, bits: int) -> None:
        config = read_config(self.folder)
        if heads := [name for name in self._tensor_files() if name.endswith("lm_head.weight")]:
            self._edit(heads, lambda tensor: rounded(tensor, bits), "lm_head")
        else:  # Tied to the embeddings, which must stay as they are.
            tied = [name for name in self._tensor_files() if name.endswith("embed_tokens.weight")]
            self._edit(tied[:1], lambda t: rounded(t, bits), "lm_head", save_as="lm_head.weight")
        self._write("config.json", json.dumps({**config, "tie_word_embeddings": False}))

    def set_config(self, key: str, change: Callable[[float], float]) -> None:
        config = read_config(self.folder)
        text = config.get("text_config", config)
        tables = [table for table in (text, text.get("rope_parameters") or {}) if key in table]
        if not tables or all(change(table[key]) == table[key] for table in tables):
            raise CannotPlant(f"its config has no other {key} to change from")
        for table in tables:
            table[key] = change(table[key])
        self._write("config.json", json.dumps(config))

    def change_template(self) -> None:
        """Append a space to the chat template, as an editor might."""
        space, file = "{{ ' ' }}", self.folder / "chat_template.jinja"
        if file.exists():
            return self._write(file.name, file.read_text("utf-8") + space)
        file = self.folder / "tokenizer_config.json"
        settings = json.loads(file.read_bytes()) if file.exists() else {}
        if not isinstance(settings.get("chat_template"), str):
            raise CannotPlant("it has no chat template")
        settings["chat_template"] += space
        return self._write(file.name, json.dumps(settings))

    def _tensor_files(self) -> dict[str, Path]:
        from safetensors import SafetensorError, safe_open

        files: dict[str, Path] = {}
        for file in sorted(self.folder.glob("*.safetensors")):
            try:
                with safe_open(file, "numpy") as opened:
                    files |= dict.fromkeys(opened.keys(), file)
            except SafetensorError as error:
                raise CannotPlant(f"{file.name} cannot be read: {error}") from None
        return files

    def _middle_layer(self) -> list[str]:
        found = {
            n: int(m[1]) for n in self._tensor_files() if (m := _LAYER.search(n)) and "vis" not in n
        }
        middle = (max(found.values(), default=0) + 1) // 2
        return [name for name, layer in found.items() if layer == middle]

    def _edit(
        self, names: list[str], change: Callable[[Any], Any], what: str, save_as: str = ""
    ) -> None:
        try:
            import torch
            from safetensors.torch import load_file, save_file
        except ModuleNotFoundError:
            raise missing_extra("torch", "transformers") from None
        if not names:
            raise CannotPlant(f"its .safetensors files have no {what}")
        files = self._tensor_files()
        for file in {files[name] for name in names}:
            tensors = load_file(file)
            for name in (name for name in names if files[name] == file):
                old = tensors[name]
                if not old.is_floating_point() and old.dtype != torch.int8:
                    raise CannotPlant(f"{name} is packed")
                new = change(old.to(torch.float32, copy=True))
                new = new if old.is_floating_point() else new.round().clamp(-127, 127)
                tensors[save_as or name] = new.to(old.dtype)
            draft = file.with_suffix(".draft")
            save_file(tensors, draft, metadata={"format": "pt"})
            draft.replace(file)
        index = self.folder / "model.safetensors.index.json"
        if save_as and index.exists():
            listing = json.loads(index.read_bytes())
            listing["weight_map"][save_as] = files[names[0]].name
            self._write(index.name, json.dumps(listing))

    def _write(self, name: str, text: str) -> None:
        (self.folder / name).unlink()
        (self.folder / name).write_text(text, "utf-8")
