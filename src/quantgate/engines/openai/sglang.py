"""SGLang's own `/generate`, which names tokens by their ids where its `/v1` has only their text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quantgate.config.sampling import Sampling
from quantgate.engines.completions import ApiRequest
from quantgate.engines.http import Client, expecting_shape, json_float
from quantgate.engines.openai import ServerSettings
from quantgate.engines.openai.api import ONE_TOKEN, OpenAiApi
from quantgate.engines.protocol import Completion, Launch, Position, Tokens
from quantgate.errors import EngineError


class SglangApi(OpenAiApi):
    """Timed streams still go through `/v1/completions`, as its users' requests do."""

    scoring = "input logprobs (SGLang)"
    beyond_top = "wide"

    def __init__(
        self, client: Client, settings: ServerSettings, model: str, launch: Launch
    ) -> None:
        super().__init__(client, settings, model, launch)
        self._native = f"{settings.root}/generate"

    def _complete(self, requests: Sequence[ApiRequest]) -> list[Completion]:
        [(prompt, sampling)] = requests
        # Its logprobs are taken after the temperature, so a sampled answer is scored afterwards.
        top = 0 if sampling.temperature else sampling.logprobs
        answer = self._generate(prompt, sampling, top, start=-1)
        with expecting_shape(self._native):
            meta = answer["meta_info"]
            tokens, reason = tuple(answer["output_ids"]), meta["finish_reason"]["type"]
            if reason not in ("stop", "length"):
                raise EngineError(f"{self._native} ended an answer with {reason!r}")
            completion = Completion(
                tokens=tokens,
                finish_reason=reason,
                logprobs=_positions(meta, "output", len(tokens)) if top else (),
                cached_tokens=meta.get("cached_tokens") or 0,
            )
        if sampling.logprobs and not top:
            [scored] = self._score([(prompt, tokens)], sampling.logprobs)
            return [replace(completion, logprobs=scored)]
        return [completion]

    def _score(
        self, pairs: Sequence[tuple[Tokens, Tokens]], top: int
    ) -> list[tuple[Position, ...]]:
        [(prompt, answer)] = pairs
        found = self._generate(prompt + answer, ONE_TOKEN, top, start=len(prompt) - 1)
        with expecting_shape(self._native):
            return [_positions(found["meta_info"], "input", len(answer))]

    def _generate(self, prompt: Tokens, sampling: Sampling, top: int, start: int) -> dict[str, Any]:
        parameters = {
            "max_new_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0.0,
            "sampling_seed": sampling.seed,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "stop": sampling.stop or None,
            "ignore_eos": sampling.ignore_eos,
        }
        logprobs = {"return_logprob": True, "logprob_start_len": start, "top_logprobs_num": top}
        body = {"input_ids": prompt, "sampling_params": parameters, **(logprobs if top else {})}
        return self._client.json(self._native, body)


def _positions(meta: dict[str, Any], side: str, count: int) -> tuple[Position, ...]:
    """The last `count` rows. Each entry is a logprob, a token's id and its text."""
    rows = zip(
        meta[f"{side}_token_logprobs"][-count:], meta[f"{side}_top_logprobs"][-count:], strict=True
    )
    return tuple(
        Position(own[1], json_float(own[0]), tuple((one[1], json_float(one[0])) for one in top))
        for own, top in rows
    )
