"""The engine as tests see it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from quantgate.checkpoints.fetch import fetch_settings
from quantgate.checkpoints.locate import locate_weights
from quantgate.engines.answers import check_count, checked_completion, checked_positions
from quantgate.engines.protocol import Completion, EngineInfo, Launch, Position, Tokens
from quantgate.engines.provenance import provenance
from quantgate.engines.registry import engine_kind
from quantgate.errors import EngineError, InputError, QuantgateError, Unsupported, missing_extra
from quantgate.files import write_atomic
from quantgate.matrix.sampling import MAX_LOGPROBS, Sampling
from quantgate.matrix.variant import Variant
from quantgate.process.remote import Remote, Wait
from quantgate.progress import Progress, silent, ticking
from quantgate.workloads.prompts import Prompt
from quantgate.workloads.tokenizer import Tokenizer

# A string is one user message. A list of integers is token ids, sent as they are.
AnyPrompt = str | Prompt | Sequence[int]


@dataclass(frozen=True)
class _Loaded:
    remote: Remote
    tokenizer: Tokenizer
    weights: Path
    info: EngineInfo
    seconds: float


class Engine:
    """One variant, loaded in a child process.

    A failed load is raised on use, so that it fails the tests rather than their set-up.
    Public: `variant`, `info`, `generate` and `score`.
    """

    def __init__(self, variant: Variant, logs: Path, progress: Progress = silent) -> None:
        self.variant = variant
        self.log = logs / f"{variant.id}.log"
        self._progress = progress
        self._remote: Remote | None = None
        self._state: _Loaded | QuantgateError
        try:
            self._state = self._load()
        except BaseException as error:
            self.close()
            if not isinstance(error, QuantgateError):
                raise
            self._state = error

    @property
    def info(self) -> EngineInfo:
        return self._loaded.info

    def generate(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling | None = None, **fields: Any
    ) -> list[Completion]:
        """Complete each prompt. `fields` are those of `Sampling`; the default is greedy."""
        return self.generate_timed(prompts, replace(sampling or Sampling(), **fields))[0]

    def score(
        self, prompts: Sequence[AnyPrompt], answers: Sequence[str | Sequence[int]]
    ) -> list[tuple[Position, ...]]:
        """The model's top logprobs at each token of each answer."""
        encoded = self._encode(prompts)
        forced = [
            self.tokenizer.encode_text(a) if isinstance(a, str) else tuple(a) for a in answers
        ]
        if len(forced) != len(encoded) or not all(forced):
            raise InputError("score needs one answer, not empty, for each prompt")
        self._check_lengths(encoded, [len(answer) for answer in forced])
        scored = self._call("scoring", "score", encoded, forced, MAX_LOGPROBS)[0]
        check_count(scored, encoded)
        return [
            checked_positions(positions, answer, number, MAX_LOGPROBS)
            for number, (positions, answer) in enumerate(zip(scored, forced, strict=True), 1)
        ]

    def generate_timed(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling, doing: str = "generating"
    ) -> tuple[list[Completion], float]:
        """The completions, and the seconds that the engine took for them."""
        encoded = self._encode(prompts)
        self._check_lengths(encoded, [sampling.max_tokens] * len(encoded))
        answers, seconds = self._call(doing, "generate", encoded, sampling)
        check_count(answers, encoded)
        numbered = enumerate(answers, 1)
        return [checked_completion(a, n, sampling, self.tokenizer) for n, a in numbered], seconds

    def peak_memory(self) -> int | None:
        """The most bytes in use since the last call."""
        peak: int | None = self._call("reading its memory use", "peak_memory")[0]
        return peak

    @property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    @property
    def load_seconds(self) -> float:
        return self._loaded.seconds

    @property
    def is_loaded(self) -> bool:
        return isinstance(self._state, _Loaded)

    @cached_property
    def provenance(self) -> dict[str, str]:
        return provenance(self.variant, self.info, self._loaded.weights, self._progress)

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.variant.id}>"

    @property
    def _loaded(self) -> _Loaded:
        if isinstance(self._state, QuantgateError):
            raise self._state
        return self._state

    def _load(self) -> _Loaded:
        variant = self.variant
        kind = engine_kind(variant.engine)
        write_atomic(self.log, "")
        tokenizer = load_tokenizer(variant, self._progress)
        weights = locate_weights(variant, self.log, self._progress)

        def on_missing(module: str) -> QuantgateError:
            if kind.extra:
                return missing_extra(module, kind.extra, variant.python)
            return Unsupported(f"{module} is not installed, and {variant.engine} needs it")

        self._remote = Remote(
            variant.id,
            python=variant.python,
            env=variant.env,
            log=self.log,
            progress=self._progress,
            on_missing=on_missing,
        )
        launch = Launch(
            variant=variant,
            weights=str(weights),
            tokenizer=str(tokenizer.folder),
            end_ids=tokenizer.end_ids,
        )
        wait = Wait("loading", variant.load_timeout, "load_timeout")
        seconds = self._remote.build(kind.adapter, launch, wait).seconds
        info: EngineInfo = self._remote.call("describe", wait=wait).value
        if info.quantization is not None and not variant.scheme.matches(info.quantization):
            raise EngineError(
                f"{variant.id} is labelled {variant.quantization}, but the loaded weights are "
                f"{info.quantization}. Correct the label, the checkpoint or the engine arguments."
            )
        return _Loaded(self._remote, tokenizer, weights, info, seconds)

    def _call(self, doing: str, method: str, *arguments: object) -> tuple[Any, float]:
        wait = Wait(doing, self.variant.timeout, "timeout")
        return self._loaded.remote.call(method, *arguments, wait=wait)

    def _encode(self, prompts: Sequence[AnyPrompt]) -> list[Tokens]:
        if isinstance(prompts, str | Prompt):
            raise InputError("pass a list of prompts, even for one")
        encoded = []
        for prompt in prompts:
            if isinstance(prompt, str):
                prompt = Prompt(messages=[{"role": "user", "content": prompt}])
            tokens = self.tokenizer.encode(prompt) if isinstance(prompt, Prompt) else tuple(prompt)
            if not tokens or not all(isinstance(token, int) for token in tokens):
                raise InputError("a prompt is a string, a quantgate.Prompt or a list of token ids")
            encoded.append(tokens)
        return encoded

    def _check_lengths(self, prompts: Sequence[Tokens], added: Sequence[int]) -> None:
        limit = self.info.max_length
        for number, (prompt, more) in enumerate(zip(prompts, added, strict=True), 1):
            if limit and len(prompt) + more > limit:
                raise InputError(
                    f"prompt {number} has {len(prompt)} tokens; with {more} more for the answer "
                    f"it is over the engine's maximum length of {limit}"
                )


def load_tokenizer(variant: Variant, progress: Progress) -> Tokenizer:
    revision = None if variant.tokenizer else variant.revision
    folder = fetch_settings(variant.tokenizer or variant.model, revision, progress)
    with ticking(progress, f"{variant.id}: loading the tokenizer"):
        return Tokenizer(folder, variant.trust_remote_code)
