"""The harmless changes and the faults that the self-test makes. A new one is a new row."""

import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.diagnose.plant import ModelCopy
from quantgate.engines.engine import AnyPrompt, Engine
from quantgate.engines.loading import Loaded
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import Completion, Served, Tokens, Traffic
from quantgate.engines.registry import engine_spec
from quantgate.errors import Unsupported
from quantgate.progress import Progress

_MIDDLE = 0.5
_RUNNING_SECONDS = 0.05
_WINDOW_TOKENS = 1000
_CACHE_BLOCK_TOKENS = 128


class DroppedFirstToken(Engine):
    """Drops the first token, as a server that strips BOS would, unknown to the checks."""

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        return [tokens[1:] or tokens for tokens in super()._encode(prompts, added)]


class CutLongPrompts(Engine):
    """Cuts the longest fifth of the prompts, as too short an attention window would."""

    _longest_whole: int | None = None

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        encoded = super()._encode(prompts, added)
        if self._longest_whole is None and encoded:
            self._longest_whole = sorted(map(len, encoded))[len(encoded) * 4 // 5 - 1]
        limit = self._longest_whole or 0
        return [t if len(t) <= limit else t[-max(len(t) // 4, 1) :] for t in encoded]


class LeakedPenalty(Engine):
    """Adds a repetition penalty, as when a model's own settings override the request's."""

    def generate_with_logprobs(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling
    ) -> tuple[list[Completion], list[Logprobs]]:
        return super().generate_with_logprobs(prompts, replace(sampling, repetition_penalty=1.1))

    def generate_timed(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling, doing: str = "generating"
    ) -> tuple[list[Completion], float]:
        return super().generate_timed(prompts, replace(sampling, repetition_penalty=1.1), doing)


class CoarseKeys(Engine):
    """Runs the engine's faulty adapter, which rounds the keys of decoded tokens to 4 bits."""

    fault = "decode-keys"

    def _adapter(self) -> str:
        adapter = engine_spec(self.variant.engine).faulty_adapters.get(self.fault)
        if adapter is None:
            raise Unsupported(f"this fault cannot be planted in {self.variant.engine}")
        return adapter


class LateCoarseKeys(CoarseKeys):
    """Rounds keys as a quantized KV cache would that keeps an answer's first 128 tokens exact."""

    fault = "late-keys"


class ShortMemory(Engine):
    """Forgets early text, as a wrong sliding window would. A short context is halved."""

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        window = min(_WINDOW_TOKENS, (self.info.max_length or 2 * _WINDOW_TOKENS) // 2)
        return [tokens[-window:] for tokens in super()._encode(prompts, added)]


class MixedUpPrefixes(Engine):
    """Swaps prefixes, as a cache would whose hits return the newest entry in flight."""

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        cached: list[Tokens] = []
        encoded = []
        for tokens in super()._encode(prompts, added):
            block, rest = tokens[:_CACHE_BLOCK_TOKENS], tokens[_CACHE_BLOCK_TOKENS:]
            if rest and block not in cached:
                cached.append(block)
            encoded.append(cached[-1] + rest if rest else tokens)
        return encoded


class ScaledBlock(Engine):
    """One block's output is scaled inside the engine, as by a bad kernel. No file changes."""

    def __init__(
        self, variant: Variant, logs: Path, progress: Progress, block: str, factor: float
    ) -> None:
        super().__init__(variant, logs, progress)
        self._fault = block, factor

    @property
    def _loaded(self) -> Loaded:
        is_fresh = self._state is None
        loaded = super()._loaded
        if is_fresh:
            self._call("planting a fault", "scale_block", *self._fault)
        return loaded


class Slowed(Engine):
    """Its processes are stopped for moments during each round, which then takes a fifth longer."""

    slowdown = 0.2
    # The seconds of stopping that are owed. A sleep that overshoots is made up for.
    _owed = 0.0

    def run_round(self, traffic: Traffic, doing: str) -> tuple[Served, float]:
        done, paused = threading.Event(), self._loaded.remote.group.pauser()

        def throttle() -> None:
            while not done.is_set():
                began = time.perf_counter()
                done.wait(_RUNNING_SECONDS)
                stopping = time.perf_counter()
                self._owed += self.slowdown * (stopping - began)
                if self._owed > 0 and not done.is_set():
                    with paused():
                        time.sleep(self._owed)
                    self._owed -= time.perf_counter() - stopping

        with ThreadPoolExecutor(1) as thread:
            thread.submit(throttle)
            try:
                return super().run_round(traffic, doing)
            finally:
                done.set()


@dataclass(frozen=True)
class Trial:
    """One harmless change or one fault."""

    name: str
    about: str
    harmless: bool = False
    # Changes to the weights or their config, and to the tokenizer's files.
    edit: Callable[[ModelCopy], None] | None = None
    edit_tokenizer: Callable[[ModelCopy], None] | None = None
    # Whether it changes the engine's arguments: the entry of `harmless_changes` with its name.
    changes_args: bool = False
    engine: type[Engine] = Engine
    # Whether it is for the speed gate, rather than the drift and accuracy gates.
    timed: bool = False
    # The drift preset that is made to catch it.
    preset: str | None = None
    # For a fault in one layer: which, from 0 for the first to under 1 for the last.
    depth: float | None = None
    # For a fault inside the engine: which of the layer's blocks is scaled, and by what factor.
    scaled_block: tuple[int, float] | None = None

    def in_random_layers(self, count: int) -> list["Trial"]:
        """Copies in seeded random layers. A fault that is in no one layer stays as it is."""
        if self.depth is None or not count:
            return [self]
        draw = random.Random(self.name).random
        return [replace(self, name=f"{self.name}.{n + 1}", depth=draw()) for n in range(count)]


def _scaled(factor: float) -> Trial:
    about = f"one layer's down_proj times {factor:g}"
    return Trial(
        f"down-x{factor:g}", about, edit=lambda m: m.scale_down_proj(factor), depth=_MIDDLE
    )


def _in_engine(name: str, turn: int, factor: float) -> Trial:
    about = f"one {name} block's output times {factor:g}, in the engine"
    return Trial(f"{name.lower()}-x{factor:g}", about, depth=_MIDDLE, scaled_block=(turn, factor))


def _rounded(bits: int) -> Trial:
    about = f"one layer at {bits} bits"
    return Trial(f"layer-{bits}bit", about, edit=lambda m: m.round_layer(bits), depth=_MIDDLE)


def _configured(name: str, key: str, how: str, change: Callable[[float], float]) -> Trial:
    return Trial(name, f"{key} {how}", edit=lambda model: model.set_config(key, change))


def _harmless(name: str, about: str) -> Trial:
    return Trial(name, about, harmless=True, changes_args=True)


_ROWS = (
    Trial("reload", "nothing but a fresh load", harmless=True),
    _harmless("threads", "another number of threads"),
    _harmless("batch", "another batch size and padding"),
    _harmless("precision", "fp32 arithmetic in place of bf16, or the reverse"),
    _harmless("kernel", "another attention kernel"),
    *map(_scaled, (1.05, 1.25, 2)),
    *map(_rounded, (3, 2)),
    _configured("rope-2", "rope_theta", "divided by 2", lambda theta: theta / 2),
    _configured("rope-10", "rope_theta", "divided by 10", lambda theta: theta / 10),
    _configured("eps-1e-6", "rms_norm_eps", "set to 1e-6", lambda _: 1e-6),
    _configured("eps-1e-3", "rms_norm_eps", "set to 1e-3", lambda _: 1e-3),
    Trial("head", "one attention head zeroed", edit=ModelCopy.zero_head, depth=_MIDDLE),
    Trial("lm-head", "lm_head at 4 bits", edit=lambda model: model.round_lm_head(4)),
    _in_engine("attention", 0, 1.25),
    _in_engine("MLP", -1, 1.25),
    Trial("decode-keys", "keys at 4 bits, while decoding only", engine=CoarseKeys),
    Trial("decode-penalty", "a repetition penalty of 1.1 leaks in", engine=LeakedPenalty),
    Trial("long-prompts", "the longest prompts lose their start", engine=CutLongPrompts),
    Trial(
        "forget", "text over 1,000 tokens back is lost", engine=ShortMemory, preset="long-context"
    ),
    Trial(
        "late-keys",
        "keys at 4 bits, late in an answer",
        engine=LateCoarseKeys,
        preset="long-answers",
    ),
    Trial(
        "prefix-cache", "cache hits get another prefix", engine=MixedUpPrefixes, preset="under-load"
    ),
    Trial("bos", "the engine drops the first token", engine=DroppedFirstToken),
    Trial(
        "template", "a space added to the chat template", edit_tokenizer=ModelCopy.change_template
    ),
    Trial("same-speed", "timed against itself", harmless=True, timed=True),
    Trial("slowdown", "20% slower", engine=Slowed, timed=True),
)
TRIALS = {trial.name: trial for trial in _ROWS}
