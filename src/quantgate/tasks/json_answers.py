"""JSON inside a model's text."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from quantgate.tasks.answers import after_thinking

_OPENING = re.compile(r"[{\[]")
# Each attempt can read to the end of the text, so their number is bounded.
_ATTEMPTS = 200


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def json_values(output: str) -> Iterator[Any]:
    """Each outermost valid object or array, whether in a code fence or among prose."""
    text, decoder, reached = after_thinking(output), json.JSONDecoder(parse_constant=_refuse), 0
    for match in islice((m for m in _OPENING.finditer(text) if m.start() >= reached), _ATTEMPTS):
        try:
            value, reached = decoder.raw_decode(text, match.start())
            json.dumps(value, ensure_ascii=False).encode()  # Half a character cannot be stored.
        except json.JSONDecodeError as error:
            reached = error.pos  # What is nested in a broken value is not an answer.
        except (ValueError, RecursionError):
            continue
        else:
            yield value
