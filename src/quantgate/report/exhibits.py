"""A worst prompt's two answers, cut around the place where they part."""

import math
from typing import NamedTuple

from quantgate.core.payloads import ChatPayload, WorstPrompt
from quantgate.core.results import Check
from quantgate.core.statistics import common_prefix
from quantgate.report.figures import nats

_PROMPTS_OF_A_PASS = 2
_SHADES = 4
# So much of the shared text is shown before the parting. It must fit a phone's screen.
_LEAD_CHARACTERS, _LEAD_LINES = 100, 3


class Token(NamedTuple):
    text: str
    kl: float
    # From 0 up.
    shade: int


class Exhibit(NamedTuple):
    prompt: WorstPrompt
    # Its figures, the one that the prompts are ordered by first.
    figures: str
    # The reference's tokens: long before the parting, just before it, and from there on.
    earlier: list[Token]
    lead: list[Token]
    rest: list[Token]
    # The build's own text from there on. Empty if it stops there, and None if they do not part.
    own: str | None

    @property
    def is_shaded(self) -> bool:
        return any(token.shade for token in (*self.earlier, *self.lead, *self.rest))


def ordering(check: Check) -> str:
    if check.payload_as(ChatPayload):
        return "by their logit gap, each beside the token that the model would choose"
    if _is_by_decode_gap(check):
        return "by their decode gap"
    is_accepted = any(prompt.accepted_kl is not None for prompt in check.worst_prompts)
    by_rise = "by their rise in KL, and then by their KL"
    return by_rise if is_accepted else "by their KL"


def exhibits(check: Check) -> list[Exhibit]:
    prompts = check.worst_prompts[: _PROMPTS_OF_A_PASS if check.verdict == "pass" else None]
    return [_exhibit(prompt, check) for prompt in prompts]


def text_of(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)


def _is_by_decode_gap(check: Check) -> bool:
    return check.failed_gates == {"decode_gap"}


def _exhibit(prompt: WorstPrompt, check: Check) -> Exhibit:
    pieces = prompt.positions or [(prompt.reference_text, 0.0)]
    tokens = [Token(piece, kl, _shade(kl)) for piece, kl in pieces]
    figures = "" if prompt.kl is None else f"KL {nats(prompt.kl)}"
    if prompt.kl is not None and prompt.accepted_kl is not None:
        rise = round(prompt.kl - prompt.accepted_kl, 4)
        change = f"{'up' if rise > 0 else 'down'} {abs(rise):.4f} from" if rise else "equal to"
        figures += f", {change} the accepted {nats(prompt.accepted_kl)}"
    if _is_by_decode_gap(check):
        figures = f"decode gap {nats(prompt.decode_gap)}; {figures}"
    if check.is_quick or prompt.text == prompt.reference_text:
        return Exhibit(prompt, figures, [], tokens, [], None)
    at = common_prefix(text_of(tokens), prompt.text)
    lead = "\n".join(prompt.text[:at][-_LEAD_CHARACTERS:].split("\n")[-_LEAD_LINES:])
    shared, rest = _split(tokens, at)
    return Exhibit(prompt, figures, *_split(shared, at - len(lead)), rest, prompt.text[at:])


def _split(tokens: list[Token], at: int) -> tuple[list[Token], list[Token]]:
    """Cut the tokens in two at a character, which may be inside a token."""
    before, after = [], []
    for token in tokens:
        cut, at = max(at, 0), at - len(token.text)
        before += [token._replace(text=token.text[:cut])] if token.text[:cut] else []
        after += [token._replace(text=token.text[cut:])] if token.text[cut:] else []
    return before, after


def _shade(kl: float) -> int:
    """One step for each half of a power of ten, from 0.03 nats to 1."""
    return min(max(math.floor(2 * math.log10(max(kl, 1e-9))) + _SHADES, 0), _SHADES)
