"""A running server: the model that it lists, and what it says about itself."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant, portable_name
from quantgate.engines.http import Client, Refused, expecting_shape
from quantgate.engines.lora import require_effect
from quantgate.engines.openai import ServerSettings
from quantgate.engines.protocol import EngineInfo
from quantgate.errors import InputError, nearest

# By the kind of server, the page that gives its version.
_ABOUT = {"llamacpp": "props", "sglang": "server_info", "ollama": "api/version"}
_PROBED_FIELDS = (
    *("temperature", "top_p", "top_k"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Server:
    def __init__(self, settings: ServerSettings, variant: Variant) -> None:
        self.settings = settings
        self.client = Client(
            key=settings.key(),
            key_name=settings.api_key_env,
            timeout=settings.request_timeout,
            retries=settings.retries,
        )
        # A server that is down should not look like a model that is slow to load.
        self.client.retries = min(settings.retries, ServerSettings.retries)
        self._card = self._find_model(variant)
        self.client.retries = settings.retries
        owner = str(self._card.get("owned_by", "server"))
        # Ollama gives as the owner the namespace of the model, which is "library" by default.
        self.model, self.kind = self._card["id"], "ollama" if owner == "library" else owner
        page = _ABOUT.get(self.kind, "version")
        self.about = self.client.optional_json(f"{settings.root}/{page}")
        if variant.adapter:
            self._require_lora(variant)

    def describe(self, **fields: Any) -> EngineInfo:
        """What all servers have in common, with an engine's own `fields`."""
        meta = self._card.get("meta") or {}
        version = self.about.get("version") or self.about.get("build_info")
        limit = self._card.get("max_model_len") or meta.get("n_ctx")
        bits = round(8 * meta["size"] / meta["n_params"], 2) if meta.get("n_params") else None
        return EngineInfo(
            versions={self.kind: str(version or "unknown")},
            device_type="server",
            device=self.settings.api,
            dtype=None,
            quantization=None,
            bits_per_weight=bits,
            weight_bytes=meta.get("size"),
            # Scoring makes the server generate one extra token.
            max_length=self.settings.max_length or (limit - 1 if limit else None),
            keeps_cache=True,
            replies=True,
            **fields,
        )

    def set_timed(self, is_timed: bool) -> None:
        """A retry would hide a failure inside a timing."""
        self.client.retries = 0 if is_timed else self.settings.retries

    def _require_lora(self, variant: Variant) -> None:
        """vLLM and SGLang list the model under an adapter as its `parent`, to compare it with."""
        url, parent = f"{self.settings.api}/completions", self._card.get("parent")

        def top_logprobs(uses_lora: bool) -> list[float]:
            body = {"prompt": "Once there was", "max_tokens": 1, "temperature": 0, "logprobs": 5}
            answer = self.client.json(url, body | {"model": self.model if uses_lora else parent})
            with expecting_shape(url):
                return [*answer["choices"][0]["logprobs"]["top_logprobs"][0].values()]

        if parent:
            require_effect(self.model, top_logprobs)
        elif not variant.has_adapter_files:
            raise InputError(
                f"{self.settings.api} does not list {self.model!r} as an adapter. If it is one, "
                "give its folder as `adapter` and its name as `served_model`, so that the server "
                "can be compared with the model and that adapter."
            )

    def _find_model(self, variant: Variant) -> Mapping[str, Any]:
        url = f"{self.settings.api}/models"
        wanted = self.settings.served_model or portable_name(variant.adapter or "")
        try:
            with expecting_shape(url):
                cards = {str(card["id"]): card for card in self.client.json(url)["data"]}
        except Refused as error:
            if not (wanted and error.is_unsupported):
                raise
            return {"id": wanted}  # A gateway need not list its models.
        name = wanted or (next(iter(cards)) if len(cards) == 1 else variant.model_name)
        # Ollama lists each name with its tag.
        card: Mapping[str, Any] | None = cards.get(name) or cards.get(f"{name}:latest")
        if card is None:
            advice = nearest(name, cards) if cards else "It lists none."
            verb = "correct" if self.settings.served_model else "set"
            raise InputError(f"{url} does not list {name!r}: {verb} `served_model`. {advice}")
        return card


class SamplingProbe:
    """A server may accept a sampling field and ignore it, so each is tried when first used."""

    def __init__(self, url: str, answer: Callable[[Sampling], str | None]) -> None:
        """`answer` gives the server's text for a fixed prompt, or None if it refuses."""
        self._url, self._answer = url, answer
        self._applied: dict[str, bool] = {}

    def require(self, sampling: Sampling) -> None:
        for name in _PROBED_FIELDS:
            if getattr(sampling, name) == getattr(Sampling(), name):
                continue
            if name not in self._applied:
                self._applied[name] = self._is_applied(name)
            if not self._applied[name]:
                raise InputError(f"{self._url} does not apply {name}")

    def _is_applied(self, name: str) -> bool:
        """Whether an extreme value of the field changes the answer as it must."""

        def texts(sampling: Sampling, seeds: int) -> set[str | None]:
            return {self._answer(replace(sampling, seed=n)) for n in range(1, seeds + 1)}

        hot = Sampling(max_tokens=8, temperature=2.0)
        if name in ("top_k", "top_p"):
            # With one candidate left, the seed can make no difference.
            found = texts(replace(hot, top_k=1) if name == "top_k" else replace(hot, top_p=1e-6), 2)
            return len(found) == 1 and None not in found
        if name == "temperature":
            return len(texts(hot, 3)) > 1
        # Greedy text soon repeats a token, so a strong penalty or reward for that changes it.
        greedy = Sampling(max_tokens=24, ignore_eos=True)
        values = (2.0, 0.1) if name == "repetition_penalty" else (-2.0, 2.0)
        unchanged = texts(greedy, 1) | {None}
        changes: list[dict[str, Any]] = [{name: value} for value in values]
        return any(texts(replace(greedy, **change), 1) - unchanged for change in changes)
