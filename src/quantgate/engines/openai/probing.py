"""Finding out what a server does, since it may accept a field and ignore it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.engines.openai.api import OpenAiApi
from quantgate.engines.openai.settings import SCORING_ROUTES, Settings
from quantgate.engines.protocol import Tokens
from quantgate.engines.servers.api import expecting_shape
from quantgate.engines.servers.client import Refused
from quantgate.errors import EngineError, Unsupported

T = TypeVar("T")
_ONE = Sampling(max_tokens=1)
_BAD_REQUEST = (400, 422, 501)
_OPENAI_LOGPROBS = 5


def probe(api: OpenAiApi, settings: Settings, prompt: Tokens) -> None:
    """Fill in `api.abilities` and `api.batch_size`. `prompt` is a few words of plain text."""
    can = api.abilities
    first = _unless_refused(lambda: api.post([prompt], _ONE, 0))
    if first is None:
        can.extensions = False
        can.ignored = {"top_k", "repetition_penalty"}
        first = _unless_refused(lambda: api.post([prompt], _ONE, 0))
    if first is None:
        try:
            api.post([prompt], _ONE, 0)
        except Refused as error:
            raise EngineError(f"{error}. quantgate needs completions from token ids.") from None
        return
    [choice], usage = first
    if usage.get("prompt_tokens", len(prompt)) != len(prompt):
        raise EngineError(
            f"{api.url} counted {usage['prompt_tokens']} tokens in a prompt of {len(prompt)} "
            "token ids, so it does not take them as they are"
        )
    can.token_ids = bool(choice.get("token_ids"))
    # Without ids, only a lone prompt's usage tells how long its answer was.
    if can.token_ids:
        listed = _unless_refused(lambda: api.post([prompt, prompt[1:]], _ONE, 0))
        api.batch_size = settings.batch_size if listed else 1
    with expecting_shape(api.url):
        _probe_scoring(api, settings.scoring, prompt)


def _probe_scoring(api: OpenAiApi, wanted: str, prompt: Tokens) -> None:
    can = api.abilities

    def ask(**fields: object) -> dict[str, Any]:
        answer = _unless_refused(lambda: api.post([prompt], _ONE, 0, **fields))
        return answer[0][0] if answer else {}

    rows = []
    for can.top_logprobs in (MAX_LOGPROBS, _OPENAI_LOGPROBS):
        if rows := [
            row for row in api.reader.rows(ask(logprobs=can.top_logprobs)) if row["top_logprobs"]
        ]:
            break
    top = can.top_logprobs
    can.logprob_ids = bool(rows) and api.reader.stated_id(rows[0]) is not None
    works: dict[str, Callable[[], bool]] = {
        "prompt_logprobs": lambda: (
            len(ask(prompt_logprobs=top).get("prompt_logprobs") or ()) == len(prompt)
        ),
        "echo": lambda: len(api.reader.rows(ask(echo=True, logprobs=top))) == len(prompt) + 1,
        "stepwise": lambda: bool(rows),
        "none": lambda: True,
    }
    route = next((r for r in ([wanted] if wanted else SCORING_ROUTES) if works[r]()), None)
    if route is None:
        raise Unsupported(f"{api.url} cannot score by {wanted}: leave `scoring` out")
    can.scoring = route
    can.logprob_ids &= route != "none"


def applies(api: OpenAiApi, name: str, prompt: Tokens) -> bool:
    """Whether an extreme value of one sampling field changes the answer as it must."""

    def text(sampling: Sampling, seed: int = 1) -> str:
        with expecting_shape(api.url):
            return str(api.post([prompt], sampling, seed)[0][0]["text"])

    hot = Sampling(max_tokens=8, temperature=2.0)
    if name in ("top_k", "top_p"):
        # With one candidate left, the seed can make no difference.
        narrow = replace(hot, top_k=1) if name == "top_k" else replace(hot, top_p=1e-6)
        return text(narrow, 1) == text(narrow, 2)
    if name == "temperature":
        return len({text(hot, seed) for seed in (1, 2, 3)}) > 1
    # Greedy text repeats some word before long, unless that is penalized; or more, if rewarded.
    greedy = Sampling(max_tokens=24, ignore_eos=True)
    values = (2.0, 0.1) if name == "repetition_penalty" else (-2.0, 2.0)
    plain = text(greedy)
    changes: list[dict[str, Any]] = [{name: value} for value in values]
    return any(text(replace(greedy, **change)) != plain for change in changes)


def _unless_refused(request: Callable[[], T]) -> T | None:
    try:
        return request()
    except Refused as error:
        if error.status not in _BAD_REQUEST:
            raise
        return None
