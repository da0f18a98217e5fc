"""The contract between quantgate and an engine.

An adapter runs in a child process, perhaps under another interpreter, so this module and all
that it imports use the standard library alone.
"""

import inspect
import math
import pkgutil
import traceback
import zlib
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, repeat
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from quantgate.config.formats import Format
from quantgate.config.sampling import TAIL_TOKENS, WIDE_LOGPROBS, Sampling
from quantgate.config.variant import Variant
from quantgate.errors import InputError
from quantgate.process.child import rare_collections
from quantgate.progress import StepProgress, ignore_steps

T = TypeVar("T")
Tokens = tuple[int, ...]
# "dense": not quantized. "expanded": stored quantized, but computed on dense weights.
Kernels = Literal["dense", "quantized", "sparse", "expanded"]
# By block, in order of execution: for each traced position, its output along this many directions.
# A block that gave no output has no positions.
RawTrace = dict[str, list[list[float]]]
TRACE_DIRECTIONS = 8
# The `top` of a call to `score` that needs each answer token's own logprob, however unlikely it is.
OWN_LOGPROB = 1
# For each position of an answer, the tokens whose logprobs are wanted. None asks for a sample.
Wanted = Sequence[Sequence[int]] | None
# A long list of top tokens takes about 25 kB a position, so only this many are scored at a time.
_WIDE_POSITIONS = 4096


@dataclass(frozen=True)
class Position:
    """The model's distribution at one position, before any penalty or temperature."""

    #: The token that was generated or scored.
    token: int
    #: Its logprob. None if it is outside `top` and the engine cannot look it up.
    logprob: float | None
    #: Pairs of a token and its logprob, the likeliest first.
    top: tuple[tuple[int, float], ...]
    # Further tokens that quantgate asked for, or had drawn from the rest of the vocabulary.
    others: tuple[tuple[int, float], ...] = ()
    # If they were looked up in a longer list of top tokens: the logprob at which that ended.
    floor: float = -math.inf


@dataclass(frozen=True, kw_only=True)
class Completion:
    """An engine's answer to one prompt."""

    #: The generated tokens, with the end token if there was one.
    tokens: Tokens
    #: `"stop"` or `"length"`.
    finish_reason: Literal["stop", "length"]
    #: Their text. quantgate fills it in, with the model's tokenizer.
    text: str = ""
    #: A `Position` for each token, if logprobs were asked for.
    logprobs: tuple[Position, ...] = ()
    # Timestamps in seconds, on one clock: the start of work, the first token, any later steps that
    # the engine can time, and the last token.
    times: tuple[float, ...] | None = None
    # How many tokens had come by the first token's timestamp. A stream may send several at once.
    first_tokens: int = 1
    # Prompt tokens that came from a prefix cache.
    cached_tokens: int = 0
    # Set by an engine that gives `text` and no token ids; `tokens` is then that text, encoded.
    token_count: int | None = None

    @property
    def n_tokens(self) -> int:
        """How many tokens the engine generated."""
        return len(self.tokens) if self.token_count is None else self.token_count


class Conversation(tuple[int, ...]):
    """A prompt's token ids in the model's own template, with what a chat server is sent for it."""

    # The fields of the request: `messages`, and any `tools` and `chat_template_kwargs`.
    fields: Mapping[str, Any]

    @classmethod
    def of(cls, tokens: Tokens, fields: Mapping[str, Any]) -> "Conversation":
        conversation = cls(tokens)
        conversation.fields = fields
        return conversation


@dataclass(frozen=True)
class Question:
    """One request to a server, whose reply is wanted just as the server gives it."""

    prompt: Tokens
    sampling: Sampling
    stream: bool = False
    # A JSON schema that the answer must fit.
    schema: Mapping[str, Any] | None = None


class ListedToken(NamedTuple):
    """A token in a server's logprobs. A server gives its id, or else only its text."""

    id: int | None
    text: str
    logprob: float


@dataclass(frozen=True, kw_only=True)
class ServerReply:
    """What a server made of a `Question`."""

    # A shell command that repeats the request. It names the key's variable, and not the key.
    curl: str
    # The error, if the server refused the request as one that it does not support.
    refusal: str | None = None
    content: str = ""
    reasoning: str = ""
    # The name of each tool that was called, and its arguments as JSON text.
    calls: tuple[tuple[str, str], ...] = ()
    finish_reason: str = ""
    # These are None or empty where the server does not show them.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int = 0
    tokens: Tokens = ()
    # For each token: that token, and then the likeliest ones.
    logprobs: tuple[tuple[ListedToken, ...], ...] = ()
    # As for `Completion`, if it was streamed.
    times: tuple[float, ...] | None = None
    first_tokens: int = 1


@dataclass(frozen=True)
class Load:
    """The size of the timed rounds that are about to begin."""

    # Requests in flight. None in an open loop, where the engine takes as many as it is set to.
    concurrency: int | None
    # The most tokens in one of them, prompt included.
    tokens: int
    sampling: Sampling


@dataclass(frozen=True)
class Traffic:
    """The requests of one timed round."""

    prompts: Sequence[Tokens]
    sampling: Sampling
    # The tokens of each answer, if they are not all `sampling.max_tokens`.
    lengths: Sequence[int] = ()
    # With either of these it is streamed: the most requests in flight, and the seconds after the
    # start at which each is due.
    concurrency: int | None = None
    arrivals: Sequence[float] = ()

    @property
    def answer_lengths(self) -> Sequence[int]:
        return self.lengths or [self.sampling.max_tokens] * len(self.prompts)

    @property
    def is_streamed(self) -> bool:
        return bool(self.concurrency or self.arrivals)


class Memory(NamedTuple):
    """The used and free memory of one GPU or of the host, in bytes."""

    used: int
    free: int


@dataclass(frozen=True)
class Served:
    """The answers to one timed round."""

    completions: list[Completion]
    errors: list[str] = field(default_factory=list)
    # Of a streaming client: the CPU time that it used, and the latest that it sent a request.
    cpu_seconds: float = 0.0
    lag_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What the engine loaded, and where it runs."""

    versions: Mapping[str, str]
    # "cpu", "cuda", ...
    device_type: str
    device: str
    # The data type of the activations.
    dtype: str | None
    # Detected in the loaded weights: "bf16", "nf4", "w4a16", ... None if they are not visible.
    quantization: str | None
    # The same in full: each scheme with its share of the weights, and the KV cache.
    format: Format | None = None
    # Over all the matrices of the decoder's blocks, with their scales.
    bits_per_weight: float | None = None
    kernels: Kernels | None = None
    weight_bytes: int | None = None
    max_length: int | None = None
    # How many prompts fill a batch. A task sends this many at a time.
    batch_size: int = 32
    # The most requests that its client sends at once in a timing that does not stream.
    max_in_flight: int | None = None
    # "partial": only when scoring, and without tokens that the engine names by an ambiguous text.
    logprobs: Literal["full", "partial", "none"] = "full"
    # What scoring can show beyond the top tokens: any chosen token, a long list, or nothing.
    beyond_top: Literal["any", "wide", "none"] = "none"
    # Whether teacher-forced scoring goes a token at a time, through the decoding kernels.
    scores_by_decoding: bool = False
    # Whether it can give a layer trace, as it is loaded now.
    traces: bool = False
    # Whether it is a server that answers a `Question`, and whether it takes a temperature of 0.
    replies: bool = False
    decodes_greedily: bool = True
    # Whether a prefix cache may hold the prompts of an earlier timing.
    keeps_cache: bool = False
    # Settings in force that the user may not have chosen, such as the number of threads.
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """What an adapter is constructed from."""

    #: The build.
    variant: Variant
    #: The folder or file to load.
    weights: str
    # The folder of a LoRA adapter to apply, if the variant has one.
    lora: str = ""
    #: The folder with the model's tokenizer.
    tokenizer: str
    #: The tokens that end an answer.
    end_ids: Tokens
    # A few words of plain text, to warm up or probe with.
    sample: Tokens
    #: Call it with `(done, total)` as work proceeds. An engine that stays silent times out.
    progress: StepProgress = ignore_steps


class Adapter(Protocol):
    """An engine. Constructing it loads the model.

    Raise `Unsupported` for what this machine or engine cannot do, and `InputError` for a
    setting that is refused. Any other exception ends the engine.

    Four methods are optional. A static `require(variant)` is called before any weights are
    fetched. `expect(load)` is called before timed rounds, and with None after them. `gpu_memory()`
    returns the `Memory` of each GPU in use, which shows whether a second engine fits.
    `speculation()` returns how many tokens have been drafted so far, and how many accepted.
    """

    def __init__(self, launch: Launch) -> None:
        """Load `launch.weights`, with `launch.variant.args`."""

    def describe(self) -> EngineInfo:
        """What was loaded, with the quantization as found in the loaded weights."""

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Completion]:
        """One completion for each prompt, in order."""

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        """Teacher-force each answer: the `top` likeliest tokens at each of its positions.

        A `top` of 1 asks for each token's own logprob, however unlikely, as lm-eval's tasks need.
        """

    def peak_memory(self) -> int | None:
        """Peak memory in bytes since the last call, or None if it is unknown."""


def samplings(
    prompts: Sequence[Tokens], sampling: Sampling, lengths: Sequence[int] = ()
) -> list[Sampling]:
    """The sampling parameters of each request, with a seed that does not depend on batching."""
    seen: Counter[Tokens] = Counter()
    found = []
    for prompt, length in zip(prompts, lengths or repeat(sampling.max_tokens), strict=False):
        seed = zlib.crc32(repr((sampling.seed, seen[prompt], prompt)).encode()) >> 1
        found.append(replace(sampling, seed=seed, max_tokens=length))
        seen[prompt] += 1
    return found


def fill_batches(items: Iterable[T], fits: Callable[[list[T]], bool]) -> Iterator[list[T]]:
    """Split items, in order, into the largest batches that fit. A single item always fits."""
    batch: list[T] = []
    for item in items:
        if batch and not fits([*batch, item]):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def tail_quantiles(token: int, place: int) -> list[float]:
    """Where to draw a position's sample from its tail: evenly spaced, from a fixed offset."""
    offset = (token + place + 1) * (math.sqrt(5) - 1) / 2 % 1
    return [(step + offset) / TAIL_TOKENS for step in range(TAIL_TOKENS)]


def narrowed(wide: Sequence[Position], top: int, wanted: Wanted) -> tuple[Position, ...]:
    """Cut long lists of top tokens down to `top`, and to the tokens that are wanted of the rest."""
    found = []
    for place, position in enumerate(wide):
        ranked = sorted(position.top, key=lambda entry: -entry[1])
        rest = ranked[top:]
        if wanted is None:
            totals = [*accumulate(math.exp(logprob) for _, logprob in rest)]
            shares = tail_quantiles(position.token, place) if rest and totals[-1] else []
            others = [rest[bisect_left(totals, share * totals[-1])] for share in shares]
        else:
            asked = set(wanted[place]) if wanted else set()
            others = [entry for entry in rest if entry[0] in asked]
        floor = ranked[-1][1] if ranked else -math.inf
        found.append(replace(position, top=(*ranked[:top],), others=(*others,), floor=floor))
    return tuple(found)


@dataclass(frozen=True)
class PackedLists:
    """A list of tokens with their logprobs for each position, in flat arrays."""

    # How many entries of `ids` and `logprobs` belong to each position.
    counts: "array[int]"
    ids: "array[int]"
    logprobs: "array[float]"

    @classmethod
    def of(cls, lists: Sequence[Sequence[tuple[int, float]]]) -> "PackedLists":
        return cls(
            array("i", map(len, lists)),
            array("i", [token for entries in lists for token, _ in entries]),
            array("d", [logprob for entries in lists for _, logprob in entries]),
        )


@dataclass(frozen=True)
class PackedPositions:
    """Positions in flat arrays. As tuples, each would take 3 kB in the receiving process."""

    tokens: "array[int]"
    chosen: "array[float]"
    top: PackedLists
    others: PackedLists
    floors: "array[float]"

    @classmethod
    def of(cls, positions: Sequence[Position]) -> "PackedPositions":
        return cls(
            array("i", [p.token for p in positions]),
            array("d", [-math.inf if p.logprob is None else p.logprob for p in positions]),
            PackedLists.of([p.top for p in positions]),
            PackedLists.of([p.others for p in positions]),
            array("d", [p.floor for p in positions]),
        )


class AdapterHost:
    """Wraps an adapter in its process: calls its optional methods, and packs its logprobs."""

    def __init__(self, adapter: str, variant: Variant, progress: StepProgress) -> None:
        with rare_collections():
            self._factory = pkgutil.resolve_name(adapter)
        self._progress = progress
        if require := getattr(self._factory, "require", None):
            require(variant)

    def load(self, launch: Launch) -> None:
        with rare_collections():
            self._adapter: Adapter = self._factory(replace(launch, progress=self._progress))

    def expect(self, load: Load | None) -> None:
        if expect := getattr(self._adapter, "expect", None):
            expect(load)

    def gpu_memory(self) -> list[Memory]:
        """The memory of each GPU in use. Empty if the adapter uses none, or cannot tell."""
        read = getattr(self._adapter, "gpu_memory", None)
        return list(read()) if read else []

    def speculation(self) -> tuple[int, int]:
        read = getattr(self._adapter, "speculation", None)
        return read() if read else (0, 0)

    def tokenize(self, text: str) -> list[int] | None:
        """By the checkpoint's own tokenizer, if the engine runs one."""
        own = getattr(self._adapter, "tokenize", None)
        return own(text) if own else None

    def run_round(self, traffic: Traffic) -> Served:
        adapter: Any = self._adapter
        if traffic.is_streamed:
            served: Served = adapter.serve(traffic)
            return served
        if not traffic.lengths:
            return Served(adapter.generate(traffic.prompts, traffic.sampling))
        if "lengths" not in inspect.signature(adapter.generate).parameters:
            raise InputError("this engine takes one `output_len` for all requests")
        return Served(adapter.generate(traffic.prompts, traffic.sampling, lengths=traffic.lengths))

    def trace(
        self, texts: Sequence[Tokens], places: Sequence[Sequence[int]], dither: int
    ) -> RawTrace | str:
        """Take a layer trace, or return the error's message: the model is then gated without."""
        try:
            found: RawTrace = self._adapter.trace(texts, places, dither)  # type: ignore[attr-defined]
        except Exception as error:
            traceback.print_exc()
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        return found

    def __getattr__(self, name: str) -> object:
        return getattr(self._adapter, name)

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling
    ) -> tuple[list[Completion], list[PackedPositions]]:
        answers = self._adapter.generate(prompts, sampling)
        packed = [PackedPositions.of(a.logprobs) for a in answers] if sampling.logprobs else []
        return [replace(a, logprobs=()) if a.logprobs else a for a in answers], packed

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[PackedPositions]:
        return [PackedPositions.of(rows) for rows in self._adapter.score(prompts, answers, top)]

    def score_beyond_top(
        self,
        prompts: Sequence[Tokens],
        answers: Sequence[Tokens],
        top: int,
        wanted: Sequence[Wanted],
    ) -> list[PackedPositions]:
        """`score`, with each position's `others`."""
        adapter: Any = self._adapter
        if "wanted" in inspect.signature(adapter.score).parameters:
            return [*map(PackedPositions.of, adapter.score(prompts, answers, top, wanted=wanted))]

        def fits(batch: list[int]) -> bool:
            return sum(len(answers[at]) for at in batch) <= _WIDE_POSITIONS

        found = []
        for batch in fill_batches(range(len(prompts)), fits):
            some = [prompts[at] for at in batch], [answers[at] for at in batch]
            for at, wide in zip(batch, adapter.score(*some, WIDE_LOGPROBS), strict=False):
                found.append(PackedPositions.of(narrowed(wide, top, wanted[at])))
        return found
