"""Checks on what an engine returns. A broken answer is an error, never a measurement."""

import math
from collections.abc import Sequence
from dataclasses import replace

from quantgate.config.sampling import Sampling
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines.protocol import Completion, EngineInfo, Position, Tokens
from quantgate.errors import EngineError


class Examiner:
    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self._tokenizer = tokenizer
        self._all_logprobs = info.logprobs == "full"

    def completions(
        self, answers: Sequence[Completion], prompts: Sequence[Tokens], sampling: Sampling
    ) -> list[Completion]:
        """The answers with their text, cut at the first stop string."""
        _check_count(answers, prompts)
        return [self._completion(answer, n, sampling) for n, answer in enumerate(answers, 1)]

    def scores(
        self, scored: Sequence[Sequence[Position]], answers: Sequence[Tokens], keep: int
    ) -> list[tuple[Position, ...]]:
        _check_count(scored, answers)
        pairs = enumerate(zip(scored, answers, strict=True), 1)
        checked = [self._positions(rows, tokens, n, keep) for n, (rows, tokens) in pairs]
        if checked and not any(position.top for rows in checked for position in rows):
            raise EngineError("the engine gave no logprobs at all")
        return checked

    def _completion(self, answer: Completion, number: int, sampling: Sampling) -> Completion:
        tokenizer, tokens, text = self._tokenizer, answer.tokens, answer.text
        said_stop = answer.finish_reason == "stop"
        if answer.token_count is None:
            last = tokens[-1] if tokens else None
            # llama.cpp knows more end tokens than a model's files list.
            ended = last in tokenizer.end_ids or (said_stop and last in tokenizer.special_ids)
            ended &= not sampling.ignore_eos
            text = tokenizer.decode(tokens[:-1] if ended else tokens)
            # A stop string may be a special token's, which the plain text leaves out.
            raw = tokenizer.decode(tokens, special=True) if sampling.stop else ""
        else:  # The server gave text alone, so the tokens are our own reading of it.
            ended, raw = said_stop and not sampling.ignore_eos, ""
            tokens = tokenizer.encode_text(text)
            tokens += tokenizer.end_ids[-1:] if (ended and not sampling.stop) or not tokens else ()
        cuts = [text.index(stop) for stop in sampling.stop if stop in text]
        ended = ended or bool(cuts) or any(stop in raw for stop in sampling.stop)
        count, wanted = answer.n_tokens, sampling.max_tokens
        if count > wanted or (count < wanted and not ended):
            raise EngineError(
                f"the engine gave {count} tokens for prompt {number}, not the {wanted} asked for"
            )
        with_logprobs = sampling.logprobs and self._all_logprobs
        return replace(
            answer,
            tokens=tokens,
            text=text[: min(cuts, default=None)],
            finish_reason="stop" if ended else "length",
            logprobs=self._positions(answer.logprobs, tokens, number, sampling.logprobs)
            if with_logprobs
            else (),
        )

    def _positions(
        self, positions: Sequence[Position], tokens: Tokens, number: int, keep: int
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
            if (self._all_logprobs and not top) or not all(map(math.isfinite, [*values, own or 0])):
                raise EngineError(f"the engine's logprobs are NaN or missing {where}")
            if max(values, default=0) > 0.01 or sum(map(math.exp, values)) > 1.02:
                raise EngineError(f"the engine's logprobs {where} are not those of a distribution")
            checked.append(Position(position.token, own, tuple(top[:keep])))
        return tuple(checked)


def _check_count(answers: Sequence[object], prompts: Sequence[Tokens]) -> None:
    if len(answers) != len(prompts):
        raise EngineError(f"the engine gave {len(answers)} answers to {len(prompts)} prompts")
