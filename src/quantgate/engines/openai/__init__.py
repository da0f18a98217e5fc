"""Any OpenAI-compatible server that is already running: its arguments, and their checks.

# openai

For the `/completions` of a server that is already running. `model` names the tokenizer. vLLM's
server and `llama-server` are tested. SGLang is asked through its own `/generate`, which was written
from its source.

Servers ignore some fields silently, so quantgate probes each field that it uses, and refuses one
that has no effect. With no logprobs, KL is unavailable and only the text is compared. For KL over
the whole vocabulary, start vLLM with `--max-logprobs 256`.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from ipaddress import ip_address
from typing import Any, Self
from urllib.parse import urlsplit

from quantgate.config.variant import Variant
from quantgate.engines.registry import EngineSpec, toggle
from quantgate.errors import InputError, nearest

# Best first.
SCORING_ROUTES = ("prompt_logprobs", "echo", "stepwise", "none")
# What is gated of a server besides its model. drift/behaviour.py says what each one means.
BEHAVIOURS = (
    *("prompt_tokens", "long_prompt", "text", "end_token", "stop_strings", "max_tokens", "marks"),
    *("streaming", "tool_calls", "json_schema", "temperature", "top_p"),
)


@dataclass(frozen=True)
class ServerSettings:
    """The arguments of the engines `openai` and `chat`."""

    #: The API's address, such as `http://HOST:8000/v1`. For `openai`, it must serve `/models`, and
    #: `/completions` from token ids.
    base_url: str = ""
    #: The server's name for the model. Unset, its only model, or else `model`.
    served_model: str = ""
    #: The variable that holds the API key. Unless you set this, a key is sent only to a server on
    #: this machine.
    api_key_env: str = "OPENAI_API_KEY"
    #: Seconds to wait for data from the server.
    request_timeout: float = 300.0
    #: How often a request is repeated after a 429, a 5xx or a reset, with back-off and
    #: `Retry-After`. A timed request is never repeated.
    retries: int = 3
    #: The prompts in each request.
    batch_size: int = 8
    #: The concurrent requests. In a timing with no `concurrency`, `workers` times `batch_size` caps
    #: the prompts in flight.
    workers: int = 4
    #: The context length. 0 takes the server's.
    max_length: int = 0
    #: How teacher-forced logprobs are asked for: `prompt_logprobs`, `echo`, `stepwise` or `none`.
    #: Unset, the best that works.
    scoring: str = ""
    #: As for `llamacpp`, if the server is `llama-server`. Other servers cache as they were started
    #: to.
    prefix_cache: bool = False
    #: For `chat`: set it to false if the server samples even at a temperature of 0.
    greedy: bool = True
    #: The [behaviours](gates.md#server-behaviours) that are not to be gated, such as
    #: `["json_schema"]`.
    skip: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, args: Mapping[str, Any]) -> Self:
        """Another host may be anyone's, so it gets a key only from a variable named for it."""
        settings = cls(**args)
        is_trusted = settings.is_local or "api_key_env" in args
        return settings if is_trusted else replace(settings, api_key_env="")

    @property
    def api(self) -> str:
        """The API's base URL. A bare host gets the customary `/v1`, and a route is left off."""
        url = re.sub("(/chat)?/completions$", "", self.base_url.rstrip("/"))
        return url if urlsplit(url).path else f"{url}/v1"

    @property
    def root(self) -> str:
        return self.api.removesuffix("/v1")

    @property
    def is_local(self) -> bool:
        host = urlsplit(self.base_url).hostname or ""
        with suppress(ValueError):
            return ip_address(host).is_loopback
        return host == "localhost"

    def key(self) -> str | None:
        key = os.environ.get(self.api_key_env, "").strip()
        if not key and self.api_key_env not in ("", ServerSettings.api_key_env):
            # Not quoted, in case the key itself was put there.
            raise InputError("the variable that `api_key_env` names is not set")
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"${self.api_key_env} holds characters that cannot be in a key")
        return key or None


def check_servers(variants: Sequence[Variant]) -> None:
    served: dict[tuple[str, str | None], Variant] = {}
    for variant in variants:
        settings = ServerSettings(**variant.args)
        try:
            url = urlsplit(settings.base_url)
            usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise InputError(
                f"{variant.id} needs the argument base_url, such as http://HOST:8000/v1"
            )
        if "@" in url.netloc or url.query or url.fragment:
            raise InputError(
                f"{variant.id}: base_url is stored with the results, so it takes no password or "
                "query. Put the key in the variable that `api_key_env` names."
            )
        if not settings.api_key_env.isidentifier():
            raise InputError(f"{variant.id}: api_key_env is the name of a variable, not the key")
        if settings.scoring and settings.scoring not in SCORING_ROUTES:
            advice = nearest(settings.scoring, SCORING_ROUTES)
            raise InputError(f"{variant.id}: unknown scoring {settings.scoring!r}. {advice}")
        if unknown := [name for name in settings.skip if name not in BEHAVIOURS]:
            advice = nearest(str(unknown[0]), BEHAVIOURS)
            raise InputError(f"{variant.id}: `skip` names no behaviour {unknown[0]!r}. {advice}")
        other = served.setdefault((settings.api, settings.served_model or variant.adapter), variant)
        if (other.model, other.quantization) != (variant.model, variant.quantization):
            raise InputError(
                f"{other.id} and {variant.id} are the same model on {settings.api}: "
                "give each its own `base_url` or `served_model` in the matrix file"
            )


ARGUMENTS = {one.name: one.type for one in fields(ServerSettings)} | {"skip": list}
SPEC = EngineSpec(
    adapter="quantgate.engines.openai.adapter:OpenAiAdapter",
    weights=None,
    streams=True,
    takes_lora=True,
    arguments={name: kind for name, kind in ARGUMENTS.items() if name != "greedy"},
    zero_allowed=("retries",),
    server_url=lambda args: ServerSettings(**args).api,
    check=check_servers,
    serving_changes=lambda args: {"prefix_cache": True, "workers": max(args.get("workers", 0), 16)},
    harmless_changes={"batch": toggle("batch_size", 3, 8)},
)
