"""Validates what an engine returns, so that a malformed answer is an error and not a figure."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quantgate.config.sampling import Sampling
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import Completion, EngineInfo, PackedPositions, Tokens
from quantgate.errors import EngineError


class OutputValidator:
    def __init__(self, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self._tokenizer = tokenizer
        self._all_logprobs = info.logprobs == "full"

    def completions(
        self, answers: Sequence[Completion], prompts: Sequence[Tokens], sampling: Sampling
    ) -> list[Completion]:
        """The answers with their text, cut at the first stop string."""
        _check_count(answers, prompts)
        return [self._completion(answer, n, sampling) for n, answer in enumerate(answers, 1)]

    def logprobs(
        self, packed: Sequence[PackedPositions], answers: Sequence[Tokens], keep: int
    ) -> list[Logprobs]:
        """The logprobs of each answer's tokens, with the `keep` likeliest at each position."""
        _check_count(packed, answers)
        pairs = enumerate(zip(packed, answers, strict=True), 1)
        checked = [self._logprobs(rows, tokens, n).keeping(keep) for n, (rows, tokens) in pairs]
        if checked and not any(logprobs.counts.any() for logprobs in checked):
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
        return replace(
            answer,
            tokens=tokens,
            text=text[: min(cuts, default=None)],
            finish_reason="stop" if ended else "length",
        )

    def _logprobs(self, packed: PackedPositions, tokens: Tokens, number: int) -> Logprobs:
        if tuple(packed.tokens) != tokens:
            raise EngineError(
                f"the engine's logprobs for prompt {number} do not line up with its tokens "
                f"({len(packed.tokens)} positions for {len(tokens)} tokens)"
            )
        logprobs = Logprobs.unpack(packed)
        # These comparisons are false for NaN.
        is_number = (logprobs.top < np.inf).all(axis=1) & (logprobs.chosen < np.inf)
        mass = np.exp(logprobs.top.clip(max=1)).sum(axis=1)
        problems = {
            "are NaN or missing": ~is_number | ((logprobs.counts == 0) & self._all_logprobs),
            "are not those of a distribution": (logprobs.top[:, 0] > 0.01) | (mass > 1.02),
        }
        for problem, positions in problems.items():
            if positions.any():
                where = f"at token {positions.argmax()} of prompt {number}"
                raise EngineError(f"the engine's logprobs {problem} {where}")
        return logprobs


def _check_count(answers: Sequence[object], prompts: Sequence[Tokens]) -> None:
    if len(answers) != len(prompts):
        raise EngineError(f"the engine gave {len(answers)} answers to {len(prompts)} prompts")
