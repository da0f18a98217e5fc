"""What a model's weights are, as detected in its files or in its loaded layers.

A variant's `quantization` is only a label. Engines' processes import this module, so it uses the
standard library alone.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

DENSE_TYPES = ("bf16", "fp16", "fp32")
UNKNOWN = "unknown"


def bits_of(data_type: str) -> int | None:
    """The width of a data type such as "int4", "fp8_block" or "q4_k", without its scales."""
    if data_type == "sparse24":
        return 16
    found = re.search(r"\d+", data_type)
    return int(found[0]) if found else None


@dataclass(frozen=True)
class Scheme:
    """How some of the weights, and the inputs of their layers, are quantized."""

    # A data type: "bf16", "int4", "nf4", "fp8", "fp8_block", "nvfp4", "mxfp4", ... or "unknown".
    weights: str
    # None if they are left alone.
    activations: str | None = None
    # Of the weights in the decoder's blocks. None where only the config has been read.
    share: float | None = None
    # The kernel that the engine chose, if it says.
    kernel: str | None = None
    # The label of the checkpoint's own scheme, if the kernel runs other activations than that.
    stored_as: str | None = None

    @property
    def is_dense(self) -> bool:
        return self.weights in DENSE_TYPES

    @property
    def label(self) -> str:
        return self.stored_as or self.run_as

    @property
    def run_as(self) -> str:
        """The usual name of these weights with these activations, such as "w4a16"."""
        weights, inputs = self.weights, self.activations
        if weights == "llm.int8":
            return "int8"
        if re.fullmatch(r"int\d+", weights):
            return f"w{bits_of(weights)}a{(inputs or '16').removeprefix('int')}"
        if not re.fullmatch(r"(nv|mx)?fp[468](_block)?", weights) or weights == "fp4":
            return weights
        if inputs is None:
            return f"{weights.removesuffix('_block')}a16"
        return weights if bits_of(inputs) == bits_of(weights) else f"{weights}a{bits_of(inputs)}"


@dataclass(frozen=True)
class Format:
    """The schemes of a whole model, the largest first."""

    schemes: tuple[Scheme, ...] = ()
    # The checkpoint's `quant_method`, such as "compressed-tensors".
    method: str | None = None
    # The data type of the KV cache, if it is quantized.
    kv_cache: str | None = None
    # The same, if the checkpoint asks for it and the engine does not apply it.
    unused_kv_cache: str | None = None

    @classmethod
    def of(cls, sizes: Iterable[tuple[Scheme, int]], kv_cache: str | None = None) -> "Format":
        """Sum up a model's format from the scheme and the number of weights of each layer."""
        totals: Counter[Scheme] = Counter()
        for scheme, weights in sizes:
            totals[scheme] += weights
        shares = (replace(s, share=round(n / totals.total(), 4)) for s, n in totals.most_common())
        return cls(tuple(shares), kv_cache=kv_cache)

    @property
    def quantized(self) -> list[Scheme]:
        return [scheme for scheme in self.schemes if not scheme.is_dense]

    @property
    def main_label(self) -> str:
        """The label of the largest quantized scheme, since checkpoints leave some layers dense."""
        return next((scheme.label for scheme in (*self.quantized, *self.schemes)), UNKNOWN)

    @property
    def label(self) -> str:
        """A quantization label for the whole model, such as "w4a16", "gptq" or "mixed"."""
        if len({scheme.label for scheme in self.quantized}) > 1:
            return "mixed"
        if self.kv_cache and not self.quantized:
            return f"kv{bits_of(self.kv_cache) or ''}"
        if self.method in ("gptq", "awq") and re.fullmatch(r"w\da16", self.main_label):
            return self.method
        return self.main_label

    @property
    def is_weight_only(self) -> bool:
        return not self.kv_cache and not any(scheme.activations for scheme in self.schemes)

    def with_declared(self, declared: "Format") -> "Format":
        """A loaded format, marked where it departs from what the checkpoint's files declare."""

        def marked(scheme: Scheme) -> Scheme:
            alike = [other for other in declared.quantized if other.weights == scheme.weights]
            if not alike or any(other.run_as == scheme.run_as for other in alike):
                return scheme
            return replace(scheme, stored_as=alike[0].label)

        return replace(
            self,
            schemes=tuple(map(marked, self.schemes)),
            method=declared.method or self.method,
            unused_kv_cache=None if self.kv_cache else declared.kv_cache,
        )
