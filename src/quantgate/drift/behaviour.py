"""Tries what a server's clients rely on: its template, its parsers, stopping and streaming.

A small model may not do as it is asked, and a server need not repeat itself. So a behaviour fails
only on evidence that neither of those explains.

# Server behaviours

The gate `behaviour` tries each of these on a `chat` server. Those marked * are also tried on
`openai`. A failure prints a `curl` command that shows the fault, and that reads the API key from
its variable.

- `prompt_tokens`: `usage.prompt_tokens` equals the prompt's length in the model's own template, so
  there is no hidden system prompt or second BOS token.
- `long_prompt`: a prompt of 4,400 tokens, or one near `max_length`, is not cut silently.
- `text` *: the text is that of the tokens, and characters that span tokens are whole.
- `end_token` *: an answer ends at the model's end token, with the right `finish_reason`.
- `stop_strings` *: an answer ends just before a `stop` string, with the reason `stop`.
- `max_tokens` *: an answer ends at the limit, with the reason `length`.
- `marks`: no special token or thinking mark is in the content.
- `streaming` *: in one of four tries, a streamed answer equals the whole one in each part that
  repeats.
- `tool_calls`: a call that the model makes arrives as a tool call with its arguments, streamed or
  not.
- `json_schema`: an answer fits the schema that was asked for.
- `temperature` and `top_p`: `token_ranks` passes with that field at 0.5.

A behaviour is `absent` if the server refuses the request or the model lacks the feature. It is
`untested` if the model gave no occasion to see it. Both get a note. One that passed when the server
was accepted fails if it becomes absent, and `tool_calls` and `end_token` also fail if they become
untested. `--accept-regression` records that.
"""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import jsonschema
from msgspec import structs

from quantgate.config.sampling import Sampling
from quantgate.core.payloads import Behaviour
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.data.prompts import Prompt
from quantgate.data.tool_format import Call
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Question, ServerReply
from quantgate.errors import InputError

# Whether the model would have ended this answer to this prompt before the server did.
WouldEnd = Callable[[Prompt, ServerReply], bool]

_SHORT = "What is the capital of France? Answer in one word."
_LONG = "Write a long story about a lighthouse keeper."
_WIDE = "Repeat this text exactly: 🦙 東京 नमस्ते naïve"
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER = {
    "name": "get_weather",
    "description": "Gives the weather in a city",
    "parameters": _CITY,
}
# The tokens that an answer may take, and for a model that reasons first.
_ROOM, _ROOM_TO_REASON = 48, 2048
# Just over 4,096, where several servers cut a prompt by default.
_LONG_PROMPT_TOKENS = 4400
_STREAM_TRIES = 4
# So many characters of an answer repeat even on a noisy server.
_BEGINNING = 16
_BROKEN = "\ufffd"
_EXCERPT = 80


def behaviours_of(engine: Engine, would_end: WouldEnd | None = None) -> list[Behaviour]:
    """Try each behaviour that applies to the engine's route, but for those in its `skip`."""
    trials = _Trials(engine, would_end)
    every = {
        "text": trials.text,
        "end_token": trials.end_token,
        "stop_strings": trials.stop_strings,
        "max_tokens": trials.max_tokens,
        "streaming": trials.streaming,
    }
    if engine.takes_messages:
        every |= {"tool_calls": trials.tool_calls, "json_schema": trials.json_schema}
        every |= {"long_prompt": trials.long_prompt, "marks": trials.marks}
    found = []
    for name in [name for name in every if name not in engine.variant.args.get("skip", ())]:
        try:
            trials.doing = f"trying its {name}"
            every[name]()
            found.append(Behaviour(name, "pass"))
        except _Finding as finding:
            found.append(Behaviour(name, *finding.args))
    return found


def prompt_tokens(asked: Sequence[tuple[int, ServerReply]]) -> Behaviour:
    """Compare the server's count of each prompt with its length in the model's own template."""
    counted = [(own, reply) for own, reply in asked if reply.prompt_tokens]
    if not counted:
        return Behaviour("prompt_tokens", "absent", "its answers have no `usage`")
    wrong = [(own, reply) for own, reply in counted if reply.prompt_tokens != own]
    if not wrong:
        return Behaviour("prompt_tokens", "pass")
    own, reply = min(wrong, key=lambda pair: pair[0])
    extra = (reply.prompt_tokens or 0) - own
    cause = "a hidden system prompt, or another template"
    if extra < 2:
        cause = "a second BOS token" if extra == 1 else "another template, or a cut context"
    detail = (
        f"the server counts {reply.prompt_tokens} tokens in a prompt that has {own} in the model's "
        f"own chat template, and {len(wrong)} of {len(counted)} prompts differ. Suspect {cause}"
    )
    return Behaviour("prompt_tokens", "fail", detail, reply.curl)


def with_losses(now: Sequence[Behaviour], accepted: Collection[str]) -> list[Behaviour]:
    """A behaviour that passed when the server was accepted fails if it is gone."""

    def is_gone(one: Behaviour) -> bool:
        # A model that no longer calls or ends may have been denied its tools or its end token.
        is_telling = one.name in ("tool_calls", "end_token")
        return one.outcome == "absent" or (is_telling and one.outcome == "untested")

    lost = {"outcome": "fail", "is_lost": True}
    return [structs.replace(b, **lost) if b.name in accepted and is_gone(b) else b for b in now]


def passing(behaviours: Sequence[Behaviour]) -> list[str]:
    return sorted(one.name for one in behaviours if one.outcome == "pass")


def behaviour_gates(behaviours: Sequence[Behaviour]) -> list[Gate]:
    """A gate for each that passed or failed. Its figure is the number of faults."""
    judged = (one for one in behaviours if one.outcome in ("pass", "fail"))
    limits = Limits.budget(0, "default")
    return [
        Gate("behaviour", Estimate.exact(int(one.outcome == "fail")), limits, group=one.name)
        for one in judged
    ]


class _Finding(Exception):
    """Ends a trial with an outcome other than a pass."""

    def __init__(
        self, outcome: Literal["fail", "absent", "untested"], detail: str, reply: ServerReply
    ) -> None:
        super().__init__(outcome, detail, reply.curl)


class _Trials:
    """A method for each behaviour, which returns if that passes and else raises a `_Finding`."""

    def __init__(self, engine: Engine, would_end: WouldEnd | None) -> None:
        self._engine, self._tokenizer, self._would_end = engine, engine.tokenizer, would_end
        may_reason = engine.takes_messages and engine.tokenizer.marks
        self._room = _ROOM_TO_REASON if may_reason else _ROOM
        self._replies: dict[str, ServerReply] = {}
        # What the progress line says.
        self.doing = ""

    def text(self) -> None:
        reply = self._ask(_WIDE)
        text = reply.content.strip().rstrip(_BROKEN)
        if reply.tokens and not reply.reasoning:
            ends = self._tokenizer.end_ids
            own = self._tokenizer.decode([t for t in reply.tokens if t not in ends])
            if self._tokenizer.marks:  # A parser drops the marks of reasoning that is empty.
                own = own.rpartition(self._tokenizer.marks.reply.strip())[2]
            if own.strip().rstrip(_BROKEN) != text and not self._leaked(text):
                detail = f"its text is {_cut(text)}, but its tokens spell {_cut(own)}"
                raise _Finding("fail", detail, reply)
        elif _is_garbled(text):
            raise _Finding("fail", f"characters that span tokens are broken: {_cut(text)}", reply)
        elif text.isascii():
            raise _Finding("untested", "the model wrote no character that spans tokens", reply)

    def end_token(self) -> None:
        reply = self._ask(_SHORT)
        ran_on = {*reply.tokens[:-1]} & {*self._tokenizer.end_ids}
        is_cut = reply.finish_reason == "length"
        if ran_on or (is_cut and self._would_end and self._would_end(_prompt(_SHORT), reply)):
            detail = f"it goes on past the model's end token: {_cut(reply.content)}"
            raise _Finding("fail", detail, reply)
        if is_cut and (reply.completion_tokens or self._room) >= self._limit(_prompt(_SHORT)):
            raise _Finding("untested", "the model did not end its answer", reply)
        if reply.finish_reason != "stop":
            detail = f"an answer that ended early has the `finish_reason` {reply.finish_reason!r}"
            raise _Finding("fail", detail, reply)

    def stop_strings(self) -> None:
        stop, before = self._stop()
        reply = self._ask(_LONG, stop=(stop,))
        if stop in reply.content:
            raise _Finding("fail", f"the stop string {stop!r} is in its answer", reply)
        if reply.content.strip() != before.strip():
            is_inside = reply.content.strip() and (before + stop).startswith(reply.content)
            if is_inside and reply.finish_reason == "stop":
                detail = f"with the stop string {stop!r}, its answer ends in the wrong place"
                raise _Finding("fail", f"{detail}: {_cut(reply.content[-_EXCERPT:])}", reply)
            raise _Finding("untested", "its answer changed before the stop string", reply)
        if reply.finish_reason != "stop":
            detail = f"at a stop string, its `finish_reason` is {reply.finish_reason!r}"
            raise _Finding("fail", detail, reply)

    def max_tokens(self) -> None:
        replies = {limit: self._ask(_LONG, max_tokens=limit) for limit in (5, 9)}
        for limit, reply in replies.items():
            # Text may take more tokens when it is encoded again, but not twice as many.
            least = len(self._tokenizer.encode_text(reply.reasoning + reply.content)) // 2 - 2
            count = max(reply.completion_tokens or 0, least)
            is_early = reply.finish_reason == "length" and reply.completion_tokens and count < limit
            if count > limit or is_early:
                detail = f"with `max_tokens` of {limit}, it stopped after {count} tokens"
                raise _Finding("fail", detail, reply)
        if any(reply.finish_reason == "length" for reply in replies.values()):
            return
        # The model may end by itself just at one limit, but then not at the other too.
        if len({reply.reasoning + reply.content for reply in replies.values()}) > 1:
            detail = f"at `max_tokens`, its `finish_reason` is {reply.finish_reason!r}"
            raise _Finding("fail", detail, reply)
        raise _Finding("untested", "the model ended its answer before the limit", reply)

    def streaming(self) -> None:
        self._compare_streamed(self._question(_WIDE))
        with suppress(_Untestable):
            self._compare_streamed(self._question(_LONG, stop=(self._stop()[0],)))

    def tool_calls(self) -> None:
        if not self._tokenizer.template.writes_tools:
            raise _Finding("absent", "the model's chat template has no tools", ServerReply(curl=""))
        tools = [{"type": "function", "function": _WEATHER}]
        asking = replace(_prompt("What is the weather in Oslo? Use the tool."), tools=tools)
        whole = self._question(asking)
        reply = self._reply(whole)
        if not self._has_call(reply):
            raise _Finding("untested", "the model made no call", reply)
        self._has_call(self._reply(replace(whole, stream=True)))
        self._compare_streamed(whole, "tool call")

    def json_schema(self) -> None:
        question = replace(self._question("Name the capital of Norway, in JSON."), schema=_CITY)
        reply = self._reply(question)
        if reply.finish_reason == "length" and reply.content.lstrip()[:1] in ("", "{"):
            raise _Finding("untested", "the model did not finish its answer", reply)
        if not jsonschema.Draft202012Validator(_CITY).is_valid(_parsed(reply.content)):
            raise _Finding(
                "fail", f"its answer does not fit the schema: {_cut(reply.content)}", reply
            )

    def long_prompt(self) -> None:
        most = self._engine.info.max_length or self._tokenizer.max_length or _LONG_PROMPT_TOKENS
        words = min(most - 16, _LONG_PROMPT_TOKENS) - self._tokenizer.template_size
        words //= len(self._tokenizer.encode_text("Say" + " one" * 100)) // 100
        short, long = (self._question("Say" + " one" * n, max_tokens=1) for n in (1, max(words, 2)))
        first, reply = self._reply(short), self._reply(long)
        if not (first.prompt_tokens and reply.prompt_tokens):
            raise _Finding("absent", "its answers have no `usage`", reply)
        # Another template is another behaviour's fault, and shows in both prompts alike.
        if reply.prompt_tokens - first.prompt_tokens < 0.9 * (len(long.prompt) - len(short.prompt)):
            detail = (
                f"the server cut a prompt of {len(long.prompt):,} tokens to "
                f"{reply.prompt_tokens:,}, with no error. Raise the server's context length. If "
                "the limit is intended, keep quantgate's prompts within it: give the build "
                f"`args = {{ max_length = {reply.prompt_tokens} }}` in the matrix file"
            )
            raise _Finding("fail", detail, reply)

    def marks(self) -> None:
        self._ask(_SHORT)
        for reply in self._replies.values():
            if mark := self._leaked(reply.content):
                detail = f"{mark} is in the content of its answer: {_cut(reply.content)}"
                raise _Finding("fail", detail, reply)

    def _leaked(self, text: str) -> str | None:
        marks = [*self._tokenizer.control_texts, *filter(None, self._tokenizer.marks or ())]
        return next((mark for mark in marks if mark in text), None)

    def _stop(self) -> tuple[str, str]:
        """A stop string from early in the server's own answer, and the text before it."""
        reply = self._ask(_LONG)
        text = reply.content
        for at in range(8, len(text) - 6):
            stop = text[at : at + 6]
            # It spans two words, and so starts and ends within tokens.
            is_usable = stop.isascii() and " " in stop[1:-1] and stop == stop.strip()
            if is_usable and text.index(stop) == at and stop not in reply.reasoning:
                return stop, text[:at]
        raise _Untestable("untested", "the model wrote too little to stop within", reply)

    def _compare_streamed(self, question: Question, *only: str) -> None:
        """Rounding may change an answer, so a stream fails only in a part that always repeats."""

        def parts(reply: ServerReply) -> dict[str, object]:
            return {k: v for k, v in _outcome(reply).items() if k in only or not only}

        wholes, streams = [parts(self._reply(question))], []
        for again in range(_STREAM_TRIES):
            reply = self._reply(replace(question, stream=True), is_fresh=bool(again))
            streams.append(parts(reply))
            if any(one in wholes for one in streams):
                return
            wholes.append(parts(self._reply(question, is_fresh=True)))
        # The first may have been computed with an empty prefix cache.
        stable = {k: v for k, v in wholes[-1].items() if all(one[k] == v for one in wholes[1:])}
        for name, value in stable.items():
            if all(one[name] not in (value, wholes[0][name]) for one in streams):
                own, whole = _cut(str(streams[-1][name])), _cut(str(value))
                detail = f"the streamed {name} is {own}, and the whole one is {whole}"
                raise _Finding("fail", detail, reply)
        if "beginning" not in stable and not any(one in wholes for one in streams):
            raise _Finding("untested", "its answers do not repeat", reply)

    def _has_call(self, reply: ServerReply) -> bool:
        """Whether the model's call has arrived. One that has been damaged or lost raises."""
        written = self._tokenizer.decode(reply.tokens, special=True) or reply.content
        made: list[Call] = []
        with suppress(InputError):
            made = self._tokenizer.call_format.parse(written, {"get_weather": _CITY}) or []
        if made and not reply.calls:
            detail = f"the model's call did not arrive as a tool call: {_cut(written)}"
            raise _Finding("fail", detail, reply)
        for name, arguments in reply.calls:
            is_changed = reply.tokens and made and Call(name, _parsed(arguments)) not in made
            if is_changed or name != "get_weather" or not isinstance(_parsed(arguments), dict):
                raise _Finding("fail", f"a call arrived damaged: {_cut(name + arguments)}", reply)
        if reply.calls and reply.finish_reason != "tool_calls":
            detail = f"after a call, its `finish_reason` is {reply.finish_reason!r}"
            raise _Finding("fail", detail, reply)
        return bool(reply.calls)

    def _ask(self, text: str, **sampling: Any) -> ServerReply:
        return self._reply(self._question(text, **sampling))

    def _question(self, asking: str | Prompt, **fields: Any) -> Question:
        prompt = _prompt(asking) if isinstance(asking, str) else asking
        temperature = 0.0 if self._engine.info.decodes_greedily else 1.0
        # Asking for logprobs also asks for the token ids.
        usual = Sampling(max_tokens=self._limit(prompt), temperature=temperature, logprobs=1)
        return Question(self._engine.as_sent(prompt), replace(usual, **fields))

    def _limit(self, prompt: Prompt) -> int:
        most, used = self._engine.info.max_length, len(self._tokenizer.encode(prompt))
        return max(min(self._room, most - used), 1) if most else self._room

    def _reply(self, question: Question, is_fresh: bool = False) -> ServerReply:
        key = repr(question)
        if is_fresh or key not in self._replies:
            [self._replies[key]] = self._engine.ask([question], self.doing)
        reply = self._replies[key]
        if reply.refusal:
            raise _Finding("absent", reply.refusal, reply)
        return reply


class _Untestable(_Finding):
    """The model gave nothing to make a trial from."""


def _prompt(text: str) -> Prompt:
    return Prompt(messages=[{"role": "user", "content": text}])


def _outcome(reply: ServerReply) -> Mapping[str, object]:
    return {
        "text": reply.content.strip().rstrip(_BROKEN),
        "reasoning": reply.reasoning.strip().rstrip(_BROKEN),
        "tool call": [(name, _parsed(arguments)) for name, arguments in reply.calls],
        "`finish_reason`": reply.finish_reason,
        "beginning": (reply.reasoning + reply.content).strip()[:_BEGINNING].rstrip(_BROKEN),
        "content": "present" if reply.content.strip() else "empty",
    }


def _is_garbled(text: str) -> bool:
    """Whether the bytes of its characters were decoded one token at a time, or as Latin-1."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode() != text
    is_any_whole = any(ord(character) > 0x7FF and character != _BROKEN for character in text)
    return text.count(_BROKEN) > (3 if is_any_whole else 1)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _cut(text: str) -> str:
    return repr(text if len(text) <= _EXCERPT else f"{text[:_EXCERPT]}...")
