"""A drift workload: the user's prompts or a preset's, and the groups that are judged apart.

Snapshots hold hashes of the prompts that are generated here, so a change to their text voids them.

# Long contexts, long answers and load

Each preset is a drift workload with its own snapshots. Every gate judges each of its groups apart.

- **`long-context`** has seeded text that opens with a list of words, and ends by starting that list
  again. Its groups are lengths: the engine's limit or `max_length`, a quarter of that, and so on
  down to 256 tokens. If your builds have different limits, set `max_length`. A note names any
  length at which the reference itself does not recall the list.
- **`long-answers`** runs answers on past the end token, sampled at a temperature of 0.8 because
  greedy ones loop. Its groups are tokens 1 to 64, 65 to 256, 257 to 1,024, and so on.
- **`under-load`** has `max_prompts` requests of uneven length that share four prefixes of about 180
  tokens. Its groups are the first eight sent alone, and all sent at once. vLLM and llama.cpp are
  loaded again with the prefix cache on. Its decode gap is also judged while recording, against that
  of the prompts sent alone.
"""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.config.schema import DriftWorkload
from quantgate.data.image_tokens import as_plain_data
from quantgate.data.prompts import Prompt, PromptSample
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.pictures import picture_prompts
from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.store.snapshots import WorkloadFingerprint

# Raise this when a change makes new figures incomparable with stored ones.
SCORER_VERSION = 1
# The engine is given about this many tokens at a time. Only a few figures for each token outlive
# their chunk, which bounds the memory that a large workload takes.
CHUNK_TOKENS = 32_768
_LONGEST_WIDE_PROMPT = 4096
# Each length, or each band of positions, is this many times the one before.
_STEP = 4
_SHORTEST_CONTEXT = 256
_FIRST_BAND = 64
# Text that is cut to a number of tokens may take a few more when it is encoded again.
_SPARE_TOKENS = 8
# Greedy answers that run on start to loop, and a loop hides most faults.
_LONG_ANSWER_TEMPERATURE = 0.8
_SHARED_PREFIXES, _PREFIX_TOKENS, _PROMPTS_ALONE = 4, 160, 8
_NEEDLE_WORDS, _CUE_WORDS = 12, 3

_NEEDLE_TEXT = (
    "apple arrow badge bread brick candle chain cloud coin copper crown dragon drum eagle engine "
    "flag flame glass grape hammer honey horse iron jacket key knife ladder lemon lion magnet "
    "mirror moon needle onion paper pearl pencil piano rabbit rocket rope salt silver snake "
    "spoon star sugar table tiger violin whale wheel wolf"
)
_FILLER_PHRASES = (
    "In the morning|At noon|Later that day|After the rain|On Monday|That winter|Before dark",
    "a farmer|the teacher|an old sailor|my neighbour|the doctor|a tired student|the mayor",
    "walked to|wrote about|looked for|asked about|came back from|painted|talked about|passed",
    "the market.|the harbour.|a small village.|the library.|the north road.|a quiet field.",
)


@dataclass(frozen=True)
class Group:
    """Some of the prompts, or some positions of every answer. By default, the whole workload."""

    name: str = ""
    ids: Collection[str] | None = None
    start: int = 0
    stop: int | None = None
    # Another group, whose decode gap stands in for this one's until that has been accepted.
    control: str | None = None

    def includes(self, id_: str) -> bool:
        return self.ids is None or id_ in self.ids

    def select(self, prompts: Sequence[PromptDrift]) -> list[PromptDrift]:
        return [p.between(self.start, self.stop) for p in prompts if self.includes(p.id)]


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    sampling: Sampling
    # What the prompts were chosen from. None for a preset's own.
    sample: PromptSample | None
    groups: Sequence[Group] = (Group(),)
    # The prompts that are sent together. If there are none, they go in chunks.
    batches: Sequence[Sequence[Prompt]] = ()
    # Whether the engine runs as it is served, and its decoding is compared with scoring alone.
    is_served: bool = False
    # By prompt id, a word that only the start of the prompt can put into the answer.
    needles: Mapping[str, str] = field(default_factory=dict)
    # If the engine's context limit cut its lengths, the matrix key that fixes them instead.
    length_key: str | None = None
    # Whether the engine only scores the reference's answers, and neither decodes nor traces.
    is_quick: bool = False
    # Whether a server's behaviours are tried with it, if it is plain.
    tries_behaviours: bool = True

    @property
    def is_traced(self) -> bool:
        """Whether it gets a layer trace. A preset's would only repeat a plain workload's."""
        return self.is_plain and not self.is_quick

    @property
    def is_plain(self) -> bool:
        """Whether it is a set of prompts with greedy answers, and no preset."""
        return [*self.groups] == [Group()] and not self.sampling.temperature

    def fingerprint(self, tokenizer: Tokenizer) -> WorkloadFingerprint:
        hashes = {one.id: digest(as_plain_data(tokenizer.encode(one))) for one in self.prompts}
        return WorkloadFingerprint.of(SCORER_VERSION, tokenizer.fingerprint, self.sampling, hashes)

    def can_see_tail(self, engine: Engine) -> bool:
        """Whether the engine can give KL over the whole vocabulary, at a reasonable cost."""
        info = engine.info
        if info.beyond_top != "wide" or info.scores_by_decoding:
            return info.beyond_top != "none"
        # It would list hundreds of tokens at each position of the prompts too.
        lengths = (len(engine.tokenizer.encode(prompt)) for prompt in self.prompts)
        return max(lengths) <= _LONGEST_WIDE_PROMPT

    def chunks(self, engine: Engine) -> Iterator[Sequence[Prompt]]:
        size = max(engine.info.batch_size, CHUNK_TOKENS // self.sampling.max_tokens)
        return iter(self.batches) if self.batches else in_chunks(self.prompts, size)


def greedy(max_tokens: int) -> Sampling:
    return Sampling(max_tokens=max_tokens, logprobs=MAX_LOGPROBS)


def in_chunks(prompts: Sequence[Prompt], size: int) -> Iterator[Sequence[Prompt]]:
    return (prompts[at : at + size] for at in range(0, len(prompts), size))


def build_workload(table: DriftWorkload, sample: PromptSample, engine: Engine) -> Workload:
    """The workload of a table. `sample` is from its file or task, or else the shipped prompts."""
    if table.preset == "long-context":
        return _long_context(table, engine)
    if table.preset == "under-load":
        return _under_load(table, engine.tokenizer)
    if table.preset == "images":
        sample = PromptSample.of(picture_prompts(table.prompt_count), table.prompt_count, None)
        return replace(plain_workload(table, sample), tries_behaviours=False)
    workload = plain_workload(table, sample)
    return _long_answers(workload, table, engine) if table.preset else workload


def plain_workload(table: DriftWorkload, sample: PromptSample) -> Workload:
    """The sampled prompts as they are, with greedy answers."""
    prompts = [prompt.with_defaults(table.chat_template_kwargs) for prompt in sample.prompts]
    # The shipped prompts are only a source for a preset, so leaving some out deserves no note.
    is_chosen = table.prompts or table.task or not table.preset
    return Workload(prompts, greedy(table.tokens), sample if is_chosen else None)


def count_groups(table: DriftWorkload) -> int:
    """The most groups that the workload can have, whatever the model."""
    if table.preset == "long-context":
        return len(_context_lengths(table.longest))
    if table.preset == "long-answers":
        return len(_bands(table.tokens))
    return {"under-load": 2, "production": 8}.get(table.preset or "", 1)


def _long_context(table: DriftWorkload, engine: Engine) -> Workload:
    prompts: list[Prompt] = []
    groups, needles = [], {}
    batches: list[Sequence[Prompt]] = []
    longest = min(table.longest, engine.info.max_length or table.longest)
    for length in _context_lengths(longest):
        name, some = f"{length:,} tokens", []
        for number in range(1, table.prompt_count + 1):
            id_ = f"{length}-{number}"
            needle = _Needle.seeded(id_)
            room = length - table.tokens - _SPARE_TOKENS - needle.size(engine.tokenizer)
            if room < 0:
                raise InputError(
                    f"a context of {length} tokens is too short for long-context with answers of "
                    f"{table.tokens}. Raise `max_length`, or lower `max_tokens`."
                )
            some.append(needle.prompt(id_, name, _filler(id_, room, engine.tokenizer)))
            needles[id_] = needle.next_word
        prompts += some
        groups.append(Group(name, {prompt.id for prompt in some}))
        # A few at a time, as their KV cache may not fit in an engine that pads its batches.
        batches += in_chunks(some, max(1, CHUNK_TOKENS // (2 * length)))
    workload = Workload(prompts, greedy(table.tokens), None, groups, batches)
    key = "max_length" if longest < table.longest else None
    return replace(workload, needles=needles, length_key=key)


def _context_lengths(longest: int) -> list[int]:
    lengths = [longest]
    while lengths[0] // _STEP >= _SHORTEST_CONTEXT:
        lengths.insert(0, lengths[0] // _STEP)
    return lengths


def _long_answers(workload: Workload, table: DriftWorkload, engine: Engine) -> Workload:
    tokens, limit = table.tokens, engine.info.max_length
    if limit and not table.max_tokens:
        longest = max(len(engine.tokenizer.encode(prompt)) for prompt in workload.prompts)
        tokens = min(tokens, max(limit - longest, _FIRST_BAND))
    sampling = replace(greedy(tokens), temperature=_LONG_ANSWER_TEMPERATURE, ignore_eos=True)
    key = "max_tokens" if tokens < table.tokens else None
    return replace(workload, sampling=sampling, groups=_bands(tokens), length_key=key)


def _bands(tokens: int) -> list[Group]:
    """Bands of positions. The last takes in a remainder that is too short to be judged apart."""
    starts, start = [0], _FIRST_BAND
    while 1.5 * start <= tokens:
        starts.append(start)
        start *= _STEP
    return [
        Group(f"tokens {start + 1:,} to {stop:,}", start=start, stop=stop)
        for start, stop in zip(starts, [*starts[1:], tokens], strict=True)
    ]


def _under_load(table: DriftWorkload, tokenizer: Tokenizer) -> Workload:
    together = []
    for number in range(table.prompt_count):
        shared = f"prefix-{number % _SHARED_PREFIXES}"
        # Their lengths differ, so that batches are ragged and requests end at different times.
        filler = _filler(shared, _PREFIX_TOKENS, tokenizer)
        filler += _filler(f"request-{number}", 12 + number * 7 % 48, tokenizer)
        together.append(_Needle.seeded(shared).prompt(f"load-{number + 1}", "under load", filler))
    alone = [
        replace(prompt, id=f"alone-{number}", tags=["alone"])
        for number, prompt in enumerate(together[:_PROMPTS_ALONE], 1)
    ]
    groups = [
        Group("alone", {prompt.id for prompt in alone}),
        Group("under load", {prompt.id for prompt in together}, control="alone"),
    ]
    prompts, batches = [*alone, *together], [*in_chunks(alone, 1), together]
    return Workload(prompts, greedy(table.tokens), None, groups, batches, is_served=True)


@dataclass(frozen=True)
class _Needle:
    """A list of words that opens a prompt, and that the prompt's end starts to repeat.

    The prompt is plain text, so base, chat and reasoning models all go on with the list.
    """

    words: Sequence[str]

    @classmethod
    def seeded(cls, seed: str) -> "_Needle":
        chance = random.Random(f"needle {seed}")
        # Only `random()` is promised to give the same numbers in every version of Python.
        return cls(sorted(_NEEDLE_TEXT.split(), key=lambda _: chance.random())[:_NEEDLE_WORDS])

    @property
    def next_word(self) -> str:
        return self.words[_CUE_WORDS]

    def size(self, tokenizer: Tokenizer) -> int:
        return len(tokenizer.encode(self.prompt("", "", "")))

    def prompt(self, id_: str, tag: str, filler: str) -> Prompt:
        opening, cue = " ".join(self.words), " ".join(self.words[:_CUE_WORDS])
        text = f"The password is: {opening}.\n\n{filler}\n\nThe password is: {cue}"
        return Prompt(text=text, id=id_, tags=[tag])


def document(seed: str, tokens: int, tokenizer: Tokenizer) -> str:
    """A seeded password, and then about this many tokens of seeded sentences."""
    password = " ".join(_Needle.seeded(seed).words)
    return f"The password is: {password}.{_filler(seed, tokens, tokenizer)}"


def _filler(seed: str, tokens: int, tokenizer: Tokenizer) -> str:
    """Seeded sentences, cut to this many tokens."""
    chance = random.Random(f"filler {seed}")
    choices = [phrases.split("|") for phrases in _FILLER_PHRASES]
    # The four phrases of a sentence are at least eight tokens.
    phrases = (choices[at % len(choices)] for at in range(tokens // 2 + 8))
    text = "".join(f" {some[int(chance.random() * len(some))]}" for some in phrases)
    return tokenizer.decode(tokenizer.encode_text(text)[:tokens])
