"""Top logprobs as arrays: the form in which quantgate measures and stores them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from quantgate.engines.protocol import PackedLists, PackedPositions, Position, Tokens
from quantgate.errors import EngineError

Floats = NDArray[np.float64]
NO_TOKEN = -1


class Others(NamedTuple):
    """Tokens outside the top ones, by position. A short row is padded with NO_TOKEN and -inf.

    For a reference they are a sample of its tail. For a build they are the reference's tokens.
    """

    ids: NDArray[np.int32]
    logprobs: Floats
    # No token that was asked for, and is missing, has a higher logprob than this.
    floor: Floats


def _padded(packed: PackedLists) -> tuple[NDArray[np.int32], Floats]:
    counts = np.asarray(packed.counts)
    listed = np.arange(max(counts.max(initial=0), 1)) < counts[:, None]
    ids, logprobs = np.full(listed.shape, NO_TOKEN, np.int32), np.full(listed.shape, -np.inf)
    ids[listed], logprobs[listed] = packed.ids, packed.logprobs
    # An engine may list a token that it has masked, with a logprob of -inf.
    ids[logprobs == -np.inf] = NO_TOKEN
    return ids, logprobs


@dataclass(frozen=True, eq=False)
class Logprobs:
    """The model's distribution at each token of one answer. -inf marks an unknown logprob."""

    tokens: NDArray[np.int32]
    # The logprob of each of `tokens`.
    chosen: Floats
    # [position, rank], likeliest first. A short row is padded with NO_TOKEN and -inf.
    top_ids: NDArray[np.int32]
    top: Floats
    # Further tokens, where KL is taken over the whole vocabulary.
    others: Others | None = None

    @classmethod
    def unpack(cls, packed: PackedPositions, has_others: bool = False) -> Self:
        ids, top = _padded(packed.top)
        order = np.argsort(-top, axis=1, kind="stable")
        return cls(
            np.array(packed.tokens, np.int32),
            np.array(packed.chosen),
            np.take_along_axis(ids, order, 1),
            np.take_along_axis(top, order, 1),
            Others(*_padded(packed.others), np.array(packed.floors)) if has_others else None,
        )

    @classmethod
    def unknown(cls, tokens: tuple[int, ...]) -> Self:
        """Tokens without logprobs, for an engine that gives none."""
        return cls.unpack(PackedPositions.of([Position(token, None, ()) for token in tokens]))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, positions: slice) -> Self:
        arrays = (self.tokens, self.chosen, self.top_ids, self.top)
        others = self.others and Others._make(array[positions] for array in self.others)
        return type(self)(*(array[positions] for array in arrays), others)  # type: ignore[arg-type,call-arg]

    @property
    def counts(self) -> NDArray[np.int64]:
        """How many top tokens are listed at each position."""
        return np.asarray((self.top_ids != NO_TOKEN).sum(axis=1))

    def keeping(self, count: int) -> Self:
        return replace(self, top_ids=self.top_ids[:, :count], top=self.top[:, :count])

    def positions(self) -> tuple[Position, ...]:
        """Convert to the `Position` tuples that the public API returns."""
        columns = (self.tokens, self.chosen, self.top_ids, self.top, self.counts)
        return tuple(
            Position(token, None if own == -np.inf else own, tuple(zip(ids[:n], top, strict=False)))
            for token, own, ids, top, n in zip(*(array.tolist() for array in columns), strict=True)
        )


def checked_logprobs(
    packed: PackedPositions, tokens: Tokens, number: int, full: bool, has_others: bool = False
) -> Logprobs:
    """Unpack an engine's logprobs for prompt `number`. Malformed ones are an error, not a figure.

    `full`: whether the engine must give some at every position.
    """
    if tuple(packed.tokens) != tokens:
        raise EngineError(
            f"the engine's logprobs for prompt {number} do not line up with its tokens "
            f"({len(packed.tokens)} positions for {len(tokens)} tokens)"
        )
    logprobs = Logprobs.unpack(packed, has_others)
    # These comparisons are false for NaN.
    is_number = (logprobs.top < np.inf).all(axis=1) & (logprobs.chosen < np.inf)
    mass = np.exp(logprobs.top.clip(max=1)).sum(axis=1)
    problems = {
        "are NaN or missing": ~is_number | ((logprobs.counts == 0) & full),
        "are not those of a distribution": (logprobs.top[:, 0] > 0.01) | (mass > 1.02),
    }
    for problem, positions in problems.items():
        if positions.any():
            where = f"at token {positions.argmax()} of prompt {number}"
            raise EngineError(f"the engine's logprobs {problem} {where}")
    return logprobs
