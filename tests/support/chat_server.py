"""A chat server on loopback that shows only text, and has a switch for each of many faults."""

import json
import re
from contextlib import contextmanager

from quantgate import Prompt
from support.server import Handler, serving

TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "[{{ m.role }}]{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}"
    "</tool_call>{% endfor %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
_CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
_ANSWERS = {
    "France": "Paris",
    "Repeat": "🦙 東京 naïve",
    "weather": _CALL,
    "Norway": "It is Oslo.",
    "": "The old keeper climbed the stairs every night, and lit the lamp for the ships.",
}


def canned(server, prompt, body):
    """The text of a model that thinks a little, and then does as it is asked."""
    asked = body["messages"][-1]["content"]
    reply = next(text for word, text in _ANSWERS.items() if word in asked)
    if sum_ := re.search(r"(\d+)\+(\d+)", asked):
        reply = f"The answer is {int(sum_[1]) + int(sum_[2])}"
    if body.get("response_format") and "schema ignored" not in server.faults:
        reply = '{"city": "Oslo"}'
    return [*server.tokenizer.encode_text(f"<think>Easy.</think>{reply}"), 2]


class ChatHandler(Handler):
    def answer(self, body):
        server, faults = self.server, self.server.faults
        if self.path != "/v1/chat/completions":
            return self.reply("no such page", 404)
        if refused := [name for name in server.refused if name in body]:
            return self.reply({"error": f"{refused[0]} is not supported"}, 400)
        hidden = [{"role": "system", "content": "Be kind."}] * ("hidden system prompt" in faults)
        asked = Prompt(messages=hidden + body["messages"], tools=body.get("tools", ()))
        prompt = (1,) * ("second BOS" in faults) + server.tokenizer.encode(asked)
        prompt = prompt[-600:] if "context cut" in faults else prompt
        limit = body.get("max_tokens") or body["max_completion_tokens"]
        body = body | {"max_tokens": limit + 3 * ("max_tokens exceeded" in faults)}
        tokens = server.write(server, prompt, body)[: body["max_tokens"]]
        message, reason = self.parsed(tokens, body)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return self.reply({"choices": [choice], "usage": usage})
        deltas = [*self.deltas(message)]
        events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        return self.send_events(server.change_stream([*events, {"choices": [], "usage": usage}]))

    def parsed(self, tokens, body):
        decode, faults = self.server.tokenizer.decode, self.server.faults
        text = decode(tokens, special="end mark leaks" in faults)
        if "bytes decoded singly" in faults:
            text = "".join(decode([token]) for token in tokens)
        reason = "stop" if tokens[-1] == 2 else "length"
        wrong = {"length called stop": "stop", "end called length": "length"}
        reason = next((said for fault, said in wrong.items() if fault in faults), reason)
        for stop in () if "stop ignored" in faults else body.get("stop", ()):
            if stop in text:
                kept = stop if "stop string kept" in faults else ""
                text, reason = text.partition(stop)[0] + kept, "stop"
        message = {"role": "assistant", "content": text}
        if text.startswith("<think>") and "thinking leaks" not in faults:
            message["reasoning_content"], _, message["content"] = text[7:].partition("</think>")
        found = re.search(r"<tool_call>(.*)</tool_call>", message["content"])
        if found and "call left as text" not in faults:
            call = json.loads(found[1])
            arguments = json.dumps(call["arguments"])[: -1 if "arguments cut" in faults else None]
            message["tool_calls"] = [{"function": {"name": call["name"], "arguments": arguments}}]
            message["content"], reason = None, "tool_calls"
        return message, reason

    def deltas(self, message):
        faults = self.server.faults
        yield {"role": "assistant", "content": ""}
        for key in ("reasoning_content", "content"):
            text = "" if f"streamed {key} lost" in faults else message.get(key) or ""
            yield from ({key: one} for one in (text[1:] if "stream drops text" in faults else text))
        for call in () if "streamed call lost" in faults else message.get("tool_calls", ()):
            yield {"tool_calls": [{"index": 0, "function": {"name": call["function"]["name"]}}]}
            is_lost = "streamed arguments lost" in faults
            for piece in "{}" if is_lost else call["function"]["arguments"]:
                yield {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}


@contextmanager
def serving_chat(tokenizer, write=canned):
    """`write` gives the tokens of an answer, from the server, the prompt's tokens and the body."""
    with serving(ChatHandler) as server:
        server.tokenizer, server.write = tokenizer, write
        server.faults, server.refused, server.change_stream = set(), set(), lambda events: events
        yield server
