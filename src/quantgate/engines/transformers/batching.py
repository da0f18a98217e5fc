"""Makes untimed work cheaper: larger batches of like length, and no token computed twice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from quantgate.engines.protocol import Tokens, fill_batches

# A batch may outgrow its size while its padded length is at most this many times its real one.
_MOST_PADDING = 1.5
# Sharing rows copies them twice in each layer, which pays only if it saves this share of them.
_LEAST_SAVING = 0.1


@dataclass(frozen=True)
class Batching:
    """Up to `size` rows in a batch, and more while they fit into `tokens` with little padding."""

    size: int
    tokens: int = 0

    def takes(self, lengths: Sequence[int]) -> bool:
        padded = len(lengths) * max(lengths)
        return len(lengths) <= self.size or padded <= min(self.tokens, _MOST_PADDING * sum(lengths))

    def split(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """The indices of each batch, from the shortest rows to the longest."""
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        return fill_batches(order, lambda batch: self.takes([lengths[index] for index in batch]))


@contextmanager
def sharing_prefixes(model: Any, texts: Sequence[Tokens], pad_left: bool) -> Iterator[None]:
    """While this padded batch runs, compute each distinct prefix once in each linear layer.

    In a causal model, two tokens that end the same prefix have the same hidden state. So padding, a
    common system prompt, and a prompt with two answers cost a linear layer nothing more. Attention
    and all other layers still see the whole batch.
    """
    shape = len(texts), max(map(len, texts))
    distinct, copies = _distinct_rows(texts, pad_left)
    gathered: set[Any] = set()

    def gather(layer: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if len(inputs) != 1 or inputs[0].shape[:-1] != shape:
            return None
        gathered.add(layer)
        return (inputs[0].flatten(0, 1).index_select(0, distinct.to(inputs[0].device))[None],)

    def spread(layer: Any, inputs: object, output: Any) -> Any:
        if layer not in gathered:
            return None
        gathered.remove(layer)
        return output[0].index_select(0, copies.to(output.device)).unflatten(0, shape)

    with ExitStack() as hooks:
        if len(distinct) <= (1 - _LEAST_SAVING) * len(copies):
            for layer in _projections(model):
                hooks.enter_context(layer.register_forward_pre_hook(gather))
                hooks.enter_context(layer.register_forward_hook(spread, prepend=True))
        yield


@contextmanager
def grouping_queries() -> Iterator[None]:
    """Speed up decoding: query heads that share a key head go to SDPA as rows of one head.

    The kernel and its sums are the same, but on a CPU it has a large cost for each head.
    """
    original = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *rest: Any, **more: Any
    ) -> Any:
        rows, heads, length, _ = query.shape
        is_by_head = (attention_mask is not None and attention_mask.shape[1] > 1) or any(
            torch.is_tensor(given) and given.is_floating_point() for given in more.values()
        )
        if length > 1 or is_by_head or rest:
            return original(module, query, key, value, attention_mask, *rest, **more)
        grouped = query.unflatten(1, (key.shape[1], -1))[:, :, :, 0]
        more["is_causal"] = False
        output, _ = original(None, grouped, key, value, attention_mask, **more)
        return output.transpose(1, 2).reshape(rows, 1, heads, -1), None

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


@contextmanager
def reporting_layers(model: Any, report: Callable[[float], None]) -> Iterator[None]:
    """Calls `report` with the share of a forward pass that is done, after each decoder layer."""
    layers = _layers(model)
    with ExitStack() as hooks:
        for number, layer in enumerate(layers, 1):
            share = number / len(layers)
            hooks.enter_context(layer.register_forward_hook(lambda *_, done=share: report(done)))
        yield


def _distinct_rows(texts: Sequence[Tokens], pad_left: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the flattened batch: the first row with each prefix, and for every row, which is its own.

    All padding counts as one prefix.
    """
    width = max(map(len, texts))
    # By the prefix before a token, and that token.
    known: dict[tuple[int, int] | None, int] = {}
    distinct: list[int] = []
    copies: list[int] = []
    for text in texts:
        padding, prefix = [None] * (width - len(text)), -1
        for token in [*padding, *text] if pad_left else [*text, *padding]:
            found = known.setdefault(None if token is None else (prefix, token), len(known))
            if found == len(distinct):
                distinct.append(len(copies))
            copies.append(found)
            prefix = prefix if token is None else found
    return torch.tensor(distinct), torch.tensor(copies)


def _layers(model: Any) -> list[Any]:
    return [m for m in model.get_decoder().modules() if isinstance(m, GradientCheckpointingLayer)]


def _projections(model: Any) -> Iterator[Any]:
    """The plain linear layers. A model's own subclass may be a router, which returns more."""
    for module in dict.fromkeys(inner for layer in _layers(model) for inner in layer.modules()):
        is_own = type(module).__module__.startswith(("transformers.models", "transformers_mod"))
        if isinstance(module, torch.nn.Linear) and not is_own:
            yield module
