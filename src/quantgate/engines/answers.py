"""Checks on what an engine returns. A broken answer is an error, never a measurement."""

import math
from collections.abc import Sequence
from dataclasses import replace

from quantgate.engines.protocol import Completion, Position, Tokens
from quantgate.errors import EngineError
from quantgate.matrix.sampling import Sampling
from quantgate.workloads.tokenizer import Tokenizer


def check_count(answers: Sequence[object], prompts: Sequence[Tokens]) -> None:
    if len(answers) != len(prompts):
        raise EngineError(f"the engine gave {len(answers)} answers to {len(prompts)} prompts")


def checked_completion(
    answer: Completion, number: int, sampling: Sampling, tokenizer: Tokenizer
) -> Completion:
    """`answer` with its text, cut at the first stop string."""
    count, wanted = len(answer.tokens), sampling.max_tokens
    ended = not sampling.ignore_eos and count > 0 and answer.tokens[-1] in tokenizer.end_ids
    text = tokenizer.decode(answer.tokens[:-1] if ended else answer.tokens)
    stops = [text.index(stop) for stop in sampling.stop if stop in text]
    # A stop string may be a special token's, which the plain text leaves out.
    stopped = any(s in tokenizer.decode(answer.tokens, special=True) for s in sampling.stop)
    ended = ended or stopped or bool(stops)
    if count > wanted or (count < wanted and not ended):
        raise EngineError(
            f"the engine gave {count} tokens for prompt {number}, not the {wanted} asked for"
            + (", and nothing in them ends an answer" if count < wanted else "")
        )
    return replace(
        answer,
        text=text[: min(stops, default=None)],
        finish_reason="stop" if ended else "length",
        logprobs=checked_positions(answer.logprobs, answer.tokens, number, sampling.logprobs)
        if sampling.logprobs
        else (),
    )


def checked_positions(
    positions: Sequence[Position], tokens: Tokens, number: int, keep: int
) -> tuple[Position, ...]:
    if tuple(position.token for position in positions) != tokens:
        raise EngineError(
            f"the engine's logprobs for prompt {number} do not line up with its tokens "
            f"({len(positions)} positions for {len(tokens)} tokens)"
        )
    checked = []
    for index, position in enumerate(positions):
        # A masked token has logprob -inf, which is no fault.
        top = sorted(((t, p) for t, p in position.top if p != -math.inf), key=lambda e: -e[1])
        own = None if position.logprob == -math.inf else position.logprob
        values = [p for _, p in top]
        where = f"at token {index} of prompt {number}"
        if not top or not all(math.isfinite(p) for p in [*values, own or 0.0]):
            raise EngineError(f"the engine's logprobs are NaN or missing {where}")
        if values[0] > 0.01 or sum(map(math.exp, values)) > 1.02:
            raise EngineError(f"the engine's logprobs {where} are not those of a distribution")
        checked.append(Position(position.token, own, tuple(top[:keep])))
    return tuple(checked)
