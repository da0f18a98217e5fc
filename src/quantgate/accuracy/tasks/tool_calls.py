"""The `tool_calls` task: whether a build makes the right tool call, in a form that parses.

# Tool calls

`data` is a log of your requests with their `tools`, in any [prompt layout](inputs.md#prompts). Each
of the model's turns is an item, and what was logged for that turn is the gold. With no `data`, the
task has 104 requests over 10 tools, which were written for this project and are model-labelled.

- `correct`: the gold calls in any order, or no call where the gold has none. Arguments that are
  null or at their default do not count.
- `unparsed`, `unknown_tool`, `bad_arguments`: a server could not run the call.
- `no_call`, `needless_call`, `wrong_tool`, `wrong_arguments`: valid, but not the gold.

The metric `right_call` covers the items whose gold has a call, so nothing passes against a
reference that makes none. A request with no logged answer is gated on being `valid`, and on doing
as the reference did: `same_as_reference` where that made a call, and `no_call_as_reference` where
it did not. Any quantization changes some free-text arguments, so a fifth of each may differ, beyond
`accuracy_drop`. An accepted build is held to its own shares.

The format of a call is learnt from the model's chat template. That covers JSON as in Qwen, Llama
and Mistral, harmony, tagged arguments and Python calls. An unknown format is refused, and a
template that writes no calls is taken to want plain JSON. A server's own tool parser is not used
here: the `tool_calls` [behaviour](gates.md#server-behaviours) tests that. The parsers are tested on
real templates, but not on a trained model that makes right calls.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from quantgate.accuracy.tasks.answers import same_json
from quantgate.accuracy.tasks.base import Generation, Item, Tally, Task
from quantgate.accuracy.tasks.metrics import RIGHT_CALL, SAME_CALL, SAME_RESTRAINT
from quantgate.data.layouts import LeftOut, Row, logged_answer, objects, parsed_cell
from quantgate.data.prompts import COLUMNS, Prompt, prompt_from
from quantgate.data.records import Record, read_records
from quantgate.data.thinking import after_reasoning
from quantgate.data.tool_format import Call, Schemas
from quantgate.errors import InputError, located
from quantgate.files import digest, shipped_root

# The reasons for which an answer is not a call that a server could run.
_INVALID = ("unparsed", "unknown_tool", "bad_arguments", "truncated", "empty")
# So many requests wait for a later one of the log to bring their answer.
_AWAITING_ANSWERS = 1000


class _CallTally(Tally):
    def measures(self, row: Row) -> Iterator[tuple[str, object]]:
        yield from ((n, v) for n, v in super().measures(row) if n != "unparsed_rate")
        calls = row["calls"]
        yield "call_rate", calls != []
        if calls != []:
            yield "parse_rate", calls is not None
        if calls:
            yield "schema_rate", row["outcome"] not in _INVALID
        expected = _expected(row)
        if expected is not None:
            yield "right_decision_rate", bool(expected) == (calls != [])
            if expected:
                yield "same_call_rate", row["outcome"] == "correct"


class ToolCalls(Task):
    kind = "tool_calls"
    tally_type = _CallTally
    falls_back_on_reference = True
    numbers_run_zero = True
    graded_columns = ("output", "calls", "schemas", "gold_calls")
    gold_fields = ("gold_calls",)

    def read_items(self) -> Iterator[Item]:
        """Yield each distinct turn once. A log's later requests repeat and answer earlier ones."""
        seen: set[str] = set()
        unanswered: dict[str, Item] = {}
        for item in self._every_turn():
            key = digest(repr((item.prompt.messages, item.prompt.tools) if item.prompt else None))
            if key in seen:
                continue
            if item.fields["gold_calls"] is None:
                unanswered.setdefault(key, item)
                if len(unanswered) <= _AWAITING_ANSWERS:
                    continue
                key, item = next(iter(unanswered.items()))
            seen.add(key)
            unanswered.pop(key, None)
            yield item
        yield from unanswered.values()
        if not (seen or unanswered):
            raise InputError(f"no request in {self.spec.data} has `tools` and only text")

    def _every_turn(self) -> Iterator[Item]:
        spec = self.spec
        if not spec.chat:
            raise InputError("tools are described by the chat template, so `chat` must be on")
        records = self.records(spec.data, COLUMNS) if spec.data else _shipped()
        folder = Path(spec.data or "").parent
        for number, record in enumerate(records, 1):
            try:
                whole = prompt_from(record, number, folder)
            except LeftOut:
                continue
            with located(record.place):
                items = [*self._turns(whole, logged_answer(record.fields))] if whole.tools else []
            yield from items

    def _turns(self, whole: Prompt, response: Sequence[Mapping[str, Any]]) -> Iterator[Item]:
        """One item for each time that the model was asked, with what it answered as the gold."""
        schemas, messages = _schemas(whole.tools), [*whole.messages, *response]
        if self.spec.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.spec.system})
        roles = [*(message["role"] for message in messages), "assistant"]
        asked = [
            n
            for n, role in enumerate(roles)
            if role == "assistant" and n and roles[n - 1] in ("user", "tool")
        ]
        for at in asked:
            id_ = whole.id if at == asked[-1] else f"{whole.id}/{at}"
            gold = _gold_calls(messages[at:]) if at < len(messages) else None
            prompt = replace(whole, id=id_, messages=messages[:at])
            fields = {"question": prompt.gist, "schemas": schemas, "gold_calls": gold}
            yield Item(id_, prompt, fields)

    def row(self, item: Item, made: Generation) -> Row:
        tokenizer, text = made.tokenizer, made.text
        if made.token_ids is not None:  # The marks around a call are often special tokens.
            text = tokenizer.decode([t for t in made.token_ids if t not in tokenizer.end_ids], True)
        reply = after_reasoning(text, made.marks)
        calls = tokenizer.call_format.parse(reply, item.fields["schemas"])
        return super().row(item, made) | {
            "output": text,
            "calls": None if calls is None else [call._asdict() for call in calls],
        }

    def judge(self, text: str, row: Row, cut_off: bool) -> Row:
        if "calls" not in row or not isinstance(row.get("schemas"), dict):
            raise InputError("it is not a row of `quantgate generate --task tool_calls`")
        fault, expected = _fault(row, text, cut_off), _expected(row)
        outcome = fault or ("scored" if expected is None else _against(expected, row))
        if row.get("gold_calls") is not None:
            is_right = outcome == "correct"
            names = ["correct", RIGHT_CALL] if expected else ["correct"]
            metrics = dict.fromkeys(names, float(is_right))
            return {"outcome": outcome, "correct": is_right, "metrics": metrics}
        metric = SAME_CALL if expected else SAME_RESTRAINT
        agreement = {} if expected is None else {metric: float(outcome == "correct")}
        return {"outcome": outcome, "metrics": {"valid": float(not fault), **agreement}}

    def reference_answer(self, row: Row) -> str | None:
        """The reference's calls as JSON, for an item with no gold. None if they are not valid."""
        text, cut_off = self.reply(row["output"], row), row.get("finish_reason") == "length"
        if row.get("gold_calls") is not None or _fault(row, text, cut_off):
            return None
        return json.dumps(row["calls"], ensure_ascii=False)


def _shipped() -> Iterator[Record]:
    """Read the shipped requests. They name their tools, which are defined once."""
    folder: Path = shipped_root() / "fixtures" / "tool_calls"
    tools = {r.fields["name"]: r.fields for r in read_records(folder / "tools.jsonl", ["name"])}
    for place, row in read_records(folder / "requests.jsonl", ["prompt"]):
        calls = [{"function": {"name": n, "arguments": given}} for n, given in row["calls"]]
        answer = {"role": "assistant", "content": "", "tool_calls": calls}
        yield Record(
            place,
            {
                "id": row["id"],
                "messages": [{"role": "user", "content": row["prompt"]}, answer],
                "tools": [{"type": "function", "function": tools[name]} for name in row["tools"]],
            },
        )


def _schemas(tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    found = {}
    for tool in tools:
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            schema = function.get("parameters") or function.get("input_schema") or {}
            with located(f"the tool {function['name']!r}"):
                _validator(json.dumps(schema))
            found[function["name"]] = schema
    if not found:
        raise InputError("none of its `tools` is a function with a `name`")
    return found


@lru_cache(maxsize=1024)
def _validator(schema_text: str) -> Any:
    from jsonschema import SchemaError, validators
    from referencing import Registry

    schema = json.loads(schema_text)
    if not isinstance(schema, dict):
        raise InputError("its `parameters` must be a JSON schema")
    kind = validators.validator_for(schema)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise InputError(f"its `parameters` are not a JSON schema: {error.message}") from None
    # With a registry of its own, a `$ref` is never fetched.
    return kind(schema, registry=Registry())


def _gold_calls(answer: Sequence[Mapping[str, Any]]) -> list[Row]:
    """The calls of the model's turn, which may be several messages."""
    found = []
    for message in answer:
        if message["role"] != "assistant":
            break
        for call in objects(message, "tool_calls") if message.get("tool_calls") else ():
            function = call.get("function", call)
            if not isinstance(function, dict):
                function = {}
            given = parsed_cell(function.get("arguments") or {})
            if not isinstance(given, dict) or not isinstance(function.get("name"), str):
                raise InputError("a logged call needs a `name`, and `arguments` that are an object")
            found.append(Call(function["name"], given)._asdict())
    return found


def _expected(row: Row) -> list[Row] | None:
    gold = row.get("gold_calls")
    found: list[Row] | None = parsed_cell(row.get("reference")) if gold is None else gold
    return found


def _fault(row: Row, reply: str, cut_off: bool) -> str | None:
    """Why the answer could not be served, whatever the right one is."""
    from referencing.exceptions import Unresolvable

    calls, schemas = row["calls"], row["schemas"]
    if calls is None or not (calls or reply.strip()):
        if cut_off:
            return "truncated"
        return "unparsed" if row["output"].strip() else "empty"
    if any(call["name"] not in schemas for call in calls):
        return "unknown_tool"
    try:
        for call in calls:
            if not _validator(json.dumps(schemas[call["name"]])).is_valid(call["arguments"]):
                return "bad_arguments"
    except Unresolvable as error:
        raise InputError(f"a tool's schema refers to {error.ref}, which it does not hold") from None
    return None


def _against(expected: Sequence[Row], row: Row) -> str:
    """The outcome of a valid answer. Calls may come in any order."""
    calls, schemas = row["calls"], row["schemas"]
    if not expected:
        return "needless_call" if calls else "correct"
    if not calls:
        return "no_call"
    if sorted(call["name"] for call in calls) != sorted(call["name"] for call in expected):
        return "wrong_tool"
    left = [_essential(call, schemas) for call in expected]
    for call in (_essential(call, schemas) for call in calls):
        same = [at for at, other in enumerate(left) if same_json(call, other)]
        if not same:
            return "wrong_arguments"
        del left[same[0]]
    return "correct"


def _essential(call: Row, schemas: Schemas) -> list[Any]:
    """A call's name and arguments, without those that are null or at their default."""
    about = schemas[call["name"]].get("properties", {})
    defaults = {key: one.get("default") for key, one in about.items() if isinstance(one, dict)}
    given = {k: v for k, v in call["arguments"].items() if v is not None}
    return [call["name"], {k: v for k, v in given.items() if not same_json(v, defaults.get(k))}]
