"""A scripted engine that samples and has a prefix cache, with faults that only load brings on.

Its logits depend on the last token alone. It has no process, so that a million tokens are quick.
"""

import time
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import tomli_w
from scipy.special import log_softmax

from quantgate import Completion, EngineInfo
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.config.settings import RunOptions
from quantgate.engines.logprobs import Logprobs
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store
from support.noisy import FIRST_TOKEN, Gpu, NoisyEngine, as_logprobs
from support.tiny import write_scripted_model

VOCABULARY, BLOCK = 94, 256
LOGITS = 6 * np.random.default_rng(0).normal(size=(259, VOCABULARY))
# By name, whether a token is computed wrongly. `seen` has the conditions of each request's token.
FAULTS = {
    "": lambda seen: False,
    "always": lambda seen: True,
    "length": lambda seen: seen["length"] > 4000,
    "cache": lambda seen: seen["cached"] > 4000,
    "concurrency": lambda seen: seen["requests"] >= 48,
    "time": lambda seen: seen["served"] > 12_000,
    "position": lambda seen: seen["position"] > 40,
}


@dataclass
class Server(Gpu):
    fault: str = ""
    # The share of the tokens that are drawn evenly from the whole vocabulary.
    corrupt: float = 0.0
    # The share of the drafts that it keeps, if it drafts any.
    acceptance: float | None = None
    # The standard deviation of the rounding in its logits.
    rounding: float = 0.1
    seconds: list = field(default_factory=list)


class LoadedEngine(NoisyEngine):
    def __init__(self, *given):
        super().__init__(*given)
        self._blocks, self._served, self._drafts = set(), 0, (0, 0)

    @cached_property
    def info(self):
        found = {"quantization": "bf16", "dtype": "bf16", "batch_size": 64, "max_length": 8192}
        return EngineInfo(versions={}, device_type="cuda", device=self.gpu.device, **found)

    def speculation(self):
        return self._drafts

    def generate_with_logprobs(self, prompts, sampling):
        began, server, rng, count = time.perf_counter(), self.gpu, self.gpu.rng, len(prompts)
        cached, lengths = np.array([*map(self._cached, prompts)]), np.array([*map(len, prompts)])
        last, steps, tokens = np.array([prompt[-1] for prompt in prompts]), [], []
        for at in range(sampling.max_tokens):
            seen = {"length": lengths + at, "cached": cached, "requests": count, "position": at}
            is_wrong = FAULTS[server.fault](seen | {"served": self._served})
            steps.append(self._logprobs(last, server.rounding + np.reshape(is_wrong, (-1, 1))))
            drawn = _drawn(steps[-1], sampling, rng)
            is_corrupt = rng.random(count) < server.corrupt
            last = np.where(is_corrupt, rng.integers(VOCABULARY, size=count), drawn) + FIRST_TOKEN
            tokens.append(last)
        made = count * sampling.max_tokens
        self._served += made
        if server.acceptance is not None:
            kept = rng.binomial(made, server.acceptance)
            self._drafts = self._drafts[0] + made, self._drafts[1] + kept
        answers = [tuple(row) for row in np.transpose(tokens).tolist()]
        rows = [*map(as_logprobs, np.swapaxes(steps, 0, 1), answers)]
        server.seconds.append(time.perf_counter() - began)
        return [
            Completion(tokens=one, finish_reason="length", text="text", cached_tokens=int(hit))
            for one, hit in zip(answers, cached, strict=True)
        ], [Logprobs(r.tokens, r.chosen, r.top_ids.copy(), r.top) for r in rows]

    def score_tokens(self, prompts, answers, wanted=()):
        began, found = time.perf_counter(), []
        for prompt, answer in zip(self._encode(prompts, [0] * len(prompts)), answers, strict=True):
            logprobs = self._logprobs(np.array([prompt[-1], *answer[:-1]]), self.gpu.rounding)
            # A template's own tokens are none of those that it writes.
            found.append(as_logprobs(logprobs, np.clip(answer, FIRST_TOKEN, VOCABULARY + 2)))
        self.gpu.seconds.append(time.perf_counter() - began)
        return found

    def _logprobs(self, last, noise):
        return log_softmax(
            LOGITS[last] + noise * self.gpu.rng.normal(size=(len(last), VOCABULARY)), 1
        )

    def _cached(self, prompt):
        if "enable_prefix_caching" not in self.variant.args:
            return 0
        known, key = 0, 0
        for at in range(0, len(prompt) - BLOCK, BLOCK):
            key = hash((key, prompt[at : at + BLOCK]))
            known += BLOCK * (key in self._blocks)
            self._blocks.add(key)
        return known


def _drawn(logprobs, sampling, rng):
    if not sampling.temperature:
        return logprobs.argmax(1)
    order = np.argsort(-logprobs, 1)
    shares = np.exp(log_softmax(np.take_along_axis(logprobs, order, 1) / sampling.temperature, 1))
    totals = (shares * (shares.cumsum(1) - shares < sampling.top_p)).cumsum(1)
    picks = (totals < rng.random((len(totals), 1)) * totals[:, -1:]).sum(1)
    return order[np.arange(len(order)), picks]


class LoadedProject:
    """bf16 on a `Server`, with the default workload and the production preset."""

    def __init__(self, folder, server, generation='{"temperature": 0.7, "top_p": 0.9}', **keys):
        self.folder, self.server, model = folder, server, write_scripted_model(folder / "tiny")
        (model / "generation_config.json").write_text(generation)
        entry = {"engine": "vllm", "model": str(model), "quantization": "bf16"}
        drift = [{"max_prompts": 12}, {"preset": "production", "total_tokens": 30_000, **keys}]
        (folder / "matrix.toml").write_text(tomli_w.dumps({"variants": [entry], "drift": drift}))
        self._tokenizer = None

    def run(self, workload="production", update=False, **options):
        matrix = load_matrix(self.folder / "matrix.toml", Selection())
        store = Store(self.folder / "snapshots", self.folder / "out")
        runner = Runner(matrix, store, options=RunOptions(**options), engine_factory=self._engine)
        [variant] = matrix.variants.values()
        specs = [one for one in runner.plan(variant, ["drift"]) if one.workload == workload]
        [check] = runner.run_build(variant, specs, update)
        return check

    def _engine(self, variant, logs, progress):
        engine = LoadedEngine(self.server, variant, logs)
        self._tokenizer = engine.tokenizer = self._tokenizer or engine.tokenizer
        return engine
