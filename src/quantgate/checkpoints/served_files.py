"""Compares the files that a checkpoint would be served with against those of its model.

The gates give every build the model's token ids and end tokens, so that their outputs compare. A
server uses the checkpoint's own tokenizer, chat template and generation config instead.

# The checkpoint's own files

Each drift check compares a checkpoint's tokenizer, chat template and configs with the model's. It
does so on your prompts, on six of its own that include tools, and on the whole vocabulary. That
goes for the reference's checkpoint too. The gate `files` fails, and names the file, if any of these
differs or cannot be read:

- the vocabulary, or the tokens of any prompt;
- the end tokens, or any setting of the generation config but its sampling defaults;
- any setting of `config.json` that the model reads, with transformers' defaults filled in;
- a setting of the image processor that both state, or the lack of a processor.

These only get a note: sampling defaults, padded sizes, untied embeddings, a longer context, a
quantization tool's own keys, no tokenizer at all, and a file that differs but gives the same
tokens.

To accept a difference, record with `--accept-files`. Any further difference fails again. For a GGUF
file, the chat template, the end token and the constants in its metadata are compared, and llama.cpp
runs its tokenizer on sample texts. A server's files cannot be seen.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal

from quantgate.checkpoints.declared import read_config
from quantgate.checkpoints.gguf import read_gguf
from quantgate.checkpoints.processor import PROCESSOR_FILES, image_settings, takes_images
from quantgate.checkpoints.settings import Setting, changed_constants, changed_settings
from quantgate.data.prompts import Prompt
from quantgate.data.tokenizer import Tokenizer
from quantgate.errors import InputError
from quantgate.files import digest, read_json_object

_VOCABULARIES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json", "merges.txt")
_TEMPLATES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")
TOKENIZER_FILES = (*_VOCABULARIES, *_TEMPLATES, "special_tokens_map.json", "added_tokens.json")
_GENERATION = "generation_config.json"
# A generation config is compared whole. These are compared elsewhere, or change no answer.
_IRRELEVANT = re.compile(
    r"_.*|.*_version|(bos|eos|pad)_token_id|use_cache|cache_.*|output_.*|return_.*"
)
# These are defaults that a request overrides.
_SAMPLING_KEYS = (
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_length"),
    *("presence_penalty", "no_repeat_ngram_size", "suppress_tokens", "bad_words_ids"),
)
_EXCERPT = 40

_PLAIN_TEXT = "She'd paid $12345.67,\n\n\tif (x) { y }  naïve 東京 नमस्ते 🙂"
_QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
_FUNCTION = {"name": "weather", "description": "Gives the weather", "parameters": _CITY}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {}}}
# They reach the branches of a template, and the rules of a tokenizer, that a workload may miss.
_PROBES = (
    Prompt(id="a question", messages=[_QUESTION]),
    Prompt(id="a system message", messages=[{"role": "system", "content": "Be brief."}, _QUESTION]),
    Prompt(
        id="a dialogue", messages=[_QUESTION, {"role": "assistant", "content": "Wet."}, _QUESTION]
    ),
    Prompt(id="a request with tools", messages=[_QUESTION], tools=_TOOLS),
    Prompt(
        id="a tool's result",
        messages=[
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": _CALL["id"], "content": "Wet."},
        ],
        tools=_TOOLS,
    ),
    Prompt(id="plain text", text=_PLAIN_TEXT),
)

# Gives the ids of a plain text, or None if the engine cannot.
Tokenize = Callable[[str], Sequence[int] | None]
Subject = Literal[
    "unreadable", "vocabulary", "prompt_tokens", "end_tokens", "stopping", "constant",
    "sampling", "setting", "no_tokenizer", "no_effect",
]  # fmt: skip


@dataclass(frozen=True)
class Difference:
    """One way in which a checkpoint's serving files differ from its model's."""

    file: str
    subject: Subject
    # The model's value and the checkpoint's, and the key or the prompt that shows it.
    before: str = ""
    after: str = ""
    where: str = ""
    # Identifies the checkpoint's side, so that accepting it accepts no later change.
    state: str = ""

    @property
    def is_harmless(self) -> bool:
        return self.subject in ("sampling", "setting", "no_tokenizer", "no_effect")

    @property
    def key(self) -> str:
        return f"{self.subject} {self.state or digest([self.where, self.after])}"


def compare_files(
    model: Tokenizer, checkpoint: Path, prompts: Sequence[Prompt], tokenize: Tokenize | None = None
) -> list[Difference]:
    """Find where a checkpoint's tokenizer, template or configs are not its model's.

    `tokenize` runs a GGUF file's own tokenizer.
    """
    if checkpoint.is_file():
        return list(_gguf_differences(model, checkpoint, prompts, tokenize))
    changed = [n for n in TOKENIZER_FILES if _content(model.folder / n) != _content(checkpoint / n)]
    own, found = model, []
    if not any((checkpoint / name).exists() for name in TOKENIZER_FILES):
        found.append(Difference("tokenizer.json", "no_tokenizer"))
    elif changed:
        try:
            own = model.from_folder(checkpoint)
        except InputError as error:
            return [Difference(" or ".join(changed), "unreadable", after=str(error), state="any")]
        found += _tokenizer_differences(model, own, changed, prompts)
    found += _generation_differences(model, own, checkpoint)
    found += _as_differences("config.json", changed_settings(model.folder, checkpoint))
    return [*found, *_processor_differences(model.folder, checkpoint)]


def _as_differences(file: str, settings: Iterable[Setting]) -> Iterator[Difference]:
    for key, before, after, is_harmless in settings:
        yield Difference(file, "setting" if is_harmless else "constant", before, after, key)


def _processor_differences(model: Path, checkpoint: Path) -> Iterator[Difference]:
    if not takes_images(model) or "vision_config" not in read_config(checkpoint):
        return
    ours, theirs = image_settings(model), image_settings(checkpoint)
    if not theirs:
        yield Difference(PROCESSOR_FILES[0], "constant", "present", "missing", "the image settings")
    for key in sorted(ours.keys() & theirs.keys()):
        (_, before), (file, after) = ours[key], theirs[key]
        if before != after:
            yield Difference(file, "constant", json.dumps(before), json.dumps(after), key)


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _tokenizer_differences(
    model: Tokenizer, own: Tokenizer, changed: list[str], prompts: Sequence[Prompt]
) -> Iterator[Difference]:
    vocabulary = " or ".join([name for name in changed if name in _VOCABULARIES] or changed)
    ours, theirs = model.vocabulary, own.vocabulary
    if moved := next((token for token in ours if theirs.get(token) != ours[token]), None):
        before, after = str(ours[moved]), str(theirs.get(moved, "none"))
        yield Difference(vocabulary, "vocabulary", before, after, moved, own.fingerprint)
    if model.template.source == own.template.source:
        blamed = " or ".join(name for name in changed if not name.startswith("chat_template"))
    else:
        # The first of these that exists is the one in force, unless the model's has been lost.
        there = [n for n in _TEMPLATES if (own.folder / n).exists() or not own.template.exists]
        blamed = next((name for name in there if name in changed), changed[0])
    # Its text has every merge that the vocabulary needs.
    everything = Prompt(id="the whole vocabulary", text=model.decode(model.ordinary_ids))
    if found := _token_difference(model, own, blamed, prompts, everything):
        yield found
    elif not moved:
        yield Difference(" and ".join(changed), "no_effect")


def _token_difference(
    model: Tokenizer, own: Tokenizer, file: str, prompts: Sequence[Prompt], *more: Prompt
) -> Difference | None:
    def encoded(tokenizer: Tokenizer, prompt: Prompt) -> tuple[int, ...] | None:
        try:
            return tokenizer.encode(prompt)
        except InputError as error:
            errors.append(str(error).partition("\n")[0])
            return None

    for prompt in (*prompts, *_PROBES, *more):
        errors: list[str] = []
        before, after = encoded(model, prompt), encoded(own, prompt)
        if before and before != after:
            pairs = enumerate(zip_longest(before, after or ()))
            at = max(next(n for n, (ours, theirs) in pairs if ours != theirs) - 2, 0)
            old = repr(model.decode(before[at:], special=True)[:_EXCERPT])
            if after is None:
                new = f"an error ({errors[0]})"
            else:
                new = repr(own.decode(after[at:], special=True)[:_EXCERPT])
                if old == new:
                    old, new = f"ids {list(before[at : at + 6])}", f"ids {list(after[at : at + 6])}"
            state = digest([own.template.source, [encoded(own, probe) for probe in _PROBES]])
            where = prompt.id if prompt in (*_PROBES, *more) else f"prompt {prompt.id!r}"
            return Difference(file, "prompt_tokens", old, new, where, state)
    return None


def _generation_differences(
    model: Tokenizer, own: Tokenizer, checkpoint: Path
) -> Iterator[Difference]:
    try:
        before = read_json_object(model.folder / _GENERATION)
        after = read_json_object(checkpoint / _GENERATION)
    except InputError as error:
        yield Difference(_GENERATION, "unreadable", after=str(error), state="any")
        return
    ours, theirs = _listed_ends(model.folder, model), _listed_ends(checkpoint, own)
    # transformers stops at the listed tokens alone. Servers stop at the tokenizer's too.
    our_served, their_served = {*ours, model.eos_id} - {None}, {*theirs, own.eos_id} - {None}
    if our_served != their_served or ours - theirs:
        file = _GENERATION
        if ours == theirs:
            file, ours, theirs = "tokenizer_config.json", our_served, their_served
        elif not (checkpoint / file).exists():
            is_lost = (model.folder / file).exists()
            file = f"config.json, with no {file} beside it," if is_lost else "config.json"
        yield Difference(file, "end_tokens", _named(ours, model), _named(theirs, own))
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key) and not _IRRELEVANT.fullmatch(key):
            old, new = str(before.get(key, "unset")), str(after.get(key, "unset"))
            subject: Subject = "sampling" if key in _SAMPLING_KEYS else "stopping"
            yield Difference(_GENERATION, subject, old, new, key)


def _listed_ends(folder: Path, tokenizer: Tokenizer) -> set[Any]:
    """The generation config's end tokens. Only without that file do the config's count."""
    config = read_json_object(folder / "config.json")
    tables = [config, config.get("text_config") or {}]
    if (folder / _GENERATION).is_file():
        tables = [read_json_object(folder / _GENERATION)]
    listed = next((t["eos_token_id"] for t in tables if t.get("eos_token_id") is not None), None)
    listed = tokenizer.eos_id if listed is None else listed
    ids = listed if isinstance(listed, list) else [listed]
    return {id_ if isinstance(id_, int) else repr(id_) for id_ in ids if id_ is not None}


def _named(ids: set[Any], tokenizer: Tokenizer) -> str:
    texts = {id_: token for token, id_ in tokenizer.vocabulary.items() if id_ in ids}
    return ", ".join(f"{id_} ({texts.get(id_, '?')})" for id_ in sorted(ids, key=str)) or "none"


def _gguf_differences(
    model: Tokenizer, file: Path, prompts: Sequence[Prompt], tokenize: Tokenize | None
) -> Iterator[Difference]:
    facts = read_gguf(file)
    own = model.with_template(facts.chat_template)
    name = f"{file.name}'s tokenizer.chat_template"
    if model.template.source and model.template.source != facts.chat_template:
        yield _token_difference(model, own, name, prompts) or Difference(name, "no_effect")
    yield from _as_differences(
        f"{file.name}'s metadata", changed_constants(model.folder, facts.constants)
    )
    if tokenize:
        yield from _gguf_tokenizer_differences(model, f"{file.name}'s tokenizer", tokenize)
    # llama.cpp adds the end tokens that it knows by their text, so the file need not list all.
    if facts.eos_id is not None and facts.eos_id not in model.end_ids:
        before, after = _named({*model.end_ids}, model), _named({facts.eos_id}, model)
        yield Difference(f"{file.name}'s tokenizer.ggml.eos_token_id", "end_tokens", before, after)


def _gguf_tokenizer_differences(
    model: Tokenizer, file: str, tokenize: Tokenize
) -> Iterator[Difference]:
    """A file names its rule for splitting text, which only llama.cpp can apply."""
    for text in (_PLAIN_TEXT, "a 1234 567890, IT'S x==y;  // snake_case CamelCase\r\n"):
        before, after = model.encode(Prompt(text=text)), tokenize(text)
        if after is not None and before != tuple(after):
            at = next(n for n, (a, b) in enumerate(zip_longest(before, after)) if a != b)
            old, new = (
                str([model.decode([t], True) for t in ids[at : at + 4]]) for ids in (before, after)
            )
            yield Difference(file, "prompt_tokens", old, new, "plain text")
            return
