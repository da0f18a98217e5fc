"""The abacus, with what only the built-in engines have: a layer trace, and streaming.

Those two are no public interface. If they change, adapt this file, and keep its figures.
"""

import os
import random
from dataclasses import replace

from abacus import Abacus

from quantgate import EngineSpec
from quantgate.engines.protocol import TRACE_DIRECTIONS, Served

BLOCKS = [f"model.layers.{layer}.{part}" for layer in (0, 1) for part in ("self_attn", "mlp")]
SPEC = EngineSpec(
    adapter="loom:Loom", streams=True, harmless_changes={"batch": lambda _: {"shuttles": 2}}
)


class Loom(Abacus):
    """Further arguments: `crash`, `blind` (no logprobs), `unlabelled`, `scale` (of the last
    block's output), and `shuttles`, which only adds a little noise."""

    def __init__(self, launch):
        super().__init__(launch)
        self.noise += 0.005 * ("shuttles" in self.args)

    def describe(self):
        info = replace(super().describe(), traces=True)
        if self.args.get("unlabelled"):
            return replace(info, quantization=None)
        return replace(info, logprobs="none") if self.args.get("blind") else info

    def generate(self, prompts, sampling):
        if self.args.get("crash"):
            print("a thread has snapped", flush=True)
            os._exit(3)
        if not self.args.get("blind"):
            return super().generate(prompts, sampling)
        answers = super().generate(prompts, replace(sampling, ignore_eos=True))
        return [replace(answer, logprobs=()) for answer in answers]

    def serve(self, traffic):
        start, count = self.now, traffic.sampling.max_tokens
        answers = self.generate(traffic.prompts, traffic.sampling)
        times = tuple(start + (self.now - start) * at / count for at in range(count + 1))
        return Served([replace(answer, times=times) for answer in answers])

    def trace(self, texts, places, dither):
        contexts = [text[: at + 1] for text, ats in zip(texts, places, strict=True) for at in ats]
        return {block: [self._output(block, one, dither) for one in contexts] for block in BLOCKS}

    def _output(self, block, context, dither):
        value, error = random.Random(f"{block}{context}"), random.Random(f"{dither}{context}")
        scale = self.args.get("scale", 1) if block == BLOCKS[-1] else 1
        size = 0.01 if dither else 0
        return [
            scale * (value.gauss(0, 1) + size * error.gauss(0, 1)) for _ in range(TRACE_DIRECTIONS)
        ]
