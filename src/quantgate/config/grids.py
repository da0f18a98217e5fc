"""The number formats that plain rounding can imitate, and what is compared with it.

Engines' processes import this module, so it uses the standard library alone.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from quantgate.config.formats import Format, Scheme, bits_of

# The group size of the ladder, and of a peer whose build has none. A build's own is taken up to
# the second: a coarser one is a choice that its budget should not excuse.
GROUP, LARGEST_GROUP = 64, 128
Levels = Literal["symmetric", "affine", "nf4", "fp4", "fp8", "llm.int8", "sparse24"]


@dataclass(frozen=True)
class Grid:
    """The values that numbers are rounded to, with one scale for each group of them."""

    levels: Levels
    bits: int
    # 0 stands for a whole row of a matrix, or for a whole token of activations.
    group: int = 0
    # How the scale itself is stored, if that matters.
    scale: Literal["exact", "fp8", "power of 2"] = "exact"


_GRIDS = {
    "nf4": Grid("nf4", 4, 64),
    "fp4": Grid("fp4", 4, 64),
    "nvfp4": Grid("fp4", 4, 16, "fp8"),
    "mxfp4": Grid("fp4", 4, 32, "power of 2"),
    "mxfp8": Grid("fp8", 8, 32, "power of 2"),
    "fp8": Grid("fp8", 8),
    "fp8_block": Grid("fp8", 8),
    "llm.int8": Grid("llm.int8", 8),
    "sparse24": Grid("sparse24", 16, 4),
    # llama.cpp's. Its K and I types search for their scales, and so do better than these.
    "q8_0": Grid("symmetric", 8, 32),
    "q6_k": Grid("symmetric", 6, 16),
    "q5_0": Grid("symmetric", 5, 32),
    "q5_1": Grid("affine", 5, 32),
    "q5_k": Grid("affine", 5, 32),
    "q4_0": Grid("symmetric", 4, 32),
    "q4_1": Grid("affine", 4, 32),
    "q4_k": Grid("affine", 4, 32),
    "iq4_nl": Grid("nf4", 4, 32),
    "iq4_xs": Grid("nf4", 4, 32),
    "q3_k": Grid("symmetric", 3, 16),
    "iq3_s": Grid("symmetric", 3, 32),
    "iq3_xxs": Grid("symmetric", 3, 32),
    "q2_k": Grid("affine", 2, 16),
}


def grid_of(data_type: str, group: int = 0) -> Grid | None:
    """The grid of a data type such as "int4" or "nvfp4". None if plain rounding has no like."""
    if re.fullmatch(r"int[2-8]", data_type):
        return Grid("symmetric", bits_of(data_type) or 0, group)
    return _GRIDS.get(data_type)


def weight_grid(data_type: str, own_group: int | None) -> Grid | None:
    """The grid for weights. Only at 8 bits is one scale for a whole row sound."""
    usual = 0 if bits_of(data_type) == 8 else GROUP
    return grid_of(data_type, min(own_group, LARGEST_GROUP) if own_group else usual)


def claimed_format(label: str, bits: int) -> Format | None:
    """What a label stands for, where the weights cannot be seen. `bits` are GPTQ's or AWQ's.

    None for an unquantized label, and for one that plain rounding cannot imitate.
    """
    label = f"w{bits}a16" if label in ("gptq", "awq") else label
    if found := re.fullmatch(r"w(\d)a(\d+|fp\d)", label):
        inputs = {"16": None}.get(found[2], f"int{found[2]}" if found[2].isdigit() else found[2])
        scheme = Scheme(f"int{found[1]}", inputs)
    elif re.match(r"i?q\d", label):  # A GGUF mix, such as q4_k_m, is mostly of the type q4_k.
        scheme = Scheme(re.sub(r"(?<=_k)_\w$", "", label), "q8_0")
    elif label == "int8":
        scheme = Scheme("llm.int8", "int8")
    else:
        weights = label.removesuffix("a16")
        rounds_inputs = weights == label and re.fullmatch(r"(nv|mx)fp\d|fp8\w*", label)
        scheme = Scheme(weights, weights if rounds_inputs else None)
    claimed = Format((scheme,))
    return None if scheme.is_dense or Peer(claimed).unknown_types else claimed


@dataclass(frozen=True)
class Rung:
    """Every linear layer of the decoder, rounded to this many bits."""

    bits: int

    @property
    def grid(self) -> Grid:
        return Grid("affine", self.bits, GROUP)


@dataclass(frozen=True)
class Peer:
    """The model, rounded plainly to a build's own number formats."""

    format: Format
    # The build's group size, if its config states one.
    group: int | None = None
    # A folder that shows which layers have which scheme. Without it, all have the main one.
    checkpoint: str | None = None
    # For a GGUF file: its architecture, and the type of each matrix by its name there.
    architecture: str = ""
    tensor_types: Mapping[str, str] = field(default_factory=dict)
    # Whether the layers before the decoder, as in a vision tower, are rounded too.
    with_towers: bool = False

    @property
    def unknown_types(self) -> list[str]:
        """The data types of the build that plain rounding cannot imitate."""
        schemes = self.format.quantized
        used = [
            *(s.weights for s in schemes),
            *(s.activations for s in schemes),
            self.format.kv_cache,
        ]
        return sorted({name for name in used if name and not grid_of(name)})


@dataclass(frozen=True)
class WeightError:
    """How far one quantized matrix is from the model's, relative to the size of its rows."""

    name: str
    as_stored: float
    # Allowing for any smoothing, and for any change in the order of the rows.
    rescaled: float
    reordered: float
    # The error of plain rounding to the same number format.
    plain: float
