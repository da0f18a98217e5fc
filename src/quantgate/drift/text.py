"""Comparing and describing generated text."""

from collections.abc import Iterable, Sequence

_LOOP_TOKENS = 16
_LOOP_REPEATS = 3


def common_prefix(left: Sequence[object], right: Sequence[object]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(left), len(right)))


def mean_prefix_kept(pairs: Iterable[tuple[str, str]]) -> float:
    """Common-prefix characters over reference characters; a reference counts at least 1."""
    texts = list(pairs)
    kept = sum(common_prefix(reference, new) for reference, new in texts)
    return kept / sum(max(len(reference), 1) for reference, _ in texts)


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether the last 16 or more tokens are one phrase, said three times or more."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        tail = tokens[-max(_LOOP_TOKENS, period * _LOOP_REPEATS) :]
        if len(tail) >= _LOOP_TOKENS and tail[period:] == tail[:-period]:
            return True
    return False
