"""Parses tool calls, in the format that a model's chat template writes them.

The format is learnt by having the template render a known call, so no model is named here.
"""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from quantgate.data.thinking import MARK
from quantgate.errors import InputError

# By tool, the JSON schema of its arguments.
Schemas = Mapping[str, Mapping[str, Any]]
# A reply with more calls than this is a loop.
MOST_CALLS = 64
_NAME = r"[\w.-]{1,128}"
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CONSTANTS = {"true": True, "false": False, "null": None}
_BAD_SYNTAX = (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError)
# Python's parser is given this much text at most.
_LONGEST_EXPRESSION = 100_000


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallFormat(ABC):
    def parse(self, reply: str, schemas: Schemas) -> list[Call] | None:
        """The calls in `reply`. None if it attempts one that a server could not parse."""
        try:
            calls = []
            for call in self._calls(reply, schemas):
                calls.append(call)
                if len(calls) > MOST_CALLS or not isinstance(call.arguments, dict):
                    return None
            json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
        except _BAD_SYNTAX:
            return None
        names = "|".join(map(re.escape, schemas))
        attempt = rf"""name\W{{1,5}}(?:{names})["']|\b(?:{names})[({{]|=(?:\w+\.)?(?:{names})\b"""
        if not calls and names and re.search(attempt, reply):
            return None
        return calls

    @abstractmethod
    def _calls(self, reply: str, schemas: Schemas) -> Iterator[Call]:
        """Yield each call in `reply`. May raise any of `_BAD_SYNTAX`."""


def _after(opener: str, reply: str) -> list[str]:
    """The text that follows each `opener`, up to the next one."""
    return reply.split(opener)[1:]


def _json_at(text: str, at: int) -> tuple[Any, int]:
    return json.JSONDecoder().raw_decode(text, at)


@dataclass(frozen=True)
class _JsonObjects(CallFormat):
    """`OPENER{"name": NAME, "arguments": {...}}`, or a list of those. Llama has no opener."""

    opener: str = ""
    # The template's own keys. With no `name_key`, a call is `{NAME: {...}}`.
    name_key: str = "name"
    arguments_key: str = "arguments"

    def _calls(self, reply: str, schemas: Schemas) -> Iterator[Call]:
        opening = rf"{re.escape(self.opener)}\s*(?=\S|\Z)"
        if not self.opener:
            first = re.escape(self.name_key) or "|".join(map(re.escape, schemas))
            opening = rf"""(?=\{{\s*"(?:type"\s*:\s*"function"\s*,\s*")?(?:{first})"\s*:)"""
        pattern, at = re.compile(opening), 0
        while found := pattern.search(reply, at):
            value, at = _json_at(reply, found.end())
            for one in value if isinstance(value, list) and value else [value]:
                if not self.name_key:
                    yield from (Call(*pair) for pair in dict(one).items())
                    continue
                keys = [key for key in (self.arguments_key, *_ARGUMENT_KEYS) if key in one]
                # With no opener, other JSON that has a `name` is an answer in words.
                if self.opener or keys or one[self.name_key] in schemas:
                    arguments = one[keys[0]] if keys else {}
                    given = json.loads(arguments) if isinstance(arguments, str) else arguments
                    yield Call(str(one[self.name_key]), given)


@dataclass(frozen=True)
class _NameThenJson(CallFormat):
    """`OPENER NAME ... {...}`, as in harmony and Mistral's later models."""

    opener: str

    def _calls(self, reply: str, schemas: Schemas) -> Iterator[Call]:
        for text in _after(self.opener, reply):
            head = _matched(rf"\s*({_NAME})[^{{}}]{{0,200}}", text)
            yield Call(head[1], _json_at(text, head.end())[0])


@dataclass(frozen=True)
class _Tagged(CallFormat):
    """Each argument between tags, as bare text. The schema tells a string from a number."""

    opener: str
    before_key: str
    before_value: str
    after_value: str
    # What ends a call.
    closer: str

    def _calls(self, reply: str, schemas: Schemas) -> Iterator[Call]:
        for text in _after(self.opener, reply):
            name = _matched(rf"\s*({_NAME})", text)[1]
            if self.closer not in text:
                raise ValueError(text)
            kinds, arguments = schemas.get(name, {}).get("properties", {}), {}
            for part in _after(self.before_key, text):
                head = _matched(rf"({_NAME}){self.before_value}\n?", part)
                value = part[head.end() : part.rindex(self.after_value)].removesuffix("\n")
                arguments[head[1]] = _typed(value, kinds.get(head[1]))
            yield Call(name, arguments)


def _typed(text: str, schema: object) -> Any:
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    kinds = str([one.get("type") or one.get("enum") for one in options if isinstance(one, dict)])
    is_text = "string" in kinds or repr(text) in kinds
    if not is_text or (text.strip() == "null" and "null" in kinds):
        for read in (json.loads, _python_value):
            with suppress(*_BAD_SYNTAX):
                return read(text.strip())
    return text


@dataclass(frozen=True)
class _Pythonic(CallFormat):
    """`OPENER[NAME(key=value), ...]CLOSER`, or one call a line."""

    opener: str
    closer: str

    def _calls(self, reply: str, schemas: Schemas) -> Iterator[Call]:
        for text in _after(self.opener, reply):
            source = text[:_LONGEST_EXPRESSION].partition(self.closer)[0].strip()
            for line in ast.parse(source).body or [ast.Pass()]:
                value = getattr(line, "value", None)
                for call in value.elts if isinstance(value, ast.List | ast.Tuple) else [value]:
                    if not isinstance(call, ast.Call) or call.args:
                        raise ValueError(source)
                    arguments = {str(one.arg): _literal(one.value) for one in call.keywords}
                    yield Call(ast.unparse(call.func), arguments)


@dataclass(frozen=True)
class _BareKeys(CallFormat):
    """`OPENER NAME{key:QUOTE text QUOTE}`: JSON with bare keys and a token for the quote."""

    opener: str
    quote: str

    def _calls(self, reply: str, schemas: Schemas) -> Iterator[Call]:
        for text in _after(self.opener, reply):
            head = _matched(rf"\s*({_NAME})\s*", text)
            parts = text[head.end() :].split(self.quote)
            as_json = "".join(
                json.dumps(part) if n % 2 else re.sub(rf"([{{,]\s*)({_NAME}):", r'\1"\2":', part)
                for n, part in enumerate(parts)
            )
            yield Call(head[1], _json_at(as_json, 0)[0])


def _matched(pattern: str, text: str) -> re.Match[str]:
    if found := re.match(pattern, text):
        return found
    raise ValueError(text[:100])


def _python_value(text: str) -> Any:
    return _literal(ast.parse(text[:_LONGEST_EXPRESSION], mode="eval").body)


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_CONSTANTS[node.id])


def _literal(node: ast.expr) -> Any:
    return json.loads(json.dumps(ast.literal_eval(_JsonConstants().visit(node))))


# For a template that writes no calls. Its prompt asks for JSON.
PLAIN_JSON: CallFormat = _JsonObjects()

_SIMPLE = Call("probe_tool", {"alpha": "first_value", "beta": "second_value"})
_RICH = Call("probe_tool", {"alpha": "two words", "count": 7, "list": ["x", {"y": True}]})
_TYPES = {"alpha": "string", "beta": "string", "count": "integer", "list": "array"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in _TYPES.items()},
}


def format_of(render: Callable[[Call, Mapping[str, Any]], str]) -> CallFormat:
    """Infer a template's tool-call format. `render` writes a turn with one call of a tool."""
    simple = render(_SIMPLE, _SCHEMA)
    if _SIMPLE.arguments["alpha"] not in simple:
        return PLAIN_JSON
    rich = render(_RICH, _SCHEMA)
    with suppress(*_BAD_SYNTAX):
        for found in _candidates(simple):
            if found.parse(rich, {_RICH.name: _SCHEMA}) == [_RICH]:
                return found
    raise InputError(f"the chat template writes tool calls in an unknown form: {simple[:300]!r}")


def _candidates(text: str) -> Iterator[CallFormat]:
    """The formats that could have written the simple call as `text`."""
    before, _, rest = text[: text.index("alpha")].rpartition(_SIMPLE.name)
    to_value, _, after = text[text.index("alpha") + len("alpha") :].partition("first_value")
    to_next_key, ending = after.partition("beta")[0], after.partition("second_value")[2]
    marks, closers = re.findall(MARK, before), re.findall(MARK, ending)
    last_mark = marks[-1] if marks else ""
    tail = before.rpartition(last_mark)[2] if marks else before
    opener = tail.strip() or last_mark
    if enclosing := re.search(rf"({MARK})?\s*\[?\s*\{{[^{{}}]*\Z", before):
        name_key, arguments_key = (
            re.findall(r'"(\w+)"\s*:', part) for part in (enclosing[0], rest)
        )
        yield _JsonObjects(enclosing[1] or "", *(name_key[-1:] or [""]), *arguments_key[-1:])
    elif rest.strip() == "(" and marks and closers:
        yield _Pythonic(last_mark, closers[0])
    elif rest.strip() == "{":
        yield _BareKeys(marks[-1] + tail, to_value.lstrip(": "))
    elif rest.rstrip().endswith('"') and "{" in rest:
        yield _NameThenJson(opener)
    else:
        before_key = to_next_key[to_next_key.rindex("<") :]
        # Whitespace may vary, and so may an attribute such as `string="true"`.
        words = (re.escape(word) for word in to_value.split())
        before_value = r"\s*".join(words).replace("true", r"\w+")
        yield _Tagged(opener, before_key, before_value, *closers[:2])
