"""A build's drift snapshot: its drift from the reference when it was last accepted."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct, structs

from quantgate.checkpoints.fingerprints import Fingerprints
from quantgate.config.variant import Variant, portable_name
from quantgate.data.stored import compact, damaged
from quantgate.drift.metrics import PromptDrift, is_whole, token_mean
from quantgate.drift.noise import Noise, noise_by_group
from quantgate.drift.reference import REFERENCE_FORMAT, Coverage, Reference
from quantgate.drift.trace import Trace
from quantgate.drift.workload import Group
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.store.migrations import FormatName, read_migrated
from quantgate.store.snapshots import (
    Setup,
    Store,
    Summary,
    document,
    summary_of,
)

ACCEPTED_FORMAT: FormatName = "quantgate-accepted"


class AcceptedPrompt(Struct, frozen=True, omit_defaults=True):
    id: str
    kl: Annotated[float, Meta(ge=0)]
    top1_agreement: float
    first_divergence: int | None
    # A hash of the variant's own answer.
    answer: str
    # The variant's teacher-forced logprob of each of the reference's tokens.
    logprobs: list[float]
    # The mean number of top logprobs at a position.
    top_logprobs: Annotated[float, Meta(ge=0)]
    # The KL in each group that is a band of positions.
    bands: dict[str, Annotated[float, Meta(ge=0)]] = {}

    @classmethod
    def of(cls, prompt: PromptDrift, groups: Sequence[Group]) -> Self:
        return cls(
            id=prompt.id,
            kl=round(prompt.kl, 6),
            top1_agreement=round(token_mean([prompt.forced.same_top]) or 0.0, 4),
            first_divergence=prompt.first_divergence,
            answer=digest(prompt.answer.text),
            logprobs=[round(value, 3) + 0.0 for value in prompt.own_logprobs.tolist()],
            top_logprobs=round(prompt.top_logprobs, 2),
            bands={g.name: round(prompt.between(g.start, g.stop).kl, 6) for g in groups if g.stop},
        )


class Accepted(Struct, frozen=True, omit_defaults=True):
    """A variant's drift when it was last accepted: the baseline for later runs."""

    # The hash of the reference that this was measured against.
    reference: str
    provenance: dict[str, str]
    # None without logprobs.
    decode_gap: Annotated[float, Meta(ge=0)] | None
    prompts: list[AcceptedPrompt]
    # Whether its KL is over the whole vocabulary. If not, it is the top tokens' lower bound.
    is_whole: bool = False
    # The KL of its plain peer, which sets its default budget. None if it had no peer.
    plain_kl: Annotated[float, Meta(ge=0)] | None = None
    # By group.
    noise: dict[str, Noise] = {}
    # The keys of the differences in the checkpoint's own files that were accepted.
    files: list[str] = []
    # On a server, the names of those that passed.
    behaviours: list[str] = []
    trace: Trace | None = None
    tensors: Fingerprints = {}

    @classmethod
    def of(
        cls,
        reference: str,
        provenance: dict[str, str],
        prompts: Sequence[PromptDrift],
        groups: Sequence[Group] = (Group(),),
        files: Iterable[str] = (),
    ) -> Self:
        gap = token_mean(prompt.decode_gaps for prompt in prompts)
        return cls(
            reference,
            provenance,
            decode_gap=None if gap is None else round(gap, 6),
            prompts=[AcceptedPrompt.of(prompt, groups) for prompt in prompts],
            is_whole=is_whole(prompts),
            noise=noise_by_group(prompts, groups),
            files=sorted(files),
        )

    @classmethod
    def read(cls, path: Path, against: Reference | None = None) -> Self:
        """Read the file. It is damaged if it names the reference `against`, and does not fit it."""
        accepted = read_migrated(path, cls, ACCEPTED_FORMAT)
        if against and accepted.reference == against.hash:
            is_scored = accepted.kl is not None
            lengths = [len(one.logprobs) if is_scored else 0 for one in against.answers.values()]
            found = [(prompt.id, len(prompt.logprobs)) for prompt in accepted.prompts]
            if found != [*zip(against.answers, lengths, strict=True)]:
                raise damaged(path, "it does not cover the reference's tokens")
        return accepted

    def select(self, group: Group) -> Self:
        """With the prompts and the positions of this group alone."""
        part = slice(group.start, group.stop)
        rows = [
            structs.replace(row, kl=row.bands.get(group.name, row.kl), logprobs=row.logprobs[part])
            for row in self.prompts
            if group.includes(row.id)
        ]
        return structs.replace(self, prompts=rows)

    @property
    def coverage(self) -> Coverage:
        counts = {row.id: row.top_logprobs for row in self.prompts}
        return Coverage(counts, self.decode_gap is not None, self.is_whole)

    @property
    def decode_gaps(self) -> dict[str, float | None]:
        """The accepted decode gap of each group. Empty without logprobs."""
        if self.kl is None:
            return {}
        return {name: one.decode_gap for name, one in self.noise.items()} or {"": self.decode_gap}

    @property
    def kl(self) -> float | None:
        """The mean KL over all positions. None if the engine gave no logprobs."""
        return self._mean([prompt.kl for prompt in self.prompts])

    def _mean(self, by_prompt: Sequence[float]) -> float | None:
        positions = [len(prompt.logprobs) for prompt in self.prompts]
        return fmean(by_prompt, positions) if any(positions) else None

    @property
    def summary(self) -> Summary:
        figures = {
            "kl": self.kl,
            "top1_agreement": self._mean([prompt.top1_agreement for prompt in self.prompts]),
            "decode_gap": self.decode_gap,
            "prompts": len(self.prompts),
            "kl_over": "the whole vocabulary" if self.is_whole else "the top tokens",
        }
        return summary_of(figures, self.provenance)

    def text(self) -> Iterator[str]:
        head = {"summary": self.summary, **msgspec.to_builtins(structs.replace(self, prompts=[]))}
        del head["prompts"]
        return document(ACCEPTED_FORMAT, head, "prompts", map(compact, self.prompts))


def read_setup(path: Path, is_reference: bool) -> Setup:
    """What a snapshot was recorded on."""
    return read_migrated(path, Setup, REFERENCE_FORMAT if is_reference else ACCEPTED_FORMAT)


def under_another_label(store: Store, variant: Variant, workload: str) -> Path | None:
    """A snapshot of the variant's checkpoint from when another format was detected in it."""
    folder = store.snapshot(variant, workload).own.parent
    for path in sorted(folder.glob(f"*+{variant.name}.json")) if variant.checkpoint else ():
        with suppress(InputError):
            recorded = read_setup(path, is_reference=False).provenance.get("checkpoint")
            if recorded == portable_name(variant.checkpoint or ""):
                return path
    return None
