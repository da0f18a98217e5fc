"""Recognizes the layouts in which prompts are logged, and rewrites a row in quantgate's own.

quantgate's own is an OpenAI chat request, with `prompt` and `text` as short forms.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from quantgate.errors import InputError

Row = dict[str, Any]

BODIES = ("prompt", "messages", "text")
_TEXT_PARTS = ("text", "input_text", "output_text")
# Parts that the model wrote, and that a chat template may leave out.
_OWN_PARTS = ("thinking", "refusal")
# The keys under which batch files and proxies keep the request.
_ENVELOPES = ("body", "request")
_IDS = ("id", "custom_id", "prompt_id", "request_id", "conversation_id")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_SHAREGPT_CALLS = ("function_call", "tool_call")


class LeftOut(InputError):
    """A valid row that holds no text prompt. The message completes "N rows that ..."."""


def in_own_layout(row: Row) -> Row:
    """Convert a row with no blank values to quantgate's layout. An unknown layout is kept."""
    bodies = [name for name in BODIES if name in row]
    # The original Alpaca has a `text` too: the instruction and its answer, joined.
    is_answered_text = bodies == ["text"] and str(row["text"]).endswith(str(row.get("output")))
    if "instruction" in row and (not bodies or is_answered_text):
        found = _alpaca(row)
    elif len(bodies) == 1 and not isinstance(row.get("prompt"), list):
        return row
    elif "messages" in row:
        found = {"messages": row["messages"]}
    elif bodies == ["prompt"]:
        found = {"messages": row["prompt"]}
    elif bodies:
        return row
    elif envelopes := [row[key] for key in _ENVELOPES if isinstance(row.get(key), dict)]:
        found = _request(envelopes[0], str(row.get("url", "")))
    elif turn_keys := [key for key in ("conversations", "conversation") if key in row]:
        found = {"messages": _sharegpt(objects(row, turn_keys[0]))}
    elif "input" in row:
        found = _responses(row)
    elif isinstance(turns := parsed_cell(row.get("turns")), list) and turns:
        found = {
            "prompt": turns[0]
        }  # As in MT-Bench, whose later turns follow the model's answers.
    else:
        return row
    if ids := [row[key] for key in _IDS if key in row]:
        found = {**found, "id": ids[0]}
    return {key: value for key, value in row.items() if key not in BODIES} | found


def logged_answer(row: Row) -> list[Row]:
    """The model's messages, where a proxy or a batch file logs the response beside the request."""
    response = parsed_cell(row.get("response"))
    if isinstance(response, dict) and isinstance(response.get("body"), dict):
        response = response["body"]
    if not isinstance(response, dict):
        return []
    if response.get("choices"):
        message = objects(response, "choices")[0].get("message")
        return [{**message, "role": "assistant"}] if isinstance(message, dict) else []
    if isinstance(response.get("output"), list):
        return [{"role": "assistant", **m} for m in _response_messages(objects(response, "output"))]
    return []


def objects(row: Mapping[str, Any], name: str) -> list[Row]:
    value = parsed_cell(row.get(name, []))
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"`{name}` must be a list of objects")
    return value


def parsed_cell(value: Any) -> Any:
    """Parse a value that a table's cell may hold as JSON text. None if the text is not JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def text_parts(content: list[Any]) -> list[str]:
    """The texts among a message's content parts."""
    texts = []
    for part in content:
        part = {"text": part} if isinstance(part, str) else part
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in (*_TEXT_PARTS, *_OWN_PARTS):
            raise LeftOut("hold more than text and images, such as audio")
        if kind in _TEXT_PARTS:
            # LLaMA-Factory calls it `value`.
            text = part.get("text", part.get("value")) if isinstance(part, dict) else None
            if not isinstance(text, str):
                raise InputError("a content part needs a `text`, or another `type`")
            texts.append(text)
    return texts


def _request(body: Row, url: str) -> Row:
    if url and not url.partition("?")[0].rstrip("/").endswith(("completions", "responses")):
        raise LeftOut("are not requests for a completion")
    body = {key: value for key, value in body.items() if value not in (None, "", [])}
    if "messages" not in body and "prompt" in body:  # The completions API has no chat template.
        prompt = body["prompt"]
        return {"text": prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt}
    return in_own_layout(body)


def _alpaca(row: Row) -> Row:
    question = "\n\n".join(str(row[key]) for key in ("instruction", "input") if key in row)
    history = parsed_cell(row.get("history", []))
    if not isinstance(history, list) or any(not isinstance(pair, list) for pair in history):
        raise InputError("`history` must be a list of [question, answer] pairs")
    turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=False)]
    turns.append(("user", question))
    if "output" in row:
        turns.append(("assistant", str(row["output"])))
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


def _sharegpt(turns: list[Row]) -> list[Row]:
    messages: list[Row] = []
    for turn in turns:
        if "role" not in turn:
            if "from" not in turn or "value" not in turn:
                raise InputError("each turn of a conversation needs `from` and `value`")
            speaker = str(turn["from"]).lower()
            role = _SHAREGPT_ROLES.get(speaker.replace("-", "_"), speaker)
            if role not in ("system", "user", "tool"):
                role = "assistant"  # Answers are filed under the name of the model that gave them.
            is_call = speaker.replace("-", "_") in _SHAREGPT_CALLS
            turn = _calling(turn["value"]) if is_call else {"role": role, "content": turn["value"]}
        # Long conversations are split, so a row may open with the answer to a lost question.
        if turn["role"] != "assistant" or any(m["role"] != "system" for m in messages):
            messages.append(turn)
    if not any(message["role"] == "user" for message in messages):
        raise LeftOut("have no user's turn")
    return messages


def _calling(value: Any) -> Row:
    """The model's turn, from one call or a list of them in JSON."""
    calls = parsed_cell(value)
    calls = calls if isinstance(calls, list) and calls else [calls]
    if not all(isinstance(call, dict) and call.get("name") for call in calls):
        raise InputError("a turn that calls a function needs JSON with its `name` and `arguments`")
    made = (_tool_call({**call, "call_id": f"call{at:05}"}) for at, call in enumerate(calls))
    return {"role": "assistant", "content": "", "tool_calls": [*made]}


def _responses(row: Row) -> Row:
    """A request to OpenAI's Responses API."""
    if "previous_response_id" in row:
        raise LeftOut("continue a conversation that only the server has")
    if isinstance(row["input"], list):
        found: Row = {"messages": list(_response_messages(objects(row, "input")))}
    else:
        found = {"prompt": row["input"]}
    if "instructions" in row:
        found["system"] = row["instructions"]
    found["tools"] = [
        {"type": "function", "function": {k: v for k, v in tool.items() if k != "type"}}
        for tool in objects(row, "tools")
        if "name" in tool
    ] or objects(row, "tools")
    return found


def _response_messages(items: list[Row]) -> Iterator[Row]:
    """The Responses API's items as chat messages. Calls in a row make one message."""
    for kind, group in groupby(items, lambda item: item.get("type", "message")):
        if kind == "function_call":
            yield {"role": "assistant", "content": "", "tool_calls": [*map(_tool_call, group)]}
        elif kind == "function_call_output":
            for item in group:
                id_, output = item.get("call_id"), item.get("output")
                yield {"role": "tool", "tool_call_id": id_, "content": output}
        elif kind == "message":
            for item in group:
                yield {key: item[key] for key in ("role", "content") if key in item}


def _tool_call(item: Row) -> Row:
    function = {"name": item.get("name"), "arguments": item.get("arguments")}
    return {"id": item.get("call_id"), "type": "function", "function": function}
