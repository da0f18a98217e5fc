"""Running a drift workload on an engine."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.data.prompts import Prompt
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.snapshot import Reference, as_stored
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Completion, Position, Tokens
from quantgate.errors import EngineError
from quantgate.files import digest
from quantgate.store.results import WorstPrompt
from quantgate.store.snapshots import Fingerprint

# Raise this when a change makes new figures incomparable with stored ones.
SCORER_VERSION = 1
_GIST_CHARACTERS = 300


class DriftProbe:
    """One engine and one set of prompts. Each pass over them is made once."""

    def __init__(self, engine: Engine, prompts: Sequence[Prompt], max_tokens: int) -> None:
        self.engine = engine
        self._prompts = {prompt.id: prompt for prompt in prompts}
        self._sampling = Sampling(max_tokens=max_tokens, logprobs=MAX_LOGPROBS)
        self._encoded = [engine.tokenizer.encode(prompt) for prompt in prompts]
        self._scored: dict[tuple[Tokens, Tokens], tuple[Position, ...]] = {}

    @cached_property
    def fingerprint(self) -> Fingerprint:
        hashes = dict(zip(self._prompts, map(digest, self._encoded), strict=True))
        tokenizer = self.engine.tokenizer.fingerprint
        return Fingerprint.of(SCORER_VERSION, tokenizer, self._sampling, hashes)

    def record(self) -> Reference:
        """This engine's answers, as a reference.

        The logprobs come from forced scoring and not from decoding, so that a variant is later
        compared like with like.
        """
        if not any(answer.text.strip() for answer in self._free):
            raise EngineError("every answer of the reference is empty, so it cannot show drift")
        tokens = [answer.tokens for answer in self._free]
        scored = self._score(tokens) or [tuple(Position(t, None, ()) for t in ts) for ts in tokens]
        answers = [replace(a, logprobs=rows) for a, rows in zip(self._free, scored, strict=True)]
        named = dict(zip(self._prompts, answers, strict=True))
        return Reference.of(self.fingerprint, self.engine.provenance, named, self._piece)

    def measure(self, reference: Reference) -> list[PromptDrift]:
        """Drift from a reference with this fingerprint, in the reference's order."""
        expected = {answer.id: answer.completion() for answer in reference.prompts}
        tokens = [expected[id_].tokens for id_ in self._prompts]
        scored = (reference.has_logprobs and self._score(tokens)) or [()] * len(tokens)
        found = {
            id_: PromptDrift(id_, prompt.tags, expected[id_], free, forced, rescored)
            for (id_, prompt), free, forced, rescored in zip(
                self._prompts.items(), self._free, scored, self._rescored(), strict=True
            )
        }
        return [found[id_] for id_ in expected]

    def exhibit(self, drift: PromptDrift, accepted_kl: float | None) -> WorstPrompt:
        """One prompt's drift, as text that a person can look at."""
        at = drift.first_divergence
        tokens = drift.reference.tokens
        parting = [
            self._piece(answer[at]) if at is not None and at < len(answer) else None
            for answer in (tokens, drift.free.tokens)
        ]
        pieces = self.engine.tokenizer.pieces(tokens)
        gist = self._prompts[drift.id].gist
        return WorstPrompt(
            id=drift.id,
            tags=list(drift.tags),
            prompt=gist if len(gist) <= _GIST_CHARACTERS else f"...{gist[-_GIST_CHARACTERS:]}",
            kl=drift.kl if drift.divergences else None,
            accepted_kl=accepted_kl,
            reference_text=drift.reference.text,
            text=drift.free.text,
            first_divergence=at,
            reference_token=parting[0],
            token=parting[1],
            positions=[
                (p, round(d.kl, 4)) for p, d in zip(pieces, drift.divergences, strict=False)
            ],
        )

    @cached_property
    def _free(self) -> list[Completion]:
        answers = self.engine.generate(self._encoded, self._sampling)
        return [replace(a, logprobs=tuple(map(as_stored, a.logprobs))) for a in answers]

    def _score(self, answers: list[Tokens]) -> list[tuple[Position, ...]]:
        if self.engine.info.logprobs == "none":
            return []
        pairs = list(zip(self._encoded, answers, strict=True))
        if new := [pair for pair in dict.fromkeys(pairs) if pair not in self._scored]:
            scored = self.engine.score(*zip(*new, strict=True))
            for pair, rows in zip(new, scored, strict=True):
                self._scored[pair] = tuple(map(as_stored, rows))
        return [self._scored[pair] for pair in pairs]

    def _rescored(self) -> list[tuple[Position, ...]]:
        info = self.engine.info
        if info.logprobs != "full" or info.scores_by_decoding:
            return [answer.logprobs for answer in self._free]
        return self._score([answer.tokens for answer in self._free])

    def _piece(self, token: int) -> str:
        return self.engine.tokenizer.decode([token], special=True)
