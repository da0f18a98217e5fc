"""A scripted engine with the noise that has been reported for mixtures of experts on GPUs.

Identical requests to its quantized build give a KL from 0.046 to 0.057, and any two passes, such
as prefill and decoding, differ by a KL of 0.008. It has no process, so that a run is quick.
"""

import zlib
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import tomli_w
from scipy.special import log_softmax

from quantgate import Completion, Engine, EngineInfo
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.engines.logprobs import Logprobs
from quantgate.progress import silent
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store
from support.tiny import write_scripted_model

FIRST_TOKEN, VOCABULARY, TOP = 3, 48, 20
# The KL that noise with a variance of 1 in the logits causes, as measured on this model.
KL_PER_VARIANCE = 0.315


@dataclass
class Gpu:
    """What its engines do on the next run. The noise is seeded."""

    seed: int = 0
    kl: tuple[float, float] = (0.046, 0.057)
    jitter: float = 0.008
    # Whether KL is drawn afresh for each "request", or only for each "load".
    swings_by: str = "request"
    # Multiplies the quantized build's KL.
    worse: float = 1.0
    device: str = "H100"
    # Called with the arguments of each load.
    on_load: object = lambda args: None
    loads: list = field(default_factory=list)

    @cached_property
    def rng(self):
        return np.random.default_rng(self.seed)


class NoisyEngine(Engine):
    def __init__(self, gpu, variant, logs):
        super().__init__(variant, logs)
        self.gpu, self.kl = gpu, gpu.rng.uniform(*gpu.kl)
        gpu.loads.append(variant)

    def __enter__(self):
        return self

    @cached_property
    def info(self):
        self.gpu.on_load(self.variant.args)
        quantization, device = self.variant.quantization, self.gpu.device
        return EngineInfo(
            versions={}, device_type="cuda", device=device, dtype="bf16", quantization=quantization
        )

    @cached_property
    def tokenizer(self):
        return load_tokenizer(self.variant, silent)

    weights = None

    def generate_with_logprobs(self, prompts, sampling):
        rows = self._pass(prompts, [None] * len(prompts), sampling.max_tokens)
        tokens = [tuple(row.tokens.tolist()) for row in rows]
        decode = self.tokenizer.decode
        return [Completion(tokens=t, finish_reason="length", text=decode(t)) for t in tokens], rows

    def score_tokens(self, prompts, answers, wanted=()):
        encoded = self._encode(prompts, [0] * len(prompts))
        if self.gpu.swings_by == "request":
            self.kl = self.gpu.rng.uniform(*self.gpu.kl)
        return self._pass(encoded, answers, len(answers[0]))

    def _pass(self, prompts, answers, length):
        gpu, shape = self.gpu, (length, VOCABULARY)
        error = 0 if self.variant.is_reference else max(gpu.worse * self.kl - gpu.jitter, 0)
        found = []
        for prompt, answer in zip(prompts, answers, strict=True):
            model = np.random.default_rng(zlib.crc32(repr(tuple(prompt)).encode()))
            logits = 3 * model.normal(size=shape)
            logits += np.sqrt(error / KL_PER_VARIANCE) * model.normal(size=shape)
            # Most of the jitter is in a few tokens, as when the routing flips.
            flips = np.where(gpu.rng.random((length, 1)) < 0.1, 5.5, 0.5)
            logits += np.sqrt(flips * gpu.jitter / 2 / KL_PER_VARIANCE) * gpu.rng.normal(size=shape)
            found.append(as_logprobs(log_softmax(logits, 1), answer))
        return found


def as_logprobs(logprobs, answer):
    order = np.argsort(-logprobs, 1)[:, :TOP].astype(np.int32)
    chosen = order[:, 0] if answer is None else np.array(answer, np.int32) - FIRST_TOKEN
    own, top = logprobs[np.arange(len(chosen)), chosen], np.take_along_axis(logprobs, order, 1)
    return Logprobs(chosen + FIRST_TOKEN, own, order + FIRST_TOKEN, top)


class NoisyProject:
    """bf16 and one quantized build on a `Gpu`, on the shipped prompts."""

    def __init__(self, folder, gpu, quantization="w4a16", **tables):
        self.folder, self.gpu = folder, gpu
        model = str(write_scripted_model(folder / "tiny"))
        entry = {"engine": "vllm", "model": model, "quantization": ["bf16", quantization]}
        (folder / "matrix.toml").write_text(tomli_w.dumps({"variants": [entry], **tables}))
        matrix = load_matrix(folder / "matrix.toml", Selection())
        store = Store(folder / "snapshots", folder / "out")
        self.runner = Runner(matrix, store, engine_factory=self._engine)

    def run(self, update=False):
        """The checks of the reference and of the quantized build."""
        runner, variants = self.runner, self.runner.matrix.variants.values()
        builds = (runner.run_build(one, runner.plan(one, ["drift"]), update) for one in variants)
        return [check for checks in builds for check in checks]

    def _engine(self, variant, logs, progress):
        engine = NoisyEngine(self.gpu, variant, logs)
        self._tokenizer = engine.tokenizer = getattr(self, "_tokenizer", None) or engine.tokenizer
        return engine
