"""A server that is already running and speaks OpenAI's completions API."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from quantgate.config.sampling import Sampling
from quantgate.engines.openai.api import OpenAiApi
from quantgate.engines.openai.logprobs import LogprobReader
from quantgate.engines.openai.probing import applies, probe
from quantgate.engines.openai.settings import Settings
from quantgate.engines.protocol import (
    Completion,
    EngineInfo,
    Launch,
    Load,
    Position,
    Served,
    Tokens,
)
from quantgate.engines.servers.api import Api, Driver, expecting_shape
from quantgate.engines.servers.client import Client
from quantgate.engines.servers.llama_api import LlamaApi
from quantgate.errors import InputError, nearest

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
        self._launch = launch
        self._settings = settings = Settings(**launch.variant.args)
        self._client = client = Client(
            key=settings.key(),
            key_name=settings.api_key_env,
            timeout=settings.request_timeout,
            retries=settings.retries,
        )
        self._card = self._find_model()
        self._probed: set[str] = set()
        is_llama = self._card.get("owned_by") == "llamacpp"
        self._about = client.optional_json(f"{settings.root}/{'props' if is_llama else 'version'}")
        self._api: Api
        if is_llama and self._about.get("total_slots") and not settings.scoring:
            self._api = LlamaApi(client, settings.root)
        else:
            self._api = OpenAiApi(client, settings.api, self._card["id"], LogprobReader(launch))
            probe(self._api, settings, launch.sample)
        self._driver = Driver(self._api, launch.progress)

    def describe(self) -> EngineInfo:
        meta = self._card.get("meta") or {}
        version = self._about.get("version") or self._about.get("build_info")
        route = "stepwise (llama.cpp)"
        logprobs: Literal["full", "partial", "none"] = "full"
        if isinstance(self._api, OpenAiApi):
            can = self._api.abilities
            route = f"{can.scoring}, top {can.top_logprobs}"
            if not (can.token_ids and can.logprob_ids):
                logprobs = "none" if can.scoring == "none" else "partial"
        limit = self._card.get("max_model_len") or meta.get("n_ctx")
        return EngineInfo(
            versions={str(self._card.get("owned_by", "server")): str(version or "unknown")},
            device_type="server",
            device=self._settings.api,
            dtype=None,
            quantization=None,
            bits_per_weight=round(8 * meta["size"] / meta["n_params"], 2)
            if meta.get("n_params")
            else None,
            weight_bytes=meta.get("size"),
            # Scoring has a server generate one token more.
            max_length=self._settings.max_length or (limit - 1 if limit else None),
            logprobs=logprobs,
            scores_by_decoding=isinstance(self._api, LlamaApi),
            keeps_cache=True,
            batch_size=2 * self._settings.workers * self._api.batch_size,
            settings={"served_model": self._card["id"], "scoring": route},
        )

    def expect(self, load: Load | None) -> None:
        if load:
            self._probe_sampling(load.sampling)
        # A retry would hide a failure inside a time.
        self._client.retries = 0 if load else self._settings.retries

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Completion]:
        self._probe_sampling(sampling)
        return self._driver.generate(prompts, sampling, self._settings.workers)

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        workers = self._settings.workers
        if isinstance(self._api, LlamaApi):  # More would evict each other's prompts from the slots.
            workers = min(workers, self._about["total_slots"])
        return self._driver.score(prompts, answers, top, workers)

    def serve(self, prompts: Sequence[Tokens], sampling: Sampling, concurrency: int) -> Served:
        return self._driver.serve(prompts, sampling, concurrency)

    def peak_memory(self) -> None:
        return None

    def _probe_sampling(self, sampling: Sampling) -> None:
        """Each field is probed the first time that it is used."""
        if isinstance(self._api, OpenAiApi):
            for name in _PROBED_FIELDS:
                if name not in self._probed and getattr(sampling, name) != getattr(
                    Sampling(), name
                ):
                    self._probed.add(name)
                    if not applies(self._api, name, self._launch.sample):
                        self._api.abilities.ignored.add(name)

    def _find_model(self) -> Mapping[str, Any]:
        url, wanted = f"{self._settings.api}/models", self._settings.served_model
        listing = self._client.json(url)
        with expecting_shape(url):
            cards = {str(card["id"]): card for card in listing["data"]}
        name = wanted or (next(iter(cards)) if len(cards) == 1 else self._launch.variant.model_name)
        if name not in cards:
            advice = nearest(name, cards) if cards else "It lists none."
            raise InputError(f"{url} does not list {name!r}: set `served_model`. {advice}")
        card: Mapping[str, Any] = cards[name]
        return card
