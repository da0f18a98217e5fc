"""OpenAI's `/v1/completions`, with the extensions that the server was found to support."""

import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.engines.completions import Api, ApiRequest, tokens_in_first
from quantgate.engines.http import Client, expecting_shape, json_float
from quantgate.engines.openai import ServerSettings
from quantgate.engines.protocol import Completion, Launch, Position, Tokens
from quantgate.errors import EngineError, InputError

ONE_TOKEN = Sampling(max_tokens=1)
_ID_PREFIX = "token_id:"
Choice = dict[str, Any]


class OpenAiApi(Api):
    # What the server supports, which a subclass finds by probing it.
    # Those of `extensions` that it refuses.
    _refused: Collection[str] = ()
    _token_ids = False
    _top_logprobs = MAX_LOGPROBS
    # One of `SCORING_ROUTES`.
    _route = "none"

    def __init__(
        self, client: Client, settings: ServerSettings, model: str, launch: Launch
    ) -> None:
        super().__init__(client, f"{settings.api}/completions", settings.workers, launch.progress)
        self._model, self._launch = model, launch

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        pairs = list(zip(prompts, answers, strict=True))
        return self._map(partial(self._score, top=top), pairs, self.batch_size, self._workers)

    def _complete(self, requests: Sequence[ApiRequest]) -> list[Completion]:
        sampling = requests[0].sampling
        if sampling.temperature and len(requests) > 1:  # A call has only one seed.
            return [answer for request in requests for answer in self._complete([request])]
        top = min(sampling.logprobs, self._top_logprobs) if self.logprobs == "full" else 0
        prompts = [request.prompt for request in requests]
        choices, usage = self.post(prompts, sampling, logprobs=top or None)
        with expecting_shape(self.url):
            # Usage covers the whole call, so it describes a prompt only if that was sent alone.
            return [self._completion(c, usage if len(choices) == 1 else {}) for c in choices]

    def _stream(self, prompt: Tokens, sampling: Sampling) -> Completion:
        body = self._body([prompt], sampling)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start = time.perf_counter()
        # When each came, and how many token ids or else characters it held.
        chunks: list[tuple[float, int]] = []
        pieces: list[str] = []
        usage: Mapping[str, Any] = {}
        reason, counted = None, 0
        with expecting_shape(self.url):
            for event in self._client.events(self.url, body):
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    pieces.append(choice["text"])
                    chunks.append(
                        (time.perf_counter(), len(choice.get("token_ids") or choice["text"]))
                    )
                    counted += len(choice.get("token_ids") or choice["text"][:1])
                    self._under_way(counted / sampling.max_tokens)
                    reason = choice.get("finish_reason") or reason
            if reason is None:
                raise EngineError(f"the stream from {self.url} ended early")
            count = usage.get("completion_tokens", counted)
            # A token may have no text, but any further empty chunks only frame the stream.
            for end in (-1, 0):
                while len(chunks) > max(count, 1) and not chunks[end][1]:
                    del chunks[end]
            return Completion(
                tokens=(),
                text="".join(pieces),
                token_count=count,
                finish_reason="stop" if reason == "stop" else "length",
                times=(start, *(moment for moment, _ in chunks)),
                first_tokens=tokens_in_first([size for _, size in chunks], count),
                cached_tokens=cached_tokens(usage),
            )

    def _score(
        self, pairs: Sequence[tuple[Tokens, Tokens]], top: int
    ) -> list[tuple[Position, ...]]:
        route, top = self._route, min(top, self._top_logprobs)
        if route == "none":
            raise InputError(f"{self.url} gives no logprobs, so it cannot score")
        with expecting_shape(self.url):
            if route == "stepwise":
                return [self._stepwise(prompt, answer, top) for prompt, answer in pairs]
            asked = {"echo": True, "logprobs": top} if route == "echo" else {"prompt_logprobs": top}
            choices, _ = self.post([p + a for p, a in pairs], ONE_TOKEN, **asked)
            return [self._forced(c, *pair) for c, pair in zip(choices, pairs, strict=True)]

    def post(
        self, prompts: Sequence[Tokens], sampling: Sampling, **more: object
    ) -> tuple[list[Choice], dict[str, Any]]:
        """Request completions. Returns the choices, in the order of the prompts, and the usage."""
        fields = {name: value for name, value in more.items() if value is not None}
        answer = self._client.json(self.url, self._body(prompts, sampling) | fields)
        with expecting_shape(self.url):
            choices = sorted(answer["choices"], key=lambda choice: int(choice["index"]))
            indices = [choice["index"] for choice in choices]
            if indices != list(range(len(prompts))):
                raise EngineError(
                    f"{self.url} answered {len(prompts)} prompts with the choices {indices}"
                )
            for choice, prompt in zip(choices, prompts, strict=True):
                if tuple(choice.get("prompt_token_ids") or prompt) != prompt:
                    raise EngineError(
                        f"{self.url} answered another prompt than the one it was sent"
                    )
            return choices, dict(answer.get("usage") or {})

    def _forced(self, choice: Choice, prompt: Tokens, answer: Tokens) -> tuple[Position, ...]:
        echoed = self._route == "echo"
        # An echo ends with the row of the token that was generated.
        rows = logprob_rows(choice)[:-1] if echoed else choice["prompt_logprobs"]
        if len(rows) != len(prompt) + len(answer):
            raise EngineError(
                f"{self.url} gave {len(rows)} logprobs for {len(prompt) + len(answer)} tokens"
            )
        pairs = zip(answer, rows[len(prompt) :], strict=True)
        if echoed:
            return tuple(self._position(token, row, True) for token, row in pairs)
        return tuple(_prompt_position(token, row) for token, row in pairs)

    def _stepwise(self, prompt: Tokens, answer: Tokens, top: int) -> tuple[Position, ...]:
        positions = []
        for at in range(0, len(answer), self.batch_size):
            ends = range(at, min(at + self.batch_size, len(answer)))
            contexts = [prompt + answer[:end] for end in ends]
            choices, _ = self.post(contexts, ONE_TOKEN, logprobs=top)
            for end, choice in zip(ends, choices, strict=True):
                # Some servers give no row for half of a character.
                rows = logprob_rows(choice) or [{"top_logprobs": []}]
                positions.append(self._position(answer[end], rows[0], False))
            self._under_way(len(positions) / len(answer))
        return tuple(positions)

    def _completion(self, choice: Choice, usage: Mapping[str, Any]) -> Completion:
        if choice["finish_reason"] not in ("stop", "length"):
            raise EngineError(f"{self.url} ended an answer with {choice['finish_reason']!r}")
        tokens = tuple(choice["token_ids"]) if self._token_ids else ()
        rows = zip(tokens, logprob_rows(choice), strict=False)
        return Completion(
            tokens=tokens,
            text=choice["text"],
            token_count=None if self._token_ids else int(usage["completion_tokens"]),
            finish_reason=choice["finish_reason"],
            logprobs=tuple(self._position(token, row, True) for token, row in rows),
            cached_tokens=cached_tokens(usage),
        )

    def _body(self, prompts: Sequence[Tokens], sampling: Sampling) -> dict[str, Any]:
        # A field left out would be filled from the model's generation_config.json.
        body = {
            "model": self._model,
            "prompt": prompts if len(prompts) > 1 else prompts[0],
            "n": 1,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed,
            "frequency_penalty": sampling.frequency_penalty,
            "presence_penalty": sampling.presence_penalty,
            "stop": sampling.stop or None,
        }
        return body | {k: v for k, v in extensions(sampling).items() if k not in self._refused}

    def _position(self, token: int, row: Mapping[str, Any], is_own: bool) -> Position:
        """`is_own`: whether the row's own `logprob` is that of `token`."""
        entries = ((self._id(entry), json_float(entry["logprob"])) for entry in row["top_logprobs"])
        top = {id_: value for id_, value in entries if id_ is not None}
        own = json_float(row["logprob"]) if is_own else top.get(token)
        if is_own and self._id(row) not in (None, token):
            # As where it drops a leading space. KL would then be taken over the wrong tokens.
            raise EngineError(
                f"{self.url} names tokens by a text that stands for another token, so its logprobs "
                'cannot be read. Use engine = "chat", which judges it by its text.'
            )
        return Position(token, own, tuple(top.items()))

    def _id(self, entry: Mapping[str, Any]) -> int | None:
        """None for a token that is named only by a text that several tokens share."""
        stated = stated_id(entry)
        return self._ids_by_text.get(entry["token"]) if stated is None else stated

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        from quantgate.data.tokenizer import Tokenizer

        folder, variant = Path(self._launch.tokenizer), self._launch.variant
        return Tokenizer(folder, variant.trust_remote_code).ids_by_text()


def extensions(sampling: Sampling) -> dict[str, Any]:
    """The fields beyond OpenAI's own. Each server takes some of them."""
    return {
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "repeat_penalty": sampling.repetition_penalty,  # llama.cpp's name.
        "ignore_eos": sampling.ignore_eos,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def logprob_rows(choice: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A choice's `logprobs` as rows of the chat shape: `logprob` and `top_logprobs`."""
    found = choice.get("logprobs") or {}
    if "content" in found:
        return list(found["content"] or [])
    columns = (found.get(key) or [] for key in ("tokens", "token_logprobs", "top_logprobs"))
    return [
        {
            "token": token,
            "logprob": own,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
        }
        for token, own, top in zip(*columns, strict=False)
    ]


def stated_id(entry: Mapping[str, Any]) -> int | None:
    if "id" in entry:
        return int(entry["id"])
    text: str = entry["token"]
    return int(text.removeprefix(_ID_PREFIX)) if text.startswith(_ID_PREFIX) else None


def _prompt_position(token: int, row: Mapping[str, Any]) -> Position:
    """From vLLM's `prompt_logprobs`, which are keyed by id and always hold the prompt's token."""
    top = {int(id_): json_float(entry["logprob"]) for id_, entry in row.items()}
    return Position(token, top[token], tuple(top.items()))


def cached_tokens(usage: Mapping[str, Any]) -> int:
    return int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
