"""The model's own tokenizer. Prompts become token ids here and nowhere else."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from quantgate.data.chat import ChatTemplate
from quantgate.data.image_tokens import WithImages
from quantgate.data.prompts import Prompt
from quantgate.data.thinking import MARK, Marks, marks_among, marks_around
from quantgate.data.tool_format import Call, CallFormat, format_of
from quantgate.errors import InputError
from quantgate.files import digest, read_json_object

# transformers 5 warns on import if torch is missing, but tokenizers do not need it.
logging.getLogger("transformers").addFilter(lambda r: "PyTorch was not found" not in str(r.msg))
_FROM_THE_TEMPLATE = (
    *("marks", "call_format", "control_texts", "template_size"),
    *("_around_reasoning", "_dropped_ids"),
)
# Enough random tokens to keep two messages apart in a prefix cache.
_FEWEST_IN_MESSAGE = 4


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        from transformers import AutoTokenizer

        self.folder = folder
        self._trust = trust_remote_code
        self._kwargs = chat_template_kwargs or {}
        try:
            self._inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # Its loaders raise anything from KeyError to ImportError.
            raise InputError(f"cannot load the tokenizer in {folder}: {error}") from None
        self.bos_id: int | None = self._inner.bos_token_id
        self.eos_id: int | None = self._inner.eos_token_id
        self.template = ChatTemplate(self._inner, folder, self._kwargs)
        if len(self.ordinary_ids) < 2:
            # transformers 5 builds an empty tokenizer from a config with no vocabulary files.
            raise InputError(f"{folder} has no tokenizer files. Add them, or set `tokenizer`.")

    def from_folder(self, folder: Path) -> "Tokenizer":
        """Load another model's tokenizer with the same settings."""
        return Tokenizer(folder, self._trust, self._kwargs)

    def with_template(self, template: str | None) -> "Tokenizer":
        other = copy(self)
        for learnt in _FROM_THE_TEMPLATE:
            vars(other).pop(learnt, None)
        other._inner = copy(self._inner)
        other._inner.chat_template = template
        other.template = ChatTemplate(other._inner, None, self._kwargs)
        return other

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.vocabulary)

    @cached_property
    def special_ids(self) -> set[int]:
        # Mistral's tokenizer has no added tokens, and a method in place of this property.
        added = self._inner.added_tokens_decoder
        return {*self._inner.all_special_ids, *(() if callable(added) else added)}

    @cached_property
    def ordinary_ids(self) -> list[int]:
        return sorted(set(self._inner.get_vocab().values()) - self.special_ids)

    def ids_by_text(self) -> dict[str, int]:
        """Map text to token id, for the tokens whose text no other token shares."""
        # Decode each after a letter, because some tokenizers drop a leading space.
        lead = self.encode_text("a")
        skip = len(self.decode(lead))
        ids = self._inner.get_vocab().values()
        texts = {id_: self.decode([*lead, id_], special=True)[skip:] for id_ in ids}
        counts = Counter(texts.values())
        return {t: id_ for id_, t in texts.items() if t and counts[t] == 1 and "\ufffd" not in t}

    @cached_property
    def start_ids(self) -> tuple[int, ...]:
        """The tokens that the model puts before plain text: BOS, or none."""
        bos = self.bos_id
        return (bos,) if bos is not None and self._inner.encode("a")[:1] == [bos] else ()

    @cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer: the tokenizer's, and those the model's files list."""
        found = {self.eos_id}
        for name in ("generation_config.json", "config.json"):
            listed = read_json_object(self.folder / name).get("eos_token_id")
            found.update(listed if isinstance(listed, list) else [listed])
        return tuple(sorted(token for token in found if token is not None))

    @cached_property
    def marks(self) -> Marks | None:
        """The delimiters of the model's reasoning, such as `<think>` and `</think>`, if any."""
        plain = self.template.turn([{"role": "assistant", "content": "REPLY"}]).partition("REPLY")[
            0
        ]
        rendered = marks_around(*self._around_reasoning, plain) if self._around_reasoning else None
        return rendered or marks_among([str(self.template.source), *self._special_texts.values()])

    @cached_property
    def call_format(self) -> CallFormat:
        def render(call: Call, schema: Mapping[str, Any]) -> str:
            return self._with_call(call.name, call.arguments, schema)

        return format_of(render)

    def as_written(
        self, prompt: Sequence[int], reasoning: str, reply: str, calls: Sequence[tuple[str, str]]
    ) -> str:
        """Put together again what a server's parsers have taken apart, as the model wrote it."""
        reply += "".join(self._as_call(name, arguments) for name, arguments in calls)
        marks = self.marks_after(prompt)
        if not (reasoning and marks):
            return reply
        before, between = self._around_reasoning or (marks.start, marks.reply)
        start = before[max(before.find(marks.start), 0) :] if marks.start else ""
        if not reply:
            return start + (reasoning.lstrip() if start[-1:].isspace() else reasoning)
        return f"{start}{reasoning.strip()}{between}{reply.lstrip()}"

    def as_message(self, tokens: Sequence[int]) -> Prompt:
        """The text of these tokens as a user's message, which in the template is about as long."""
        room = max(len(tokens) - self.template_size, _FEWEST_IN_MESSAGE)
        text = self.decode(self.encode_text(self.decode(tokens))[:room])
        return Prompt(messages=[{"role": "user", "content": text.strip() or "Hello"}])

    @cached_property
    def max_length(self) -> int | None:
        """The longest context that the model's config states."""
        config = read_json_object(self.folder / "config.json")
        found = (config.get("text_config") or config).get("max_position_embeddings")
        return found if isinstance(found, int) else None

    @cached_property
    def template_size(self) -> int:
        """The tokens that the template adds to one message of a user."""
        return len(self.encode(Prompt(messages=[{"role": "user", "content": "a"}]))) - 1

    @cached_property
    def control_texts(self) -> list[str]:
        """The text of each special token of the template, and of each end token."""
        used = self.encode(Prompt(messages=[{"role": "user", "content": "Hello"}]))
        ids = (self.special_ids & {*used}) | {*self.end_ids}
        texts = (self.decode([id_], special=True) for id_ in sorted(ids))
        return [text for text in texts if text.strip()]

    @cached_property
    def _around_reasoning(self) -> tuple[str, str] | None:
        """What the template writes before the model's reasoning, and between that and its reply."""
        thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "THOUGHT")
        turn = self.template.turn([{"role": "assistant", "content": "REPLY", **thought}])
        found = re.match(r"(.*)THOUGHT(.*)REPLY", turn, re.DOTALL)
        return (found[1], found[2]) if found else None

    def _as_call(self, name: str, arguments: str) -> str:
        text = self._with_call(name, arguments, {"type": "object", "properties": {}})
        plain = f'{{"name": {json.dumps(name)}, "arguments": {arguments or "{}"}}}'
        return text if self.template.writes_tools and name in text else plain

    def _with_call(self, name: str, arguments: object, schema: Mapping[str, Any]) -> str:
        """The model's turn, as the template writes it with this one call."""
        about = {"name": name, "description": "Does nothing", "parameters": schema}
        tools, id_ = [{"type": "function", "function": about}], "call00001"
        made = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [made]}
        # Mistral's tokenizer renders no conversation that ends with the model's turn.
        result = {"role": "tool", "tool_call_id": id_, "name": name, "content": "done"}
        text = self.template.turn([turn], tools) or self.template.turn([turn, result], tools)
        return text.removeprefix(self.template.turn([], tools))

    def marks_after(self, prompt: Sequence[int]) -> Marks | None:
        """The reasoning marks to expect in an answer. `start` is empty if `prompt` ends in it."""
        marks = self.marks
        if marks and self.decode(prompt[-64:], special=True).rstrip().endswith(marks.start):
            return marks._replace(start="")
        return marks

    def decode_with_marks(self, tokens: Sequence[int]) -> str:
        """Decode without special tokens, except those of the reasoning marks."""
        return self.decode([t for t in tokens if t not in self._dropped_ids], special=True)

    @cached_property
    def _special_texts(self) -> dict[int, str]:
        return {id_: self.decode([id_], special=True) for id_ in self.special_ids}

    @cached_property
    def _dropped_ids(self) -> set[int]:
        """The tokens that `decode` leaves out, but for those in the reasoning marks."""
        kept = re.findall(MARK, "".join(self.marks or ()))
        texts = self._special_texts
        return {id_ for id_ in texts if texts[id_] not in kept and not self.decode([id_])}

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        if prompt.text is not None:
            return self._plain(prompt.text)
        rendered = self.template.render(prompt)
        if not isinstance(rendered, str):
            return rendered
        # A template writes its own BOS, so none is added.
        tokens = self.encode_text(rendered) if self.template.exists else self._plain(rendered)
        return WithImages.of(tokens, prompt.images)

    def encode_text(self, text: str) -> tuple[int, ...]:
        return tuple(self._inner.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        text: str = self._inner.decode(
            list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token adds. A character split over tokens goes with the last one."""
        pieces, done = [], 0
        for end in range(1, len(tokens) + 1):
            text = self.decode(tokens[:end], special=True)
            text = text.rstrip("\ufffd") if end < len(tokens) else text
            pieces.append(text[done:])
            done = max(done, len(text))
        return pieces

    def _plain(self, text: str) -> tuple[int, ...]:
        tokens = self.encode_text(text)
        return tokens if tokens[:1] == self.start_ids else self.start_ids + tokens
