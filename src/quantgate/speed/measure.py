"""Runs a throughput workload on an engine: warm-up rounds, then timed ones."""

import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import cycle, islice

from quantgate.config.sampling import Sampling
from quantgate.config.schema import ThroughputWorkload
from quantgate.data.prompts import Prompt, sample_prompts
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Load, Tokens
from quantgate.errors import EngineError
from quantgate.files import digest
from quantgate.speed.metrics import Round, latency_metrics, speed_metrics
from quantgate.verdicts.check import Metrics

DEFAULT_INPUT_LEN = 32
# Random tokens put before a user's prompt. Prefix caches match from the start, so few are needed.
_LEAD = 2
# Engines cache whole blocks, so a chance match of a leading token or two is no cache hit.
_CHANCE_MATCH = 4

# Calls a function so many times. The function runs one round and returns the engine's seconds.
Timer = Callable[[Callable[[], float], int], None]


def run_rounds(timed_round: Callable[[], float], rounds: int) -> None:
    for _ in range(rounds):
        timed_round()


def timed_prompts(workload: ThroughputWorkload) -> list[Prompt]:
    return sample_prompts(workload.prompts, workload.requests, workload.random_seed).prompts


class RoundPrompts:
    """The prompts of each round: always the same amount of work, and never the same tokens."""

    def __init__(self, workload: ThroughputWorkload, tokenizer: Tokenizer, salt: str = "") -> None:
        self._seed = f"{workload.seed}{salt}"
        self._vocabulary = tokenizer.ordinary_ids
        start = tokenizer.start_ids
        # Each request is a fixed head, some random tokens, and a fixed tail.
        self._shapes: list[tuple[tuple[int, ...], int, tuple[int, ...]]] = []
        if workload.prompts:
            for prompt in islice(cycle(timed_prompts(workload)), workload.requests):
                tokens = tokenizer.encode(prompt.with_defaults(workload.chat_template_kwargs))
                head = start if tokens[:1] == start else ()
                self._shapes.append((head, _LEAD, tokens[len(head) :]))
        else:
            length = workload.input_len or DEFAULT_INPUT_LEN
            head = start if length > 1 else ()
            self._shapes = [(head, length - len(head), ())] * workload.requests

    def for_round(self, number: int) -> list[tuple[int, ...]]:
        rng = random.Random(f"{self._seed}/{number}")
        return [
            (*head, *rng.choices(self._vocabulary, k=count), *tail)
            for head, count, tail in self._shapes
        ]


class RequestsFailed(EngineError):
    def __init__(self, message: str, count: int) -> None:
        super().__init__(message)
        self.count = count


class ThroughputProbe:
    """One run of a workload."""

    def __init__(self, engine: Engine, workload: ThroughputWorkload) -> None:
        self.engine, self.workload = engine, workload
        self.rounds: list[Round] = []
        # A server may still have the prompts of an earlier run with this seed in its cache.
        salt = secrets.token_hex(8) if engine.info.keeps_cache else ""
        self._prompts = RoundPrompts(workload, engine.tokenizer, salt)
        self._lengths = [len(prompt) for prompt in self._prompts.for_round(0)]
        self._load = Load(
            concurrency=workload.streams or workload.requests,
            tokens=max(self._lengths) + workload.output_len,
            sampling=workload.sampling,
        )

    @property
    def work(self) -> str:
        """A hash that is equal for two timings only if their rounds did the same work.

        Histories are filed under it, so a new setting may count only when it is not the default.
        """
        workload, plain = self.workload, asdict(Sampling())
        chosen = {
            k: v for k, v in asdict(workload.sampling).items() if v != plain[k] and k != "seed"
        }
        return digest([chosen, workload.output_len, workload.streams, self._lengths])

    def measure(self, timer: Timer = run_rounds) -> Metrics:
        workload = self.workload

        def timed_round() -> float:
            done = len(self.rounds)
            prompts = self._prompts.for_round(workload.warmup + done + 1)
            self.rounds.append(self._run(prompts, f"round {done + 1} of {workload.rounds}"))
            return self.rounds[-1].seconds

        with self.engine.timing(self._load):
            for number in range(1, workload.warmup + 1):
                self._run(self._prompts.for_round(number), f"warm-up {number} of {workload.warmup}")
            # Read and dropped, so that the next reading covers the timed rounds alone.
            self.engine.peak_memory()
            timer(timed_round, workload.rounds)
            return {
                **speed_metrics(self.rounds),
                **(latency_metrics(self.rounds) if workload.streams else {}),
                "load_seconds": self.engine.load_seconds,
                "weight_bytes": self.engine.info.weight_bytes,
                "peak_memory_bytes": self.engine.peak_memory(),
            }

    def _run(self, prompts: Sequence[Tokens], label: str) -> Round:
        """EOS is ignored, so the engine's answers are checked to be of full length."""
        start, busy = time.perf_counter(), 0.0
        if self.workload.streams:
            served, seconds = self.engine.serve_timed(prompts, self._load, f"in {label}")
            if failed := len(served.errors):
                reason = (
                    f"{failed} of {len(prompts)} requests failed in {label}: {served.errors[0]}"
                )
                raise RequestsFailed(reason, failed)
            answers, busy = served.completions, served.cpu_seconds
        else:
            answers, seconds = self.engine.generate_timed(
                prompts, self._load.sampling, f"in {label}"
            )
        if cached := sum(a.cached_tokens for a in answers if a.cached_tokens > _CHANCE_MATCH):
            raise EngineError(f"{cached} prompt tokens of {label} came from a prefix cache")
        return Round(seconds, time.perf_counter() - start, prompts, answers, busy)
