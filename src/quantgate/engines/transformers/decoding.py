"""Sampling and logprobs inside `model.generate`.

transformers has no presence or frequency penalty and no seed for each request, and can only
return logprobs by keeping every step's logits. So `generate` runs greedily, over scores in which
this module has already made the choice.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from quantgate.config.sampling import Sampling
from quantgate.engines.protocol import Completion, Position, Tokens


def listed(logprobs: torch.Tensor, tokens: torch.Tensor, top: int) -> list[Position]:
    """Turn each row of `logprobs` into its token's logprob and the `top` likeliest tokens."""
    values, ids = logprobs.topk(min(top, logprobs.shape[-1]))
    own = logprobs.gather(-1, tokens[:, None])[:, 0]
    rows = zip(tokens.tolist(), own.tolist(), ids.tolist(), values.tolist(), strict=True)
    return [Position(t, p, tuple(zip(i, v, strict=True))) for t, p, i, v in rows]


class Decoder:
    """The state of one batch. `choose` is its logits processor, `finished` its stopping rule."""

    def __init__(
        self,
        prompts: Sequence[Tokens],
        each: Sequence[Sampling],
        has_ended: Callable[[list[int]], bool],
        on_step: Callable[[int], None],
    ) -> None:
        """`each` differ in their seeds and lengths alone. `on_step` gets the steps made so far."""
        self._prompts, self._sampling = prompts, each[0]
        self._lengths = [sampling.max_tokens for sampling in each]
        self._has_ended, self._on_step = has_ended, on_step
        self._generators = [torch.Generator().manual_seed(sampling.seed) for sampling in each]
        self._tokens: list[list[int]] = [[] for _ in prompts]
        self._positions: list[list[Position]] = [[] for _ in prompts]
        self._ended = [False] * len(prompts)
        self._start = time.perf_counter()
        self._step_times: list[float] = []

    def choose(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        scores = self._penalized(logits)
        chosen = self._sample(scores) if self._sampling.temperature else scores.argmax(-1)
        top = self._sampling.logprobs
        seen = listed(logits.float().log_softmax(-1), chosen, top) if top else None
        # Copying to the host waits for the device, so the clock is read after it.
        tokens = chosen.tolist()
        self._step_times.append(time.perf_counter())
        for row, token in enumerate(tokens):
            if not self._is_done(row):
                self._tokens[row].append(token)
                self._ended[row] = self._has_ended(self._tokens[row])
                if seen:
                    self._positions[row].append(seen[row])
        self._on_step(len(self._step_times))
        # The logits are `generate`'s own copy, so the winner is marked in place.
        return logits.scatter_(-1, chosen[:, None], torch.inf)

    def finished(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        rows = len(self._ended)
        return torch.full((rows,), all(map(self._is_done, range(rows))), device=input_ids.device)

    def completions(self) -> list[Completion]:
        return [
            Completion(
                tokens=tuple(tokens),
                finish_reason="stop" if self._ended[row] else "length",
                logprobs=tuple(self._positions[row]),
                times=(self._start, *self._step_times[: len(tokens)]),
            )
            for row, tokens in enumerate(self._tokens)
        ]

    def _is_done(self, row: int) -> bool:
        return self._ended[row] or len(self._tokens[row]) == self._lengths[row]

    def _penalized(self, logits: torch.Tensor) -> torch.Tensor:
        """As in vLLM: repetition counts the prompt; frequency and presence count the answer."""
        sampling = self._sampling
        repetition = sampling.repetition_penalty
        if repetition == 1 and not sampling.frequency_penalty and not sampling.presence_penalty:
            return logits
        scores = logits.clone()
        for row, prompt, answer in zip(scores, self._prompts, self._tokens, strict=True):
            seen = torch.tensor([*{*prompt, *answer}], device=row.device)
            row[seen] = torch.where(row[seen] > 0, row[seen] / repetition, row[seen] * repetition)
            if answer:
                generated, counts = torch.tensor([*Counter(answer).items()], device=row.device).T
                row[generated] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        return scores

    def _sample(self, scores: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        scores = scores / sampling.temperature
        ids = None
        if sampling.top_k or sampling.top_p < 1:
            scores, ids = scores.topk(min(sampling.top_k or scores.shape[-1], scores.shape[-1]))
        probabilities = scores.softmax(-1)
        if sampling.top_p < 1:
            before = probabilities.cumsum(-1) - probabilities
            probabilities = probabilities.masked_fill(before >= sampling.top_p, 0)
        cumulative = probabilities.cumsum(-1)
        draws = torch.stack([torch.rand(1, generator=g) for g in self._generators])
        picks = torch.searchsorted(cumulative, draws.to(scores.device) * cumulative[:, -1:])
        picks = picks.clamp(max=scores.shape[-1] - 1)
        return (picks if ids is None else ids.gather(-1, picks))[:, 0]
