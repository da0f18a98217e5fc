"""The table of quantizations. A new one is a new row."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeVar

from quantgate.errors import InputError, nearest

T = TypeVar("T")


@dataclass(frozen=True)
class Quantization:
    name: str
    # The default budget for KL: a backstop, set to let a sound build of a 135M model through.
    max_kl: float
    # What an engine must find in the loaded weights, as a pattern. The name, if empty.
    stored_as: str = ""
    # The torch dtype, for the formats that are no more than a dtype.
    dtype: str | None = None
    # llama.cpp's name for it.
    gguf: str | None = None
    # What builds its checkpoint for the engines that run on torch. Unset, they need none.
    builder: Literal["compressor", "sparse", "gguf"] | None = None
    calibrated: bool = False
    # Whether activations are left alone. llama.cpp rounds them to 8 bits for its own types.
    weight_only: bool = True

    def matches(self, found: str) -> bool:
        return re.fullmatch(self.stored_as or self.name, found) is not None


_WEIGHT_ONLY = r"w\da16"
_GGUF_BUDGETS = {
    0.02: "q8_0",
    0.15: "q6_k q5_k_m q5_k_s q5_1 q5_0",
    0.5: "q4_k_m q4_k_s q4_1 q4_0 iq4_nl iq4_xs",
    1.0: "q3_k_l q3_k_m q3_k_s iq3_m iq3_s iq3_xs iq3_xxs q2_k q2_k_s",
    2.0: "iq2_m iq2_s iq2_xs iq2_xxs iq1_m iq1_s",
}
_ROWS = (
    Quantization("bf16", 0.005, dtype="bfloat16", gguf="BF16"),
    Quantization("fp16", 0.005, dtype="float16", gguf="F16"),
    Quantization("fp32", 0.005, dtype="float32", gguf="F32"),
    Quantization("nf4", 0.5),
    Quantization("int8", 0.15, weight_only=False),
    Quantization("w8a8", 0.15, builder="compressor", weight_only=False),
    Quantization("fp8", 0.15, builder="compressor", weight_only=False),
    Quantization("w4a16", 0.6, builder="compressor"),
    Quantization("gptq", 0.6, _WEIGHT_ONLY, builder="compressor", calibrated=True),
    Quantization("awq", 0.6, _WEIGHT_ONLY, builder="compressor", calibrated=True),
    Quantization("sparse24", 1.0, builder="sparse"),
    *(
        Quantization(name, max_kl, gguf=name.upper(), builder="gguf", weight_only=False)
        for max_kl, names in _GGUF_BUDGETS.items()
        for name in names.split()
    ),
)
QUANTIZATIONS = {row.name: row for row in _ROWS}
_ALIASES = {
    "bnb_nf4": "nf4",
    "bfloat16": "bf16",
    "float16": "fp16",
    "f16": "fp16",
    "float32": "fp32",
    "f32": "fp32",
    "q3_k": "q3_k_m",
    "q4_k": "q4_k_m",
    "q5_k": "q5_k_m",
}


def quantization_named(name: str) -> Quantization:
    lowered = name.strip().lower()
    row = QUANTIZATIONS.get(_ALIASES.get(lowered, lowered))
    if row is None:
        raise InputError(f"unknown quantization {name!r}. {nearest(name, QUANTIZATIONS)}")
    return row


def by_quantization(pairs: Iterable[tuple[str, T]], what: str) -> dict[str, T]:
    """Keys values by canonical name. One spelling of a name may not silently replace another."""
    values: dict[str, T] = {}
    spellings: dict[str, str] = {}
    for spelling, value in pairs:
        name = quantization_named(spelling).name
        if spellings.setdefault(name, spelling) != spelling and values[name] != value:
            raise InputError(
                f"{what} is given twice for {name}, as {spellings[name]!r} and as {spelling!r}: "
                "keep one"
            )
        values[name] = value
    return values
