"""Connects to an OpenAI-compatible server, and probes which request fields it applies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from quantgate.config.sampling import MAX_LOGPROBS, WIDE_LOGPROBS, Sampling
from quantgate.engines.completions import Api
from quantgate.engines.http import Client, Refused, expecting_shape
from quantgate.engines.llamacpp.api import LlamaApi
from quantgate.engines.openai import SCORING_ROUTES, ServerSettings
from quantgate.engines.openai.api import ONE_TOKEN, Choice, OpenAiApi, logprob_rows, stated_id
from quantgate.engines.protocol import EngineInfo, Launch, Load, Tokens
from quantgate.errors import EngineError, InputError, Unsupported, nearest

_BAD_REQUEST = (400, 422, 501)
_OPENAI_LOGPROBS = 5
_PROBED_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class OpenAiAdapter:
    def __init__(self, launch: Launch) -> None:
        self._settings = settings = ServerSettings(**launch.variant.args)
        self._client = client = Client(
            key=settings.key(),
            key_name=settings.api_key_env,
            timeout=settings.request_timeout,
            retries=settings.retries,
        )
        self._card = self._find_model(launch.variant.model_name)
        is_llama = self._card.get("owned_by") == "llamacpp"
        self._about = client.optional_json(f"{settings.root}/{'props' if is_llama else 'version'}")
        slots = self._about.get("total_slots")
        api: Api
        if is_llama and slots and not settings.scoring:
            api = LlamaApi(client, settings.root, launch, settings.workers, slots)
        else:
            api = _ProbedApi(client, settings, self._card["id"], launch)
        self._api = api
        self.generate, self.score, self.serve = api.generate, api.score, api.serve

    def describe(self) -> EngineInfo:
        meta = self._card.get("meta") or {}
        version = self._about.get("version") or self._about.get("build_info")
        limit = self._card.get("max_model_len") or meta.get("n_ctx")
        bits = round(8 * meta["size"] / meta["n_params"], 2) if meta.get("n_params") else None
        return EngineInfo(
            versions={str(self._card.get("owned_by", "server")): str(version or "unknown")},
            device_type="server",
            device=self._settings.api,
            dtype=None,
            quantization=None,
            bits_per_weight=bits,
            weight_bytes=meta.get("size"),
            # Scoring makes the server generate one extra token.
            max_length=self._settings.max_length or (limit - 1 if limit else None),
            logprobs=self._api.logprobs,
            beyond_top=self._api.beyond_top,
            scores_by_decoding=self._api.scores_by_decoding,
            keeps_cache=True,
            batch_size=2 * self._settings.workers * self._api.batch_size,
            max_in_flight=self._settings.workers * self._api.batch_size,
            settings={"served_model": self._card["id"], "scoring": self._api.scoring},
        )

    def expect(self, load: Load | None) -> None:
        if load:
            self._api.require(load.sampling)
        # A retry would hide a failure inside a timing.
        self._client.retries = 0 if load else self._settings.retries

    def peak_memory(self) -> None:
        return None

    def _find_model(self, default: str) -> Mapping[str, Any]:
        url, wanted = f"{self._settings.api}/models", self._settings.served_model
        listing = self._client.json(url)
        with expecting_shape(url):
            cards = {str(card["id"]): card for card in listing["data"]}
        name = wanted or (next(iter(cards)) if len(cards) == 1 else default)
        if name not in cards:
            advice = nearest(name, cards) if cards else "It lists none."
            raise InputError(f"{url} does not list {name!r}: set `served_model`. {advice}")
        card: Mapping[str, Any] = cards[name]
        return card


class _ProbedApi(OpenAiApi):
    """Finds out what the server supports by sending it a few words of plain text."""

    def __init__(
        self, client: Client, settings: ServerSettings, model: str, launch: Launch
    ) -> None:
        super().__init__(client, settings, model, launch)
        self._is_applied = cache(self._probe_field)
        prompt = launch.sample
        first = self._try_post([prompt])
        if first is None:
            self._extensions = False
            try:
                first = self.post([prompt], ONE_TOKEN)
            except Refused as error:
                raise EngineError(f"{error}. quantgate needs completions from token ids.") from None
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

    def require(self, sampling: Sampling) -> None:
        """A server may accept a field and ignore it, so each is probed when first used."""
        for name in _PROBED_FIELDS:
            is_used = getattr(sampling, name) != getattr(Sampling(), name)
            if is_used and not self._is_applied(name):
                raise InputError(f"{self.url} does not apply {name}")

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

    def _probe_field(self, name: str) -> bool:
        """Whether an extreme value of one sampling field changes the answer as it must."""

        def text(sampling: Sampling, seed: int = 1) -> str:
            choices, _ = self.post([self._launch.sample], replace(sampling, seed=seed))
            with expecting_shape(self.url):
                return str(choices[0]["text"])

        if name in ("top_k", "repetition_penalty") and not self._extensions:
            return False
        hot = Sampling(max_tokens=8, temperature=2.0)
        if name in ("top_k", "top_p"):
            # With one candidate left, the seed can make no difference.
            narrow = replace(hot, top_k=1) if name == "top_k" else replace(hot, top_p=1e-6)
            return text(narrow, 1) == text(narrow, 2)
        if name == "temperature":
            return len({text(hot, seed) for seed in (1, 2, 3)}) > 1
        # Greedy text soon repeats a token, so a strong penalty or reward for that changes it.
        greedy = Sampling(max_tokens=24, ignore_eos=True)
        values = (2.0, 0.1) if name == "repetition_penalty" else (-2.0, 2.0)
        plain = text(greedy)
        changes: list[dict[str, Any]] = [{name: value} for value in values]
        return any(text(replace(greedy, **change)) != plain for change in changes)

    def _try_post(
        self, prompts: Sequence[Tokens], **fields: object
    ) -> tuple[list[Choice], dict[str, Any]] | None:
        """Ask for one token. None if the server rejects the request as malformed or unsupported."""
        try:
            return self.post(prompts, ONE_TOKEN, **fields)
        except Refused as error:
            if error.status not in _BAD_REQUEST:
                raise
            return None
