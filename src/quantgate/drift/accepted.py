"""The accepted snapshot: how far a variant drifted when someone last agreed to it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

from msgspec import Meta, Struct

from quantgate.data.stored import compact, document, read_stored
from quantgate.drift.metrics import PromptDrift, drift_metrics
from quantgate.drift.snapshot import Reference
from quantgate.files import digest

FORMAT, VERSION = "quantgate-accepted", 1


class AcceptedPrompt(Struct, frozen=True):
    id: str
    kl: Annotated[float, Meta(ge=0)]
    top1_agreement: float
    first_divergence: int | None
    # A hash of the variant's own answer.
    answer: str
    # The variant's own logprob of each of the reference's tokens.
    logprobs: list[float]


class Accepted(Struct, frozen=True):
    # The hash of the reference that this was measured against.
    reference: str
    provenance: dict[str, str]
    # How far its decoding strayed from its own forced scoring. None without logprobs.
    decode_gap: Annotated[float, Meta(ge=0)] | None
    prompts: list[AcceptedPrompt]

    @classmethod
    def of(
        cls, reference: Reference, provenance: dict[str, str], prompts: Sequence[PromptDrift]
    ) -> Self:
        rows = [
            AcceptedPrompt(
                id=prompt.id,
                kl=round(prompt.kl, 6),
                top1_agreement=round(
                    sum(d.same_top for d in prompt.divergences) / max(len(prompt.forced), 1), 4
                ),
                first_divergence=prompt.first_divergence,
                answer=digest(prompt.free.text),
                logprobs=[round(value, 3) + 0.0 for value in prompt.own_logprobs],
            )
            for prompt in prompts
        ]
        gap = drift_metrics(prompts)["decode_gap"]
        return cls(reference.hash, provenance, None if gap is None else round(gap, 6), rows)

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_stored(path, cls, FORMAT, VERSION)

    def covers(self, reference: Reference) -> bool:
        ours = [(prompt.id, len(prompt.logprobs)) for prompt in self.prompts]
        scored = self.kl is not None
        return ours == [(answer.id, len(answer.tokens) * scored) for answer in reference.prompts]

    @property
    def kl(self) -> float | None:
        """None if the engine gave no logprobs."""
        positions = sum(len(prompt.logprobs) for prompt in self.prompts)
        return sum(p.kl * len(p.logprobs) for p in self.prompts) / positions if positions else None

    def text(self) -> str:
        head = {
            "reference": self.reference,
            "provenance": self.provenance,
            "decode_gap": self.decode_gap,
        }
        return document(FORMAT, VERSION, head, "prompts", [*map(compact, self.prompts)])
