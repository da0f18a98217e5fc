"""The reference's drift snapshot: its answers, with the logprobs that builds are compared with.

# Snapshots

They are in `snapshots/ENGINE/OWNER--MODEL/WORKLOAD/BUILD.json`. Where a project has none of its
own, the shipped one is read. `snapshots/recorded.txt` lists them, one path a line, so that a lost
one is noticed. In a merge conflict, keep the lines of both sides.

Each begins with a `summary` for people, which quantgate never reads. Each has the `provenance` of
its run: hashes of the weights and of the tokenizer's files, the model's config, versions, device,
arguments and variables.

- `quantgate-reference`: the workload's `fingerprint`, a `hash` of the answers, the `ladder`, the
  `noise`, the `tails`, and for each prompt the answer's text and one line a token.
- `quantgate-accepted`: the hash of its `reference`, whether its KL `is_whole`, its `plain_kl`,
  `decode_gap`, `noise` and accepted `files`. For each prompt: its KL, its number of `top_logprobs`,
  a hash of its answer, and its logprob of each scored token.
- `quantgate-chat-accepted`: the `fingerprint`, and for each prompt its answer's `text` and the
  `totals` of its logit gap and KL, each as nats and tokens.
- `quantgate-production-accepted`: the `size` of the run, its `unlikely_rate`, any `acceptance` rate
  with its standard error, and the `gaps` of its groups.
- `quantgate-task-reference` and `quantgate-task-accepted`: each item's id, hash, outcomes and
  `tokens`, its `scores` or else named `metrics` with their `weights`, any `labels`, and its `part`
  of a group. They never hold the questions. With no gold answers they hold bf16's answer.

A server's drift snapshot lists the `behaviours` that passed. `noise` has an entry for each group of
the workload, with the harmless changes behind it as `sources`. Reference and accepted drift
snapshots hold the layer `trace` and a fingerprint of each of their `tensors`, in base64. A bank of
experts has one fingerprint for each kind of tensor, under a name with `*`, and two bytes of
checksum for each expert.

A token's line is `[token, text, best, ids, steps]`. `best` is the top logprob, `ids` are the top 20
tokens, and `steps` are the falls in logprob from each to the next, in thousandths. `tails` has four
more tokens for each position, in base64: a 32-bit id and a 16-bit fall from the top. Each of the
ladder's `rungs` has its KL and then its lower bound.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import NDArray

from quantgate.checkpoints.fingerprints import Fingerprints
from quantgate.config.sampling import TAIL_TOKENS
from quantgate.data.stored import compact, damaged
from quantgate.drift.ladder import Ladder
from quantgate.drift.metrics import is_empty
from quantgate.drift.noise import Noise
from quantgate.drift.trace import Trace
from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs, Others
from quantgate.engines.protocol import Completion
from quantgate.store.migrations import FormatName, read_migrated
from quantgate.store.snapshots import (
    Summary,
    WorkloadFingerprint,
    document,
    summary_of,
)

REFERENCE_FORMAT: FormatName = "quantgate-reference"
_PIECE_CHARACTERS = 16
# A sampled token of a tail, as the file holds it in base64.
_TAIL_ENTRY = np.dtype([("id", "<i4"), ("fall", "<u2")])
_TokenId = Annotated[int, Meta(ge=0, lt=2**31)]


@dataclass(frozen=True)
class Coverage:
    """How much the run that recorded a snapshot could see."""

    # By prompt id, the mean number of top logprobs at a position.
    top_logprobs: Mapping[str, float]
    has_decode_gap: bool
    # Whether its KL is over the whole vocabulary.
    is_whole: bool = False


def as_stored(logprobs: Logprobs) -> Logprobs:
    """Round logprobs as the reference file does, so that equal distributions have a KL of 0."""
    best, falls = _best_and_falls(logprobs)
    top = np.where(logprobs.top_ids == NO_TOKEN, -np.inf, best.round(6)[:, None] - falls / 1000)
    listed = _from_top(logprobs.tokens, logprobs.top_ids, top)
    chosen = np.where(listed.chosen > -np.inf, listed.chosen, logprobs.chosen)
    others = logprobs.others
    if others:
        rounded = best.round(6)[:, None] - _falls_of(others, best) / 1000
        others = others._replace(logprobs=np.where(others.ids == NO_TOKEN, -np.inf, rounded))
    return replace(listed, chosen=chosen, others=others)


def _falls_of(others: Others, best: Floats) -> Floats:
    """How far each of these tokens is below the top one, in thousandths that fit in 16 bits."""
    return np.asarray(((best[:, None] - others.logprobs) * 1000).round().clip(0, 2**16 - 1))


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
    ladder: Ladder | None = None
    behaviours: list[str] = []
    files: list[str] = []
    tails: dict[str, bytes] = {}


def read_reference_summary(path: Path) -> Summary:
    return read_migrated(path, _ReferenceHead, REFERENCE_FORMAT).summary


@dataclass(frozen=True, eq=False)
class ReferenceAnswer:
    completion: Completion
    logprobs: Logprobs

    @classmethod
    def of(cls, completion: Completion, logprobs: Logprobs) -> Self:
        """An answer as the file holds it, which leaves out the logprob of an unlisted token."""
        stored = as_stored(logprobs)
        listed = _from_top(stored.tokens, stored.top_ids, stored.top)
        answer = cls(completion, replace(listed, others=stored.others))
        return answer.with_tail(answer.tail) if stored.others else answer

    @property
    def tail(self) -> bytes:
        """The tokens that were drawn from outside the top ones. Empty if there are none."""
        others = self.logprobs.others
        if others is None:
            return b""
        entries = np.zeros((len(others.ids), TAIL_TOKENS), _TAIL_ENTRY)
        entries["id"], width = NO_TOKEN, others.ids.shape[1]
        entries["id"][:, :width] = others.ids
        entries["fall"][:, :width] = _falls_of(others, _best_and_falls(self.logprobs)[0])
        return entries.tobytes()

    def with_tail(self, tail: bytes) -> Self:
        entries = np.frombuffer(tail, _TAIL_ENTRY).reshape(len(self.logprobs), TAIL_TOKENS)
        ids, best = entries["id"].astype(np.int32), self.logprobs.top[:, :1]
        logprobs = np.where(ids == NO_TOKEN, -np.inf, best - entries["fall"] / 1000)
        others = Others(ids, logprobs, np.full(len(ids), -np.inf))
        return replace(self, logprobs=replace(self.logprobs, others=others))

    @property
    def wanted(self) -> list[list[int]]:
        """At each position, the tokens whose logprobs a build is asked for."""
        logprobs = self.logprobs
        ids = np.hstack([logprobs.top_ids, *([logprobs.others.ids] if logprobs.others else [])])
        return [[id_ for id_ in row if id_ != NO_TOKEN] for row in ids.tolist()]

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
    # These, and the answers' tails, are outside the hash, so that adding them voids no accepted
    # snapshot. The noise is by group.
    noise: dict[str, Noise] = field(default_factory=dict)
    trace: Trace | None = None
    tensors: Fingerprints = field(default_factory=dict)
    ladder: Ladder | None = None
    # On a server, the names of those that passed.
    behaviours: list[str] = field(default_factory=list)
    # The keys of the accepted differences between its checkpoint's files and the model's.
    files: list[str] = field(default_factory=list)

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
            if file.tails:
                answers = {
                    id_: one.with_tail(file.tails.get(id_, b"")) for id_, one in answers.items()
                }
        except (msgspec.DecodeError, ValueError, OverflowError) as error:
            raise damaged(path, str(error)) from None
        if not is_intact:
            raise damaged(path, "its content does not match its hash")
        added = file.noise, file.trace, file.tensors, file.ladder, file.behaviours, file.files
        return cls(file.hash, file.fingerprint, file.provenance, answers, pieces, *added)

    @property
    def has_logprobs(self) -> bool:
        return any(answer.logprobs.counts.any() for answer in self.answers.values())

    @property
    def has_tails(self) -> bool:
        """Whether KL from it can be taken over the whole vocabulary."""
        return all(answer.logprobs.others for answer in self.answers.values())

    @property
    def empty_answers(self) -> int:
        return sum(is_empty(answer.completion) for answer in self.answers.values())

    @property
    def coverage(self) -> Coverage:
        counts = {id_: float(one.logprobs.counts.mean()) for id_, one in self.answers.items()}
        has_decode_gap = any(noise.decode_gap is not None for noise in self.noise.values())
        return Coverage(counts, has_decode_gap, self.has_tails)

    def text(self) -> Iterator[str]:
        known = _ReferenceHead(self.hash, self.fingerprint, self.provenance)
        head = {"summary": known.summary, **structs.asdict(known)}
        tails = {id_: answer.tail for id_, answer in self.answers.items() if self.has_tails}
        added = {
            "ladder": self.ladder,
            "behaviours": self.behaviours,
            "files": self.files,
            "noise": self.noise,
            "trace": self.trace,
            "tensors": self.tensors,
            "tails": tails,
        }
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
