"""What passes between quantgate and the process that holds the model. Standard library only."""

import re
from dataclasses import dataclass
from typing import NamedTuple

_IN_BLOCK = re.compile(r"(.*?)\.(\d+)\.(.+)")


class ScoredText(NamedTuple):
    tokens: tuple[int, ...]
    # The index of the first token whose prediction counts: that of the answer.
    start: int


@dataclass(frozen=True)
class Weight:
    """A linear layer's matrix, or one kind of matrix of all the experts in a fused bank."""

    name: str
    rows: int
    width: int
    # Weights of one group are fused by engines, and must share a scheme.
    group: str
    # The module that holds it, and the bank of experts that it is a part of.
    module: str
    bank: str = ""
    # Whether a recipe may quantize it. Routers and what `ignore` names are left alone.
    is_quantizable: bool = True

    @property
    def count(self) -> int:
        return self.rows * self.width


def place_of(name: str) -> tuple[str, int, str]:
    """Split a module's name into its list of blocks, its block's number, and the rest."""
    found = _IN_BLOCK.fullmatch(name)
    return (found[1], int(found[2]), found[3]) if found else ("", 0, name)


@dataclass(frozen=True)
class Layout:
    weights: list[Weight]
    # Over the decoder's blocks: the weights of all their matrices, and the biases beside those.
    count: int
    biases: int
    # The linear layers that a recipe must not quantize, towers and the head among them.
    left_alone: list[str]


@dataclass(frozen=True)
class Rounding:
    """Round-to-nearest integers in groups, as compressed-tensors stores them."""

    bits: int
    group_size: int
    symmetric: bool = True

    @property
    def label(self) -> str:
        return f"int{self.bits}-g{self.group_size}"

    def bytes_of(self, weight: Weight) -> int:
        """A weight's stored size, with its 16-bit scales, any zero points, and its shape."""
        per_group = 16 + (0 if self.symmetric else self.bits)
        return (weight.count * self.bits + weight.count // self.group_size * per_group) // 8 + 16


@dataclass(frozen=True)
class GgufFile:
    path: str


@dataclass(frozen=True)
class Dequantized:
    """A folder that `sources.write_dequantized` filled."""

    path: str


# Where the quantized values of the weights come from.
Source = Rounding | GgufFile | Dequantized


class Form(NamedTuple):
    """How one weight is stored."""

    label: str
    size: int = 0
    # In a GGUF file, the names of its tensors.
    tensors: tuple[str, ...] = ()


class Effect(NamedTuple):
    """The estimated KL that storing one weight in one form adds."""

    weight: str
    form: Form
    # In nats, summed over the scored tokens of a batch, or their mean over all batches.
    kl: float
