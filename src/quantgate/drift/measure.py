"""Runs a drift workload on an engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from quantgate.config.grids import WeightError
from quantgate.data.prompts import Prompt
from quantgate.drift.accepted import Accepted
from quantgate.drift.ladder import PlainPeer
from quantgate.drift.metrics import PromptDrift, Repeat
from quantgate.drift.noise import has_moved, noise_by_group
from quantgate.drift.reference import Reference, ReferenceAnswer, as_stored
from quantgate.drift.trace import Sample, Traced
from quantgate.drift.workload import Workload
from quantgate.engines.engine import AnyPrompt, Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import Completion, Tokens, Wanted
from quantgate.errors import InputError

_NO_LOGPROBS = Logprobs.unknown(())
# Teacher-forced logprobs from other loads of a build: by harmless change, and then by prompt id.
OtherLoads = Mapping[str, Mapping[str, Logprobs]]


@dataclass(frozen=True)
class Measurement:
    """A build's drift from the reference."""

    reference: Reference
    # In the reference's order.
    prompts: list[PromptDrift]
    traced: Traced = field(default_factory=Traced)
    # How the checkpoint's own files differ from the model's.
    # Whether the reference has just been recorded, from this build's own answers.
    is_new_reference: bool = False
    # While a build is recorded or checked: its plain peer, or else why it has none.
    peer: PlainPeer | None = None
    peer_error: str | None = None
    weight_errors: Sequence[WeightError] = ()

    def like(self, accepted: Accepted | None) -> Self:
        """With the same kind of KL as `accepted`, which may hold only a lower bound."""
        if accepted is None or accepted.is_whole:
            return self
        return replace(self, prompts=[prompt.as_lower_bound() for prompt in self.prompts])


def measure(
    engine: Engine, workload: Workload, reference: Reference, calibrate: OtherLoads | None = None
) -> Measurement:
    """The engine's drift from `reference`, which must have the workload's fingerprint.

    With `calibrate`, even an empty one, the scoring is also repeated to measure its noise.
    """
    if workload.is_quick:
        return _measure_quickly(engine, workload, reference)
    found: dict[str, PromptDrift] = {}
    is_scored, is_whole = reference.has_logprobs, _is_whole(engine, workload, reference)
    for prompts in workload.chunks(engine):
        expected = [reference.answers[prompt.id] for prompt in prompts]
        found |= _Chunk(engine, workload, prompts, is_whole).drift_from(
            expected, is_scored, calibrate
        )
    return Measurement(reference, [found[id_] for id_ in reference.answers])


def record_reference(engine: Engine, workload: Workload, provenance: dict[str, str]) -> Measurement:
    """The engine's own answers and noise as a new reference, and its drift from them."""
    answers: dict[str, ReferenceAnswer] = {}
    found: list[PromptDrift] = []
    is_whole = workload.can_see_tail(engine)
    for prompts in workload.chunks(engine):
        chunk = _Chunk(engine, workload, prompts, is_whole)
        recorded = chunk.as_reference()
        answers.update(zip((prompt.id for prompt in prompts), recorded, strict=True))
        if engine.info.logprobs == "none":
            # Later runs can then only be compared by their text, so that has to repeat.
            chunk = _Chunk(engine, workload, prompts, is_whole)
        found += chunk.drift_from(recorded, is_scored=True, calibrate={}).values()
    tokens = {token for answer in answers.values() for token in answer.completion.tokens}
    pieces = {token: engine.tokenizer.decode([token], special=True) for token in tokens}
    reference = Reference.of(workload.fingerprint(engine.tokenizer), provenance, answers, pieces)
    return Measurement(replace(reference, noise=noise_by_group(found, workload.groups)), found)


def score_reference(
    engine: Engine, workload: Workload, reference: Reference
) -> Iterator[tuple[str, Logprobs]]:
    """The engine's teacher-forced logprobs of the reference's answer to each prompt."""
    if engine.info.logprobs == "none" or not reference.has_logprobs:
        return
    is_whole = _is_whole(engine, workload, reference)
    for prompts in workload.chunks(engine):
        ids = [prompt.id for prompt in prompts]
        expected = [reference.answers[id_] for id_ in ids]
        yield from zip(ids, _forced(engine, prompts, expected, is_whole), strict=True)


def _is_whole(engine: Engine, workload: Workload, reference: Reference) -> bool:
    return reference.has_tails and workload.can_see_tail(engine)


def _forced(
    engine: Engine,
    prompts: Sequence[AnyPrompt],
    expected: Sequence[ReferenceAnswer],
    is_whole: bool,
) -> list[Logprobs]:
    answers = [one.completion.tokens for one in expected]
    wanted = [one.wanted for one in expected] if is_whole else []
    return [*map(as_stored, engine.score_tokens(prompts, answers, wanted))]


def trace_sample(engine: Engine, workload: Workload, reference: Reference) -> Sample:
    """The texts to trace: prompts with the reference's answers, less a token for the engine."""
    texts = (
        (engine.tokenizer.encode(prompt) + reference.answers[prompt.id].completion.tokens)[:-1]
        for prompt in sorted(workload.prompts, key=lambda prompt: prompt.id)
    )
    return Sample.of([*texts])


def _measure_quickly(engine: Engine, workload: Workload, reference: Reference) -> Measurement:
    found = {}
    tags = {prompt.id: prompt.tags for prompt in workload.prompts}
    for id_, forced in score_reference(engine, workload, reference):
        expected = reference.answers[id_]
        both = expected.completion, expected.completion
        drift = PromptDrift.of(
            id_, tags[id_], both, expected.logprobs, forced, _NO_LOGPROBS, _NO_LOGPROBS
        )
        found[id_] = replace(drift, is_decoded=False)
    if not found:
        raise InputError("a quick run judges by logprobs alone, and there are none: omit --quick")
    return Measurement(reference, [found[id_] for id_ in reference.answers])


class _Chunk:
    """The passes over prompts that are sent together. Only calibration scores an answer twice."""

    def __init__(
        self, engine: Engine, workload: Workload, prompts: Sequence[Prompt], is_whole: bool
    ) -> None:
        """`is_whole` says that KL from the reference is to be over the whole vocabulary."""
        self._engine, self._workload, self._prompts = engine, workload, prompts
        self._is_whole = is_whole
        self._encoded = [engine.tokenizer.encode(prompt) for prompt in prompts]
        self._scored: dict[tuple[Tokens, Tokens], Logprobs] = {}
        self._answers, decoded = engine.generate_with_logprobs(self._encoded, workload.sampling)
        self._decoded = [as_stored(rows) for rows in decoded] or [_NO_LOGPROBS] * len(prompts)

    def as_reference(self) -> list[ReferenceAnswer]:
        """The engine's answers, with teacher-forced logprobs: that is how variants are scored."""
        scores = self._score(self._answers, wanted=[None] * len(self._answers))
        return [
            ReferenceAnswer.of(answer, scored or Logprobs.unknown(answer.tokens))
            for answer, scored in zip(self._answers, scores, strict=True)
        ]

    def drift_from(
        self, expected: Sequence[ReferenceAnswer], is_scored: bool, calibrate: OtherLoads | None
    ) -> dict[str, PromptDrift]:
        """Each prompt's drift, by its id. `is_scored` says whether the reference has logprobs."""
        forced = [_NO_LOGPROBS] * len(expected)
        if is_scored:
            # In one call, so that the engine can compute what the two answers share once.
            also = self._answers if self._is_rescored_together else ()
            wanted = [answer.wanted for answer in expected] if self._is_whole else []
            forced = self._score([answer.completion for answer in expected], also, wanted)
        rescored = self._rescore()
        repeats: list[dict[str, Repeat]] = [{} for _ in expected]
        if calibrate is not None and any(forced):
            repeats = self._repeat(expected, forced, calibrate)
        found = {}
        for at, prompt in enumerate(self._prompts):
            drift = PromptDrift.of(
                prompt.id,
                prompt.tags,
                (expected[at].completion, self._answers[at]),
                expected[at].logprobs,
                forced[at],
                self._decoded[at],
                rescored[at],
                is_greedy=not self._workload.sampling.temperature,
            )
            found[prompt.id] = replace(drift, repeats=repeats[at])
        return found

    def _rescore(self) -> list[Logprobs]:
        """The variant's teacher-forced logprobs of its own answers."""
        if self._is_rescored_alone:
            return [
                as_stored(self._engine.score_tokens([prompt], [answer.tokens])[0])
                for prompt, answer in zip(self._encoded, self._answers, strict=True)
            ]
        return self._score(self._answers) if self._is_rescored_together else self._decoded

    @property
    def _is_rescored_alone(self) -> bool:
        is_crowded = self._workload.is_served and len(self._prompts) > 1
        return is_crowded and self._engine.info.logprobs == "full"

    @property
    def _is_rescored_together(self) -> bool:
        info = self._engine.info
        return info.logprobs == "full" and not (info.scores_by_decoding or self._is_rescored_alone)

    def _repeat(
        self, expected: Sequence[ReferenceAnswer], forced: Sequence[Logprobs], others: OtherLoads
    ) -> list[dict[str, Repeat]]:
        """Compare `forced` with the other loads, and with this load's scores in another order."""
        found: list[dict[str, Repeat]] = [{} for _ in expected]
        for name, scored in others.items():
            for at, id_ in enumerate(prompt.id for prompt in self._prompts):
                if id_ in scored:
                    found[at][name] = Repeat.of(expected[at].logprobs, forced[at], scored[id_])
        order = range(len(expected))
        for name, places in ("reversed", order[::-1]), ("shuffled", [*order[1::2], *order[::2]]):
            prompts = [self._encoded[at] for at in places]
            again = _forced(self._engine, prompts, [expected[at] for at in places], self._is_whole)
            for at, logprobs in zip(places, again, strict=True):
                found[at][name] = Repeat.of(expected[at].logprobs, forced[at], logprobs)
            # A second repeat is worth its time only on an engine that does not repeat itself.
            if self._engine.info.scores_by_decoding or not any(has_moved(r[name]) for r in found):
                break
        return found

    def _score(
        self,
        answers: Sequence[Completion],
        also: Sequence[Completion] = (),
        wanted: Sequence[Wanted] = (),
    ) -> list[Logprobs]:
        """Score `answers`. Those in `also` are scored with them, and kept for a later call."""
        if self._engine.info.logprobs == "none":
            return [_NO_LOGPROBS] * len(answers)
        pairs = [(p, a.tokens) for p, a in zip(self._encoded * 2, [*answers, *also], strict=False)]
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self._scored]
        asked = dict(zip(pairs, wanted if self._is_whole else (), strict=False))
        if new:
            prompts, tokens = zip(*new, strict=True)
            more = [asked.get(pair, ()) for pair in new] if asked else []
            scored = self._engine.score_tokens(prompts, tokens, more)
            self._scored.update(zip(new, map(as_stored, scored), strict=True))
        return [self._scored[pair] for pair in pairs[: len(answers)]]
