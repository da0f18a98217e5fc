"""The memory that a large drift workload takes outside the engine."""

import json
import os
import random
import subprocess
import sys

import tomli_w
from support.project import CHECKOUT
from support.tiny import write_scripted_model

from quantgate import Completion, EngineInfo, Position

# Reports the peak of this process alone. The engine runs in a child.
GATE = """
import resource, sys, time, quantgate
start = time.perf_counter()
results = quantgate.run(kinds=["drift"], update=sys.argv[1] == "record")
assert results.ok, [check.reason for check in results.checks]
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(f"{peak:.0f} MiB in {time.perf_counter() - start:.0f} s", end="")
"""


class Instant:
    """An engine that answers from a table, with 20 logprobs a token."""

    def __init__(self, launch):
        self.quantization, rng = launch.variant.quantization, random.Random(0)
        step = 0.7 if self.quantization == "bf16" else 0.6
        tops = [
            tuple((t, -0.8 - step * rank) for rank, t in enumerate(rng.sample(range(3, 99), 20)))
            for _ in range(1000)
        ]
        self.rows = [Position(*top[0], top) for top in tops]

    def describe(self):
        return EngineInfo(
            versions={},
            device_type="cpu",
            device="table",
            dtype="bf16",
            quantization=self.quantization,
        )

    def generate(self, prompts, sampling):
        rows = tuple(self.rows[: sampling.max_tokens])
        tokens = tuple(row.token for row in rows)
        return [Completion(tokens=tokens, finish_reason="length", logprobs=rows) for _ in prompts]

    def score(self, prompts, answers, top):
        return [tuple(self.rows[: len(answer)]) for answer in answers]

    def peak_memory(self):
        return None


def peaks(scratch, tokens=640):
    write_scripted_model(scratch / "tiny")
    info = scratch / "instant-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: instant\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[quantgate.engines]\ninstant = {__name__}:Instant")
    rows = (json.dumps({"prompt": f"Question {number}?"}) for number in range(1280))
    (scratch / "prompts.jsonl").write_text("\n".join(rows))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(scratch), str(CHECKOUT / "tests")])}
    for prompts in (160, 320, 640, 1280):
        matrix = {
            "variants": [{"engine": "instant", "model": "tiny", "quantization": ["bf16", "nf4"]}],
            "drift": {
                "name": f"n{prompts}",
                "prompts": "prompts.jsonl",
                "max_prompts": prompts,
                "max_tokens": tokens,
            },
        }
        (scratch / "quantgate.toml").write_text(tomli_w.dumps(matrix))
        record, gate = (
            subprocess.check_output(
                [sys.executable, "-c", GATE, step], cwd=scratch, env=env, text=True
            )
            for step in ("record", "gate")
        )
        yield f"{prompts} prompts of {tokens} tokens: recording {record}, gating {gate}"
