"""Prompt templates: `{name}` is filled in, and every other brace is literal."""

import re
from collections.abc import Mapping
from pathlib import Path

from quantgate.errors import InputError
from quantgate.text import read_text

_PLACEHOLDER = re.compile(r"\{(\w[\w -]*)\}")


def placeholders(template: str) -> list[str]:
    return list(dict.fromkeys(_PLACEHOLDER.findall(template)))


def fill(template: str, values: Mapping[str, str]) -> str:
    # In one pass, so that braces in a value are never taken for placeholders.
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)


def read_template(path: Path) -> str:
    return read_text(path, max_characters=1_000_000).strip()


def require_placeholder(template: str, name: str, where: object) -> str:
    if name not in placeholders(template):
        raise InputError(f"{where} has no {{{name}}}, so the model would never see the text")
    return template
