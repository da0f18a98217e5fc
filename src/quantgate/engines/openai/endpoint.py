"""Asks a server's `/chat/completions` or `/completions` one question, and reads the whole reply."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.engines.completions import tokens_in_first
from quantgate.engines.http import Client, Refused, expecting_shape, json_float
from quantgate.engines.openai.api import cached_tokens, logprob_rows, stated_id
from quantgate.engines.protocol import Conversation, ListedToken, Question, ServerReply, Tokens
from quantgate.errors import EngineError

Json = dict[str, Any]
# A stream may have this many events beyond two for each token. One with more will never end.
_SPARE_EVENTS = 1000
_FEWER_LOGPROBS = 5
_SWITCHES = ("ignore_eos", "return_token_ids", "return_tokens_as_token_ids")
_PLAIN = Sampling(max_tokens=1, temperature=1.0)


class Endpoint:
    """One route of one server. It finds out which optional fields that accepts, by trying them."""

    def __init__(self, client: Client, url: str, model: str, sample: Tokens) -> None:
        """`sample` is a short prompt: a `Conversation` for a chat route."""
        self.url, self._client, self._model, self._sample = url, client, model, sample
        self._is_chat = isinstance(sample, Conversation)

    def accepts(self, field: str) -> bool:
        return field not in self._refused

    def ask(self, question: Question, on_token: Callable[[], None] = lambda: None) -> ServerReply:
        """A request that the server does not support gives a reply with a `refusal`."""
        body = self._body(question, self._refused)
        curl = self._client.as_curl(self.url, body)
        try:
            with expecting_shape(self.url):
                if not question.stream:
                    return _reply([self._client.json(self.url, body)], curl, self.url)
                # A stream that is cut is a fault, which another try must not hide.
                return self._client.retrying(
                    lambda: self._streamed(question, body, curl, on_token), after_reset=False
                )
        except Refused as error:
            if not error.is_unsupported:
                raise
            return ServerReply(curl=curl, refusal=str(error))

    def _streamed(
        self, question: Question, body: Json, curl: str, on_token: Callable[[], None]
    ) -> ServerReply:
        events, times, sizes = [], [time.perf_counter()], []
        for event in self._client.events(self.url, body):
            events.append(event)
            if len(events) > 2 * question.sampling.max_tokens + _SPARE_EVENTS:
                raise EngineError(f"the stream from {self.url} goes on far past `max_tokens`")
            if any(map(_has_output, event.get("choices") or ())):
                times.append(time.perf_counter())
                sizes.append(sum(map(_characters, event["choices"])))
                on_token()
        reply = _reply(events, curl, self.url)
        reply = replace(reply, first_tokens=tokens_in_first(sizes, reply.completion_tokens or 0))
        return replace(reply, times=(*times,) if times[1:] else (*times, time.perf_counter()))

    @cached_property
    def _refused(self) -> set[str]:
        """`top_logprobs` is among them if the server lists only a few."""
        greedy = Question(self._sample, Sampling(max_tokens=1, logprobs=MAX_LOGPROBS))
        if not self._refusal_of(self._body(greedy, ()) | {"ignore_eos": True}):
            return set()
        optional = {name: {name: one} for name, one in _sampling_fields(greedy.sampling).items()}
        optional |= {name: {name: True} for name in _SWITCHES}
        for name, top in ("logprobs", _FEWER_LOGPROBS), ("top_logprobs", MAX_LOGPROBS):
            optional[name] = {"logprobs": True, "top_logprobs": top}
        plain = Question(self._sample, _PLAIN)
        # OpenAI's reasoning models know `max_tokens` by another name.
        refused = {"max_tokens"} if self._refusal_of(self._body(plain, optional)) else set()
        least = self._body(plain, {*optional, *refused})
        if refused and (error := self._refusal_of(least)):
            raise error
        return refused | {name for name, one in optional.items() if self._refusal_of(least | one)}

    def _refusal_of(self, body: Json) -> Refused | None:
        try:
            self._client.json(self.url, body)
        except Refused as error:
            if not error.is_unsupported:
                raise
            return error
        return None

    def _body(self, question: Question, refused: Iterable[str]) -> Json:
        """A field that the server refuses is left out, unless its value matters to the question."""
        prompt, sampling = question.prompt, question.sampling
        refused = {*refused}
        limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        body: Json = {"model": self._model, limit: sampling.max_tokens}
        body |= prompt.fields if isinstance(prompt, Conversation) else {"prompt": prompt}
        usual = _sampling_fields(_PLAIN)
        for name, value in _sampling_fields(sampling).items():
            is_needed = value != usual[name] and name != "seed"
            body |= {name: value} if is_needed or name not in refused else {}
        optional: Json = {"ignore_eos": True} if sampling.ignore_eos else {}
        if question.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        elif sampling.logprobs:
            optional |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
            top = _FEWER_LOGPROBS if "top_logprobs" in refused else sampling.logprobs
            if self._is_chat and "logprobs" not in refused:
                body |= {"logprobs": True, "top_logprobs": top}
        body |= {name: value for name, value in optional.items() if name not in refused}
        body |= {"stop": sampling.stop} if sampling.stop else {}
        if question.schema:
            schema = {"name": "answer", "strict": True, "schema": question.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body


def _sampling_fields(sampling: Sampling) -> Json:
    """A field that is left out would be filled from the model's generation_config.json."""
    return {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "seed": sampling.seed,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": sampling.repetition_penalty,
        "repeat_penalty": sampling.repetition_penalty,  # llama.cpp's name.
    }


def _parts(choice: Mapping[str, Any]) -> Mapping[str, Any]:
    """What a choice adds to the answer, in the shape of a chat message."""
    if "text" in choice:
        return {"content": choice["text"]}
    parts: Mapping[str, Any] = choice.get("message") or choice.get("delta") or {}
    return parts


def _characters(choice: Json) -> int:
    written = [
        choice.get("text"),
        *(v for k, v in (choice.get("delta") or {}).items() if k != "role"),
    ]
    return sum(len(str(one)) for one in written if one)


def _has_output(choice: Mapping[str, Any]) -> bool:
    return any(value for key, value in _parts(choice).items() if key != "role")


def _reply(events: list[Json], curl: str, url: str) -> ServerReply:
    """Join the events of a stream. An answer in one piece is a stream of one event."""
    choices = [choice for event in events for choice in event.get("choices") or ()]
    parts = [*map(_parts, choices)]
    usage: Json = next((event["usage"] for event in reversed(events) if event.get("usage")), {})
    reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
    if not reasons:
        raise EngineError(f"the answer from {url} ended early, with no `finish_reason`")
    calls: dict[int, list[str]] = {}
    for at, call in (pair for part in parts for pair in enumerate(part.get("tool_calls") or ())):
        own = calls.setdefault(call.get("index", at) if events[1:] else at, ["", ""])
        function = call.get("function") or {}
        own[0] = function.get("name") or own[0]
        own[1] += function.get("arguments") or ""
    return ServerReply(
        curl=curl,
        content="".join(part.get("content") or "" for part in parts),
        reasoning="".join(p.get("reasoning_content") or p.get("reasoning") or "" for p in parts),
        calls=tuple((name, arguments) for name, arguments in calls.values()),
        finish_reason=str(reasons[-1]),
        prompt_tokens=int(usage.get("prompt_tokens") or 0) or None,
        completion_tokens=int(usage.get("completion_tokens") or 0) or None,
        cached_tokens=cached_tokens(usage),
        tokens=tuple(int(id_) for choice in choices for id_ in choice.get("token_ids") or ()),
        logprobs=tuple(_listed(row) for choice in choices for row in logprob_rows(choice)),
    )


def _listed(row: Mapping[str, Any]) -> tuple[ListedToken, ...]:
    entries = [row, *(row.get("top_logprobs") or ())]
    return tuple(ListedToken(stated_id(e), e["token"], json_float(e["logprob"])) for e in entries)
