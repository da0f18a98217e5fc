"""Makes a dense model compute as if it had been rounded plainly, with no second copy of it.

Each matrix is rounded as its layer runs, and the result is dropped again. That also works on a
model whose weights are offloaded.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional

from quantgate.checkpoints import structure
from quantgate.checkpoints.gguf import name_in_gguf
from quantgate.config.formats import Format, Scheme, bits_of
from quantgate.config.grids import Grid, Peer, Rung, grid_of, weight_grid
from quantgate.engines.transformers import layers
from quantgate.errors import Unsupported

# bitsandbytes' table: the quantiles of a normal distribution, with an exact zero.
_NF4 = (
    -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.09105, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.562617, 0.7229568, 1.0,
)  # fmt: skip
_FP4 = (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LARGEST = {"nf4": 1.0, "fp4": 6.0, "fp8": 448.0}
# LLM.int8 leaves out of its rounding each input channel that reaches this.
_OUTLIER = 6.0
# llama.cpp rounds activations in blocks of 32 for its older types, and of 256 for the others.
_GGUF_BLOCKS = {True: 32, False: 256}
# Layers of fewer bits than most are excused only if they hold this share of the weights. A few of
# them save nothing, and cost much.
_LEAST_COARSE_SHARE = 0.1
# The schemes found in a checkpoint's files must account for its quantized share to within this.
_SHARE_ERROR = 0.05
# Numbers that are rounded at a time, which bounds the memory of the copies.
_SLICE = 2**18


class _Rounding(NamedTuple):
    weights: Grid | None
    inputs: Grid | None = None


def rounded(tensor: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Round to nearest, in groups along the last dimension, and dequantize again."""
    width = tensor.shape[-1]
    rows, size = tensor.reshape(-1, width), min(grid.group or width, width)
    result, step = torch.empty_like(rows), max(_SLICE // width, 1)
    for some, target in zip(torch.split(rows, step), torch.split(result, step), strict=True):
        groups = functional.pad(some.float(), (0, -width % size)).reshape(-1, size)
        target.copy_(_on_grid(groups, grid).reshape(len(some), -1)[:, :width])
    return result.reshape(tensor.shape)


def _on_grid(groups: torch.Tensor, grid: Grid) -> Any:
    top = 2**grid.bits - 1
    if grid.levels == "sparse24":
        return groups.scatter(1, groups.abs().topk(2, largest=False).indices, 0)
    if grid.levels == "affine":
        low = groups.amin(1, keepdim=True)
        step = ((groups.amax(1, keepdim=True) - low) / top).clamp(min=1e-30)
        return (groups - low).div_(step).round_().mul_(step).add_(low)
    largest = groups.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if grid.levels in ("symmetric", "llm.int8"):
        step = largest / (top / 2)
        return (groups / step).round_().clamp_(-(top + 1) // 2, top // 2).mul_(step)
    scale = _as_stored(largest / _LARGEST[grid.levels], grid)
    if grid.levels == "fp8":
        return (groups / scale).clamp_(-448, 448).to(torch.float8_e4m3fn).float().mul_(scale)
    levels = groups.new_tensor(_NF4 if grid.levels == "nf4" else _FP4)
    return levels[
        torch.bucketize((groups / scale).contiguous(), (levels[1:] + levels[:-1]) / 2)
    ].mul_(scale)


def _as_stored(scale: torch.Tensor, grid: Grid) -> torch.Tensor:
    if grid.scale == "power of 2":
        return scale.log2().round().exp2()
    if grid.scale == "fp8":
        # A scale for the whole tensor keeps it in range, so only its 3 bits of mantissa matter.
        mantissa, exponent = torch.frexp(scale)
        return torch.ldexp((mantissa * 16).round() / 16, exponent)
    return scale


def _rounded_inputs(inputs: torch.Tensor, grid: Grid) -> torch.Tensor:
    if grid.levels != "llm.int8":
        return rounded(inputs, grid)
    is_outlier = (inputs.abs() >= _OUTLIER).flatten(0, -2).any(0)
    return torch.where(is_outlier, inputs, rounded(inputs.masked_fill(is_outlier, 0), grid))


@contextmanager
def rounding(model: Any, like: Rung | Peer, ignore: tuple[str, ...]) -> Iterator[None]:
    """While this is open, the model computes as a rung of its ladder, or as a build's peer."""
    skipped = tuple(f"{name}." for name in structure.left_alone(model, ignore))
    sizes = structure.block_weights(model)
    usual = [name for name in sizes if not f"{name}.".startswith(skipped)]
    if isinstance(like, Rung):
        plan = dict.fromkeys(usual, _Rounding(like.grid))
    else:
        plan = _gguf_plan(model, like, usual) if like.tensor_types else _plan(model, like, usual)
    if isinstance(like, Peer) and like.with_towers and like.format.quantized:
        outside = (name.removesuffix(".") for name in skipped)
        main, head = like.format.quantized[0], _name_of(model, model.get_output_embeddings())
        plan |= {name: _of_scheme(main, like) for name in outside if name not in {*sizes, head}}
    with ExitStack() as changes:
        for name, how in plan.items():
            module = model.get_submodule(name)
            # accelerate wraps the method of an offloaded layer in one that loads its weights.
            method = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            forward = partial(_forward, module, getattr(module, method), how)
            changes.enter_context(patch.object(module, method, forward))
            if how.inputs and structure.is_expert_bank(module) and hasattr(module, "config"):
                # Only this way of running the experts shows the inputs of each of their layers.
                changes.enter_context(
                    patch.object(module.config, "_experts_implementation_internal", "eager")
                )
        if isinstance(like, Peer) and like.format.kv_cache:
            changes.enter_context(_rounding_cache(like.format.kv_cache))
        yield


def _forward(
    module: Any, forward: Callable[..., Any], how: _Rounding, *args: Any, **kwargs: Any
) -> Any:
    is_table = isinstance(module, torch.nn.Embedding)
    if is_table and how.weights:  # Its groups lie along each row, so only those in use are rounded.
        return rounded(forward(*args, **kwargs), how.weights)
    with ExitStack() as changes:
        matrices = {
            key: structure.as_rows(module, rounded(structure.as_rows(module, value), how.weights))
            for key, value in module.named_parameters(recurse=False)
            if how.weights and structure.is_matrix(module, key)
        }
        changes.enter_context(patch.dict(module._parameters, matrices))
        if how.inputs and args:
            args = (_rounded_inputs(args[0], how.inputs), *args[1:])
        if how.inputs and structure.is_expert_bank(module):
            changes.enter_context(_rounding_linear_inputs(how.inputs))
        return forward(*args, **kwargs)


def _rounding_linear_inputs(grid: Grid) -> Any:
    linear = functional.linear
    return patch.object(
        functional, "linear", lambda inputs, *rest: linear(_rounded_inputs(inputs, grid), *rest)
    )


@contextmanager
def _rounding_cache(data_type: str) -> Iterator[None]:
    """Round the keys and the values on their way into attention."""
    attend, grid, calls = functional.scaled_dot_product_attention, grid_of(data_type), []
    assert grid

    def on_rounded(query: Any, key: Any, value: Any, *rest: Any, **more: Any) -> Any:
        calls.append(True)
        return attend(query, rounded(key, grid), rounded(value, grid), *rest, **more)

    with patch.object(functional, "scaled_dot_product_attention", on_rounded):
        yield
    if not calls:
        raise Unsupported("this model's attention does not let its KV cache be rounded")


def _of_scheme(scheme: Scheme, peer: Peer) -> _Rounding:
    inputs = grid_of(scheme.activations) if scheme.activations else None
    weights = weight_grid(scheme.weights, peer.group)
    return _Rounding(weights, weights if scheme.weights == "llm.int8" else inputs)


def _plan(model: Any, peer: Peer, usual: list[str]) -> dict[str, _Rounding]:
    """Each layer as the checkpoint stores it, or if its files do not tell, in the main scheme."""
    quantized = peer.format.quantized
    if not quantized:
        return {}
    sizes, main = structure.block_weights(model), quantized[0]
    stored = layers.quantized_bytes(Path(peer.checkpoint)) if peer.checkpoint else {}
    counts: Counter[layers.Place] = Counter()
    for name, count in sizes.items():
        counts[layers.place_of(name)] += count
    fair = Format(tuple(scheme for scheme in quantized if _is_excused(scheme, peer)))
    schemes = {
        name: layers.nearest_scheme(fair, 8 * stored[place] / counts[place])
        for name, place in zip(sizes, map(layers.place_of, sizes), strict=True)
        if place in stored
    }
    share = sum(sizes[name] for name in schemes) / counts.total()
    if abs(share - sum(scheme.share or 1.0 for scheme in quantized)) > _SHARE_ERROR:
        schemes = dict.fromkeys(usual, main)
    if peer.checkpoint and layers.has_quantized_head(Path(peer.checkpoint)):
        schemes[_name_of(model, model.get_output_embeddings())] = main
    return {name: _of_scheme(scheme, peer) for name, scheme in schemes.items()}


def _is_excused(scheme: Scheme, peer: Peer) -> bool:
    """Whether the peer may have this scheme of the build's, and not the main one in its place."""
    own, main = (bits_of(one.weights) or 0 for one in (scheme, peer.format.quantized[0]))
    return own >= min(main, 4) or (scheme.share or 1.0) >= _LEAST_COARSE_SHARE


def _gguf_plan(model: Any, peer: Peer, usual: list[str]) -> dict[str, _Rounding]:
    """Each layer in the type of its tensor. GGUF files quantize the embeddings and the head too."""
    types, schemes = peer.tensor_types, peer.format.schemes
    excused = {s.weights for s in schemes if s.is_dense or _is_excused(s, peer)}
    found = {}
    for name in usual:
        block, _ = layers.place_of(name)
        tensors = [name_in_gguf(peer.architecture, name), f"blk.{block}.ffn_up_exps"]
        own = next((types[f"{one}.weight"] for one in tensors if f"{one}.weight" in types), "")
        found[name] = own if own in excused else schemes[0].weights
    table = types.get("token_embd.weight", "")
    found[_name_of(model, model.get_input_embeddings())] = table
    found[_name_of(model, model.get_output_embeddings())] = types.get("output.weight", table)
    return {
        name: _Rounding(
            grid, Grid("symmetric", 8, _GGUF_BLOCKS[kind[-1].isdigit() or kind == "iq4_nl"])
        )
        for name, kind in found.items()
        if (grid := grid_of(kind))
    }


def _name_of(model: Any, module: Any) -> str:
    return str(next(name for name, other in model.named_modules() if other is module))
