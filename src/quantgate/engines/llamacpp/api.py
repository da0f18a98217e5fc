"""llama-server's own `/completion`, which has token ids and timings that its `/v1` lacks."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from quantgate.config.sampling import Sampling
from quantgate.engines.http import Api, Client, Request, expecting_shape, json_float
from quantgate.engines.protocol import Completion, Position, Tokens
from quantgate.errors import EngineError

_FIELDS = ["tokens", "completion_probabilities", "timings", "stop", "stop_type", "tokens_predicted"]
# The server answers HTTP 500 if the output is not valid UTF-8 (b9222). A sound model writes such
# output after a random prompt, or past its end token. This grammar rules out nothing else.
_ANY_TEXT = "root ::= .*"


class LlamaApi(Api):
    def __init__(
        self, client: Client, root: str, progress: Callable[[int, int], None], prefix_cache: bool
    ) -> None:
        super().__init__(client, f"{root}/completion", progress)
        self._prefix_cache = prefix_cache
        with expecting_shape(f"{root}/tokenize"):
            self._plain_token: int = client.json(f"{root}/tokenize", {"content": "a"})["tokens"][-1]

    def _complete(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        [(prompt, seed)] = requests
        body = _body(prompt, sampling, seed) | {"cache_prompt": self._prefix_cache}
        answer = self._client.json(self.url, body)
        end = time.perf_counter()
        with expecting_shape(self.url):
            timings, tokens = answer["timings"], tuple(answer["tokens"])
            first = end - timings["predicted_ms"] / 1000
            rows = answer.get("completion_probabilities") or []
            completion = Completion(
                tokens=tokens,
                finish_reason="length" if answer["stop_type"] == "limit" else "stop",
                logprobs=tuple(_position(row["id"], row) for row in rows),
                times=(first - timings["prompt_ms"] / 1000, first, end),
                cached_tokens=timings.get("cache_n", 0),
            )
        if sampling.logprobs and tuple(p.token for p in completion.logprobs) != tokens:
            # The server merges the rows of tokens that split a character (b9222), and drops
            # those of a stop string. Scoring its own answer gives one row for each token.
            [rows] = self._score([(prompt, tokens)], sampling.logprobs)
            return [replace(completion, logprobs=rows)]
        return [completion]

    def _stream(self, prompt: Tokens, sampling: Sampling, seed: int) -> Completion:
        start = first = time.perf_counter()
        pieces: list[str] = []
        last: dict[str, Any] = {}
        for last in self._client.events(self.url, _body(prompt, sampling, seed, stream=True)):
            first = first if pieces else time.perf_counter()
            pieces.append(last.get("content", ""))
        if not last.get("stop"):
            raise EngineError(f"the stream from {self.url} ended early")
        with expecting_shape(self.url):
            return Completion(
                tokens=(),
                text="".join(pieces),
                token_count=last["tokens_predicted"],
                finish_reason="length" if last["stop_type"] == "limit" else "stop",
                times=(start, first, time.perf_counter()),
                cached_tokens=last["timings"].get("cache_n", 0),
            )

    def _score(
        self, pairs: Sequence[tuple[Tokens, Tokens]], top: int
    ) -> list[tuple[Position, ...]]:
        """One request for each token, as there are no prompt logprobs. The KV cache is reused."""
        [(prompt, answer)] = pairs
        return [
            tuple(self._next(prompt + answer[:at], t, top, at > 0) for at, t in enumerate(answer))
        ]

    def _next(self, context: Tokens, token: int, top: int, cache: bool) -> Position:
        # A token that is half a character would come back with no row, so a plain letter is
        # forced. The logprobs are taken before the bias.
        body = _body(context, Sampling(max_tokens=1, logprobs=top), 0)
        body |= {"cache_prompt": cache, "logit_bias": [[self._plain_token, 1000]]}
        answer = self._client.json(self.url, body)
        with expecting_shape(self.url):
            [row] = answer["completion_probabilities"]
            return _position(token, row)


def _body(prompt: Tokens, sampling: Sampling, seed: int, stream: bool = False) -> dict[str, Any]:
    return {
        "prompt": prompt,
        "n_predict": sampling.max_tokens,
        # Naming the samplers switches off the rest, and puts these in vLLM's order.
        "samplers": ["penalties", "temperature", "top_k", "top_p"],
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        "mirostat": 0,
        "dynatemp_range": 0.0,
        "seed": seed,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": len(prompt) + sampling.max_tokens,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "stop": sampling.stop,
        "ignore_eos": sampling.ignore_eos,
        "n_probs": sampling.logprobs,
        "post_sampling_probs": False,
        "cache_prompt": False,
        "return_tokens": True,
        "stream": stream,
        "response_fields": _FIELDS,
        **({"grammar": _ANY_TEXT} if sampling.ignore_eos else {}),
    }


def _position(token: int, row: dict[str, Any]) -> Position:
    top = {e["id"]: json_float(e["logprob"]) for e in row["top_logprobs"]}
    own = row["logprob"] if row["id"] == token else top.get(token)
    return Position(token, own, tuple(top.items()))
