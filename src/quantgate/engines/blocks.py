"""Hooks on a torch model's attention and MLP blocks, which record the layer trace.

Blocks are found by structure, so the same code serves transformers and vLLM's workers. It runs in
the engine's process.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

from quantgate.engines.protocol import TRACE_DIRECTIONS, RawTrace
from quantgate.errors import Unsupported

# The most that dither changes a value by: about one step of bf16.
_DITHER = 2**-8


class Blocks:
    """A decoder's attention and MLP blocks: the parts of each layer that are not norms."""

    def __init__(self, model: Any, decoder: Any) -> None:
        self._model, self.decoder = model, decoder
        self._prefix = next((name for name, part in model.named_modules() if part is decoder), "")

    @property
    def by_name(self) -> dict[str, Any]:
        layers = _layers(self.decoder, self._prefix)
        return dict(block for name, layer in layers for block in _parts(layer, name))

    @property
    def towers(self) -> dict[str, Any]:
        """The blocks that come before the decoder: those of a vision tower, and its projector."""
        is_whole = self.decoder is self._model
        return {} if is_whole else dict(_blocks_outside(self._model, "", self.decoder))

    def take_tower_rows(self, found: dict[str, list[torch.Tensor]], count: int) -> RawTrace:
        """Remove the towers' outputs from a recording. Returns `count` rows of each, spread out."""
        towers = self.towers
        outputs = {name: torch.cat(found.pop(name)) for name in [*found] if name in towers}
        return {
            name: rows[[(2 * at + 1) * len(rows) // (2 * count) for at in range(count)]].tolist()
            for name, rows in outputs.items()
        }

    @contextmanager
    def recording(
        self, width: int, dither: int, with_towers: bool = False
    ) -> Iterator[dict[str, list[torch.Tensor]]]:
        """Collects each block's output at every token, projected on a few fixed directions.

        The blocks come in their order of execution. Only outputs of the hidden size, `width`,
        count, since the others are divided among tensor-parallel workers.

        A `dither` other than 0 seeds a random re-rounding of every operation's result. That is
        the noise which any other kernel would make, at no further load.
        """
        found: dict[str, list[torch.Tensor]] = defaultdict(list)
        towers = self.towers if with_towers else {}

        def record(name: str, module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            # Some of vLLM's mixers write into an argument.
            buffer = kwargs.get("output", args[-1] if len(args) > 1 else None)
            tensor = _first(buffer if output is None else output)
            if tensor is not None and (tensor.shape[-1] == width or name in towers):
                rows = tensor.reshape(-1, tensor.shape[-1]).float()
                found[name].append(rows @ _directions(rows.shape[-1]).to(rows.device))

        with ExitStack() as hooks:
            if dither:
                rounding = partial(_rounded_again, seed=dither, generators={})
                layers = (layer for _, layer in _layers(self.decoder, ""))
                for module in _operations([*towers.values(), *layers]):
                    hooks.enter_context(module.register_forward_hook(_changing(rounding)))
            for name, module in (towers | self.by_name).items():
                hook = module.register_forward_hook(partial(record, name), with_kwargs=True)
                hooks.enter_context(hook)
            yield found

    def scale(self, name: str, factor: float) -> None:
        """Multiply one block's output by `factor`: a self-test fault that changes no file."""
        if name not in self.by_name:
            raise Unsupported(f"the engine has no block {name}")
        self.by_name[name].register_forward_hook(_changing(lambda tensor: tensor * factor))


def _layers(decoder: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """The items of the decoder's outermost lists."""
    for name, child in decoder.named_children():
        path = f"{prefix}.{name}".removeprefix(".")
        if isinstance(child, torch.nn.ModuleList):
            yield from ((f"{path}.{index}", layer) for index, layer in child.named_children())
        else:
            yield from _layers(child, path)


def _parts(layer: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The parts of a layer that are not norms."""
    for part, module in layer.named_children():
        if [*module.children()] or any(p.ndim > 1 for p in module.parameters()):
            yield f"{name}.{part}", module


def _blocks_outside(module: Any, name: str, decoder: Any) -> Iterator[tuple[str, Any]]:
    inside = [*module.modules()]
    if module is decoder or name.endswith("lm_head"):
        return
    if isinstance(module, torch.nn.ModuleList):
        for index, layer in module.named_children():
            yield from _parts(layer, f"{name}.{index}")
    elif any(one is decoder or isinstance(one, torch.nn.ModuleList) for one in inside):
        for part, child in module.named_children():
            yield from _blocks_outside(child, f"{name}.{part}".removeprefix("."), decoder)
    elif any(parameter.ndim > 1 for parameter in module.parameters()):
        yield name, module


def _operations(layers: list[Any]) -> list[Any]:
    """Linear layers, norms and activations. vLLM shares some of them among its layers."""
    inside = (module for layer in layers for module in layer.modules())
    return [
        module
        for module in dict.fromkeys(inside)
        if not [*module.children()] or hasattr(module, "weight")
    ]


def _first(output: Any) -> torch.Tensor | None:
    first = output[0] if isinstance(output, tuple) and output else output
    is_float = isinstance(first, torch.Tensor) and first.is_floating_point() and first.ndim > 0
    return first if is_float else None


def _changing(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., Any]:
    """A forward hook that changes a module's result, or the first of its results."""

    def hook(module: Any, args: Any, output: Any) -> Any:
        tensor = _first(output)
        if tensor is None:
            return None
        return (change(tensor), *output[1:]) if isinstance(output, tuple) else change(tensor)

    return hook


def _rounded_again(
    tensor: torch.Tensor, seed: int, generators: dict[torch.device, torch.Generator]
) -> torch.Tensor:
    if tensor.device not in generators:
        generators[tensor.device] = torch.Generator(tensor.device).manual_seed(seed)
    factors = torch.empty_like(tensor, dtype=torch.float32)
    factors.uniform_(1 - _DITHER, 1 + _DITHER, generator=generators[tensor.device])
    return factors.mul_(tensor.float()).to(tensor.dtype)


@cache
def _directions(width: int) -> torch.Tensor:
    """Random signs. They come from a hash, so that no release of torch can change them."""
    stream = hashlib.shake_128(b"quantgate trace").digest(width * TRACE_DIRECTIONS)
    signs = [1.0 if byte & 1 else -1.0 for byte in stream]
    return torch.tensor(signs, dtype=torch.float32, device="cpu").reshape(width, TRACE_DIRECTIONS)
