"""A drift workload: its prompts, how they are sent, and the groups that are judged apart."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.data.prompts import Prompt, PromptSample
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.metrics import PromptDrift
from quantgate.engines.engine import Engine
from quantgate.files import digest
from quantgate.store.snapshots import WorkloadFingerprint

# Raise this when a change makes new figures incomparable with stored ones.
SCORER_VERSION = 1
# The engine is given about this many tokens at a time. Only a few figures for each token outlive
# their chunk, which bounds the memory that a large workload takes.
CHUNK_TOKENS = 32_768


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

    @property
    def is_traced(self) -> bool:
        """Whether it gets a layer trace. A preset's would only repeat a plain workload's."""
        is_plain = [*self.groups] == [Group()] and not self.sampling.temperature
        return is_plain and not self.is_quick

    def fingerprint(self, tokenizer: Tokenizer) -> WorkloadFingerprint:
        hashes = {prompt.id: digest(tokenizer.encode(prompt)) for prompt in self.prompts}
        return WorkloadFingerprint.of(SCORER_VERSION, tokenizer.fingerprint, self.sampling, hashes)

    def chunks(self, engine: Engine) -> Iterator[Sequence[Prompt]]:
        size = max(engine.info.batch_size, CHUNK_TOKENS // self.sampling.max_tokens)
        return iter(self.batches) if self.batches else in_chunks(self.prompts, size)


def greedy(max_tokens: int) -> Sampling:
    return Sampling(max_tokens=max_tokens, logprobs=MAX_LOGPROBS)


def in_chunks(prompts: Sequence[Prompt], size: int) -> Iterator[Sequence[Prompt]]:
    return (prompts[at : at + size] for at in range(0, len(prompts), size))
