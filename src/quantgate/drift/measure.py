"""Runs a drift workload on an engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.data.prompts import Prompt
from quantgate.drift.metrics import PromptDrift, is_empty
from quantgate.drift.snapshot import Reference, ReferenceAnswer, as_stored
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import Completion, Tokens
from quantgate.errors import EngineError
from quantgate.files import digest
from quantgate.store.snapshots import Fingerprint

# Raise this when a change makes new figures incomparable with stored ones.
SCORER_VERSION = 1
# The engine is given about this many answer tokens at a time. Only a few figures for each token
# outlive their chunk, which bounds the memory that a large workload takes.
_CHUNK_TOKENS = 32_768
_NO_LOGPROBS = Logprobs.unknown(())


@dataclass(frozen=True)
class Workload:
    """The prompts of a drift check, and how many tokens to compare for each."""

    prompts: Sequence[Prompt]
    max_tokens: int
    # How many prompts there were before `max_prompts` was applied.
    listed: int

    @property
    def sampling(self) -> Sampling:
        return Sampling(max_tokens=self.max_tokens, logprobs=MAX_LOGPROBS)

    def fingerprint(self, engine: Engine) -> Fingerprint:
        tokenizer = engine.tokenizer
        hashes = {prompt.id: digest(tokenizer.encode(prompt)) for prompt in self.prompts}
        return Fingerprint.of(SCORER_VERSION, tokenizer.fingerprint, self.sampling, hashes)

    def chunks(self, engine: Engine) -> Iterator[Sequence[Prompt]]:
        size = max(engine.info.batch_size, _CHUNK_TOKENS // self.max_tokens)
        return (self.prompts[at : at + size] for at in range(0, len(self.prompts), size))


@dataclass(frozen=True)
class Measurement:
    reference: Reference
    # In the reference's order.
    prompts: list[PromptDrift]

    @property
    def has_logprobs(self) -> bool:
        return any(prompt.positions for prompt in self.prompts)


def measure(engine: Engine, workload: Workload, reference: Reference) -> Measurement:
    """The engine's drift from `reference`, which must have the workload's fingerprint."""
    found: dict[str, PromptDrift] = {}
    is_scored = reference.has_logprobs
    for prompts in workload.chunks(engine):
        chunk = _Chunk(engine, prompts, workload.sampling)
        expected = [reference.answers[prompt.id] for prompt in prompts]
        found |= chunk.drift_from(expected, is_scored)
    return Measurement(reference, [found[id_] for id_ in reference.answers])


def record_reference(engine: Engine, workload: Workload) -> Measurement:
    """The engine's own answers as a new reference, and its drift from them."""
    answers: dict[str, ReferenceAnswer] = {}
    found: dict[str, PromptDrift] = {}
    for prompts in workload.chunks(engine):
        chunk = _Chunk(engine, prompts, workload.sampling)
        recorded = chunk.as_reference()
        answers.update(zip((prompt.id for prompt in prompts), recorded, strict=True))
        found |= chunk.drift_from(recorded, is_scored=True)
    if all(is_empty(answer.completion) for answer in answers.values()):
        raise EngineError("every answer of the reference is empty, so it cannot show drift")
    tokens = {token for answer in answers.values() for token in answer.completion.tokens}
    pieces = {token: engine.tokenizer.decode([token], special=True) for token in tokens}
    reference = Reference.of(workload.fingerprint(engine), engine.provenance, answers, pieces)
    return Measurement(reference, list(found.values()))


class _Chunk:
    """The passes over some of a workload's prompts. No answer is generated or scored twice."""

    def __init__(self, engine: Engine, prompts: Sequence[Prompt], sampling: Sampling) -> None:
        self._engine, self._prompts = engine, prompts
        self._encoded = [engine.tokenizer.encode(prompt) for prompt in prompts]
        self._scored: dict[tuple[Tokens, Tokens], Logprobs] = {}
        self._answers, decoded = engine.generate_with_logprobs(self._encoded, sampling)
        self._decoded = [as_stored(rows) for rows in decoded] or [_NO_LOGPROBS] * len(prompts)

    def as_reference(self) -> list[ReferenceAnswer]:
        """With teacher-forced logprobs, since that is how variants will be scored."""
        return [
            ReferenceAnswer.of(answer, scored or Logprobs.unknown(answer.tokens))
            for answer, scored in zip(self._answers, self._score(self._answers), strict=True)
        ]

    def drift_from(
        self, expected: Sequence[ReferenceAnswer], is_scored: bool
    ) -> dict[str, PromptDrift]:
        """`is_scored` says whether the reference has logprobs."""
        info = self._engine.info
        forced = [_NO_LOGPROBS] * len(expected)
        if is_scored:
            forced = self._score([answer.completion for answer in expected])
        needs_rescoring = info.logprobs == "full" and not info.scores_by_decoding
        rescored = self._score(self._answers) if needs_rescoring else self._decoded
        return {
            prompt.id: PromptDrift.of(
                prompt.id,
                prompt.tags,
                (expected[at].completion, self._answers[at]),
                expected[at].logprobs,
                forced[at],
                self._decoded[at],
                rescored[at],
            )
            for at, prompt in enumerate(self._prompts)
        }

    def _score(self, answers: Sequence[Completion]) -> list[Logprobs]:
        if self._engine.info.logprobs == "none":
            return [_NO_LOGPROBS] * len(answers)
        pairs = [(p, answer.tokens) for p, answer in zip(self._encoded, answers, strict=True)]
        if new := [pair for pair in dict.fromkeys(pairs) if pair not in self._scored]:
            scored = self._engine.score_tokens(*zip(*new, strict=True))
            self._scored.update(zip(new, map(as_stored, scored), strict=True))
        return [self._scored[pair] for pair in pairs]
