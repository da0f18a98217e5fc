"""Finds out whether an engine really applies a LoRA adapter. It runs in the engine's process.

# LoRA adapters

`adapter` applies a LoRA adapter in PEFT's format, from a folder or a Hub id, to a build and its
reference. If the adapter is later dropped, replaced or scaled differently, the drift check fails
and names it.

- **transformers** applies it through PEFT. It is `invalid` if it is untrained, or if one of its
  weights is missing or has no place in the model.
- **vllm** applies it natively, with `enable_lora` and `max_lora_rank` set for it. It is `invalid`
  if the logprobs are the same without it. One that is applied in part fails `trusted_reference`.
- **openai** and **chat** expect the server to hold it, under `served_model` or else the last part
  of `adapter`. It is `invalid` if its logprobs are those of its `parent` model. For `openai`,
  `adapter` may be just the server's name for it, and the budgets are then the fixed ones.
- **llamacpp** takes none. Merge it into the checkpoint, and set `adapter` on the reference alone.

To gate a model both with and without an adapter, give the entry that has it a `name`. If a build
has an adapter and its listed reference has none, a copy of the reference with that adapter joins
the matrix. `tune` takes no adapter, and `explain` then gives no shares by module.
"""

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
