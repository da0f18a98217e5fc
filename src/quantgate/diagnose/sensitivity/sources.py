"""Gives the quantized values of one weight at a time, laid out as the model's own."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from quantgate.checkpoints import structure
from quantgate.checkpoints.gguf import name_in_gguf, shards
from quantgate.checkpoints.structure import as_rows, is_matrix
from quantgate.diagnose.sensitivity.protocol import (
    Form,
    GgufFile,
    Rounding,
    Source,
    Weight,
    place_of,
)
from quantgate.engines.protocol import Launch
from quantgate.engines.transformers.loading import load_model
from quantgate.engines.transformers.weight_errors import reordered, rescaled

# Quantized values that are further than this from the model's, relative to their size, are
# another matrix: rotated, or in a layout that was not found. Two bits give about half as much.
_FURTHEST = 0.8
_NORMS = "norms.safetensors"


class Reader(Protocol):
    def form(self, weight: Weight) -> Form | None:
        """How the source stores this weight, or None if it does not have the weight."""

    def values(self, weight: Weight, original: Any) -> Any:
        """The dequantized weight in fp32, or None if it is no quantization of `original`."""


def reader(source: Source, model: Any) -> Reader:
    if isinstance(source, Rounding):
        return _Rounder(source)
    return _Gguf(Path(source.path)) if isinstance(source, GgufFile) else _Folder(source.path, model)


def _is_near(values: Any, original: Any) -> bool:
    return bool((values - original).norm() <= _FURTHEST * original.float().norm())


class _Rounder:
    def __init__(self, rounding: Rounding) -> None:
        self._rounding = rounding

    def form(self, weight: Weight) -> Form | None:
        fits = weight.is_quantizable and weight.width % self._rounding.group_size == 0
        return Form(self._rounding.label, self._rounding.bytes_of(weight)) if fits else None

    def values(self, weight: Weight, original: Any) -> Any:
        """Round to nearest, with the scales that llm-compressor's min-max observer would set."""
        groups = original.float().reshape(-1, self._rounding.group_size)
        top = 2**self._rounding.bits - 1
        low = groups.amin(1, keepdim=True).clamp(max=0)
        high = groups.amax(1, keepdim=True).clamp(min=0)
        if self._rounding.symmetric:
            step = (torch.maximum(-low, high) * 2 / top).clamp(min=1e-12)
            zero = torch.full_like(step, (top + 1) // 2)
        else:
            step = ((high - low) / top).clamp(min=1e-12)
            zero = (-low / step).round()
        levels = (groups / step).round_().add_(zero).clamp_(0, top)
        return levels.sub_(zero).mul_(step).reshape(original.shape)


class _Gguf:
    def __init__(self, path: Path) -> None:
        import gguf

        files = [gguf.GGUFReader(file) for file in shards(path)]
        self._tensors = {tensor.name: tensor for file in files for tensor in file.tensors}
        self._architecture = files[0].fields["general.architecture"].contents()

    def form(self, weight: Weight) -> Form | None:
        for names in self._possible_names(weight):
            tensors = [self._tensors.get(f"{name}.weight") for name in names]
            found = [tensor for tensor in tensors if tensor is not None]
            if len(found) == len(names) and sum(t.n_elements for t in found) == weight.count:
                label = "+".join(dict.fromkeys(t.tensor_type.name.lower() for t in found))
                return Form(label, sum(t.n_bytes for t in found), tuple(t.name for t in found))
        return None

    def _possible_names(self, weight: Weight) -> Iterator[list[str | None]]:
        _, block, rest = place_of(weight.name)
        if weight.name != weight.module:
            projection = rest.rpartition(".")[2].removesuffix("_proj")
            for parts in ([projection], projection.split("_")):
                yield [f"blk.{block}.ffn_{part}_exps" for part in parts]
        yield [name_in_gguf(self._architecture, weight.name)]

    def values(self, weight: Weight, original: Any) -> Any:
        from gguf import dequantize

        form = self.form(weight)
        tensors = [self._tensors[name] for name in (form.tensors if form else ())]
        parts = [torch.tensor(dequantize(t.data, t.tensor_type)) for t in tensors]
        values = torch.cat(parts, -2).to(original.device, torch.float32)
        if values.shape != original.shape:
            return None
        if not _is_near(values, original):
            values = reordered(values, original)
        return values if _is_near(values, original) else None


class _Folder:
    def __init__(self, path: str, model: Any) -> None:
        self._folder, own = Path(path), dict(model.named_parameters())
        # AWQ and SmoothQuant move scales from the norms into the weights, which is no error.
        self._is_smoothed = any(
            not torch.allclose(own[name].float().cpu(), norm.float(), rtol=0.02, atol=1e-3)
            for name, norm in load_file(self._folder / _NORMS).items()
            if name in own
        )

    def form(self, weight: Weight) -> Form | None:
        return Form("") if (self._folder / f"{weight.name}.safetensors").exists() else None

    def values(self, weight: Weight, original: Any) -> Any:
        values = load_file(self._folder / f"{weight.name}.safetensors")["values"]
        values = values.to(original.device, torch.float32)
        if values.shape != original.shape:
            return None
        values = rescaled(values, original) if self._is_smoothed else values
        return values if _is_near(values, original) else None


def write_dequantized(launch: Launch, target: str) -> None:
    """Load a build with transformers, and save each of its weight matrices dequantized."""
    model, _ = load_model(launch)
    trust = launch.variant.trust_remote_code
    config = AutoConfig.from_pretrained(launch.weights, trust_remote_code=trust)
    dense = structure.skeleton(config, trust)
    loaded = dict(model.named_modules())
    with torch.no_grad():
        # compressed-tensors expands its weights on first use.
        model(torch.zeros((1, 2), dtype=torch.long, device=model.device))
        for name in structure.block_weights(dense).keys() & loaded.keys():
            module = dense.get_submodule(name)
            for key, shape in module.named_parameters(recurse=False):
                if not is_matrix(module, key):
                    continue
                found = _acting(loaded[name], key, as_rows(module, shape))
                if found is not None:
                    stem = name if key == "weight" else f"{name}.{key}"
                    file = Path(target, f"{stem}.safetensors")
                    save_file({"values": found.contiguous().cpu()}, file)
    norms = {n: p.cpu() for n, p in model.named_parameters() if p.ndim == 1 and place_of(n)[0]}
    save_file({n: p for n, p in norms.items() if p.is_floating_point()}, Path(target, _NORMS))


def _acting(module: Any, key: str, like: Any) -> Any:
    """The dense matrix that a layer applies, whatever it stores."""
    stored = getattr(module, key, None)
    if type(stored) is torch.nn.Parameter and stored.is_floating_point() and stored.itemsize > 1:
        return as_rows(module, stored.data)
    if like.ndim > 2:
        return None
    device = next(iter([*module.parameters(), *module.buffers()])).device
    # Its outputs for each unit vector, less that for zeros, which is the bias.
    inputs = torch.eye(like.shape[1] + 1, like.shape[1], device=device, dtype=torch.bfloat16)
    bias, module.bias = getattr(module, "bias", None), None
    outputs = module(inputs)
    module.bias = bias
    return (outputs[:-1] - outputs[-1]).T
