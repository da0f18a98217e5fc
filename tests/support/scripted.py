"""An engine with no model, for plugin logic and injected faults. Standard library only.

Its logits are a hash of the context. Quantization adds seeded noise to them, and the variant's
`args` inject faults.
"""

import ctypes
import math
import os
import random
import signal
import subprocess
import sys
import time
from functools import lru_cache
from pathlib import Path

from quantgate import Completion, EngineInfo, Position, Unsupported

END, VOCABULARY = 2, range(3, 99)
NOISE = {"bf16": 0.0, "fp32": 0.02, "nf4": 0.5, "int8": 0.15}


@lru_cache(maxsize=20_000)
def _normals(seed):
    """A standard normal draw for each token. Cached, since tests share most of their contexts."""
    gauss = random.Random(seed).gauss
    return tuple(gauss(0, 1) for _ in VOCABULARY)


class Scripted:
    now = pace = 0.0
    is_asleep, calls = False, 0
    # The prompts that it answers with the end token alone.
    mute = ()

    def __init__(self, launch):
        self.launch, self.args = launch, launch.variant.args
        self.noise = self.args.get("noise", NOISE.get(launch.variant.quantization, NOISE["nf4"]))
        self.seed = Path(launch.weights, "model.safetensors").read_text()
        self._journal(f"load {launch.variant.id}")
        self.loads = self._journal_lines().count(f"load {launch.variant.id}")
        self._journal(f"devices {launch.variant.quantization} {os.getenv('CUDA_VISIBLE_DEVICES')}")
        if sys.platform == "linux":
            self._journal(f"cores {' '.join(map(str, os.sched_getaffinity(0)))}")
        self.noise_seed = self.args.get("noise_seed")
        self.noise_seed = os.urandom(8) if self.noise_seed == "each load" else self.noise_seed
        if "seconds" in self.args:
            self._set_clock(self.args["seconds"])
        print(f"scripted engine {launch.variant.id} is loading")
        if self.args.get("helper"):
            helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"])
            self._journal(f"pid {helper.pid}")
        self._journal(f"pid {os.getpid()}")
        self._fault("load")
        if self.loads in self.args.get("failing_loads", []):
            raise MemoryError("the abacus is full")

    def describe(self):
        return EngineInfo(
            versions={"scripted": self.args.get("version", "1")},
            device_type=self.args.get("device_type", "cpu"),
            device=self.args.get("device", "abacus"),
            dtype="bf16",
            quantization=self.args.get("found", self.launch.variant.quantization),
            weight_bytes=2**20,
            max_length=self.args.get("max_length", 4096),
        )

    def generate(self, prompts, sampling):
        assert not self.is_asleep
        self._fault("generate")
        self._journal(f"generate {hash(tuple(prompts))}")
        start = time.perf_counter()
        time.sleep(self.args.get("delay", 0))
        self.now += self.pace
        length = sampling.max_tokens - self.args.get("short", 0)
        self.calls += 1
        length -= self.calls > self.args.get("sound_calls", math.inf)
        answers = []
        self._journal(f"longest {max(map(len, prompts), default=0)}")
        self.mute = prompts[: self.args.get("empty", 0)]
        is_crowded = len(prompts) > self.args.get("exact_requests", 0)
        for prompt in prompts[self.args.get("drop", 0) :]:
            rows = []
            for _ in range(length):
                context = (*prompt, *(row.token for row in rows))
                is_faulty = is_crowded and len(rows) >= self.args.get("exact_tokens", 1)
                noise = self.noise + self.args.get("decode_noise", 0) * is_faulty
                rows.append(self._position(context, None, noise))
                if rows[-1].token == END:
                    break
            answers.append(
                Completion(
                    tokens=tuple(row.token for row in rows),
                    finish_reason="length",
                    logprobs=tuple(rows),
                    times=(start, start + 0.001, time.perf_counter()),
                    cached_tokens=self.args.get("cached", 0),
                )
            )
        return answers

    def score(self, prompts, answers, top):
        self._fault("score")
        return [
            tuple(
                self._position(prompt + answer[:at], t, self.noise) for at, t in enumerate(answer)
            )
            for prompt, answer in zip(prompts, answers, strict=True)
        ]

    def peak_memory(self):
        return self.args.get("memory", 2**21)

    def gpu_memory(self):
        return self.args.get("gpus", [])

    def sleep(self):
        assert self.args["sleeps"]
        self.is_asleep = True
        self._journal(f"sleep {self.launch.variant.id}")

    def wake_up(self):
        assert self.is_asleep
        self.is_asleep = False
        self._journal(f"wake {self.launch.variant.id}")

    def _position(self, context, token, noise):
        if context in self.mute:
            return Position(END, 0.0, ((END, 0.0),))
        context = context[-self.args.get("window", 0) :]
        model = _normals(f"{self.seed}{context}")
        error = _normals(f"{self.noise_seed}{context}") if noise else model
        logits = {t: 3 * m + noise * e for t, m, e in zip(VOCABULARY, model, error, strict=True)}
        total = math.nan if self.args.get("nan") else math.log(sum(map(math.exp, logits.values())))
        top = [(t, logits[t] - total) for t in sorted(logits, key=logits.get, reverse=True)[:20]]
        token = top[0][0] if token is None else token
        return Position(token, logits.get(token, -20.0) - total, tuple(top))

    def _set_clock(self, seconds):
        """Each call takes exactly so long. A list has a figure for each load in turn."""
        paces = seconds if isinstance(seconds, list) else [seconds]
        self.pace = paces[min(self.loads, len(paces)) - 1]
        self.pace *= float(os.getenv("SCRIPTED_MACHINE", "1"))
        time.perf_counter = lambda: self.now

    def _fault(self, stage):
        fault, _, at = self.args.get("fault", "").partition("@")
        if at != stage:
            return
        print(f"last words before the {fault}")
        self._journal(f"fault {fault}")
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "kill worker":
            os.kill(os.getppid(), signal.SIGKILL)
        elif fault == "segfault":
            ctypes.string_at(0)
        elif fault == "hang":
            # In native code and holding the GIL, as a stuck kernel would.
            while True:
                ctypes.PyDLL(None).sleep(300)
        elif fault == "oom":
            bytearray(2**60)
        elif fault == "unsupported":
            raise Unsupported("this abacus has no such kernel: add more beads")
        elif fault == "import":
            __import__("a_library_that_is_not_there")

    def _journal_lines(self):
        return Path(os.environ["SCRIPTED_JOURNAL"]).read_text().splitlines()

    def _journal(self, line):
        with Path(os.environ["SCRIPTED_JOURNAL"]).open("a") as journal:
            journal.write(line + "\n")
