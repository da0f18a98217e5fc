"""The quantizations that quantgate can make, and default budgets. A new one is a new row.

# Quantizations

A build's default KL budget comes from [plain rounding](gates.md#soundness). A build that cannot be
compared with that gets the fixed budget below, which lets a sound build of a 135M model through.
Larger models drift far less, so set your own. A checkpoint gets the budget of the coarsest scheme
in it, and an unknown format that of 4 bits. A quantized KV cache makes it at least 0.15.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from quantgate.config.formats import DENSE_TYPES, Format, bits_of
from quantgate.errors import InputError, nearest

T = TypeVar("T")


@dataclass(frozen=True)
class Quantization:
    name: str
    # The default budget for KL: a backstop, set to let a sound build of a 135M model through.
    max_kl: float
    # What an engine must find in the loaded weights, as a pattern. The name, if empty.
    accepts: str = ""
    # The torch dtype, for the formats that are no more than a dtype.
    dtype: str | None = None
    # llama.cpp's name for it.
    gguf: str | None = None
    # What builds its checkpoint for the engines that run on torch. Unset, they need none.
    builder: Literal["compressor", "sparse", "gguf"] | None = None
    # llm-compressor's name for its scheme. Unset, that is integers of the recipe's group size.
    preset: str | None = None
    calibrated: bool = False
    # Whether activations are left alone. llama.cpp rounds them to 8 bits for its own types.
    weight_only: bool = True

    @property
    def takes_bits(self) -> bool:
        """Whether `recipe.bits` sets the bit width, as for GPTQ and AWQ."""
        return self.accepts == _WEIGHT_ONLY

    @property
    def is_tunable(self) -> bool:
        """Whether `quantgate tune` can choose a precision for each of its modules."""
        return self.builder == "gguf" or (self.builder == "compressor" and not self.preset)

    def matches(self, found: str) -> bool:
        return re.fullmatch(self.accepts or self.name, found) is not None


def _preset(name: str, max_kl: float, preset: str, accepts: str = "") -> Quantization:
    only = preset.endswith("A16")
    return Quantization(
        name, max_kl, accepts, builder="compressor", preset=preset, weight_only=only
    )


_WEIGHT_ONLY = r"w\da16"
# The default budgets for KL by the bits of the weights, where they are 16 for the activations.
_KL_BY_BITS = {16: 0.005, 8: 0.05, 5: 0.15, 4: 0.6, 3: 1.0, 0: 2.0}
# The least that they are where the activations or the KV cache are quantized too, by their bits.
_KL_BY_ACTIVATION_BITS = {16: 0.0, 8: 0.15, 0: 1.5}
# The labels that name a scheme, and that the loaded weights must therefore have.
_SCHEME_LABEL = re.compile(r"w\da(\d+|fp\d)|(nv|mx)?fp[468](a\d+)?")
_LABEL = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_GGUF_BUDGETS = {
    0.02: "q8_0",
    0.15: "q6_k q5_k_m q5_k_s q5_1 q5_0",
    0.5: "q4_k_m q4_k_s q4_1 q4_0 iq4_nl iq4_xs",
    1.0: "q3_k_l q3_k_m q3_k_s iq3_m iq3_s iq3_xs iq3_xxs q2_k q2_k_s",
    2.0: "iq2_m iq2_s iq2_xs iq2_xxs iq1_m iq1_s",
}
_ROWS = (
    Quantization("bf16", _KL_BY_BITS[16], dtype="bfloat16", gguf="BF16"),
    Quantization("fp16", _KL_BY_BITS[16], dtype="float16", gguf="F16"),
    Quantization("fp32", _KL_BY_BITS[16], dtype="float32", gguf="F32"),
    Quantization("nf4", 0.5),
    Quantization("int8", 0.15, weight_only=False),
    _preset("w8a8", 0.15, "W8A8"),
    Quantization("w8a16", 0.05, builder="compressor"),
    _preset("fp8", 0.15, "FP8_DYNAMIC", "fp8(_block|a16)?"),
    _preset("fp8_block", 0.15, "FP8_BLOCK"),
    replace(_preset("nvfp4", 1.5, "NVFP4", "nvfp4(a16)?"), calibrated=True),
    _preset("nvfp4a16", 0.6, "NVFP4A16"),
    _preset("mxfp4", 1.5, "MXFP4", "mxfp4(a16)?"),
    _preset("mxfp4a16", 0.6, "MXFP4A16"),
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
ALIASES = {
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
    """Look up a quantization that quantgate can make. An unknown name raises `InputError`."""
    row = QUANTIZATIONS.get(canonical(name))
    if row is None:
        raise InputError(f"unknown quantization {name!r}. {nearest(name, QUANTIZATIONS)}")
    return row


def canonical(label: str) -> str:
    lowered = label.strip().lower()
    return ALIASES.get(lowered, lowered)


def is_label(text: str) -> bool:
    return _LABEL.fullmatch(text.strip()) is not None


def names_a_format(label: str) -> bool:
    """Whether format detection could give this label, so that it is no misspelling."""
    return bool(_SCHEME_LABEL.fullmatch(label) or re.fullmatch(r"mixed|unknown|kv\d", label))


def labelled(label: str) -> Quantization:
    """The quantization of a canonical label. One that is not in the table gets defaults."""
    if label in QUANTIZATIONS:
        return QUANTIZATIONS[label]
    if not _SCHEME_LABEL.fullmatch(label):
        # `mixed` must be quantized somehow. Any other word claims nothing.
        accepts = rf"(?!({'|'.join(DENSE_TYPES)})$).*" if label == "mixed" else ".*"
        return Quantization(label, _kl_by_bits(None), accepts)
    weights, *inputs = map(int, re.findall(r"\d+", label))
    return Quantization(label, _kl_by_bits(weights, inputs[0] if inputs else weights))


def default_kl(found: Format) -> float:
    """The default KL budget for a loaded format: the budget of its coarsest scheme."""
    budgets = [_kl_by_bits(16, bits_of(found.kv_cache or "16"))]
    for scheme in found.schemes:
        if scheme.label in QUANTIZATIONS or names_a_format(scheme.label):
            budgets.append(labelled(scheme.label).max_kl)
        else:
            activations = bits_of(scheme.activations or "16")
            budgets.append(_kl_by_bits(bits_of(scheme.weights), activations))
    return max(budgets)


def _kl_by_bits(weights: int | None, activations: int | None = 16) -> float:
    """The default KL budget. Unknown weights count as 4 bits, and unknown activations as 8."""
    return max(
        next(kl for least, kl in _KL_BY_BITS.items() if (weights or 4) >= least),
        next(kl for least, kl in _KL_BY_ACTIVATION_BITS.items() if (activations or 8) >= least),
    )


def by_quantization(pairs: Iterable[tuple[str, T]], what: str) -> dict[str, T]:
    """Keys values by canonical name. One spelling of a name may not silently replace another."""
    values: dict[str, T] = {}
    spellings: dict[str, str] = {}
    for spelling, value in pairs:
        name = canonical(spelling)
        if spellings.setdefault(name, spelling) != spelling and values[name] != value:
            raise InputError(
                f"{what} is given twice for {name}, as {spellings[name]!r} and as {spelling!r}: "
                "keep one"
            )
        values[name] = value
    return values
