"""Compares a checkpoint's quantized matrices with its model's, from their files alone.

It reads compressed-tensors and GGUF, and only the first rows of each matrix. It runs in a child.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from quantgate.checkpoints.declared import compressed_scheme, read_config
from quantgate.checkpoints.gguf import is_gguf, name_in_gguf, read_gguf, shards
from quantgate.config.grids import Grid, WeightError, grid_of
from quantgate.engines.transformers.rounding import rounded
from quantgate.progress import StepProgress

# Whole attention heads and whole blocks of scales fit into this many rows.
_ROWS = 128
_HUGE = 100.0
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")


class _Dequantized(NamedTuple):
    values: torch.Tensor
    grid: Grid | None


# From a module's name and its matrix's number of rows: its first rows, if they are quantized.
_Reader = Callable[[str, int], _Dequantized | None]


class WeightComparer:
    def __init__(self, progress: StepProgress) -> None:
        self._progress = progress

    def errors(self, model: Path, build: Path) -> list[WeightError]:
        """The error of each quantized matrix of `build` that has a match in `model`."""
        read = _gguf_reader(build) if is_gguf(build) else _compressed_reader(build)
        originals, found = _slices(model), []
        for done, (key, original) in enumerate(originals.items()):
            self._progress(done, len(originals))
            name, shape = key.removesuffix(".weight"), original.get_shape()
            theirs = read(name, shape[0]) if key != name and len(shape) == 2 else None
            if theirs and theirs.grid:
                ours = original[:_ROWS].float()
                if ours.shape == theirs.values.shape and ours.any():
                    found.append(_compared(name, ours, theirs.values.float(), theirs.grid))
        return found


def rescaled(values: Any, original: Any) -> Any:
    """Scale the columns and the rows of `values` to fit `original`, as smoothing would."""
    for dimension in (-2, -1) * 4:
        size = original.float().square().sum(dimension, keepdim=True)
        overlap = (original * values).sum(dimension, keepdim=True)
        own = values.square().sum(dimension, keepdim=True)
        # Matching the part that the two share keeps the noise at its size. A row or a column that
        # is mostly noise would grow without bound, so it gets the least-squares scale.
        is_related = 2 * overlap.square() > size * own
        values = values * torch.where(is_related, size / overlap, overlap / own.clamp(min=1e-30))
    return values


def reordered(values: Any, original: Any) -> Any:
    """Put the rows of `values` in the order of `original`. Converters reorder them, as for RoPE."""
    theirs, ours = (m.reshape(-1, *m.shape[-2:])[0, :, :256].float() for m in (values, original))
    order = torch.cat([torch.cdist(some, theirs).argmin(1) for some in ours.split(1024)])
    return values[..., order, :]


def _compared(name: str, original: Any, values: Any, grid: Grid) -> WeightError:
    plain, as_stored = (_error(one, original) for one in (rounded(original, grid), values))
    # A smoothed matrix is harder to round, so its error is put on the scale of the plain one's.
    smoothed = rescaled(original, values)
    harder = max(_error(rounded(smoothed, grid), smoothed) / (plain or 1), 1)
    unsmoothed = _error(values, smoothed) / harder if smoothed.norm() > 0 else as_stored
    in_order = _error(reordered(values, original), original)
    return WeightError(name, as_stored, unsmoothed, in_order, plain)


def _error(values: Any, original: Any) -> float:
    """The error of a row at the upper quartile, relative to the norm of such a row.

    GPTQ moves the few rows that write huge activations much further than the others.
    """
    error, size = (rows.norm(dim=1).quantile(0.75) for rows in (values - original, original))
    return float((error / size.clamp(min=1e-30)).nan_to_num(_HUGE).clamp(max=_HUGE))


def _slices(folder: Path) -> dict[str, Any]:
    files: list[Any] = [safe_open(file, "pt") for file in sorted(folder.glob("*.safetensors"))]
    return {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def _gguf_reader(path: Path) -> _Reader:
    from gguf import GGUFReader, dequantize

    architecture = read_gguf(path).architecture
    tensors = {t.name: t for file in shards(path) for t in GGUFReader(file).tensors}

    def read(name: str, rows: int) -> _Dequantized | None:
        expert = _EXPERT.fullmatch(name)
        stem = name_in_gguf(architecture, expert[1] + expert[3] if expert else name)
        tensor = tensors.get(f"{stem}.weight")
        grid = grid_of(tensor.tensor_type.name.lower()) if tensor else None
        if not (tensor and grid) or tensor.data.ndim != (3 if expert else 2):
            return None
        data = tensor.data[int(expert[2])] if expert else tensor.data
        return _Dequantized(torch.tensor(dequantize(data[:_ROWS], tensor.tensor_type)), grid)

    return read


def _compressed_reader(folder: Path) -> _Reader:
    from compressed_tensors.quantization import QuantizationConfig

    from quantgate.engines.transformers.compressed import decompressed, scheme_of

    config = read_config(folder)
    stated = config.get("quantization_config") or config["text_config"]["quantization_config"]
    schemes = QuantizationConfig.model_validate({"config_groups": {}, **stated})
    layers: dict[str, dict[str, Any]] = {}
    for key, tensor in _slices(folder).items():
        layer, _, part = key.rpartition(".")
        layers.setdefault(layer, {})[part] = tensor

    def read(name: str, rows: int) -> _Dequantized | None:
        scheme = scheme_of(name, schemes) if "weight_scale" in layers.get(name, ()) else None
        if scheme is None:
            return None
        parts = {part: _first_rows(tensor, rows) for part, tensor in layers[name].items()}
        if "weight_shape" in parts:
            parts["weight_shape"] = torch.tensor([min(rows, _ROWS), parts["weight_shape"][1]])
        data_type = compressed_scheme(scheme.weights.model_dump(), None).weights
        grid = grid_of(data_type, max(scheme.weights.group_size or 0, 0))
        # A packing that cannot be cut by rows is left out.
        with suppress(LookupError, RuntimeError, ValueError):
            return _Dequantized(decompressed(parts, scheme), grid)
        return None

    return read


def _first_rows(tensor: Any, rows: int) -> Any:
    """The part of a layer's packed weights, scales or zero points that its first rows need."""
    shape = tensor.get_shape()
    return tensor[: max(shape[0] * _ROWS // rows, 1)] if len(shape) == 2 else tensor[...]
