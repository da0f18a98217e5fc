"""The requests of a throughput workload: their prompts, their lengths and when they arrive."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, cycle, islice
from typing import Any, NamedTuple

from quantgate.config.sampling import Sampling
from quantgate.config.schema import Range, ThroughputWorkload
from quantgate.data.image_tokens import images_of
from quantgate.data.layouts import text_parts
from quantgate.data.lengths import sample_lengths
from quantgate.data.prompts import LoggedPrompt, Prompt, sample_prompts
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines.protocol import Load, Tokens, Traffic
from quantgate.errors import InputError
from quantgate.files import digest

DEFAULT_INPUT_LEN, DEFAULT_OUTPUT_LEN = 32, 16
# Random tokens put before a user's prompt. Prefix caches match from the start, so few are needed.
_LEAD = 2


def check_files(workload: ThroughputWorkload) -> None:
    """Refuses a file that cannot be used, with no model loaded."""
    if workload.lengths:
        sample_lengths(workload.lengths, workload.requests, workload.random_seed)
    for prompt in _own_prompts(workload) if workload.prompts else ():
        if workload.output_len == "logged":
            _logged_answer(prompt, workload)


class _Shape(NamedTuple):
    """A request is a fixed head, some random tokens and a fixed tail."""

    head: Tokens
    random_tokens: int
    tail: Tokens
    output_len: int

    @property
    def input_len(self) -> int:
        return len(self.head) + self.random_tokens + len(self.tail)


class Requests:
    """Makes each round's requests: the same work on the same schedule, with other tokens."""

    def __init__(self, workload: ThroughputWorkload, tokenizer: Tokenizer, salt: str = "") -> None:
        self._workload, self._seed = workload, f"{workload.seed}{salt}"
        self._vocabulary = tokenizer.ordinary_ids
        self._shapes = list(islice(cycle(_shapes(workload, tokenizer)), workload.requests))
        outputs = [shape.output_len for shape in self._shapes]
        self._sampling = replace(workload.sampling, max_tokens=max(outputs))
        self._lengths = outputs if min(outputs) < max(outputs) else []

    @property
    def load(self) -> Load:
        workload = self._workload
        concurrency = workload.streams or (None if workload.is_served else workload.requests)
        longest = max(shape.input_len for shape in self._shapes)
        return Load(concurrency, longest + self._sampling.max_tokens, self._sampling)

    @property
    def work(self) -> str:
        """A hash that is equal for two timings only if their rounds did the same work.

        Histories are filed under it, so a new setting may count only when it is not the default.
        """
        workload, plain = self._workload, asdict(Sampling())
        chosen = {k: v for k, v in asdict(self._sampling).items() if v != plain[k] and k != "seed"}
        inputs = [shape.input_len for shape in self._shapes]
        work: list[object] = [chosen, self._sampling.max_tokens, workload.streams, inputs]
        work += [self._lengths] if self._lengths else []
        work += [[workload.request_rate, workload.seed]] if workload.request_rate else []
        work += [image.key for shape in self._shapes for image in images_of(shape.tail)]
        return digest(work)

    def for_round(self, number: int, rate: float | None = None) -> Traffic:
        """At `rate` requests a second, or else the workload's. A sweep's own are sent at once."""
        rng = random.Random(f"{self._seed}/{number}")
        prompts = [
            head + tuple(rng.choices(self._vocabulary, k=count)) + tail
            for head, count, tail, _ in self._shapes
        ]
        workload = self._workload
        arrivals = [0.0] * len(prompts) if workload.is_sweep else []
        rate = rate or workload.rate
        if rate:
            arrivals = poisson_arrivals(len(prompts), rate, workload.seed)
        return Traffic(prompts, self._sampling, self._lengths, workload.streams, arrivals)


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Exponential gaps, scaled so that even a short round has exactly the rate asked for."""
    rng = random.Random(f"{seed}/arrivals")
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    return [time / times[-1] * count / rate for time in times]


def _shapes(workload: ThroughputWorkload, tokenizer: Tokenizer) -> Iterator[_Shape]:
    start, seed = tokenizer.start_ids, workload.seed
    inputs = _draws(workload.input_len, DEFAULT_INPUT_LEN, f"{seed}/inputs")
    outputs = _draws(workload.output_len, DEFAULT_OUTPUT_LEN, f"{seed}/outputs")
    if workload.prompts:
        for prompt in islice(cycle(_own_prompts(workload)), workload.requests):
            tokens = tokenizer.encode(prompt.with_defaults(workload.chat_template_kwargs))
            head, made = start if tokens[:1] == start else (), next(outputs)
            if workload.output_len == "logged":
                # With the token that ended it.
                made = len(tokenizer.encode_text(_logged_answer(prompt, workload))) + 1
            yield _Shape(head, _LEAD, tokens[len(head) :], made)
        return
    lengths = list(islice(zip(inputs, outputs, strict=True), workload.requests))
    if workload.lengths:
        lengths = sample_lengths(workload.lengths, workload.requests, workload.random_seed)
    for given, made in lengths:
        head = start if given > 1 else ()
        yield _Shape(head, given - len(head), (), made)


def _draws(length: int | Range | str | None, default: int, seed: str) -> Iterator[int]:
    rng = random.Random(seed)
    while True:
        if isinstance(length, Range):
            yield rng.randint(length.min, length.max)
        else:
            yield length if isinstance(length, int) else default


def _own_prompts(workload: ThroughputWorkload) -> list[Prompt]:
    return sample_prompts(workload.prompts, workload.requests, workload.random_seed).prompts


def _logged_answer(prompt: Prompt, workload: ThroughputWorkload) -> str:
    """All that the model wrote: its reasoning, its text and its tool calls."""
    if not isinstance(prompt, LoggedPrompt):
        raise InputError(
            f"{workload.prompts}: prompt {prompt.id!r} has no answer, which output_len = "
            '"logged" takes from the last assistant turn of its `messages`. For a log of token '
            "counts, use `lengths`."
        )
    return "".join(text for message in prompt.answer for text in _written(message))


def _written(message: Mapping[str, Any]) -> Sequence[str]:
    content = message.get("content") or ""
    texts = text_parts(content) if isinstance(content, list) else [str(content)]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    calls = message.get("tool_calls") or []
    if isinstance(calls, list):
        calls = "".join(json.dumps(c.get("function", c), ensure_ascii=False) for c in calls)
    return [str(reasoning), *texts, str(calls)]
