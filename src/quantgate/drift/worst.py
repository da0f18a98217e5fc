"""Picks the prompts that drifted most, and decodes their answers for a reader."""

from collections.abc import Mapping, Sequence

from quantgate.core.payloads import WorstPrompt
from quantgate.core.results import Check
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.metrics import PromptDrift, token_mean
from quantgate.drift.workload import Workload

_WORST_PROMPTS = 5
_GIST_CHARACTERS = 300


def worst_prompts(
    prompts: Sequence[PromptDrift],
    accepted_kl: Mapping[str, float],
    check: Check,
    workload: Workload,
    tokenizer: Tokenizer,
) -> list[WorstPrompt]:
    """The prompts that drifted most, from the groups that failed or else from all.

    They are ranked by their decode gap if nothing else failed. Otherwise, they are ranked by their
    rise in KL where that is over a tenth, and then by their KL.
    """
    by_decode_gap = check.failed_gates == {"decode_gap"}
    failed = {gate.group for gate in check.gates if gate.verdict == "fail"}
    if groups := [group for group in workload.groups if group.name in failed]:
        prompts = [prompt for prompt in prompts if any(g.includes(prompt.id) for g in groups)]

    def rank(prompt: PromptDrift) -> tuple[float, float, bool]:
        rise = prompt.kl - accepted_kl.get(prompt.id, 0.0)
        gap = token_mean([prompt.decode_gaps]) or 0.0
        if rise <= 0.1 * prompt.kl:
            rise = 0.0
        first = gap if by_decode_gap else rise
        return -first, -prompt.kl, prompt.first_divergence is None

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
        decode_gap=token_mean([drift.decode_gaps]),
        reference_text=drift.reference.text,
        text=drift.answer.text if drift.is_decoded else "",
        first_divergence=at,
        reference_token=parting[0],
        token=parting[1],
        positions=list(zip(pieces, drift.forced.kl.round(4).tolist(), strict=False)),
    )
