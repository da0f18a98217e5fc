"""The prompts of a throughput round: the same amount of work each time, never the same tokens."""

import random
from itertools import cycle, islice

from quantgate.matrix.schema import ThroughputWorkload
from quantgate.workloads.prompts import read_prompts
from quantgate.workloads.tokenizer import Tokenizer

DEFAULT_INPUT_LEN = 32
# Random tokens put before a user's prompt. Prefix caches match from the start, so few are needed.
_LEAD = 2


class RoundPrompts:
    def __init__(self, workload: ThroughputWorkload, tokenizer: Tokenizer, salt: str = "") -> None:
        self._seed = f"{workload.seed}{salt}"
        self._vocabulary = tokenizer.ordinary_ids
        start = tokenizer.start_ids
        # Each request is a fixed head, some random tokens, and a fixed tail.
        self._shapes: list[tuple[tuple[int, ...], int, tuple[int, ...]]] = []
        if workload.prompts:
            for prompt in islice(cycle(read_prompts(workload.prompts)), workload.requests):
                tokens = tokenizer.encode(prompt)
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
