"""Renders a conversation with a model's chat template, in the form that the template takes.

Logs and templates disagree on content parts, tool arguments and roles. Servers adapt the one to the
other, and so does this module, by trying the template rather than by knowing its name.
"""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property, reduce
from itertools import combinations
from pathlib import Path
from typing import Any

from quantgate.data.images import image_parts, is_image
from quantgate.data.layouts import LeftOut, parsed_cell, text_parts
from quantgate.data.prompts import Prompt
from quantgate.errors import InputError
from quantgate.files import digest, read_json_object

Message = Mapping[str, Any]
Messages = list[Message]
Tools = Sequence[Mapping[str, Any]]
# Text from a Jinja template, or token ids from Mistral's tokenizer, which has none.
Rendered = str | tuple[int, ...]

# Some templates print today's date, which would change the token ids every night.
_FIXED_DAY = datetime(2025, 1, 1)
_PROCESSOR_FILE = "chat_template.json"
_MARKER = "quantgate probe"


class ChatTemplate:
    """A tokenizer's chat template. `kwargs` are its variables, unless a prompt sets its own."""

    def __init__(self, tokenizer: Any, folder: Path | None, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, kwargs
        self._is_jinja = type(tokenizer).__name__ != "MistralCommonBackend"
        if self._is_jinja and folder and not tokenizer.chat_template:
            # Older vision-language models keep it in a file that only the processor reads.
            tokenizer.chat_template = read_json_object(folder / _PROCESSOR_FILE).get(
                "chat_template"
            )
        self.source: object = tokenizer.chat_template if self._is_jinja else None
        self.exists = not self._is_jinja or bool(self.source)
        # The names of `chat_template_kwargs` that were given, and that the template never reads.
        self.unused_kwargs: set[str] = set()
        self._takes = cache(self._probe)
        self._skipped: dict[str, bool] = {}

    def render(self, prompt: Prompt, continues: bool = False) -> Rendered:
        """Apply the template. With `continues`, the last message is the start of the answer."""
        kwargs = {**self._kwargs, **prompt.chat_template_kwargs}
        self.unused_kwargs.update(name for name in kwargs if not self._reads(name))
        if continues:
            kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        try:
            messages = [*map(self._adapted, self._with_every_turn(prompt))]
        except LeftOut:
            raise InputError(f"prompt {prompt.id!r} holds more than text and images") from None
        if any(image_parts(messages)) and not self._writes_images:
            raise InputError(
                f"prompt {prompt.id!r} has an image, for which the model's chat template has no "
                "place. To test this model on text alone, set `images = false` on its build, "
                "and use prompts with no images."
            )
        if not self.exists:
            return _as_transcript(_with_tools(messages, prompt.tools))
        try:
            text = self._render(messages, prompt.tools, kwargs)
            if prompt.tools and self._ignores_tools(text, messages, kwargs):
                text = self._render(_with_tools(messages, prompt.tools), (), kwargs)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template rejects prompt {prompt.id!r}: {error}") from None
        return text

    def request_fields(self, prompt: Prompt) -> dict[str, Any]:
        """What a chat server is sent, for its template to give the tokens that `render` gives."""
        kwargs = {**self._kwargs, **prompt.chat_template_kwargs}
        if prompt.tools and not self.writes_tools:
            prompt = with_tools_as_text(prompt)
        messages = [
            {**one, "tool_calls": _with_arguments(one, _as_text)} if one.get("tool_calls") else one
            for one in self._with_every_turn(prompt)
        ]
        fields = {"messages": messages, "tools": [*prompt.tools], "chat_template_kwargs": kwargs}
        return {name: value for name, value in fields.items() if value}

    @cached_property
    def writes_tools(self) -> bool:
        """Whether the template has a place for tools."""
        tool = {"name": "probe", "description": "Does nothing", "parameters": {"type": "object"}}
        messages = [self._adapted({"role": "user", "content": _MARKER})]
        with suppress(Exception):
            text = self._render(messages, [{"type": "function", "function": tool}], self._kwargs)
            return not self._ignores_tools(text, messages, self._kwargs)
        return False

    def _with_every_turn(self, prompt: Prompt) -> Messages:
        """The messages in a form of which the template prints all. It may skip a role unasked."""
        messages = [*prompt.messages]
        if not (self.exists and self._is_jinja):
            return messages
        has_tool_turns = any(one["role"] == "tool" or one.get("tool_calls") for one in messages)
        if has_tool_turns and not self._writes_tool_turns:
            messages = _with_tool_turns_as_text(messages)
        if messages[0]["role"] in ("system", "developer") and self._skips("system"):
            messages = _without_system_role([{**messages[0], "role": "system"}, *messages[1:]])
        roles = {one["role"] for one in messages} - {"user", "assistant", "tool", "developer"}
        if skipped := sorted(filter(self._skips, roles)):
            raise InputError(
                f"the chat template would drop the turn of {skipped[0]!r} in prompt {prompt.id!r}"
            )
        return messages

    def _skips(self, role: str) -> bool:
        """Whether the template accepts a turn of this role, and prints none of it."""
        messages = [{"role": role, "content": _MARKER}, {"role": "user", "content": "Hello"}]
        if role not in self._skipped:
            self._skipped[role] = False
            with suppress(Exception):
                text = self._apply([*map(self._adapted, messages)], (), self._kwargs)
                self._skipped[role] = _MARKER not in text
        return self._skipped[role]

    @cached_property
    def _writes_tool_turns(self) -> bool:
        """Whether the template prints a call, and its result."""
        about = {"name": "probe", "description": "Does nothing", "parameters": {"type": "object"}}
        function = {"name": "probe", "arguments": {"text": "ARGUMENT"}}
        call = {"id": "call00001", "type": "function", "function": function}
        turns: Messages = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "name": "probe", "content": "RESULT"},
        ]
        text = self.turn(turns, [{"type": "function", "function": about}])
        return "ARGUMENT" in text and "RESULT" in text

    @cached_property
    def _writes_images(self) -> bool:
        """Whether the template writes a placeholder for an image."""
        if not (self.source and self._takes("user", True)):
            return False
        contents = _as_parts(_MARKER), [{"type": "image"}, *_as_parts(_MARKER)]
        with suppress(Exception):
            texts = {
                self._apply([{"role": "user", "content": c}], (), self._kwargs) for c in contents
            }
            return len(texts) == 2
        return False

    def turn(self, answer: Messages, tools: Tools = ()) -> str:
        """Render the assistant's turn alone. Empty if the template rejects `answer`.

        With no `answer`, the result is the generation prompt.
        """
        messages = [*map(self._adapted, [{"role": "user", "content": _MARKER}, *answer])]
        with suppress(Exception):
            kwargs = {**self._kwargs, "add_generation_prompt": not answer}
            return self._as_text(self._render(messages, tools, kwargs)).rpartition(_MARKER)[2]
        return ""

    def _as_text(self, rendered: Rendered) -> str:
        return rendered if isinstance(rendered, str) else self._tokenizer.decode(list(rendered))

    def _ignores_tools(self, text: Rendered, messages: Messages, kwargs: Mapping[str, Any]) -> bool:
        with suppress(Exception):
            return text == self._render(messages, (), kwargs)
        return False

    def _reads(self, name: str) -> bool:
        if not self._is_jinja:
            return name in inspect.signature(self._tokenizer.apply_chat_template).parameters
        return bool(re.search(rf"\b{re.escape(name)}\b", str(self.source)))

    def _adapted(self, message: Message) -> Message:
        role, content = message["role"], message.get("content", "")
        if role == "developer" and not (self._takes(role, False) or self._takes(role, True)):
            role = "system"
        adapted = {**message, "role": role}
        if "content" in message:
            adapted["content"] = self._content(role, "" if content is None else content)
        if message.get("tool_calls"):
            adapted["tool_calls"] = _with_arguments(message, _as_object)
        return adapted

    def _content(self, role: str, content: Any) -> Any:
        """As a string or as a list of parts, whichever the template prints for this role."""
        # A tool's turn cannot be tried alone.
        tried = role if role in ("system", "developer", "assistant") else "user"
        if isinstance(content, str):
            needs_parts = not self._takes(tried, False) and self._takes(tried, True)
            return _as_parts(content) if needs_parts else content
        is_parts = isinstance(content, list) and (
            role != "tool" or all(isinstance(part, dict) and "type" in part for part in content)
        )
        if not is_parts:
            return content
        if any(map(is_image, content)):
            return _with_bare_images(content)
        texts = text_parts(content)
        if self._takes(tried, True) and (role != "tool" or not self._takes(tried, False)):
            return _as_parts(*texts)
        return "\n".join(texts)

    def _probe(self, role: str, as_parts: bool) -> bool:
        """Whether the template prints the text of such a message, and not its Python form."""
        if not self.exists:
            return not as_parts
        roles = {"user": [], "assistant": ["user", role]}.get(role, [role])
        messages: Messages = []
        for one in [*roles, "user"]:
            text = _MARKER if one == role else "Hello"
            is_parts = as_parts if one == role else not self._takes("user", False)
            messages.append({"role": one, "content": _as_parts(text) if is_parts else text})
        with suppress(Exception):
            text = self._as_text(self._apply(messages, (), self._kwargs))
            return _MARKER in text and not re.search(f"""text['"]: ['"]{_MARKER}""", text)
        return False

    def _render(self, messages: Messages, tools: Tools, kwargs: Mapping[str, Any]) -> Rendered:
        """If the template refuses the messages, the fewest repairs that it accepts are made."""
        try:
            return self._apply(messages, tools, kwargs)
        except Exception:
            for repaired in _repaired(messages):
                with suppress(Exception):
                    return self._apply(repaired, tools, kwargs)
            raise

    def _apply(self, messages: Messages, tools: Tools, kwargs: Mapping[str, Any]) -> Rendered:
        apply, listed = self._tokenizer.apply_chat_template, list(tools) or None
        if not self._is_jinja:
            known = {name: value for name, value in kwargs.items() if self._reads(name)}
            return tuple(apply(messages, tools=listed, return_dict=False, **known))
        template = _with_fixed_day(self._tokenizer.get_chat_template(None, listed))
        options = {"tokenize": False, "add_generation_prompt": True, "chat_template": template}
        return str(apply(messages, tools=listed, **{**options, **kwargs}))


def with_tools_as_text(prompt: Prompt) -> Prompt:
    """The prompt with any tools described in its system message, where no parser acts on them."""
    return replace(prompt, messages=_with_tools([*prompt.messages], prompt.tools), tools=())


def _with_fixed_day(template: str) -> str:
    """Redefines `strftime_now` in the template, as transformers 5.27 passes it no functions."""
    if "strftime_now" not in template:
        return template
    codes = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    text = "".join(f"|replace({code!r}, {_FIXED_DAY.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(f) %}{{ f" + text + " }}{% endmacro %}{{ '' }}" + template


def _as_transcript(messages: Messages) -> str:
    """Write the messages as plain text, for a base model, which has no template."""
    lines = [
        f"{m['role'].capitalize()}: {m.get('content') or m.get('tool_calls')}" for m in messages
    ]
    return "\n\n".join([*lines, "Assistant:"])


def _with_tools(messages: Messages, tools: Tools) -> Messages:
    """For a template that ignores tools: they are described in the system message."""
    if not tools:
        return messages
    note = f"To use a tool, answer with its name and arguments as JSON. Tools: {json.dumps(tools)}"
    first = messages[0]
    if first["role"] == "system":
        return [{**first, "content": _joined(first["content"], note)}, *messages[1:]]
    content = _as_parts(note) if isinstance(first.get("content"), list) else note
    return [{"role": "system", "content": content}, *messages]


def _with_tool_turns_as_text(messages: Messages) -> Messages:
    """Calls become the model's text, and their results a user's."""
    found: Messages = []
    for one in messages:
        parts = [one["content"]] if one.get("content") else []
        calls = _with_arguments(one, _as_object) if one.get("tool_calls") else []
        parts += [json.dumps(call.get("function", call), ensure_ascii=False) for call in calls]
        if one["role"] == "tool":
            result = one.get("content")
            parts = [
                "The tool answered:",
                result if isinstance(result, str) else json.dumps(result),
            ]
        role = "user" if one["role"] == "tool" else one["role"]
        if found and found[-1]["role"] == role:  # Many templates want the roles to alternate.
            parts.insert(0, found.pop()["content"])
        found.append({"role": role, "content": _joined(*parts)})
    return found


def _joined(*contents: Any) -> Any:
    """As paragraphs of one content, which is a list of parts if any of them is."""
    if any(isinstance(one, list) and any(map(is_image, one)) for one in contents):
        lists = (one if isinstance(one, list) else _as_parts(str(one)) for one in contents)
        return [part for parts in lists for part in (*_as_parts("\n\n"), *parts)][1:]
    texts = ("\n".join(text_parts(c)) if isinstance(c, list) else str(c) for c in contents)
    text = "\n\n".join(texts)
    return _as_parts(text) if list in map(type, contents) else text


def _with_bare_images(content: list[Any]) -> list[dict[str, str]]:
    """Templates know an image by its type alone."""
    each = ([{"type": "image"}] if is_image(p) else _as_parts(*text_parts([p])) for p in content)
    return [part for parts in each for part in parts]


def _as_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> list[Any]:
    calls = []
    for call in parsed_cell(message["tool_calls"]):
        function = call.get("function")
        if isinstance(function, dict) and "arguments" in function:
            call = {**call, "function": {**function, "arguments": convert(function["arguments"])}}
        calls.append(call)
    return calls


def _as_object(arguments: Any) -> Any:
    """OpenAI's API logs them as JSON text, and most templates take an object."""
    parsed = parsed_cell(arguments or "{}")
    return parsed if isinstance(parsed, dict) else arguments


def _repaired(messages: Messages) -> Iterator[Messages]:
    repairs = [repair for repair in _REPAIRS if repair(messages) != messages]
    for count in range(1, len(repairs) + 1):
        for some in combinations(repairs, count):
            yield reduce(lambda found, repair: repair(found), some, messages)


def _without_system_role(messages: Messages) -> Messages:
    if [message["role"] for message in messages[:2]] != ["system", "user"]:
        return messages
    system, user, *rest = messages
    return [{**user, "content": _joined(system["content"], user["content"])}, *rest]


def _as_text(arguments: Any) -> Any:
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


def _with_arguments_as_text(messages: Messages) -> Messages:
    return [
        {**m, "tool_calls": _with_arguments(m, _as_text)} if m.get("tool_calls") else m
        for m in messages
    ]


def _with_content_everywhere(messages: Messages) -> Messages:
    return [{"content": "", **message} for message in messages]


def _without_empty_fields(messages: Messages) -> Messages:
    """OpenAI's client writes `tool_calls: null`, which a test for the key takes for a call."""
    return [
        {key: value for key, value in m.items() if value not in (None, "", [])} for m in messages
    ]


def _with_short_call_ids(messages: Messages) -> Messages:
    """Mistral's models take ids of exactly nine letters and digits."""

    def shortened(item: Message, key: str) -> Message:
        return {**item, key: digest(item[key])[:9]} if key in item else item

    return [
        {**m, "tool_calls": [shortened(call, "id") for call in m["tool_calls"]]}
        if m.get("tool_calls")
        else shortened(m, "tool_call_id")
        for m in messages
    ]


_REPAIRS = (
    _without_system_role,
    _with_arguments_as_text,
    _with_content_everywhere,
    _without_empty_fields,
    _with_short_call_ids,
)
