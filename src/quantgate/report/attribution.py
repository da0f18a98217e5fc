"""Puts into words where a build's drift comes from."""

from collections import Counter
from typing import Any

from quantgate.report.figures import count, nats
from quantgate.store.attribution import Attribution

_NAMED = 4
# Within this factor of the measured KL, the estimates are said to add up.
_CLOSE = 1.35


def sentences(found: Attribution) -> list[str]:
    sizes = Counter[str]()
    for module in found.modules:
        sizes[module.kind] += module.weights
    kinds = ", ".join(
        f"{kind} {share:.0%} (with {sizes[kind] / sizes.total():.0%} of the weights)"
        for kind, share in found.shares(lambda module: module.kind).most_common(_NAMED)
    )
    return [
        f"By kind: {kinds}.",
        f"By layer: {_largest(found.shares(lambda module: f'layer {module.layer}'))}.",
        f"By module: {_largest(found.shares(lambda module: module.name))}.",
        _fit(found),
    ]


def _largest(shares: Counter[Any]) -> str:
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.most_common(_NAMED))


def _fit(found: Attribution) -> str:
    ratio = found.estimated_kl / max(found.measured_kl, 1e-9)
    text = (
        f"The estimates of its {len(found.modules)} modules add up to {nats(found.estimated_kl)}, "
        f"which is {ratio:.0%} of the measured KL of {nats(found.measured_kl)} on "
        f"{count(found.prompts, 'prompt')}."
    )
    if found.is_cut:
        text += " Long prompts were cut for the estimates, so the two may differ for that alone."
    if ratio > _CLOSE:
        text += " The estimate runs high for large errors, so take the shares as a ranking."
    if ratio < 1 / _CLOSE:
        causes = "" if found.is_weight_only else "its quantized activations or KV cache, "
        text += (
            f" The rest is not in these weights one by one: it may be from {causes}the embeddings "
            "and the head, the engine's rounding, or errors that compound."
        )
    if found.unmatched:
        text += (
            f" {len(found.unmatched)} more could not be matched with the model's weights, such as "
            f"{found.unmatched[0]}."
        )
    return text
