"""Runs conversations on a server's `/chat/completions`."""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from quantgate.config.sampling import Sampling
from quantgate.engines.completions import Api, ApiRequest
from quantgate.engines.openai import ServerSettings
from quantgate.engines.openai.endpoint import Endpoint
from quantgate.engines.openai.server import SamplingProbe, Server
from quantgate.engines.protocol import (
    Completion,
    Conversation,
    EngineInfo,
    Launch,
    Load,
    Position,
    Question,
    ServerReply,
    Tokens,
)
from quantgate.errors import EngineError, InputError

if TYPE_CHECKING:
    from quantgate.data.tokenizer import Tokenizer

# Hosted providers limit the rate of requests, so more tries are made than on one's own server.
_RETRIES = 6
_SAMPLE = Conversation.of((), {"messages": [{"role": "user", "content": "Tell me a story."}]})


class ChatAdapter(Api):
    logprobs = "none"

    def __init__(self, launch: Launch) -> None:
        settings = ServerSettings.of({"retries": _RETRIES, **launch.variant.args})
        self._launch, self._server = launch, Server(settings, launch.variant)
        url, client = f"{settings.api}/chat/completions", self._server.client
        super().__init__(client, url, settings.workers, launch.progress)
        self._endpoint = Endpoint(client, url, self._server.model, _SAMPLE)
        self._is_greedy = self._endpoint.accepts("temperature") and settings.greedy
        self._sampling_probe = SamplingProbe(url, self._sample_answer)

    def describe(self) -> EngineInfo:
        return self._server.describe(
            logprobs=self.logprobs,
            decodes_greedily=self._is_greedy,
            batch_size=4 * self._workers,
            max_in_flight=self._workers,
            settings={"served_model": self._server.model},
        )

    def ask(self, questions: Sequence[Question]) -> list[ServerReply]:
        return self.each(self._endpoint.ask, questions)

    def require_sampling(self, sampling: Sampling) -> None:
        if self._is_greedy:
            self._sampling_probe.require(sampling)
        elif sampling.temperature != 1:
            raise InputError(f"{self.url} takes no temperature but 1: set that for this workload")

    def expect(self, load: Load | None) -> None:
        if load:
            self.require_sampling(load.sampling)
        self._server.set_timed(load is not None)

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        raise InputError(f"{self.url} cannot score text that it has not written")

    def peak_memory(self) -> None:
        return None

    def _complete(self, requests: Sequence[ApiRequest]) -> list[Completion]:
        [(prompt, sampling)] = requests
        return [self._completion(prompt, self._endpoint.ask(Question(prompt, sampling)))]

    def _stream(self, prompt: Tokens, sampling: Sampling) -> Completion:
        seen = count(1)
        reply = self._endpoint.ask(
            Question(prompt, sampling, stream=True),
            on_token=lambda: self._under_way(min(next(seen) / sampling.max_tokens, 1.0)),
        )
        return self._completion(prompt, reply)

    def _completion(self, prompt: Tokens, reply: ServerReply) -> Completion:
        if reply.refusal:
            raise EngineError(reply.refusal)
        if reply.finish_reason not in ("stop", "length", "tool_calls"):
            raise EngineError(f"{self.url} ended an answer with {reply.finish_reason!r}")
        text = reply.content
        if reply.reasoning or reply.calls:
            text = self._tokenizer.as_written(prompt, reply.reasoning, text, reply.calls)
        return Completion(
            tokens=(),
            text=text,
            token_count=reply.completion_tokens or len(self._tokenizer.encode_text(text)),
            finish_reason="length" if reply.finish_reason == "length" else "stop",
            times=reply.times,
            first_tokens=reply.first_tokens,
            cached_tokens=reply.cached_tokens,
        )

    def _sample_answer(self, sampling: Sampling) -> str | None:
        reply = self._endpoint.ask(Question(_SAMPLE, sampling))
        return None if reply.refusal else reply.reasoning + reply.content

    @cached_property
    def _tokenizer(self) -> "Tokenizer":
        from quantgate.data.tokenizer import Tokenizer

        variant, folder = self._launch.variant, Path(self._launch.tokenizer)
        return Tokenizer(folder, variant.trust_remote_code, variant.chat_template_kwargs)
