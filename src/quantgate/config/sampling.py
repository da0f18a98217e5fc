"""How tokens are chosen."""

import math
from dataclasses import dataclass

from quantgate.errors import InputError

MAX_LOGPROBS = 20
# For KL over the whole vocabulary: the tokens that are drawn from the rest at each position, and
# how many top tokens an engine is asked for if it cannot look up chosen ones.
TAIL_TOKENS, WIDE_LOGPROBS = 4, 256
# A `seed` for which vLLM is sent none. With one, it would not use the sampler that it serves with.
UNSEEDED = -(2**31)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling parameters. All are sent to the engine, so a model's own defaults never apply."""

    #: The longest answer. The [sampling keys](matrix.md#sampling-keys) are fields too.
    max_tokens: int = 64
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    #: Ends an answer before any of these texts.
    stop: tuple[str, ...] = ()
    #: Goes on past the end token.
    ignore_eos: bool = False
    #: How many top logprobs to return for each token, up to 20.
    logprobs: int = 0

    def __post_init__(self) -> None:
        stop: str | tuple[str, ...] = self.stop
        object.__setattr__(self, "stop", (stop,) if isinstance(stop, str) else tuple(stop))
        rules = {
            "max_tokens": (self.max_tokens >= 1, "at least 1"),
            "temperature": (0 <= self.temperature < math.inf, "0 (greedy) or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "top_k": (self.top_k >= 0, "0 (off) or more"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "frequency_penalty": (abs(self.frequency_penalty) <= 2, "from -2 to 2"),
            "presence_penalty": (abs(self.presence_penalty) <= 2, "from -2 to 2"),
            "stop": (all(self.stop), "free of empty strings"),
            "logprobs": (0 <= self.logprobs <= MAX_LOGPROBS, f"from 0 to {MAX_LOGPROBS}"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)!r}")
