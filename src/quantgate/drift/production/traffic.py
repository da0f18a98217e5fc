"""The conversations of the `production` preset, and the waves in which their turns are sent.

Length, cache hits, concurrency and time each vary apart from the others, so that a fault can be
put down to one of them.

# Production traffic

The preset `production` looks for faults that show only in long contexts, in full batches, on a
cache hit, after sustained load, or in one sampled token of thousands.

1. The build is loaded with your `args`, and with its prefix cache on.
2. It serves conversations of three turns, in waves that fill its batch. Their system prompts are
   short, an eighth of the longest context, or nearly all of it, and some are shared. After each
   wave, one conversation runs alone. Sampling follows the model's `generation_config.json`, and
   answers run on past the end token.
3. The build is loaded afresh, with no cache, and scores each conversation alone.

So a build is compared with itself. It needs logprobs, and does not run on `chat`. A server cannot
be loaded afresh, so there a fault that also affects scoring may be missed. `--quick` and `selftest`
leave this preset out. Its keys have these defaults:

- `total_tokens`: 100,000, or 4,000 on a CPU. A large KV cache may hold all of this: to make it
  evict, shrink it or raise `total_tokens`.
- `max_length`: 16,384, or 6,144 on a CPU.
- `max_prompts`, the conversations in a wave: the engine's batch size, if `total_tokens` is enough
  for two waves. A server is sent `workers` of them at once, and at least 16.
- `max_tokens`: 16 to 256, as `total_tokens` allows.
- `prompts` or `task`: the shipped prompts. Their last messages, cut to 48 tokens, are the
  questions.
- `subset_seed` seeds the system prompts. vLLM in process samples with no seed, as it does when it
  serves.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from quantgate.config.sampling import MAX_LOGPROBS, UNSEEDED, Sampling
from quantgate.config.schema import DriftWorkload
from quantgate.data.prompts import Prompt
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.workload import document
from quantgate.engines.protocol import EngineInfo, Tokens
from quantgate.errors import InputError
from quantgate.files import read_json_object

TURNS = 3
# The tokens to generate and the longest context, on a CPU and elsewhere.
_ON_A_CPU, _ON_A_GPU = (4000, 6144), (100_000, 16_384)
_SHORTEST_ANSWER, _LONGEST_ANSWER = 16, 256
_QUESTION_TOKENS = 48
# Each conversation takes the next of these: the share of the room that its system prompt fills,
# and whether others have that prompt too. Those that have their own evict the rest from the cache.
_PREFIXES = (
    (1, True), (0, False), (1 / 8, True), (0, True),
    (1, True), (1 / 8, False), (0, False), (1, False),
    *[(0, False), (1 / 8, True), (0, True), (1 / 8, False), (0, False), (0, True)] * 4,
)  # fmt: skip
_SMALLEST_CROWD = 8
_RECALL = "What is the password? Then repeat the text that follows it."
_ANSWER_MARK = "quantgate answer"


@dataclass(frozen=True)
class PlannedConversation:
    number: int
    # The first prompt, and what comes between each answer and the next.
    opening: Tokens
    follow_ups: Sequence[Tokens]
    # Names its system prompt, and gives the length of that.
    prefix: tuple[str, int]


@dataclass(frozen=True)
class TrafficPlan:
    tokenizer: Tokenizer
    questions: Sequence[Prompt]
    sampling: Sampling
    # How many conversations are served at once, and how many such crowds follow each other.
    concurrency: int
    crowds: int
    max_length: int
    seed: int

    @classmethod
    def of(
        cls, table: DriftWorkload, questions: Sequence[Prompt], tokenizer: Tokenizer, on: EngineInfo
    ) -> Self:
        if any(prompt.images for prompt in questions):
            raise InputError("the preset `production` sends text alone, and a prompt has an image")
        total, longest = _ON_A_CPU if on.device_type == "cpu" else _ON_A_GPU
        total, longest = table.total_tokens or total, table.max_length or longest
        # It takes two crowds to tell the time into the run from the turn of a conversation.
        turns = total // (2 * TURNS)
        shortest = table.max_tokens or _SHORTEST_ANSWER
        crowd = table.max_prompts or max(min(on.batch_size, turns // shortest), _SMALLEST_CROWD)
        tokens = table.max_tokens or min(max(turns // crowd, shortest), _LONGEST_ANSWER)
        longest = min(longest, on.max_length or longest)
        if not table.max_tokens:
            tokens = max(min(tokens, longest // (4 * TURNS)), 1)
        crowds = max(math.ceil(total / ((crowd + TURNS) * TURNS * tokens)), 2)
        sampling = _own_sampling(tokenizer, tokens)
        return cls(tokenizer, questions, sampling, crowd, crowds, longest, table.subset_seed)

    @property
    def tokens(self) -> int:
        """How many it generates."""
        return self.crowds * (self.concurrency + TURNS) * TURNS * self.sampling.max_tokens

    def waves(self) -> Iterator[Sequence[PlannedConversation]]:
        """Each wave is the next turn of these conversations. After each, another runs alone."""
        number = 0
        for at in range(self.crowds):
            crowd = [self._conversation(number + n, n) for n in range(self.concurrency)]
            number += self.concurrency
            for turn in range(TURNS):
                yield crowd
                yield from [[self._conversation(number, at * TURNS + turn)]] * TURNS
                number += 1

    def _conversation(self, number: int, kind: int) -> PlannedConversation:
        share, is_shared = _PREFIXES[kind % len(_PREFIXES)]
        first, last = (self._question(2 * number + at) for at in (0, 1))
        follow_ups = [*map(self._follow_up, (_RECALL, last))]
        longest_question = len(self._follow_up("a")) + _QUESTION_TOKENS
        room = self.max_length - TURNS * (self.sampling.max_tokens + longest_question)
        room -= self.tokenizer.template_size + 2 * _QUESTION_TOKENS
        if room < 0:
            raise InputError(
                f"a context of {self.max_length} tokens is too short for {TURNS} turns of "
                f"{self.sampling.max_tokens}. Raise `max_length`, or lower `max_tokens`."
            )
        size = int(share * room)
        seed = f"{self.seed} {f'shared {size}' if is_shared else number}"
        system = {"role": "system", "content": document(seed, size, self.tokenizer)}
        opening = self._encoded([system, {"role": "user", "content": first}])
        # Text that was cut to a number of tokens may take a few more when it is encoded again.
        spare = self.max_length - TURNS * self.sampling.max_tokens - sum(map(len, follow_ups))
        return PlannedConversation(number, opening[-spare:], follow_ups, (seed, size))

    def _question(self, number: int) -> str:
        tokens = self.tokenizer.encode_text(self.questions[number % len(self.questions)].gist)
        return self.tokenizer.decode(tokens[:_QUESTION_TOKENS])

    def _follow_up(self, question: str) -> Tokens:
        """What the template writes from the end of one answer to the start of the next."""
        turns = ("user", "Hello"), ("assistant", _ANSWER_MARK), ("user", question)
        whole = self._encoded([{"role": role, "content": text} for role, text in turns])
        text = self.tokenizer.decode(whole, special=True)
        return self.tokenizer.encode_text(text.rpartition(_ANSWER_MARK)[2])

    def _encoded(self, messages: Sequence[dict[str, str]]) -> Tokens:
        variables = self.questions[0].chat_template_kwargs
        return self.tokenizer.encode(Prompt(messages=messages, chat_template_kwargs=variables))


def _own_sampling(tokenizer: Tokenizer, tokens: int) -> Sampling:
    """As the model's generation config has it. Where that is silent, servers sample plainly."""
    config = read_json_object(tokenizer.folder / "generation_config.json")
    names = ("temperature", "top_p", "top_k", "repetition_penalty")
    own: dict[str, Any] = {"temperature": 1.0}
    own |= {name: config[name] for name in names if config.get(name)}
    if config.get("do_sample") is False or config.get("temperature") == 0:
        own = {"temperature": 0.0, "repetition_penalty": own.get("repetition_penalty", 1.0)}
    own |= {"top_k": max(own.get("top_k", 0), 0), "seed": UNSEEDED}
    return Sampling(max_tokens=tokens, ignore_eos=True, logprobs=MAX_LOGPROBS, **own)
