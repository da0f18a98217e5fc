"""The table of quantizations. A new one is a new row."""

import re
from dataclasses import dataclass

from quantgate.errors import InputError, nearest


@dataclass(frozen=True)
class Quantization:
    name: str
    # The default budget for KL: a backstop, set to let a sound build of a 135M model through.
    max_kl: float
    # What an engine must find in the loaded weights, as a pattern. The name, if empty.
    stored_as: str = ""
    # The torch dtype, for the formats that are no more than a dtype.
    dtype: str | None = None

    def matches(self, found: str) -> bool:
        return re.fullmatch(self.stored_as or self.name, found) is not None


_WEIGHT_ONLY = r"w\da16"
_ROWS = (
    Quantization("bf16", 0.005, dtype="bfloat16"),
    Quantization("fp16", 0.005, dtype="float16"),
    Quantization("fp32", 0.005, dtype="float32"),
    Quantization("nf4", 0.5),
    Quantization("int8", 0.15),
    Quantization("w8a8", 0.15),
    Quantization("fp8", 0.15),
    Quantization("gptq", 0.6, _WEIGHT_ONLY),
    Quantization("awq", 0.6, _WEIGHT_ONLY),
)
QUANTIZATIONS = {row.name: row for row in _ROWS}
_ALIASES = {"bnb_nf4": "nf4", "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def quantization_named(name: str) -> Quantization:
    lowered = name.strip().lower()
    row = QUANTIZATIONS.get(_ALIASES.get(lowered, lowered))
    if row is None:
        raise InputError(f"unknown quantization {name!r}. {nearest(name, QUANTIZATIONS)}")
    return row
