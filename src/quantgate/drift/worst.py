"""Picks the prompts that drifted most, and decodes their answers for a reader."""

from collections.abc import Mapping, Sequence

from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.workload import Workload
from quantgate.verdicts.check import WorstPrompt

_WORST_PROMPTS = 5
_GIST_CHARACTERS = 300


def worst_prompts(
    prompts: Sequence[PromptDrift],
    accepted_kl: Mapping[str, float],
    workload: Workload,
    tokenizer: Tokenizer,
) -> list[WorstPrompt]:
    """Ranked by their rise in KL, where that is over a tenth, and otherwise by their KL."""

    def rank(prompt: PromptDrift) -> tuple[float, float, bool]:
        rise = prompt.kl - accepted_kl.get(prompt.id, 0.0)
        return -rise * (rise > 0.1 * prompt.kl), -prompt.kl, prompt.first_divergence is None

    gists = {prompt.id: prompt.gist for prompt in workload.prompts}
    return [
        _as_text(prompt, gists[prompt.id], accepted_kl.get(prompt.id), tokenizer)
        for prompt in sorted(prompts, key=rank)[:_WORST_PROMPTS]
    ]


def _as_text(
    drift: PromptDrift, gist: str, accepted_kl: float | None, tokenizer: Tokenizer
) -> WorstPrompt:
    at = drift.first_divergence
    parting = [
        tokenizer.decode([tokens[at]], special=True)
        if at is not None and at < len(tokens)
        else None
        for tokens in (drift.reference.tokens, drift.answer.tokens)
    ]
    pieces = tokenizer.pieces(drift.reference.tokens)
    return WorstPrompt(
        id=drift.id,
        tags=list(drift.tags),
        prompt=gist if len(gist) <= _GIST_CHARACTERS else f"...{gist[-_GIST_CHARACTERS:]}",
        kl=drift.kl if drift.positions else None,
        accepted_kl=accepted_kl,
        reference_text=drift.reference.text,
        text=drift.answer.text,
        first_divergence=at,
        reference_token=parting[0],
        token=parting[1],
        positions=list(zip(pieces, drift.forced.kl.round(4).tolist(), strict=False)),
    )
