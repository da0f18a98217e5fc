"""The requests of a throughput workload: their prompts, their lengths and when they arrive."""

import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import accumulate, cycle, islice, pairwise, repeat
from typing import Any, NamedTuple

from quantgate.config.sampling import Sampling
from quantgate.config.schema import Range, ThroughputWorkload
from quantgate.core.statistics import common_prefix
from quantgate.data.arrivals import schedule
from quantgate.data.image_tokens import images_of
from quantgate.data.layouts import text_parts
from quantgate.data.lengths import LoggedRequest, sample_lengths
from quantgate.data.prompts import LoggedPrompt, Prompt, PromptSample, sample_prompts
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
        _logged_lengths(workload)
    for prompt in _own_prompts(workload).prompts if workload.prompts else ():
        if workload.output_len == "logged":
            _logged_answer(prompt, workload)


class _Piece(NamedTuple):
    """Some random tokens. Within a round, pieces of the same name have the same tokens."""

    length: int
    name: str = ""


class _Shape(NamedTuple):
    """A request is a fixed head, some random pieces and a fixed tail."""

    head: Tokens
    pieces: Sequence[_Piece]
    tail: Tokens
    output_len: int
    # In a replay, the seconds after the first request.
    arrival: float = 0.0

    @property
    def input_len(self) -> int:
        return len(self.head) + sum(piece.length for piece in self.pieces) + len(self.tail)


class Requests:
    """Makes each round's requests: the same work on the same schedule, with other tokens."""

    def __init__(self, workload: ThroughputWorkload, tokenizer: Tokenizer, salt: str = "") -> None:
        self._workload, self._seed = workload, f"{workload.seed}{salt}"
        self._vocabulary = tokenizer.ordinary_ids
        # A log is often written as the answers end, and so not in the order of arrival.
        self._shapes = sorted(_shapes(workload, tokenizer), key=lambda shape: shape.arrival)
        outputs = [shape.output_len for shape in self._shapes]
        self._sampling = replace(workload.sampling, max_tokens=max(outputs))
        self._lengths = outputs if min(outputs) < max(outputs) else []
        self.share_prefixes = any(piece.name for shape in self._shapes for piece in shape.pieces)

    @property
    def rate(self) -> float | None:
        """Requests a second, if the schedule is fixed."""
        span = self._shapes[-1].arrival
        return (len(self._shapes) - 1) / span if span else self._workload.rate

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
        work += [[shape.arrival for shape in self._shapes]] if workload.is_replay else []
        work += [[shape.pieces for shape in self._shapes]] if self.share_prefixes else []
        work += [f"{workload.rounds} searches"] if workload.is_sweep and workload.rounds > 1 else []
        work += [image.key for shape in self._shapes for image in images_of(shape.tail)]
        return digest(work)

    def for_round(self, number: int, rate: float | None = None, search: int = 0) -> Traffic:
        """At `rate` requests a second, or else the workload's. A sweep's own are sent at once.

        Each of a sweep's searches has arrival times of its own.
        """
        seed, workload = f"{self._seed}/{number}", self._workload
        rng = random.Random(seed)

        @cache
        def shared(piece: _Piece) -> list[int]:
            return random.Random(f"{seed}/{piece.name}").choices(self._vocabulary, k=piece.length)

        def tokens(piece: _Piece) -> list[int]:
            return shared(piece) if piece.name else rng.choices(self._vocabulary, k=piece.length)

        # Adding the tail keeps its images, which unpacking it would drop.
        prompts = [
            (*shape.head, *(token for one in shape.pieces for token in tokens(one))) + shape.tail  # noqa: RUF005
            for shape in self._shapes
        ]
        is_scheduled = workload.is_sweep or workload.is_replay
        arrivals = [shape.arrival for shape in self._shapes] if is_scheduled else []
        if rate := rate or workload.rate:
            arrivals = poisson_arrivals(len(prompts), rate, workload.seed + search)
        return Traffic(prompts, self._sampling, self._lengths, workload.streams, arrivals)


def repeated_share(prompts: Sequence[Sequence[int]]) -> float:
    """The share of the prompts' tokens that a perfect prefix cache would not compute again."""
    repeated = sum(common_prefix(*pair) for pair in pairwise(sorted(map(tuple, prompts))))
    return repeated / sum(map(len, prompts))


def poisson_arrivals(count: int, rate: float, seed: int) -> list[float]:
    """Exponential gaps, scaled so that even a short round has exactly the rate asked for."""
    rng = random.Random(f"{seed}/arrivals")
    times = list(accumulate(rng.expovariate(1) for _ in range(count)))
    return [time / times[-1] * count / rate for time in times]


def _shapes(workload: ThroughputWorkload, tokenizer: Tokenizer) -> Iterator[_Shape]:
    """A file with too few requests is repeated, and shares nothing with its earlier passes."""
    make = _from_prompts if workload.prompts else _from_lengths
    once, length = [*make(workload, tokenizer)], workload.shared_prefix
    for number, shape in enumerate(islice(cycle(once), workload.requests)):
        turn = number // len(once)
        pieces = [_Piece(one.length, one.name and f"{one.name}/{turn}") for one in shape.pieces]
        if length and isinstance(length, int):
            pieces.insert(0, _Piece(length, f"prefix {number % workload.prefixes}"))
        yield shape._replace(pieces=pieces)


def _from_prompts(workload: ThroughputWorkload, tokenizer: Tokenizer) -> Iterator[_Shape]:
    start, sample = tokenizer.start_ids, _own_prompts(workload)
    outputs = _draws(workload.output_len, DEFAULT_OUTPUT_LEN, f"{workload.seed}/outputs")
    arrivals, count = iter(sample.arrivals or repeat(0.0)), len(sample.prompts)
    for number, prompt in enumerate(islice(cycle(sample.prompts), workload.requests)):
        tokens = tokenizer.encode(prompt.with_defaults(workload.chat_template_kwargs))
        head, made = start if tokens[:1] == start else (), next(outputs)
        if workload.output_len == "logged":
            # With the token that ended it.
            made = len(tokenizer.encode_text(_logged_answer(prompt, workload))) + 1
        lead = _Piece(_LEAD, f"lead {number // count}" if workload.shares_as_logged else "")
        yield _Shape(head, [lead], tokens[len(head) :], made, next(arrivals))


def _from_lengths(workload: ThroughputWorkload, tokenizer: Tokenizer) -> Iterator[_Shape]:
    inputs = _draws(workload.input_len, DEFAULT_INPUT_LEN, f"{workload.seed}/inputs")
    outputs = _draws(workload.output_len, DEFAULT_OUTPUT_LEN, f"{workload.seed}/outputs")
    requests = [*islice(map(LoggedRequest, inputs, outputs), workload.requests)]
    if workload.lengths:
        requests = _logged_lengths(workload)
    # A trace does not state its size of block: it is the least power of 2 that covers each prompt.
    least = max((math.ceil(r.input_len / len(r.blocks)) for r in requests if r.blocks), default=1)
    size = 1 << (least - 1).bit_length()
    for request in requests:
        head = tokenizer.start_ids if request.input_len > 1 else ()
        length = request.input_len - len(head)
        pieces = [_Piece(length)]
        if request.blocks and workload.shares_as_logged:
            blocks = zip(range(0, length, size), request.blocks, strict=False)
            pieces = [_Piece(min(size, length - at), f"block {name}") for at, name in blocks]
        yield _Shape(head, pieces, (), request.output_len, request.arrival)


def _draws(length: int | Range | str | None, default: int, seed: str) -> Iterator[int]:
    rng = random.Random(seed)
    while True:
        if isinstance(length, Range):
            yield rng.randint(length.min, length.max)
        else:
            yield length if isinstance(length, int) else default


def _own_prompts(workload: ThroughputWorkload) -> PromptSample:
    file, count = workload.prompts, workload.requests
    sample = sample_prompts(file, count, workload.random_seed, workload.is_replay)
    if workload.is_replay:
        return replace(sample, arrivals=schedule(sample.arrivals, count, str(file)))
    return sample


def _logged_lengths(workload: ThroughputWorkload) -> list[LoggedRequest]:
    file, count = str(workload.lengths), workload.requests
    requests = sample_lengths(file, count, workload.random_seed, workload.is_replay)
    if workload.shared_prefix == "logged" and not any(one.blocks for one in requests):
        raise InputError(f'shared_prefix = "logged" needs `hash_ids`, which {file} does not have')
    if not workload.is_replay:
        return requests
    times = schedule([one.arrival for one in requests], count, file)
    return [one._replace(arrival=time) for one, time in zip(requests, times, strict=True)]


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
