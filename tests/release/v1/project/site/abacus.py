"""A third party's engine, written against the first release's `docs/extending.md`.

Do not edit it: it stands for code that users have and we cannot change. It has no model. Its
logits are a hash of the context, and it answers a sum in a prompt with the total.
"""

import json
import math
import random
import re
import time
from pathlib import Path

from quantgate import Adapter, Completion, EngineInfo, InputError, Launch, Position, Unsupported

NOISE = {"bf16": 0.0, "nf4": 0.5}


class Abacus(Adapter):
    now = 0.0

    def __init__(self, launch: Launch):
        self.launch, self.args = launch, launch.variant.args
        if launch.variant.quantization not in NOISE:
            raise Unsupported("the abacus runs bf16 and nf4")
        self.noise = self.args.get("noise", NOISE[launch.variant.quantization])
        tokenizer = json.loads(Path(launch.weights, "tokenizer.json").read_text("utf-8"))
        self.ids = tokenizer["model"]["vocab"]
        self.texts = {id_: text for text, id_ in self.ids.items()}
        # Every call takes exactly `seconds`, so that timings are the same on any machine.
        time.perf_counter = lambda: self.now

    def describe(self):
        return EngineInfo(
            versions={"abacus": "1"},
            device_type="cpu",
            device="beads",
            dtype="bf16",
            quantization=self.launch.variant.quantization,
        )

    def generate(self, prompts, sampling):
        if sampling.presence_penalty:
            raise InputError("the abacus has no presence_penalty")
        self.now += self.args.get("seconds", 1.0)
        answers = []
        for prompt in prompts:
            is_task = not (sampling.logprobs or sampling.ignore_eos)
            answers.append((self._reply if is_task else self._decode)(prompt, sampling))
            self.launch.progress(len(answers), len(prompts))
        return answers

    def score(self, prompts, answers, top):
        return [
            [self._position(prompt + answer[:at], token) for at, token in enumerate(answer)]
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def peak_memory(self):
        return 2**20

    def _decode(self, prompt, sampling):
        rows = []
        for _ in range(sampling.max_tokens):
            rows.append(self._position((*prompt, *(row.token for row in rows)), None))
        tokens = tuple(row.token for row in rows)
        return Completion(tokens=tokens, finish_reason="length", logprobs=tuple(rows))

    def _reply(self, prompt, sampling):
        text = "Hello"
        if sums := re.findall(r"(\d+)\+(\d+)", "".join(self.texts[token] for token in prompt)):
            first, second = map(int, sums[-1])
            text = str(first + second + (first < self.args.get("wrong", 0)))
        tokens = (*(self.ids[letter] for letter in text), *self.launch.end_ids[:1])
        return Completion(tokens=tokens, finish_reason="stop")

    def _position(self, context, token):
        model, error = random.Random(f"model{context}"), random.Random(f"error{context}")
        logits = {t: model.gauss(0, 3) + self.noise * error.gauss(0, 1) for t in range(3, 97)}
        total = math.log(sum(map(math.exp, logits.values())))
        top = sorted(((t, v - total) for t, v in logits.items()), key=lambda e: -e[1])[:20]
        token = top[0][0] if token is None else token
        return Position(token, logits[token] - total, tuple(top))
