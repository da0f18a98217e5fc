"""Prompts, prompt files and prompt templates."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantgate.data.records import located, read_records
from quantgate.errors import InputError, nearest
from quantgate.files import shipped_root
from quantgate.text import read_text

_BODIES = ("prompt", "messages", "text")
_COLUMNS = (*_BODIES, "id", "tags", "system", "tools")
_PLACEHOLDER = re.compile(r"\{(\w[\w -]*)\}")


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """Either `messages`, which go through the chat template, or `text` to be continued as it is."""

    messages: Sequence[Mapping[str, Any]] = ()
    text: str | None = None
    tools: Sequence[Mapping[str, Any]] = ()
    id: str = ""
    tags: Sequence[str] = ()

    def __post_init__(self) -> None:
        if bool(self.messages) == bool(self.text):
            raise InputError("a prompt needs either messages or text")

    @property
    def gist(self) -> str:
        """The text that identifies this prompt in a report: its last message."""
        return self.text or str(self.messages[-1].get("content"))


def read_prompts(path: str | None) -> list[Prompt]:
    """Read a prompt file, or the shipped one."""
    file = Path(path) if path else shipped_root() / "fixtures" / "prompts" / "default.jsonl"
    prompts: dict[str, Prompt] = {}
    for number, (place, fields) in enumerate(read_records(file, _COLUMNS), 1):
        prompt = prompt_from(place, fields, number)
        if prompt.id in prompts:
            raise InputError(f"{place}: the id {prompt.id!r} is used twice")
        prompts[prompt.id] = prompt
    if not prompts:
        raise InputError(f"{file} holds no prompts")
    return list(prompts.values())


def prompt_from(place: str, fields: Mapping[str, Any], number: int = 1) -> Prompt:
    """The prompt in one row. `place` is for messages, and `number` makes the default id."""
    with located(place):
        bodies = [name for name in _BODIES if name in fields]
        if bodies and all(_blank(fields[name]) for name in bodies):
            raise InputError(f"`{bodies[0]}` is empty")
        return _prompt({k: v for k, v in fields.items() if not _blank(v)}, number)


def _blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _prompt(fields: dict[str, Any], number: int) -> Prompt:
    bodies = [name for name in _BODIES if name in fields]
    if len(bodies) != 1:
        stray = next((key for key in fields if key not in _COLUMNS), None)
        hint = f" Found {stray!r}. {nearest(stray, _BODIES)}" if stray and not bodies else ""
        raise InputError(f"give exactly one of `prompt`, `messages` and `text`.{hint}")
    for name in ("prompt", "text", "system"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"`{name}` must be a string")
    if "text" in fields and ("system" in fields or "tools" in fields):
        raise InputError("`text` is sent with no chat template, so it takes no system or tools")
    messages = _objects(fields, "messages")
    if not all(isinstance(m.get("role"), str) and m["role"].strip() for m in messages):
        raise InputError("each message needs a `role`")
    if any("content" not in m and "tool_calls" not in m for m in messages):
        raise InputError("each message needs `content` or `tool_calls`")
    if "prompt" in fields:
        messages = [{"role": "user", "content": fields["prompt"]}]
    if "system" in fields:
        messages = [{"role": "system", "content": fields["system"]}, *messages]
    tags = fields.get("tags", [])
    return Prompt(
        messages=messages,
        text=fields.get("text"),
        tools=_objects(fields, "tools"),
        id=str(fields.get("id", f"prompt-{number}")).strip(),
        tags=[
            str(tag).strip() for tag in (tags if isinstance(tags, list) else str(tags).split(","))
        ],
    )


def _objects(fields: dict[str, Any], name: str) -> list[dict[str, Any]]:
    value = fields.get(name, [])
    if isinstance(value, str):  # A table's cell holds it as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            value = None
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"`{name}` must be a list of objects")
    return value


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(_PLACEHOLDER.findall(template)))


def fill(template: str, values: Mapping[str, str]) -> str:
    """Fill in each `{name}`. Other braces, and braces in the values, are left as they are."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)


def read_template(path: Path) -> str:
    return read_text(path, max_characters=1_000_000).strip()


def require_placeholder(template: str, name: str, where: object) -> str:
    if name not in placeholders(template):
        raise InputError(f"{where} has no {{{name}}}, so the model would never see the text")
    return template
