"""The reference snapshot: greedy tokens and their top logprobs, one line a token."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Literal, Self

import msgspec
from msgspec import Struct

from quantgate.data.stored import compact, damaged, document, read_stored
from quantgate.engines.protocol import Completion, Position
from quantgate.files import digest
from quantgate.store.snapshots import Fingerprint

FORMAT, VERSION = "quantgate-reference", 1
_PIECE_CHARACTERS = 16


class TokenRow(Struct, array_like=True, frozen=True):
    token: int
    # The token's text, for the reader of a diff.
    piece: str
    # The logprob of the likeliest token.
    best: float
    top_ids: list[int]
    # The fall in logprob from each top token to the next, in thousandths. Absolute logprobs
    # would not fit in 260 bytes a token beside the ids of a large vocabulary.
    steps: list[int]

    @classmethod
    def of(cls, position: Position, piece: str = "") -> Self:
        best = position.top[0][1] if position.top else 0.0
        falls = [round((best - value) * 1000) for _, value in position.top]
        return cls(
            token=position.token,
            piece=piece[:_PIECE_CHARACTERS],
            best=round(best, 6) + 0.0,
            top_ids=[token for token, _ in position.top],
            steps=[after - before for before, after in pairwise(falls)],
        )

    def position(self) -> Position:
        values = (self.best - fall / 1000 for fall in accumulate(self.steps, initial=0))
        top = dict(zip(self.top_ids, values, strict=False))
        return Position(self.token, top.get(self.token), tuple(top.items()))


def as_stored(position: Position) -> Position:
    """`position` rounded like the reference, so that equal distributions have a KL of zero."""
    stored = TokenRow.of(position).position()
    own = position.logprob if stored.logprob is None else stored.logprob
    return Position(position.token, own, stored.top)


class Answer(Struct, frozen=True):
    id: str
    finish_reason: Literal["stop", "length"]
    text: str
    tokens: list[TokenRow]

    def completion(self) -> Completion:
        return Completion(
            tokens=tuple(row.token for row in self.tokens),
            finish_reason=self.finish_reason,
            text=self.text,
            logprobs=tuple(row.position() for row in self.tokens),
        )


class Reference(Struct, frozen=True):
    # Of the fingerprint and the answers. Accepted snapshots name their reference by it.
    hash: str
    fingerprint: Fingerprint
    provenance: dict[str, str]
    prompts: list[Answer]

    @classmethod
    def of(
        cls,
        fingerprint: Fingerprint,
        provenance: dict[str, str],
        completions: Mapping[str, Completion],
        piece: Callable[[int], str],
    ) -> Self:
        answers = [
            Answer(
                id_, c.finish_reason, c.text, [TokenRow.of(p, piece(p.token)) for p in c.logprobs]
            )
            for id_, c in completions.items()
        ]
        return cls(_content_hash(fingerprint, answers), fingerprint, provenance, answers)

    @classmethod
    def read(cls, path: Path) -> Self:
        reference = read_stored(path, cls, FORMAT, VERSION)
        if reference.hash != _content_hash(reference.fingerprint, reference.prompts):
            raise damaged(path, "its content does not match its hash")
        return reference

    @property
    def has_logprobs(self) -> bool:
        return any(row.top_ids for answer in self.prompts for row in answer.tokens)

    def text(self) -> str:
        head = {"hash": self.hash, "fingerprint": self.fingerprint, "provenance": self.provenance}
        return document(FORMAT, VERSION, head, "prompts", [*map(_lines, self.prompts)])


def _lines(answer: Answer) -> str:
    opening = compact(msgspec.structs.replace(answer, tokens=[])).removesuffix("]}")
    return f"{opening}\n" + ",\n".join(map(compact, answer.tokens)) + "\n]}"


def _content_hash(fingerprint: Fingerprint, answers: list[Answer]) -> str:
    return digest(msgspec.to_builtins([fingerprint, answers]))
