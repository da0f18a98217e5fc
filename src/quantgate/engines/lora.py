"""Finds out whether an engine really applies a LoRA adapter. It runs in the engine's process."""

from collections.abc import Callable, Iterable

from quantgate.errors import EngineError

# An adapter has to move the logprobs this many times as far as asking again does.
_BEYOND_NOISE = 3


def require_effect(name: str, top_logprobs: Callable[[bool], Iterable[float]]) -> None:
    """`top_logprobs` gives those of the next token of a fixed text, with or without the adapter."""

    def distance(one: list[float], other: list[float]) -> float:
        return sum(abs(a - b) for a, b in zip(one, other, strict=False))

    # The first request of each kind fills any prefix cache, which may change the rounding.
    asked = (True, False, True, False, True)
    *_, applied, plain, again = (sorted(top_logprobs(uses), reverse=True) for uses in asked)
    if distance(applied, plain) <= _BEYOND_NOISE * distance(applied, again):
        raise EngineError(
            f"the engine does not apply the adapter {name}: its logprobs are the same without it. "
            "Check that the adapter was trained, and that its modules have this model's names."
        )
