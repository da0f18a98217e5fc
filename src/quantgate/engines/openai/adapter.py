"""Connects to an OpenAI-compatible server, and probes which request fields it applies."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from quantgate.config.sampling import MAX_LOGPROBS, WIDE_LOGPROBS, Sampling
from quantgate.engines.completions import Api
from quantgate.engines.http import Client, Refused, expecting_shape
from quantgate.engines.llamacpp.api import LlamaApi
from quantgate.engines.openai import SCORING_ROUTES, ServerSettings
from quantgate.engines.openai.api import (
    ONE_TOKEN,
    Choice,
    OpenAiApi,
    extensions,
    logprob_rows,
    stated_id,
)
from quantgate.engines.openai.endpoint import Endpoint
from quantgate.engines.openai.server import SamplingProbe, Server
from quantgate.engines.openai.sglang import SglangApi
from quantgate.engines.protocol import EngineInfo, Launch, Load, Question, ServerReply, Tokens
from quantgate.engines.vllm import SPECULATION_COUNTERS
from quantgate.errors import EngineError, InputError, Unsupported

_OPENAI_LOGPROBS = 5


class OpenAiAdapter:
    def __init__(self, launch: Launch) -> None:
        settings = ServerSettings.of(launch.variant.args)
        self._server = server = Server(settings, launch.variant)
        client, slots = server.client, server.about.get("total_slots")
        api: Api
        if server.kind == "llamacpp" and slots and not settings.scoring:
            api = LlamaApi(client, settings.root, launch, settings.workers, slots)
        elif server.kind == "sglang" and server.about and not settings.scoring:
            api = SglangApi(client, settings, server.model, launch)
        else:
            api = _ProbedApi(client, settings, server.model, launch)
        self._api = api
        self._endpoint = Endpoint(
            client, f"{settings.api}/completions", server.model, launch.sample
        )
        self.generate, self.score, self.serve = api.generate, api.score, api.serve

    def describe(self) -> EngineInfo:
        server, api = self._server, self._api
        in_flight = server.settings.workers * api.batch_size
        return server.describe(
            logprobs=api.logprobs,
            beyond_top=api.beyond_top,
            scores_by_decoding=api.scores_by_decoding,
            batch_size=2 * in_flight,
            max_in_flight=in_flight,
            settings={"served_model": server.model, "scoring": api.scoring},
        )

    def ask(self, questions: Sequence[Question]) -> list[ServerReply]:
        return self._api.each(self._endpoint.ask, questions)

    def expect(self, load: Load | None) -> None:
        if load:
            self._api.require_sampling(load.sampling)
        self._server.set_timed(load is not None)

    def speculation(self) -> tuple[int, int]:
        """From vLLM's Prometheus counters, which also count what others ask of the server."""
        server = self._server
        page = (
            server.client.optional_text(f"{server.settings.root}/metrics")
            if server.kind == "vllm"
            else ""
        )
        lines = (
            re.findall(rf"(?m)^{name}_total(?:{{.*}})? (\d\S*)", page)
            for name in SPECULATION_COUNTERS
        )
        drafted, accepted = (int(sum(map(float, values))) for values in lines)
        return drafted, accepted

    def peak_memory(self) -> None:
        return None


class _ProbedApi(OpenAiApi):
    """Finds out what the server supports by sending it a few words of plain text."""

    def __init__(
        self, client: Client, settings: ServerSettings, model: str, launch: Launch
    ) -> None:
        super().__init__(client, settings, model, launch)
        self._sampling_probe = SamplingProbe(self.url, self._sample_answer)
        prompt = launch.sample
        first = self._try_post([prompt])
        if first is None:
            self._refused = every = extensions(ONE_TOKEN)
            try:
                first = self.post([prompt], ONE_TOKEN)
            except Refused as error:
                raise EngineError(f"{error}. quantgate needs completions from token ids.") from None
            self._refused = [k for k in every if not self._try_post([prompt], **{k: every[k]})]
            first = self.post([prompt], ONE_TOKEN)
        [choice], usage = first
        if usage.get("prompt_tokens", len(prompt)) != len(prompt):
            raise EngineError(
                f"{self.url} counted {usage['prompt_tokens']} tokens in a prompt of {len(prompt)} "
                "token ids, so it does not take them as they are"
            )
        self._token_ids = bool(choice.get("token_ids"))
        # Without ids, an answer's length comes from the usage, which needs one prompt in each call.
        if self._token_ids and self._try_post([prompt, prompt[1:]]):
            self.batch_size = settings.batch_size
        with expecting_shape(self.url):
            self._probe_scoring(settings.scoring, prompt)

    def require_sampling(self, sampling: Sampling) -> None:
        if sampling.ignore_eos and "ignore_eos" in self._refused:
            raise InputError(
                f"{self.url} refuses `ignore_eos`, without which its answers have no fixed length. "
                'Time it with engine = "chat".'
            )
        self._sampling_probe.require(sampling)

    def _probe_scoring(self, wanted: str, prompt: Tokens) -> None:
        def ask(**fields: object) -> Choice:
            answer = self._try_post([prompt], **fields)
            return answer[0][0] if answer else {}

        for top in (MAX_LOGPROBS, _OPENAI_LOGPROBS):
            if rows := [row for row in logprob_rows(ask(logprobs=top)) if row["top_logprobs"]]:
                break
        works: dict[str, Callable[[], bool]] = {
            "prompt_logprobs": lambda: (
                len(ask(prompt_logprobs=top).get("prompt_logprobs") or ()) == len(prompt)
            ),
            "echo": lambda: len(logprob_rows(ask(echo=True, logprobs=top))) == len(prompt) + 1,
            "stepwise": lambda: bool(rows),
            "none": lambda: True,
        }
        route = next((r for r in ([wanted] if wanted else SCORING_ROUTES) if works[r]()), None)
        if route is None:
            raise Unsupported(f"{self.url} cannot score by {wanted}: leave `scoring` out")
        self._route, self._top_logprobs = route, top
        self.scoring = f"{route}, top {top}"
        if route == "none":
            self.logprobs = "none"
        elif not rows or stated_id(rows[0]) is None or not self._token_ids:
            self.logprobs = "partial"
        elif top == MAX_LOGPROBS:  # vLLM's server lists more under `--max-logprobs`.
            wide = [row["top_logprobs"] for row in logprob_rows(ask(logprobs=WIDE_LOGPROBS))]
            if wide and len(wide[0]) >= WIDE_LOGPROBS:
                self._top_logprobs, self.beyond_top = WIDE_LOGPROBS, "wide"

    def _sample_answer(self, sampling: Sampling) -> str | None:
        if sampling.top_k and "top_k" in self._refused:
            return None
        choices, _ = self.post([self._launch.sample], sampling)
        with expecting_shape(self.url):
            return str(choices[0]["text"])

    def _try_post(
        self, prompts: Sequence[Tokens], **fields: object
    ) -> tuple[list[Choice], dict[str, Any]] | None:
        """Ask for one token. None if the server rejects the request as malformed or unsupported."""
        try:
            return self.post(prompts, ONE_TOKEN, **fields)
        except Refused as error:
            if not error.is_unsupported:
                raise
            return None
