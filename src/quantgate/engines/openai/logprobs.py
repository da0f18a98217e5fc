"""The shapes in which servers return logprobs."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from quantgate.engines.protocol import Launch, Position

_ID_PREFIX = "token_id:"


class LogprobReader:
    """Gives each token its id. One that is known only by a text that several share is dropped."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def rows(self, choice: Mapping[str, Any]) -> list[dict[str, Any]]:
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

    def position(self, token: int, row: Mapping[str, Any], is_own: bool) -> Position:
        """`is_own`: whether the row's own `logprob` is that of `token`."""
        entries = ((self._id(entry), _number(entry["logprob"])) for entry in row["top_logprobs"])
        top = {id_: value for id_, value in entries if id_ is not None}
        return Position(
            token, _number(row["logprob"]) if is_own else top.get(token), tuple(top.items())
        )

    def stated_id(self, entry: Mapping[str, Any]) -> int | None:
        if "id" in entry:
            return int(entry["id"])
        text: str = entry["token"]
        return int(text.removeprefix(_ID_PREFIX)) if text.startswith(_ID_PREFIX) else None

    def _id(self, entry: Mapping[str, Any]) -> int | None:
        stated = self.stated_id(entry)
        return self._ids_by_text.get(entry["token"]) if stated is None else stated

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        from quantgate.data.tokenizer import Tokenizer

        return Tokenizer(
            Path(self._launch.tokenizer), self._launch.variant.trust_remote_code
        ).ids_by_text()


def prompt_position(token: int, row: Mapping[str, Any]) -> Position:
    """From vLLM's `prompt_logprobs`, which are keyed by id and always hold the prompt's token."""
    top = {int(id_): _number(entry["logprob"]) for id_, entry in row.items()}
    return Position(token, top[token], tuple(top.items()))


def _number(value: Any) -> float:
    # JSON has no NaN: servers write null for it.
    return math.nan if value is None else float(value)
