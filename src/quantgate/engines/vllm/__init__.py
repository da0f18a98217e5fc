"""vLLM's offline engine. Its adapter checks the arguments against the installed vLLM's own."""

from collections.abc import Sequence

from quantgate.config.variant import Variant
from quantgate.engines.registry import EngineSpec, toggle
from quantgate.errors import InputError


def _refuse_prefix_caching(variants: Sequence[Variant]) -> None:
    for variant in variants:
        if variant.args.get("enable_prefix_caching"):
            raise InputError(
                f"{variant.id}: enable_prefix_caching would inflate throughput: leave it out. "
                "The drift preset under-load switches it on for itself."
            )


SPEC = EngineSpec(
    adapter="quantgate.engines.vllm.adapter:VllmAdapter",
    extra="vllm",
    check=_refuse_prefix_caching,
    harmless_changes={
        "batch": toggle("max_num_seqs", 13, 8),
        # Not the other way round: a model that is run eagerly may not compile.
        "kernel": lambda _: {"enforce_eager": True},
    },
    # None leaves it to vLLM, which caches prefixes for every model that can.
    serving_changes=lambda _: {"enable_prefix_caching": None},
)
