"""llama-server's own `/completion`, which has token ids and timings that its `/v1` lacks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from quantgate.config.sampling import Sampling
from quantgate.engines.completions import Api, ApiRequest
from quantgate.engines.http import Client, expecting_shape, json_float
from quantgate.engines.protocol import OWN_LOGPROB, Completion, Launch, Position, Tokens
from quantgate.errors import EngineError

_FIELDS = [
    "index",
    "tokens",
    "completion_probabilities",
    "timings",
    "stop",
    "stop_type",
    "tokens_predicted",
]
# The server answers HTTP 500 if the output is not valid UTF-8 (b9222). A sound model writes such
# output after a random prompt, or past its end token. This grammar rules out nothing else.
_ANY_TEXT = "root ::= .*"
# The last is more than any vocabulary.
_WIDENING = (100, 3_000, 1_000_000)

# Up to this many tokens in a step, llama.cpp runs the kernels of decoding, which round activations
# to 8 bits. A larger batch may take others, and from 32 goes through BLAS, which does not round.
MOST_LANES = 8


class LlamaApi(Api):
    scoring = "stepwise (llama.cpp)"
    beyond_top = "wide"
    scores_by_decoding = True

    def __init__(self, client: Client, root: str, launch: Launch, workers: int, slots: int) -> None:
        super().__init__(client, f"{root}/completion", workers, launch.progress)
        self._root, self._prefix_cache = root, launch.variant.args.get("prefix_cache", False)
        # More answers than slots would evict each other's prompts.
        self._lanes = min(workers, slots, MOST_LANES)
        self._plain_token = self.tokenize("a", add_special=False)[-1]

    def tokenize(self, text: str, add_special: bool = True) -> list[int]:
        url = f"{self._root}/tokenize"
        with expecting_shape(url):
            tokens = self._client.json(url, {"content": text, "add_special": add_special})["tokens"]
            return [int(tokens[0]), *tokens[1:]]

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        """Teacher-force several answers a token a step: the server has no prompt logprobs."""
        if top == OWN_LOGPROB:
            return [*self._own_logprobs(prompts, answers)]
        order = sorted(range(len(prompts)), key=lambda index: -len(answers[index]))
        scored: list[list[Position]] = [[] for _ in prompts]
        done, total = 0.0, sum(map(len, answers))
        for at in range(0, len(order), self._lanes):
            lanes = order[at : at + self._lanes]
            for step in self._steps([(prompts[n], answers[n]) for n in lanes], top, has_slots=True):
                for index, position in zip(lanes, step, strict=False):
                    scored[index].append(position)
                done += len(step)
                self._progress(done, total)
        return [tuple(rows) for rows in scored]

    def _own_logprobs(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens]
    ) -> Iterator[tuple[Position, ...]]:
        """One token a request, all in one slot, where a prompt's choices find it in the cache."""
        done, total = 0.0, sum(map(len, answers))
        for prompt, answer in zip(prompts, answers, strict=True):
            positions = []
            for at, token in enumerate(answer):
                # The server reports no logprob but those of the top tokens, so the list is widened.
                for top in _WIDENING:
                    more = {"cache_prompt": True, "id_slot": 0}
                    [found] = self._next([(prompt + answer[:at], token)], top, **more)
                    if found.logprob is not None:
                        break
                positions.append(replace(found, top=found.top[:1]))
                done += 1
                self._progress(done, total)
            yield tuple(positions)

    def _complete(self, requests: Sequence[ApiRequest]) -> list[Completion]:
        [(prompt, sampling)] = requests
        body = _body(prompt, sampling) | {"cache_prompt": self._prefix_cache}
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
            steps = self._steps([(prompt, tokens)], sampling.logprobs, has_slots=False)
            return [replace(completion, logprobs=tuple(position for [position] in steps))]
        return [completion]

    def _stream(self, prompt: Tokens, sampling: Sampling) -> Completion:
        times = [time.perf_counter()]
        pieces: list[str] = []
        last: dict[str, Any] = {}
        body = _body(prompt, sampling, stream=True) | {"cache_prompt": self._prefix_cache}
        for last in self._client.events(self.url, body):
            pieces.append(last.get("content", ""))
            # The closing event follows the last token at once, unless that was half a character.
            if not last.get("stop") or len(times) <= sampling.max_tokens:
                times.append(time.perf_counter())
            self._under_way(len(pieces) / (sampling.max_tokens + 1))
        if not last.get("stop"):
            raise EngineError(f"the stream from {self.url} ended early")
        with expecting_shape(self.url):
            return Completion(
                tokens=(),
                text="".join(pieces),
                token_count=last["tokens_predicted"],
                finish_reason="length" if last["stop_type"] == "limit" else "stop",
                times=tuple(times),
                cached_tokens=last["timings"].get("cache_n", 0),
            )

    def _steps(
        self, pairs: Sequence[tuple[Tokens, Tokens]], top: int, has_slots: bool
    ) -> Iterator[list[Position]]:
        """For each step, a position of every answer that is still going. The longest come first.

        Each prompt is prefilled alone, in a slot of its own if `has_slots`. After that a step is
        one request, whose contexts each find their KV cache and share a batch.
        """
        yield [
            self._next([(prompt, answer[0])], top, id_slot=slot if has_slots else -1)[0]
            for slot, (prompt, answer) in enumerate(pairs)
        ]
        for at in range(1, len(pairs[0][1])):
            going = [(p + answer[:at], answer[at]) for p, answer in pairs if at < len(answer)]
            yield self._next(going, top, cache_prompt=True)

    def _next(
        self, going: Sequence[tuple[Tokens, int]], top: int, **more: object
    ) -> list[Position]:
        # A token that is half a character would come back with no row, so a plain letter is
        # forced. The logprobs are taken before the bias.
        body = _body((), Sampling(max_tokens=1)) | {"n_probs": top} | more
        body |= {"prompt": [c for c, _ in going], "logit_bias": [[self._plain_token, 1000]]}
        answers = self._client.json_each(self.url, body)
        with expecting_shape(self.url):
            rows = {answer["index"]: answer["completion_probabilities"] for answer in answers}
            return [_position(token, *rows[index]) for index, (_, token) in enumerate(going)]

    def _share_under_way(self) -> float:
        """A request that is not streamed says nothing until it ends, so the slots are asked."""
        with suppress(EngineError), expecting_shape(self.url):
            slots = self._client.json_each(f"{self._root}/slots")
            going = [slot["next_token"][0] for slot in slots if slot["is_processing"]]
            shares = [t["n_decoded"] / max(t["n_decoded"] + t["n_remain"], 1) for t in going]
            return float(sum(shares))
        return 0.0


def _body(prompt: Tokens, sampling: Sampling, stream: bool = False) -> dict[str, Any]:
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
        "seed": sampling.seed,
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
