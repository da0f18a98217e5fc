"""A server's answers as tokens, and how unlikely the unquantized model finds them."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np

from quantgate.config.sampling import Sampling
from quantgate.data.prompts import Prompt
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.kl import divergence, logit_gaps
from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs
from quantgate.engines.protocol import ListedToken, PackedPositions, Position, ServerReply, Tokens
from quantgate.errors import InputError

# One token's logit gap counts up to this many nats, so that no single token decides.
LARGEST_GAP = 3.0
# The probability that a row may give to tokens whose text is not theirs alone.
_MOST_UNNAMED = 0.002
_ids_by_text = cache(Tokenizer.ids_by_text)


@dataclass(frozen=True, eq=False)
class Answer:
    """One reply of the server, as the tokens that the model will score."""

    prompt: Prompt
    reply: ServerReply
    # With the end token, if it ended.
    tokens: Tokens
    # False if the text was tokenized again, and the server's own tokens may have been others.
    is_exact: bool
    # The server's, for as many of the first tokens as it showed them.
    logprobs: Logprobs

    @classmethod
    def of(cls, prompt: Prompt, reply: ServerReply, tokenizer: Tokenizer) -> Self:
        text = tokenizer.as_written(tokenizer.encode(prompt), reply.reasoning, reply.content, ())
        tokens = reply.tokens or _from_logprobs(reply, text, tokenizer)
        is_exact = bool(tokens)
        tokens = tokens or tokenizer.encode_text(text)
        if (
            not is_exact
            and tokenizer.marks
            and (reply.completion_tokens or 0) > 2 * len(tokens) + 8
        ):
            raise InputError(
                f"the server counts {reply.completion_tokens} tokens in an answer that shows "
                f"{len(tokens)}, so it hides the model's reasoning, and the answer cannot be "
                "scored. Switch reasoning off in `chat_template_kwargs`, or set `ladder = false` "
                "to gate only its behaviours."
            )
        has_end = tokens and tokens[-1] in tokenizer.end_ids
        if (reply.finish_reason == "stop" and not has_end) or not tokens:
            tokens += tokenizer.end_ids[-1:]
        # Another way to cut the same text into tokens nearly always has another length.
        is_exact |= len(tokens) == reply.completion_tokens
        return cls(prompt, reply, tokens, is_exact, _server_logprobs(reply, tokens, tokenizer))


def _id_of(listed: ListedToken, tokenizer: Tokenizer) -> int | None:
    return _ids_by_text(tokenizer).get(listed.text) if listed.id is None else listed.id


def _from_logprobs(reply: ServerReply, text: str, tokenizer: Tokenizer) -> Tokens:
    """The tokens that its logprobs name, if they spell its text."""
    named = [_id_of(row[0], tokenizer) for row in reply.logprobs]
    tokens = tuple(token for token in named if token is not None)
    is_whole = len(tokens) == len(named) and tokenizer.decode(tokens).strip() == text.strip()
    return tokens if is_whole else ()


def _server_logprobs(reply: ServerReply, tokens: Tokens, tokenizer: Tokenizer) -> Logprobs:
    """Its rows for as long as they follow the tokens. One that cannot be read in full is empty."""
    positions = []
    for token, (own, *listed) in zip(tokens, reply.logprobs, strict=False):
        if _id_of(own, tokenizer) != token:
            break
        named = [(_id_of(one, tokenizer), one.logprob) for one in listed]
        top = {id_: value for id_, value in named if id_ is not None and -100 < value <= 0}
        unnamed = sum(math.exp(min(value, 0)) for id_, value in named if id_ is None)
        # After a temperature of 0, some servers list one token with all the probability.
        is_read = len(top) > 1 and unnamed < _MOST_UNNAMED
        positions.append(Position(token, top.get(token), tuple(top.items()) if is_read else ()))
    return Logprobs.unpack(PackedPositions.of(positions))


@dataclass(frozen=True, eq=False)
class Scored:
    """An answer, with the model's logprobs of those of its tokens that are surely the server's."""

    answer: Answer
    model: Logprobs

    @classmethod
    def of(cls, answer: Answer, model: Logprobs, tokenizer: Tokenizer) -> Self:
        return cls(answer, model[: _surely_its_own(answer, model, tokenizer)])

    def figures(self, other: Logprobs | None = None) -> dict[str, Floats]:
        """By metric, a value for each token: of the server, or of `other` in the server's place."""
        model, own = self.model, self.answer.logprobs
        if other is None:
            gaps, listed = model.top[:, 0] - model.chosen, own
        else:
            gaps, listed = logit_gaps(model, other), other[: len(own)].keeping(own.top.shape[1])
        kl = divergence(model, listed).kl
        return {"logit_gap": gaps.clip(0, LARGEST_GAP), "kl": kl[own.counts[: len(kl)] > 0]}

    def quantiles(self, sampling: Sampling) -> Floats:
        """For each token, the probability of the likelier ones plus half of its own.

        If the tokens were sampled from the model as `sampling` says, the mean of these is 0.5.
        """
        model = self.model
        listed, unlisted = self._quantile_table(sampling)
        is_chosen = model.top_ids == model.tokens[:, None]
        return np.asarray(np.where(is_chosen.any(1), (listed * is_chosen).sum(1), unlisted))

    def quantiles_if_ignored(self, sampling: Sampling) -> tuple[Floats, Floats]:
        """What to expect of `quantiles` if the server is greedy, and if it samples plainly."""
        listed, unlisted = self._quantile_table(sampling)
        shares = np.exp(self.model.top)
        return listed[:, 0], (listed * shares).sum(1) + unlisted * (1 - shares.sum(1))

    def _quantile_table(self, sampling: Sampling) -> tuple[Floats, Floats]:
        """At each position, the quantile of each listed token, and that of any other."""
        top, sharpness = self.model.top, 1 / sampling.temperature
        weights, last = np.exp(top * sharpness), np.exp(top[:, -1:])
        unlisted = (1 - np.exp(top).sum(1, keepdims=True)).clip(0)
        # The unlisted tokens are taken to be spread evenly in probability, below the last listed.
        unlisted *= last ** (sharpness - 1) / sharpness
        shares = weights / (weights.sum(1, keepdims=True) + unlisted)
        above, listed = shares.cumsum(1) - shares, shares.sum(1)
        kept = np.maximum((shares * (above < sampling.top_p)).sum(1), sampling.top_p)
        own = (above + shares / 2) / kept[:, None]
        return own.clip(max=1), ((listed + kept) / 2 / kept).clip(max=1)

    def passes_an_end(self, tokenizer: Tokenizer) -> bool:
        """Whether it goes on at a place where the model is all but sure to end."""
        model = self.model
        would_end = np.isin(model.top_ids[:, 0], tokenizer.end_ids)
        return bool((would_end & (model.top[:, 0] - model.chosen > LARGEST_GAP))[:-1].any())


def _surely_its_own(answer: Answer, model: Logprobs, tokenizer: Tokenizer) -> int:
    """How many of the first tokens can be held against the server.

    Tokenizing a text again may cut it in other places than the model did. That shows as a likelier
    token that fits the text too. From there on the context is in doubt, so the rest is left out.
    """
    tokens, ends = answer.tokens, tokenizer.end_ids
    # A token that the model would hardly choose excuses nothing, however well it fits.
    floor = np.maximum(model.chosen, model.top[:, 0] - LARGEST_GAP)
    is_better = (model.top > floor[:, None]) & (model.top_ids != NO_TOKEN)
    for at in map(int, np.flatnonzero(is_better.any(1))):
        better = model.top_ids[at][is_better[at]].tolist()
        if tokens[at] in ends and {*better} & {*ends}:
            return at  # A server that does not show its end token may have met another.
        if answer.is_exact:
            continue
        whole = tokenizer.decode(tokens, special=True)
        rest = whole[len(tokenizer.decode(tokens[:at], special=True).rstrip("\ufffd")) :]
        for token in better:
            text = tokenizer.decode([*tokens[:at], token], special=True)
            piece = text[len(whole) - len(rest) :]
            # Servers strip the space around an answer, and replace the bytes of a broken character.
            if at == 0 or tokens[at] in ends:
                piece = piece.strip()
            is_part = "\ufffd" in piece and not rest[:2].isascii()
            if is_part or rest.startswith(piece) or piece.startswith(rest):
                return at
    return len(tokens)
