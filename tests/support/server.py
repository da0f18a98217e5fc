"""An OpenAI-style server on loopback, for injecting faults. It has no model.

Its answer is a function of the prompt, so an answer on the wrong prompt shows.
"""

import json
import math
import random
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain

# In the tiny tokenizer, tokens 3 to 96 are the printable ASCII characters.
FIRST, LAST, OFFSET = 3, 96, 30


def distribution(context, noise=0.0):
    return _distribution(str(context), noise)


@cache
def _distribution(context, noise):
    model, error = random.Random(context), random.Random(f"noise{context}")
    logits = {t: model.gauss(0, 3) + noise * error.gauss(0, 1) for t in range(FIRST, LAST + 1)}
    total = math.log(sum(map(math.exp, logits.values())))
    return dict(sorted(((t, v - total) for t, v in logits.items()), key=lambda e: -e[1]))


def greedy(prompt, count, noise=0.0):
    tokens = []
    for _ in range(count):
        tokens.append(next(iter(distribution([*prompt, *tokens], noise))))
    return tokens


def text(tokens):
    return "".join(chr(token + OFFSET) for token in tokens)


def as_sglang(body, noise):
    """The answer of SGLang's `/generate`. Input logprobs begin with a row that has none."""
    prompt, top = body["input_ids"], body.get("top_logprobs_num", 0)
    tokens = [*prompt, *greedy(prompt, body["sampling_params"]["max_new_tokens"], noise)]
    meta, start = {"finish_reason": {"type": "length"}}, body.get("logprob_start_len", -1)
    spans = {"input": range(start + 1, len(prompt)), "output": range(len(prompt), len(tokens))}
    for side, span in spans.items() if top else ():
        rows = {at: distribution(tokens[:at], noise) for at in span}
        own = [[row.get(tokens[at], -50), tokens[at], None] for at, row in rows.items()]
        listed = [[[row[t], t, None] for t in list(row)[:top]] for row in rows.values()]
        lead = side == "input"
        meta[f"{side}_token_logprobs"] = [[None, tokens[start], None]] * lead + own
        meta[f"{side}_top_logprobs"] = [None] * lead + listed
    return {"output_ids": tokens[len(prompt) :], "meta_info": meta}


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        # Any of: ids, prompt_logprobs, logprobs, extensions.
        self.features = {"ids", "prompt_logprobs", "logprobs", "extensions"}
        self.noise = self.cached_share = 0.0
        self.models, self.kind = ["tiny"], "server"
        # Called with the handler and the request's body. True if it has answered.
        self.fault = lambda handler, body: False
        # Called with each whole answer, to change it in place.
        self.tamper = lambda answer: None
        self.requests, self.connections = [], set()
        self.closing = threading.Event()

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose here.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.server.fault(self, {}):
            return
        if self.path == "/v1/models":
            self.reply(
                {
                    "data": [
                        {"id": name, "owned_by": self.server.kind} for name in self.server.models
                    ]
                }
            )
        elif self.path == "/server_info" and self.server.kind == "sglang":
            self.reply({"version": "1.0.0"})
        else:
            self.reply("no such page", 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.connections.add(self.client_address)
        if self.server.fault(self, body):
            return
        self.answer(body)

    def answer(self, body):
        if self.path == "/generate":
            self.reply(as_sglang(body, self.server.noise))
        elif "extensions" not in self.server.features and body.keys() & {"ignore_eos", "top_k"}:
            self.reply({"error": "unknown field"}, 400)
        elif body.get("stream"):
            self.stream(body)
        else:
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            answer = {
                "choices": [self.choice(index, p, body) for index, p in enumerate(prompts)],
                "usage": {"completion_tokens": body["max_tokens"] * len(prompts)},
            }
            self.server.tamper(answer)
            self.reply(answer)

    def choice(self, index, prompt, body):
        features, noise = self.server.features, self.server.noise
        tokens = greedy(prompt, body["max_tokens"], noise)
        choice = {"index": index, "text": text(tokens), "finish_reason": "length"}
        if "ids" in features:
            choice["token_ids"] = tokens
        if "logprobs" in features and body.get("logprobs"):
            name = "token_id:{}".format if "ids" in features else lambda token: text([token])
            rows = [distribution([*prompt, *tokens[:at]], noise) for at in range(len(tokens))]
            choice["logprobs"] = {
                "tokens": [name(token) for token in tokens],
                "token_logprobs": [row[token] for row, token in zip(rows, tokens, strict=True)],
                "top_logprobs": [{name(t): row[t] for t in list(row)[:20]} for row in rows],
            }
        if "prompt_logprobs" in features and body.get("prompt_logprobs"):
            rows = [distribution(prompt[:at], noise) for at in range(len(prompt))]
            choice["prompt_logprobs"] = [
                {t: {"logprob": row.get(t, -50)} for t in [*list(row)[:20], token]}
                for row, token in zip(rows, prompt, strict=True)
            ]
        return choice

    def stream(self, body, cut=False):
        count = body["max_tokens"]
        pieces = text(greedy(body["prompt"], count, self.server.noise))
        # U+2028 is a line break to Python, and must not be one to the client.
        events = [{"id": "\u2028", "choices": [{"index": 0, "text": piece}]} for piece in pieces]
        events[-1]["choices"][0]["finish_reason"] = "length"
        cached = {"cached_tokens": int(self.server.cached_share * len(body["prompt"]))}
        usage = {
            "choices": [],
            "usage": {"completion_tokens": count, "prompt_tokens_details": cached},
        }
        return self.send_events(events[:-1] if cut else [*events, usage])

    def send_events(self, events):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in chain(events, ["[DONE]"]):
            line = (
                event if isinstance(event, str | bytes) else json.dumps(event, ensure_ascii=False)
            )
            data = line if isinstance(line, bytes) else f"data: {line}\r\n\r\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")
        return True

    def reply(self, content, status=200, **headers):
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(data)}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)
        return True

    def hang_up(self):
        self.close_connection = True
        return True

    def stall(self):
        self.server.closing.wait(120)
        return self.hang_up()


@contextmanager
def serving(handler=None):
    with Server(handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


if __name__ == "__main__":
    with serving() as running, suppress(EOFError):
        print(running.url, flush=True)
        input()
