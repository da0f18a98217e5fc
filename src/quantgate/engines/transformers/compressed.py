"""Loads the compressed-tensors checkpoints that transformers 5.21 alone cannot, or gets wrong.

llm-compressor writes them, and vLLM serves them, so a gate has to read them as vLLM does.
"""

import re
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.utils.match import match_targets
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from quantgate.checkpoints import structure
from quantgate.errors import InputError

_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down"}
_PROJECTIONS |= {"w1": "gate", "w3": "up", "w2": "down"}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.(\w+)")
_EMPTY_GROUP = {"targets": ["re:(?!)"], "weights": {"num_bits": 8}}
_ANY_LINEAR = torch.nn.Linear(1, 1, device="meta")


class CompressedCheckpoint:
    """Corrects a load: give `options` to `from_pretrained`, and then the model to `complete`."""

    def __init__(self, folder: Path, config: Any, dense: Any) -> None:
        """`dense` is the unquantized model, on the meta device."""
        self._folder, self._dense, self._keys = folder, dense, dense.state_dict()
        mapping = get_model_conversion_mapping(dense)
        self._renamings = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
        holder = config if hasattr(config, "quantization_config") else config.get_text_config()
        stated = getattr(holder, "quantization_config", None) or {}
        self.options: dict[str, Any] = {}
        # By bank, the file of each tensor of its experts.
        self._experts: defaultdict[str, dict[str, Path]] = defaultdict(dict)
        if stated.get("kv_cache_scheme") and not stated.get("config_groups"):
            # transformers crashes on a quantized KV cache with no group of weights beside it.
            stated = {**stated, "config_groups": {"none": _EMPTY_GROUP}}
        if not stated.get("config_groups"):
            return
        self._config = QuantizationConfig.model_validate(stated)
        holder.quantization_config = {**stated, "ignore": self._ignored(stated.get("ignore") or [])}
        self.options["config"] = config
        self._find_experts()
        if self._experts:
            # transformers drops their zero points and global scales, so it must not find them.
            self.options["key_mapping"] = {r"\.experts\.(?=\d)": ".packed_"}

    def complete(self, model: Any) -> list[str]:
        """Fill in the experts' weights, and pad activation groups. Returns the weights' names."""
        for module in model.modules():
            _pad_activation_groups(module)
        return [
            f"{bank}.{name}"
            for bank, files in self._experts.items()
            for name in self._fill(bank, model.get_submodule(bank), files)
        ]

    def _renamed(self, name: str, leaf: str = "weight") -> str:
        """The name in the loaded model of a module that has this one in the checkpoint."""
        prefix = self._dense.base_model_prefix
        key, _ = rename_source_key(f"{name}.{leaf}", self._renamings, [], prefix, self._keys)
        return str(key).removesuffix(f".{leaf}")

    def _ignored(self, names: list[str]) -> list[str]:
        """`ignore` has the checkpoint's names, and transformers matches it against its own."""
        renamed = [self._renamed(name) for name in names if not name.startswith("re:")]
        # llm-compressor neither quantizes nor lists the projection of torch's own attention.
        unlisted = [
            f"{name}.out_proj"
            for name, module in self._dense.named_modules()
            if isinstance(module, torch.nn.MultiheadAttention)
        ]
        return list(dict.fromkeys([*names, *renamed, *unlisted]))

    def _find_experts(self) -> None:
        fused = {
            name
            for name, module in self._dense.named_modules()
            if structure.is_expert_bank(module) and hasattr(module, "is_transposed")
        }
        banks: dict[str, str] = {}
        for file in sorted(self._folder.glob("*.safetensors")):
            with safe_open(file, "pt") as opened:
                for found in filter(None, map(_EXPERT.fullmatch, opened.keys())):
                    if found[1] not in banks:
                        banks[found[1]] = self._renamed(found[1], "down_proj")
                    if banks[found[1]] in fused:
                        self._experts[banks[found[1]]][found[0]] = file

    def _fill(self, name: str, bank: Any, files: dict[str, Path]) -> list[str]:
        """Expand each expert into its place in the bank's fused tensors."""
        layers: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        with ExitStack() as stack:
            opened = {f: stack.enter_context(safe_open(f, "pt")) for f in set(files.values())}
            for key, file in files.items():
                layer, _, part = key.rpartition(".")
                layers[layer][part] = opened[file].get_tensor(key).to(bank.down_proj.device)
        kinds = ("gate", "up", "down") if bank.has_gate else ("up", "down")
        wanted = {(expert, kind) for expert in range(len(bank.down_proj)) for kind in kinds}
        for layer, tensors in layers.items():
            *_, number, projection = layer.split(".")
            place = int(number), _PROJECTIONS.get(projection, projection)
            if place not in wanted or bank.has_bias != ("bias" in tensors):
                raise InputError(f"{self._folder}: {layer} does not fit the model's experts")
            wanted.remove(place)
            weight, bias = _slots(bank, *place)
            weight.copy_(self._expanded(layer, tensors))
            if bias is not None:
                bias.copy_(tensors["bias"])
        if wanted:
            expert, kind = min(wanted)
            raise InputError(f"{self._folder} lacks the {kind} projection of {name}.{expert}")
        return [key for key, _ in bank.named_parameters(recurse=False)]

    def _expanded(self, layer: str, tensors: dict[str, Any]) -> Any:
        scheme = scheme_of(layer, self._config)
        if scheme and "weight_scale" not in tensors:
            raise InputError(f"{self._folder} lacks {layer}.weight_scale")
        return decompressed(tensors, scheme) if scheme else tensors["weight"]


def scheme_of(layer: str, config: QuantizationConfig) -> Any:
    """The scheme that a config gives to the linear layer of this name, or None."""
    if match_targets(layer, _ANY_LINEAR, config.ignore):
        return None
    by_target = {t: group for group in config.config_groups.values() for t in group.targets}
    return next((by_target[t] for t in match_targets(layer, _ANY_LINEAR, by_target)), None)


def decompressed(tensors: dict[str, Any], scheme: Any) -> Any:
    """The dense matrix of one layer, from its stored tensors by their last names."""
    form = scheme.format or infer_module_format(torch.nn.Linear, scheme)
    return BaseCompressor.get_value_from_registry(form).decompress(tensors, scheme)["weight"]


def _slots(bank: Any, expert: int, kind: str) -> tuple[Any, Any]:
    """Views of one projection in the fused tensors: its [out, in] weight, and its bias."""
    name = "gate_up_proj" if bank.has_gate and kind != "down" else f"{kind}_proj"
    weight = getattr(bank, name).data[expert]
    weight = weight.T if bank.is_transposed else weight
    rows = slice(None)
    if name == "gate_up_proj":
        half, index = len(weight) // 2, int(kind == "up")
        is_halved = getattr(bank, "is_concatenated", True)
        rows = slice(index * half, (index + 1) * half) if is_halved else slice(index, None, 2)
    return weight[rows], getattr(bank, f"{name}_bias").data[expert][rows] if bank.has_bias else None


def _pad_activation_groups(module: Any) -> None:
    """compressed-tensors 0.20 crashes on inputs whose last group is short, as in FP8_BLOCK."""
    scheme: Any = getattr(module, "quantization_scheme", None)
    args = scheme.input_activations if scheme else None
    if args and (args.group_size or 0) > 0 and getattr(module, "in_features", 0) % args.group_size:
        module.quantization_scheme = scheme.model_copy(update={"input_activations": None})
        module.register_forward_pre_hook(partial(_rounded_inputs, args))


def _rounded_inputs(args: Any, module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    width = inputs[0].shape[-1]
    padded = torch.nn.functional.pad(inputs[0], (0, -width % args.group_size))
    return (forward_quantize(module, padded, "input", args)[..., :width], *inputs[1:])
