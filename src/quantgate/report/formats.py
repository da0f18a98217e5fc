"""Says what a variant's weights were found to be, and where that is not what its label implies."""

from collections.abc import Iterator

from quantgate.config.formats import Format
from quantgate.core.results import Check

# With less of its weights quantized than this, a build saves much less than its label suggests.
_MOSTLY = 0.8


def format_notes(check: Check) -> Iterator[str]:
    ran, name = check.ran, check.variant
    if ran is None:
        return
    if ran.quantization is None and ran.format:
        method = f" ({ran.format.method})" if ran.format.method else ""
        yield (
            f"{name} is in a format that quantgate does not know{method}. It is judged on its "
            "outputs, and its label is unverified."
        )
    elif ran.quantization is None:
        yield f"{name}: the weights cannot be seen, so its label is unverified."
    if ran.kernels == "expanded":
        yield (
            f"{name} ran on weights expanded to dense {ran.dtype}: its drift is the "
            "quantization's, but its speed and memory are not."
        )
    if ran.format:
        yield from _scheme_notes(name, ran.format, ran.bits_per_weight)


def _scheme_notes(name: str, found: Format, bits: float | None) -> Iterator[str]:
    for scheme in found.schemes:
        if scheme.stored_as:
            by = f", by {scheme.kernel}" if scheme.kernel else ""
            yield (
                f"{name}: {scheme.share:.0%} of its weights are {scheme.stored_as}, but ran as "
                f"{scheme.run_as}{by}. With {scheme.stored_as} kernels, its speed and its drift "
                "will differ."
            )
    if found.unused_kv_cache:
        yield (
            f"{name} has scales for a KV cache in {found.unused_kv_cache}, but this engine kept "
            "the cache unquantized, so what that costs is unchecked."
        )
    share = sum(scheme.share or 1.0 for scheme in found.quantized)
    if 0 < share < _MOSTLY:
        yield (
            f"{name}: only {share:.0%} of the weights in its blocks are quantized, so it takes "
            f"{bits:g} bits a weight."
        )
