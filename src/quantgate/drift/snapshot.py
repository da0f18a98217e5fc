"""The two drift snapshots: the reference's answers, and a variant's accepted drift from them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

from quantgate.checkpoints.fingerprints import Fingerprints
from quantgate.config.variant import Variant, portable_name
from quantgate.data.stored import compact, damaged
from quantgate.drift.metrics import PromptDrift, is_empty, token_mean
from quantgate.drift.noise import Noise, noise_by_group
from quantgate.drift.trace import Trace
from quantgate.drift.workload import Group
from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs
from quantgate.engines.protocol import Completion
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.store.migrations import FormatName, read_migrated
from quantgate.store.snapshots import (
    Setup,
    Store,
    Summary,
    WorkloadFingerprint,
    document,
    summary_of,
)

REFERENCE_FORMAT: FormatName = "quantgate-reference"
ACCEPTED_FORMAT: FormatName = "quantgate-accepted"
_PIECE_CHARACTERS = 16
_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]


@dataclass(frozen=True)
class Coverage:
    """How much the run that recorded a snapshot could see."""

    # By prompt id, the mean number of top logprobs at a position.
    top_logprobs: Mapping[str, float]
    has_decode_gap: bool


def as_stored(logprobs: Logprobs) -> Logprobs:
    """Round logprobs as the reference file does, so that equal distributions have a KL of 0."""
    best, falls = _best_and_falls(logprobs)
    top = np.where(logprobs.top_ids == NO_TOKEN, -np.inf, best.round(6)[:, None] - falls / 1000)
    listed = _from_top(logprobs.tokens, logprobs.top_ids, top)
    return replace(listed, chosen=np.where(listed.chosen > -np.inf, listed.chosen, logprobs.chosen))


def _best_and_falls(logprobs: Logprobs) -> tuple[Floats, Floats]:
    """The top logprob, and how far each listed token is below it, in whole thousandths."""
    top = np.where(logprobs.top_ids == NO_TOKEN, 0, logprobs.top)
    return top[:, 0], ((top[:, :1] - top) * 1000).round()


def _from_top(tokens: NDArray[np.int32], top_ids: NDArray[np.int32], top: Floats) -> Logprobs:
    """Logprobs in which a token's own is known only if it is among the top."""
    return Logprobs(tokens, np.where(tokens[:, None] == top_ids, top, -np.inf).max(1), top_ids, top)


class _TokenRow(Struct, array_like=True, frozen=True):
    """One line of the reference file."""

    token: _TokenId
    # The token's text, for the reader of a diff.
    piece: str
    # The logprob of the likeliest token.
    best: float
    top_ids: list[_TokenId]
    # The fall in logprob from each top token to the next, in thousandths. Absolute logprobs
    # would not fit in 260 bytes a token beside the ids of a large vocabulary.
    steps: list[int]


class _StoredAnswer(Struct, frozen=True):
    id: str
    finish_reason: Literal["stop", "length"]
    text: str
    tokens: list[_TokenRow]


class _ReferenceHead(Struct):
    hash: str
    fingerprint: WorkloadFingerprint
    provenance: dict[str, str]

    @property
    def summary(self) -> Summary:
        prompts = len(self.fingerprint.prompts)
        return summary_of({"prompts": prompts, "answers": self.hash}, self.provenance)


class _ReferenceFile(_ReferenceHead):
    # Decoded one at a time: as Python lists, each token takes over 1 kB.
    prompts: list[msgspec.Raw]
    noise: dict[str, Noise] = {}
    trace: Trace | None = None
    tensors: Fingerprints = {}


def read_reference_summary(path: Path) -> Summary:
    return read_migrated(path, _ReferenceHead, REFERENCE_FORMAT).summary


def read_setup(path: Path, is_reference: bool) -> Setup:
    """What a snapshot was recorded on."""
    return read_migrated(path, Setup, REFERENCE_FORMAT if is_reference else ACCEPTED_FORMAT)


def under_another_label(store: Store, variant: Variant, workload: str) -> Path | None:
    """A snapshot of the variant's checkpoint from when another format was detected in it."""
    folder = store.snapshot(variant, workload, variant.build).own.parent
    for path in sorted(folder.glob(f"*+{variant.name}.json")) if variant.checkpoint else ():
        with suppress(InputError):
            recorded = read_setup(path, is_reference=False).provenance.get("checkpoint")
            if recorded == portable_name(variant.checkpoint or ""):
                return path
    return None


@dataclass(frozen=True, eq=False)
class ReferenceAnswer:
    completion: Completion
    logprobs: Logprobs

    @classmethod
    def of(cls, completion: Completion, logprobs: Logprobs) -> Self:
        """An answer as the file holds it, which leaves out the logprob of an unlisted token."""
        stored = as_stored(logprobs)
        return cls(completion, _from_top(stored.tokens, stored.top_ids, stored.top))

    @classmethod
    def decode(cls, stored: _StoredAnswer) -> Self:
        rows = stored.tokens
        width = max([1, *(len(row.top_ids) for row in rows)])
        ids, falls = np.full((len(rows), width), NO_TOKEN, np.int32), np.zeros((len(rows), width))
        for at, row in enumerate(rows):
            ids[at, : len(row.top_ids)] = row.top_ids
            falls[at, 1 : len(row.top_ids)] = row.steps
        best = np.array([row.best for row in rows])
        top = np.where(ids == NO_TOKEN, -np.inf, best[:, None] - falls.cumsum(1) / 1000)
        tokens = np.array([row.token for row in rows], np.int32)
        completion = Completion(
            tokens=tuple(tokens.tolist()), finish_reason=stored.finish_reason, text=stored.text
        )
        return cls(completion, _from_top(tokens, ids, top))

    def encode(self, id_: str, pieces: Mapping[int, str]) -> _StoredAnswer:
        logprobs = self.logprobs
        best, falls = _best_and_falls(logprobs)
        steps = np.diff(falls).astype(int)
        columns = (logprobs.tokens, best.round(6) + 0.0, logprobs.top_ids, steps, logprobs.counts)
        rows = [
            _TokenRow(token, pieces[token][:_PIECE_CHARACTERS], top, ids[:n], step[: max(n - 1, 0)])
            for token, top, ids, step, n in zip(*(array.tolist() for array in columns), strict=True)
        ]
        return _StoredAnswer(id_, self.completion.finish_reason, self.completion.text, rows)


@dataclass(frozen=True, eq=False)
class Reference:
    """The reference variant's greedy answers, with the top logprobs at each token."""

    # Of the fingerprint and the answers. An accepted snapshot names its reference by it.
    hash: str
    fingerprint: WorkloadFingerprint
    provenance: dict[str, str]
    answers: dict[str, ReferenceAnswer]
    # The text of each token that the answers use.
    pieces: dict[int, str]
    # These three are outside the hash, so that adding them voids no accepted snapshot. The noise
    # is by group.
    noise: dict[str, Noise] = field(default_factory=dict)
    trace: Trace | None = None
    tensors: Fingerprints = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        fingerprint: WorkloadFingerprint,
        provenance: dict[str, str],
        answers: dict[str, ReferenceAnswer],
        pieces: dict[int, str],
    ) -> Self:
        encoded = (answer.encode(id_, pieces) for id_, answer in answers.items())
        return cls(_content_hash(fingerprint, encoded), fingerprint, provenance, answers, pieces)

    @classmethod
    def read(cls, path: Path) -> Self:
        file = read_migrated(path, _ReferenceFile, REFERENCE_FORMAT)
        answers: dict[str, ReferenceAnswer] = {}
        pieces: dict[int, str] = {}

        def decoded() -> Iterator[_StoredAnswer]:
            for raw in file.prompts:
                stored = msgspec.json.decode(raw, type=_StoredAnswer)
                answers[stored.id] = ReferenceAnswer.decode(stored)
                pieces.update((row.token, row.piece) for row in stored.tokens)
                yield stored

        try:
            is_intact = file.hash == _content_hash(file.fingerprint, decoded())
        except (msgspec.DecodeError, ValueError, OverflowError) as error:
            raise damaged(path, str(error)) from None
        if not is_intact:
            raise damaged(path, "its content does not match its hash")
        added = file.noise, file.trace, file.tensors
        return cls(file.hash, file.fingerprint, file.provenance, answers, pieces, *added)

    @property
    def has_logprobs(self) -> bool:
        return any(answer.logprobs.counts.any() for answer in self.answers.values())

    @property
    def empty_answers(self) -> int:
        return sum(is_empty(answer.completion) for answer in self.answers.values())

    @property
    def coverage(self) -> Coverage:
        counts = {id_: float(one.logprobs.counts.mean()) for id_, one in self.answers.items()}
        return Coverage(counts, any(n.decode_gap is not None for n in self.noise.values()))

    def text(self) -> Iterator[str]:
        known = _ReferenceHead(self.hash, self.fingerprint, self.provenance)
        head = {"summary": known.summary, **structs.asdict(known)}
        added = {"noise": self.noise, "trace": self.trace, "tensors": self.tensors}
        head |= {key: value for key, value in added.items() if value}
        rows = (_lines(answer.encode(id_, self.pieces)) for id_, answer in self.answers.items())
        return document(REFERENCE_FORMAT, head, "prompts", rows)


def _lines(answer: _StoredAnswer) -> str:
    """One line for each token, so that a diff shows which ones changed."""
    opening = compact(structs.replace(answer, tokens=[])).removesuffix("]}")
    return f"{opening}\n" + ",\n".join(map(compact, answer.tokens)) + "\n]}"


def _content_hash(fingerprint: WorkloadFingerprint, answers: Iterable[_StoredAnswer]) -> str:
    """Equal to `digest([fingerprint, answers])`, computed one answer at a time."""

    def encoded(value: object) -> bytes:
        return json.dumps(msgspec.to_builtins(value), sort_keys=True).encode()

    running = hashlib.sha256(b"[" + encoded(fingerprint) + b", [")
    for number, answer in enumerate(answers):
        running.update((b", " if number else b"") + encoded(answer))
    running.update(b"]]")
    return running.hexdigest()[:16]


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
    # By group.
    noise: dict[str, Noise] = {}
    # The keys of the differences in the checkpoint's own files that were accepted.
    files: list[str] = []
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
        return Coverage(counts, has_decode_gap=self.decode_gap is not None)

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
        }
        return summary_of(figures, self.provenance)

    def text(self) -> Iterator[str]:
        head = {"summary": self.summary, **msgspec.to_builtins(structs.replace(self, prompts=[]))}
        del head["prompts"]
        return document(ACCEPTED_FORMAT, head, "prompts", map(compact, self.prompts))
