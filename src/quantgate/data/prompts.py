"""Prompts, prompt files and prompt templates.

# Prompts

A prompt file is JSON Lines, JSON, CSV, TSV, or text with one prompt a line.

```json
{"id": "refund", "tags": ["support"], "prompt": "Can I return an opened box?"}
{"messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]}
{"text": "def fibonacci(n):"}
```

`prompt` and `messages` go through the model's chat template, and may have `system`, `tools` and
`chat_template_kwargs`. `text` is continued as it is. Give each row an `id` if you expect to reorder
the file.

A request log works as it is: OpenAI chat, completions and Responses requests, batch files, ShareGPT
and Alpaca. It is read as a stream, and a last answer is left off. Content parts, tool arguments and
roles are put in the form that the template takes. Tools that the template ignores are described in
the system message, and calls and results that it has no place for are sent as text. Any other turn
that it would drop is an error. Rows with audio or video are skipped, and counted in a note.
"""

import heapq
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

from quantgate.config.variant import check_template_kwargs
from quantgate.data.arrivals import TIME_COLUMNS, seconds_of, time_column
from quantgate.data.image_tokens import Image
from quantgate.data.images import image_of, image_parts, is_image, listed_images, with_images_read
from quantgate.data.layouts import BODIES, LeftOut, in_own_layout, objects, parsed_cell, text_parts
from quantgate.data.records import Record, read_records
from quantgate.errors import InputError, located, nearest
from quantgate.files import shipped_root
from quantgate.text import read_text

# Past the prompts that are used, a file is read no further than this, to count its rows.
COUNTED_ROWS = 10_000
# About a million tokens of English.
MAX_PROMPT_CHARACTERS = 4_000_000
COLUMNS = (
    *BODIES, "id", "tags", "system", "tools", "chat_template_kwargs",
    "instruction", "input", "output", "conversations", "turns", "images", "image",
)  # fmt: skip
_PLACEHOLDER = re.compile(r"\{(\w[\w -]*)\}")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A model's input: `messages` for the chat template, or `text` to be continued as it is."""

    #: A conversation, for the chat template.
    messages: Sequence[Mapping[str, Any]] = ()
    #: A text to continue as it is.
    text: str | None = None
    #: The tools that the model may call.
    tools: Sequence[Mapping[str, Any]] = ()
    id: str = ""
    tags: Sequence[str] = ()
    #: Variables for the chat template, such as `enable_thinking`.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if bool(self.messages) == bool(self.text):
            raise InputError("a prompt needs either messages or text")
        check_template_kwargs(self.chat_template_kwargs)

    @property
    def gist(self) -> str:
        """The text that identifies this prompt in a report: its last message."""
        content = self.text or self.messages[-1].get("content")
        with suppress(InputError):  # A tool may answer with any list.
            if isinstance(content, list):
                content = "\n".join(text_parts(["[image]" if is_image(p) else p for p in content]))
        return str(content)

    @property
    def images(self) -> list[Image]:
        return [*map(image_of, image_parts(self.messages))]

    def check_size(self) -> None:
        """Refuse a prompt that would take gigabytes to tokenize."""
        size = len(self.text or "") + sum(map(_characters, (self.messages, self.tools)))
        if size > MAX_PROMPT_CHARACTERS:
            raise InputError(
                f"the prompt has {size:,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}"
            )

    def with_defaults(self, chat_template_kwargs: Mapping[str, Any]) -> Self:
        """Add a workload's or a task's template variables. The prompt's own take precedence."""
        merged = {**chat_template_kwargs, **self.chat_template_kwargs}
        return replace(self, chat_template_kwargs=merged) if chat_template_kwargs else self


@dataclass(frozen=True, kw_only=True)
class LoggedPrompt(Prompt):
    """A conversation whose last answer has been left off, for the model to give."""

    answer: Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class PromptSample:
    """The prompts that were chosen from a file or a task."""

    prompts: list[Prompt]
    # How many rows there were to choose from, and whether the file has yet more.
    rows: int
    has_more: bool = False
    # By reason, the rows that were met and hold no text prompt.
    left_out: Mapping[str, int] = field(default_factory=dict)
    # When each prompt arrived, in seconds, if that was asked for.
    arrivals: Sequence[float] = ()

    @classmethod
    def of(cls, prompts: Sequence[Prompt], count: int, seed: int | None) -> Self:
        return cls(take_subset(prompts, count, seed), len(prompts))


def read_prompts(path: str | None) -> list[Prompt]:
    """Read a whole prompt file, or the shipped one."""
    return sample_prompts(path).prompts


def sample_prompts(
    path: str | None, count: int | None = None, seed: int | None = None, with_arrivals: bool = False
) -> PromptSample:
    """The first `count` prompts of a file, or with `seed`, as many at random.

    The file is read as a stream, and only the chosen prompts are held.
    """
    file = Path(path) if path else shipped_root() / "fixtures" / "prompts" / "default.jsonl"
    records = enumerate(read_records(file, COLUMNS + TIME_COLUMNS * with_arrivals), 1)
    left_out: Counter[str] = Counter()
    # The worst rank is at the top of the heap.
    chosen: list[tuple[float, int, str, Prompt, float]] = []
    rows = 0
    for rows, record in records:
        rank = rows if seed is None else _random_rank(seed, rows - 1)
        is_full = len(chosen) == count
        if is_full and rank >= -chosen[0][0]:
            continue
        try:
            prompt = _without_answer(prompt_from(record, rows, file.parent))
        except LeftOut as reason:
            left_out[str(reason)] += 1
            continue
        add = heapq.heapreplace if is_full else heapq.heappush
        add(chosen, (-rank, rows, record.place, prompt, _arrival(record) if with_arrivals else 0.0))
        if seed is None and len(chosen) == count:
            break
    rows += sum(1 for _ in islice(records, COUNTED_ROWS))
    if not chosen:
        why = "".join(f": its rows {reason}" for reason, _ in left_out.most_common(1))
        raise InputError(f"{file} holds no prompts{why}")
    by_id: dict[str, Prompt] = {}
    chosen.sort(key=lambda entry: entry[1])
    for _, _, place, prompt, _ in chosen:
        if prompt.id in by_id:
            raise InputError(f"{place}: the id {prompt.id!r} is used twice")
        by_id[prompt.id] = prompt
    has_more = next(records, None) is not None
    arrivals = [arrival for *_, arrival in chosen if with_arrivals]
    return PromptSample(list(by_id.values()), rows, has_more, left_out, arrivals)


def _arrival(record: Record) -> float:
    with located(record.place):
        column = time_column(record.fields)
        return seconds_of(column, record.fields[column])


def take_subset(rows: Iterable[T], count: int | None, seed: int | None) -> list[T]:
    """The first `count` rows, or with `seed`, as many at random. They keep their order."""
    if seed is None or count is None:
        return list(islice(rows, count))
    chosen = heapq.nsmallest(count, enumerate(rows), key=lambda row: _random_rank(seed, row[0]))
    return [row for _, row in sorted(chosen)]


def _random_rank(seed: int, index: int) -> float:
    """Orders rows for a random subset, so that a larger one keeps the rows of a smaller one."""
    return random.Random(f"{seed}/{index}").random()


def _without_answer(prompt: Prompt) -> Prompt:
    roles = [message["role"] for message in prompt.messages]
    end = max((n for n, role in enumerate(roles, 1) if role != "assistant"), default=len(roles))
    if end == len(roles):
        return prompt
    asked, answer = prompt.messages[:end], prompt.messages[end:]
    return replace(LoggedPrompt(**vars(prompt), answer=answer), messages=asked)


def prompt_from(record: Record, number: int = 1, folder: Path | None = None) -> Prompt:
    """Read a row's whole conversation. `number` makes the default id. May raise `LeftOut`.

    The paths of its images are relative to `folder`. With none, a row with images is left out.
    """
    with located(record.place, LeftOut):
        fields = in_own_layout({k: v for k, v in record.fields.items() if not _blank(v)})
        if not any(name in fields for name in BODIES):
            if record.fields.get("conversations") == []:
                raise LeftOut("have no user's turn")
            for name in (*BODIES, "instruction"):
                if name in record.fields:
                    raise InputError(f"`{name}` is empty")
        prompt = _prompt(fields, number, folder)
        prompt.check_size()
        return prompt


def _characters(value: object) -> int:
    if isinstance(value, Mapping):
        value = [] if is_image(value) else [*value.values()]
    return sum(map(_characters, value)) if isinstance(value, list | tuple) else len(str(value))


def _blank(value: object) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _prompt(fields: dict[str, Any], number: int, folder: Path | None) -> Prompt:
    bodies = [name for name in BODIES if name in fields]
    if len(bodies) != 1:
        stray = next((key for key in fields if key not in COLUMNS), None)
        hint = f" Found {stray!r}. {nearest(stray, BODIES)}" if stray and not bodies else ""
        raise InputError(f"give exactly one of `prompt`, `messages` and `text`.{hint}")
    if isinstance(fields.get("system"), list):
        fields["system"] = "\n".join(text_parts(fields["system"]))
    for name in ("prompt", "text", "system"):
        if not isinstance(fields.get(name, ""), str):
            raise InputError(f"`{name}` must be a string")
    if "text" in fields and ("system" in fields or fields.get("tools")):
        raise InputError("`text` is sent with no chat template, so it takes no system or tools")
    messages = objects(fields, "messages")
    for message in messages:
        _check_message(message)
    if "prompt" in fields:
        messages = [{"role": "user", "content": fields["prompt"]}]
    if "system" in fields:
        messages = [{"role": "system", "content": fields["system"]}, *messages]
    listed = listed_images(fields)
    if folder is None and (
        listed or any(image_parts(messages)) or any(map(listed_images, messages))
    ):
        raise LeftOut("hold an image")
    messages = with_images_read(messages, listed, folder or Path())
    tags = fields.get("tags", [])
    if not isinstance(tags, list):
        tags = str(tags).split(",")
    return Prompt(
        messages=messages,
        text=fields.get("text"),
        tools=objects(fields, "tools"),
        id=str(fields.get("id", f"prompt-{number}")).strip(),
        tags=[str(tag).strip() for tag in tags],
        chat_template_kwargs=_template_kwargs(fields),
    )


def _check_message(message: Mapping[str, Any]) -> None:
    if not isinstance(message.get("role"), str) or not message["role"].strip():
        raise InputError("each message needs a `role`")
    if "content" not in message and "tool_calls" not in message:
        raise InputError("each message needs `content` or `tool_calls`")
    if isinstance(message.get("content"), list) and message["role"] != "tool":
        text_parts([part for part in message["content"] if not is_image(part)])
    if message.get("tool_calls") is not None:
        objects(message, "tool_calls")


def _template_kwargs(fields: Mapping[str, Any]) -> dict[str, Any]:
    # OpenAI's client takes the fields that are not its own under `extra_body`.
    if isinstance(fields.get("extra_body"), dict):
        fields = {**fields["extra_body"], **fields}
    given = parsed_cell(fields.get("chat_template_kwargs") or {})
    if not isinstance(given, dict):
        raise InputError("`chat_template_kwargs` must be an object")
    # Servers pass this field of a request on to the template.
    effort = fields.get("reasoning_effort")
    return {"reasoning_effort": effort, **given} if effort else given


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
