"""Injects the self-test's faults into a scratch copy of a model. The original is never written."""

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from quantgate.checkpoints.builders import rounded
from quantgate.checkpoints.declared import read_config, safetensors_header
from quantgate.diagnose.sensitivity.protocol import place_of
from quantgate.errors import Unsupported, missing_extra
from quantgate.files import read_json_object

# The last layer of an MLP or of an expert, in each family's terms, and then its kind of tensor.
_DOWN = r"\.(down_proj|w2|fc2|dense_4h_to_h|mlp\.c_proj|output_linear)"
_SCALE = r"\.(weight_scale|weight_scale_inv|scales|weight\.absmax)$"


class CannotPlant(Unsupported):
    """The fault does not apply to this model, or to this format of its weights."""


class ModelCopy:
    """A folder of links to the files of `source`. An edited file replaces its link.

    `depth` chooses the layer that a fault goes into, from 0 for the first to under 1 for the last.
    """

    def __init__(self, source: Path, folder: Path, depth: float = 0.5) -> None:
        self.folder, self._depth = folder, depth
        # The tensors, config keys and files that have been changed.
        self.changed: list[str] = []
        folder.mkdir(parents=True)
        for file in source.iterdir():
            (folder / file.name).symlink_to(file.resolve())

    def scale_down_proj(self, factor: float) -> None:
        """Scale one MLP's output. If a norm follows, which would undo that, scale only half."""
        is_normed = bool(self._in_layer(r"\.post_(feedforward|mlp)_layernorm\."))
        # NVFP4's scales are in FP8, and would overflow. Its vendors' global ones are reciprocals.
        ways = {r"\.weight_global_scale$": 1 / factor, r"\.weight_scale_2$": factor, _SCALE: factor}
        plain = r"(\.weight)?$"
        ending = next((ending for ending in ways if self._in_layer(_DOWN + ending)), plain)
        names, multiplier = self._in_layer(_DOWN + ending), ways.get(ending, factor)

        def scaled(tensor: Any) -> Any:
            if is_normed and tensor.numel() == 1:
                raise CannotPlant("the norm after down_proj would undo a change of its one scale")
            (tensor[: len(tensor) // 2] if is_normed else tensor).mul_(multiplier)
            return tensor

        self._edit(names, scaled, "down_proj")

    def round_layer(self, bits: int) -> None:
        names = self._in_layer(r"(proj|\.w[123]|\.fc[12])\.weight$|experts\.\w+_proj$")
        self._edit(names, lambda tensor: rounded(tensor, bits), "plain projection weights")

    def zero_head(self) -> None:
        config = read_config(self.folder)
        heads = config.get("text_config", config).get("num_attention_heads", 1)

        def zeroed(tensor: Any) -> Any:
            tensor[:, : tensor.shape[1] // heads] = 0
            return tensor

        names = self._in_layer(r"\.o_proj\.weight$")
        self._edit(names, zeroed, "plain o_proj weight")

    def round_lm_head(self, bits: int) -> None:
        config = read_config(self.folder)
        if heads := [name for name in self._tensors() if name.endswith("lm_head.weight")]:
            self._edit(heads, lambda tensor: rounded(tensor, bits), "lm_head")
        else:  # Tied to the embeddings, which must stay as they are.
            tied = [name for name in self._tensors() if name.endswith("embed_tokens.weight")]
            self._edit(tied[:1], lambda t: rounded(t, bits), "lm_head", save_as="lm_head.weight")
        self.write("config.json", json.dumps({**config, "tie_word_embeddings": False}))

    def set_config(self, key: str, change: Callable[[float], float]) -> None:
        config = read_config(self.folder)
        text = config.get("text_config", config)
        tables = [table for table in (text, text.get("rope_parameters") or {}) if key in table]
        if not tables or all(change(table[key]) == table[key] for table in tables):
            raise CannotPlant(f"its config has no other {key} to change from")
        for table in tables:
            table[key] = change(table[key])
        self.changed.append(key)
        self.write("config.json", json.dumps(config))

    def change_template(self) -> None:
        """Append a space to the chat template, as an editor might."""
        space, file = "{{ ' ' }}", self.folder / "chat_template.jinja"
        self.changed += [file.name, "tokenizer_config.json"]
        if file.exists():
            return self.write(file.name, file.read_text("utf-8") + space)
        file = self.folder / "tokenizer_config.json"
        settings = read_json_object(file)
        if not isinstance(settings.get("chat_template"), str):
            raise CannotPlant("it has no chat template")
        settings["chat_template"] += space
        return self.write(file.name, json.dumps(settings))

    def _tensors(self) -> dict[str, tuple[Path, int]]:
        """By name, the file of each tensor and its size in bytes."""
        found: dict[str, tuple[Path, int]] = {}
        for file in sorted(self.folder.glob("*.safetensors")):
            try:
                found |= {name: (file, one.size) for name, one in safetensors_header(file).items()}
            except ValueError as error:
                raise CannotPlant(f"{file.name} cannot be read: {error}") from None
        return found

    def _in_layer(self, pattern: str) -> list[str]:
        """The tensors that match, in the chosen one of the decoder's layers that have any."""
        tensors = self._tensors()
        sizes: Counter[str] = Counter()
        for name, (_, size) in tensors.items():
            sizes[place_of(name)[0]] += size
        del sizes[""]  # The tensors that are in no block.
        # Towers and draft heads have blocks too, and are smaller.
        decoder = max(sizes, key=sizes.__getitem__, default=None)
        places = {name: place_of(name) for name in tensors if re.search(pattern, name)}
        blocks = {name: number for name, (root, number, _) in places.items() if root == decoder}
        numbers = sorted(set(blocks.values()))
        chosen = numbers[int(self._depth * len(numbers))] if numbers else None
        return [name for name, block in blocks.items() if block == chosen]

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
        files = {name: file for name, (file, _) in self._tensors().items()}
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
        self.changed += [save_as] if save_as else names
        index = self.folder / "model.safetensors.index.json"
        if save_as and index.exists():
            listing = read_json_object(index)
            listing["weight_map"][save_as] = files[names[0]].name
            self.write(index.name, json.dumps(listing))

    def write(self, name: str, text: str) -> None:
        (self.folder / name).unlink()
        (self.folder / name).write_text(text, "utf-8")
