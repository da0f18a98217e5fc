"""A loaded variant: the object behind the `engine` fixture."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from quantgate.checkpoints.fingerprints import Fingerprints, fingerprints
from quantgate.config.grids import Peer, Rung
from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.config.variant import Variant
from quantgate.data.image_tokens import images_of
from quantgate.data.prompts import Prompt
from quantgate.data.tokenizer import Tokenizer
from quantgate.engines import nvml
from quantgate.engines.devices import free_host_memory
from quantgate.engines.loading import Loaded, load
from quantgate.engines.logprobs import Logprobs, checked_logprobs
from quantgate.engines.protocol import (
    OWN_LOGPROB,
    Completion,
    Conversation,
    EngineInfo,
    Load,
    Memory,
    PackedPositions,
    Position,
    Question,
    RawTrace,
    Served,
    ServerReply,
    Tokens,
    Traffic,
    Wanted,
)
from quantgate.engines.provenance import provenance, provenance_before_load
from quantgate.engines.registry import engine_spec
from quantgate.errors import EngineError, InputError, QuantgateError, Unsupported
from quantgate.files import write_atomic
from quantgate.process.remote import Reply, Wait
from quantgate.progress import Progress, silent

# A string is one user message. A list of integers is token ids, sent as they are.
AnyPrompt = str | Prompt | Sequence[int]
_NEEDS_MESSAGES = (
    'a chat server takes messages, and not plain text or token ids. Use engine = "openai" for this '
    "workload."
)


class Engine:
    """A loaded build, running in a child process. It is the value of the `engine` fixture.

    `variant` is the build, and `info` is what was loaded. A prompt is a `Prompt`, a string (one
    user message) or a list of token ids. A failed load is raised on first use, so it fails tests
    and not their set-up.
    """

    def __init__(self, variant: Variant, logs: Path, progress: Progress = silent) -> None:
        self.variant = variant
        self.log = logs / f"{variant.id}.log"
        self.progress = progress
        # The prompt tokens and the completion tokens that `ask` has used.
        self.tokens_asked = 0, 0
        # Added to each line of progress, while the model computes in another manner.
        self._manner = ""
        # None while it is unloaded.
        self._state: Loaded | QuantgateError | None = None
        try:
            write_atomic(self.log, "")
        except QuantgateError as error:
            self._state = error

    @cached_property
    def info(self) -> EngineInfo:
        return self._loaded.info

    def generate(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling | None = None, **fields: Any
    ) -> list[Completion]:
        """Complete each prompt. `fields` are those of `Sampling`; the default is greedy."""
        sampling = replace(sampling or Sampling(), **fields)
        answers, logprobs = self.generate_with_logprobs(prompts, sampling)
        if not logprobs:
            return answers
        pairs = zip(answers, logprobs, strict=True)
        return [replace(answer, logprobs=rows.positions()) for answer, rows in pairs]

    def score(
        self, prompts: Sequence[AnyPrompt], answers: Sequence[str | Sequence[int]]
    ) -> list[tuple[Position, ...]]:
        """Teacher-force each answer, and return the top logprobs at each of its tokens."""
        forced = [
            self.tokenizer.encode_text(a) if isinstance(a, str) else tuple(a) for a in answers
        ]
        if len(forced) != len(prompts) or not all(forced):
            raise InputError("score needs one answer, not empty, for each prompt")
        return [logprobs.positions() for logprobs in self.score_tokens(prompts, forced)]

    def score_tokens(
        self, prompts: Sequence[AnyPrompt], answers: Sequence[Tokens], wanted: Sequence[Wanted] = ()
    ) -> list[Logprobs]:
        """Teacher-forced logprobs of each answer, as arrays. With `wanted`, they have `others`."""
        encoded = self._encode(prompts, [len(answer) for answer in answers])
        if wanted:
            reply = self._call(
                "scoring", "score_beyond_top", encoded, answers, MAX_LOGPROBS, wanted
            )
            return self._logprobs(reply.value, answers, MAX_LOGPROBS, has_others=True)
        packed = self._call("scoring", "score", encoded, answers, MAX_LOGPROBS).value
        return self._logprobs(packed, answers, MAX_LOGPROBS)

    def likelihoods(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], doing: str = "scoring"
    ) -> list[tuple[float, bool]]:
        """The log-likelihood of each answer, and whether greedy decoding would have written it."""
        if not prompts:
            return []
        if self.info.logprobs == "none":
            raise Unsupported("the engine gives no logprobs, which a log-likelihood needs")
        encoded = self._encode(prompts, [len(answer) for answer in answers])
        packed = self._call(doing, "score", encoded, answers, OWN_LOGPROB).value
        found = []
        for rows in self._logprobs(packed, answers, OWN_LOGPROB):
            total = float(rows.chosen.sum())
            if total == -math.inf:
                raise Unsupported(
                    "the engine gives the logprobs of its top tokens alone, so it cannot give a "
                    "log-likelihood"
                )
            found.append((total, bool((rows.top_ids[:, 0] == rows.tokens).all())))
        return found

    def generate_with_logprobs(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling
    ) -> tuple[list[Completion], list[Logprobs]]:
        """The completions, and their logprobs if those were asked for and the engine has them."""
        answers, packed, _ = self._generate(prompts, sampling, "generating")
        if not sampling.logprobs or self.info.logprobs != "full":
            return answers, []
        tokens = [answer.tokens for answer in answers]
        return answers, self._logprobs(packed, tokens, sampling.logprobs)

    def trace(
        self, texts: Sequence[Tokens], places: Sequence[Sequence[int]], dither: int
    ) -> RawTrace | str:
        """The layer trace at these positions of these texts, or why it could not be taken."""
        found: RawTrace | str = self._call("tracing", "trace", texts, places, dither).value
        return found

    @contextmanager
    def rounded_like(self, like: Rung | Peer) -> Iterator[None]:
        """While this is open, a dense model on transformers computes as a plain rounding of it."""
        self._call("rounding", "round_like", like)
        target = f"{like.bits} bits" if isinstance(like, Rung) else "the build's format"
        self._manner = f" with plain rounding to {target}"
        try:
            yield
        finally:
            self._manner = ""
            with suppress(QuantgateError):  # An engine that has died needs no undoing.
                self._call("rounding", "round_like", None)

    def generate_timed(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling, doing: str = "generating"
    ) -> tuple[list[Completion], float]:
        """The completions, and the seconds that the engine took for them."""
        answers, _, seconds = self._generate(prompts, sampling, doing)
        return answers, seconds

    def run_round(self, traffic: Traffic, doing: str) -> tuple[Served, float]:
        """Run and time one round of requests. Answers are checked only if none failed."""
        lengths = traffic.answer_lengths
        given: Sequence[AnyPrompt] = traffic.prompts
        sampling, shared = traffic.sampling, 0
        if self.takes_messages:
            if any(map(images_of, traffic.prompts)):
                raise InputError("a chat server is timed on text alone, and a prompt has an image")
            given = [self.tokenizer.as_message(tokens) for tokens in traffic.prompts]
            # Not every chat server can be made to ignore its end token.
            sampling, shared = replace(sampling, ignore_eos=False), self.tokenizer.template_size
        prompts = self._encode(given, lengths)
        served, seconds = self._call(doing, "run_round", replace(traffic, prompts=prompts))
        if not served.errors:
            # All conversations begin with the same template, so that much may be in a cache.
            checked = [
                replace(answer, cached_tokens=max(answer.cached_tokens - shared, 0))
                for answer in self._completions(served.completions, sampling, lengths)
            ]
            served = replace(served, completions=checked)
        return served, seconds

    def ask(self, questions: Sequence[Question], doing: str) -> list[ServerReply]:
        """A server's replies just as it gives them. Make each prompt with `as_sent`."""
        replies: list[ServerReply] = self._call(doing, "ask", questions).value
        given, made = self.tokens_asked
        for question, reply in zip(questions, replies, strict=True):
            text = reply.reasoning + reply.content
            given += 0 if reply.refusal else reply.prompt_tokens or len(question.prompt)
            made += reply.completion_tokens or len(self.tokenizer.encode_text(text))
        self.tokens_asked = given, made
        return replies

    def as_sent(self, prompt: Prompt) -> Tokens:
        """The prompt's token ids. For a chat server they carry its messages."""
        tokenizer = self.tokenizer
        if not self.takes_messages:
            return tokenizer.encode(prompt)
        if prompt.text is not None:
            raise InputError(_NEEDS_MESSAGES)
        return Conversation.of(tokenizer.encode(prompt), tokenizer.template.request_fields(prompt))

    @property
    def takes_messages(self) -> bool:
        return engine_spec(self.variant.engine).takes_messages

    @contextmanager
    def timing(self, load: Load) -> Iterator[None]:
        """Tell the adapter that the calls in the body are timed."""
        wait = Wait("preparing for timed rounds", self.variant.load_timeout, "load_timeout")
        self._loaded.remote.call("expect", load, wait=wait)
        try:
            yield
        finally:
            with suppress(QuantgateError):  # A dead engine has already raised its error.
                self._loaded.remote.call("expect", None, wait=wait)

    def sleep(self) -> None:
        """Give up the GPU's memory. It must have been loaded with its spec's `sleeping_changes`."""
        self._call("going to sleep", "sleep")

    def wake_up(self) -> None:
        self._call("waking up", "wake_up")

    def paused(self) -> AbstractContextManager[None]:
        """Suspend the engine's processes for the body of a `with` statement."""
        return self._loaded.remote.group.pauser()()

    def memory(self) -> tuple[Memory, list[Memory]]:
        """The used and free memory of the host and of each GPU. Host use is the engine's own."""
        gpus = self._call("reading its memory use", "gpu_memory").value
        host = Memory(self._loaded.remote.group.resident_bytes(), free_host_memory())
        return host, [Memory(*gpu) for gpu in gpus]

    def gpu_processes(self) -> set[nvml.GpuProcess]:
        """Its processes on NVIDIA's GPUs. For a server, they are found only on this machine."""
        info = self.info
        listed = set() if info.device_type == "cpu" else nvml.gpu_processes()
        if not listed:
            return set()
        is_server, loaded = info.device_type == "server", self._loaded
        pids = nvml.server_pids(info.device) if is_server else loaded.remote.group.pids()
        own = {one for one in listed if one.pid in pids}
        # In a container, NVML may know them by other ids.
        return own if own or is_server else loaded.new_on_gpus & listed

    def own_tokens(self, text: str) -> list[int] | None:
        """The ids that a GGUF file's own tokenizer gives a plain text. None on other engines."""
        tokens: list[int] | None = self._call("tokenizing", "tokenize", text).value
        return tokens

    def speculation(self) -> tuple[int, int]:
        """The tokens that speculative decoding has drafted so far, and those that were accepted."""
        drafted, accepted = self._call("reading its counters", "speculation").value
        return drafted, accepted

    def peak_memory(self) -> int | None:
        """Peak memory in bytes since the last call."""
        peak: int | None = self._call("reading its memory use", "peak_memory").value
        return peak

    def overflow(self, prompt: Tokens, added: int) -> str | None:
        """Why a prompt is too long for this engine, if it is."""
        limit = self.info.max_length
        if limit is None or len(prompt) + added <= limit:
            return None
        return (
            f"has {len(prompt)} tokens; with {added} more for the answer "
            f"it is over the engine's maximum length of {limit}"
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._loaded.tokenizer

    @cached_property
    def weights(self) -> Path | None:
        return self._loaded.weights

    @property
    def load_seconds(self) -> float:
        return self._loaded.seconds

    @cached_property
    def provenance(self) -> dict[str, str]:
        folder = self.tokenizer.folder
        return provenance(self.variant, self.info, self.weights, folder, self.progress)

    @property
    def has_loaded(self) -> bool:
        return not isinstance(self._state, QuantgateError)

    def known_setup(self) -> tuple[Path | None, dict[str, str]]:
        """The weights and the provenance, or after a failed load, what is known of them."""
        if isinstance(self._state, QuantgateError):
            weights = self._state.weights
            return weights, provenance_before_load(self.variant, weights, self.progress)
        return self.weights, self.provenance

    def fingerprints(self) -> Fingerprints | InputError:
        """The fingerprint of each weight tensor, or the error that stopped their reading."""
        weights, _ = self.known_setup()
        try:
            return fingerprints(weights, self.progress) if weights else {}
        except InputError as error:
            return error

    def close(self) -> None:
        if isinstance(self._state, Loaded):
            self._state.remote.close()

    def unload(self) -> None:
        """Free the device for another engine. This one loads again when it is next used."""
        if isinstance(self._state, Loaded):
            _ = self.info, self.tokenizer, self.weights  # Reading these later must not reload it.
            self.close()
            self._state = None

    def __enter__(self) -> Self:
        with suppress(QuantgateError):
            _ = self._loaded
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.variant.id}>"

    @property
    def _loaded(self) -> Loaded:
        if self._state is None:
            try:
                self._state = load(self.variant, self.log, self.progress, self._adapter())
            except QuantgateError as error:
                self._state = error
        if isinstance(self._state, QuantgateError):
            raise self._state
        return self._state

    def _generate(
        self, prompts: Sequence[AnyPrompt], sampling: Sampling, doing: str
    ) -> tuple[list[Completion], list[PackedPositions], float]:
        lengths = [sampling.max_tokens] * len(prompts)
        encoded = self._encode(prompts, lengths)
        (answers, packed), seconds = self._call(doing, "generate", encoded, sampling)
        return self._completions(answers, sampling, lengths), packed, seconds

    def _adapter(self) -> str:
        return engine_spec(self.variant.engine).adapter

    def _call(self, doing: str, method: str, *arguments: object) -> Reply:
        wait = Wait(doing + self._manner, self.variant.timeout, "timeout")
        return self._loaded.remote.call(method, *arguments, wait=wait)

    def _encode(self, prompts: Sequence[AnyPrompt], added: Sequence[int]) -> list[Tokens]:
        if isinstance(prompts, str):
            raise InputError("pass a list of prompts, even for one")
        encoded = []
        for number, (prompt, more) in enumerate(zip(prompts, added, strict=True), 1):
            if isinstance(prompt, str):
                prompt = Prompt(messages=[{"role": "user", "content": prompt}])
            if self.takes_messages and not isinstance(prompt, Prompt | Conversation):
                raise InputError(_NEEDS_MESSAGES)
            tokens = self.as_sent(prompt) if isinstance(prompt, Prompt) else prompt
            tokens = tokens if isinstance(tokens, tuple) else tuple(tokens)
            if not tokens or not all(isinstance(token, int) for token in tokens):
                raise InputError("a prompt is a string, a quantgate.Prompt or a list of token ids")
            if images_of(tokens) and not engine_spec(self.variant.engine).takes_images:
                raise InputError(
                    f"prompt {number} has an image, which {self.variant.engine} cannot be sent. "
                    "Use the engine transformers, vllm or chat."
                )
            if problem := self.overflow(tokens, more):
                raise InputError(f"prompt {number} {problem}")
            encoded.append(tokens)
        return encoded

    def _completions(
        self, answers: Sequence[Completion], sampling: Sampling, lengths: Sequence[int]
    ) -> list[Completion]:
        _check_count(answers, lengths)
        return [self._completion(a, n, sampling, lengths[n - 1]) for n, a in enumerate(answers, 1)]

    def _completion(
        self, answer: Completion, number: int, sampling: Sampling, wanted: int
    ) -> Completion:
        """The answer with its text, cut at the first stop string. A wrong length is an error."""
        tokenizer, tokens, text = self.tokenizer, answer.tokens, answer.text
        said_stop = answer.finish_reason == "stop"
        if answer.token_count is None:
            last = tokens[-1] if tokens else None
            # llama.cpp knows more end tokens than a model's files list.
            ended = last in tokenizer.end_ids or (said_stop and last in tokenizer.special_ids)
            ended &= not sampling.ignore_eos
            text = tokenizer.decode(tokens[:-1] if ended else tokens)
            # A stop string may be a special token's, which the plain text leaves out.
            raw = tokenizer.decode(tokens, special=True) if sampling.stop else ""
        else:  # The server gave text alone, so it is encoded here.
            ended, raw = said_stop and not sampling.ignore_eos, ""
            tokens = tokenizer.encode_text(text)
            if (ended and not sampling.stop) or not tokens:
                tokens += tokenizer.end_ids[-1:]
        cuts = [text.index(stop) for stop in sampling.stop if stop in text]
        ended = ended or bool(cuts) or any(stop in raw for stop in sampling.stop)
        count = answer.n_tokens
        if count > wanted or (count < wanted and not ended):
            raise EngineError(
                f"the engine gave {count} tokens for prompt {number}, not the {wanted} asked for"
            )
        return replace(
            answer,
            tokens=tokens,
            text=text[: min(cuts, default=None)],
            finish_reason="stop" if ended else "length",
        )

    def _logprobs(
        self,
        packed: Sequence[PackedPositions],
        answers: Sequence[Tokens],
        keep: int,
        has_others: bool = False,
    ) -> list[Logprobs]:
        """The logprobs of each answer's tokens, with the `keep` likeliest at each position."""
        _check_count(packed, answers)
        full = self.info.logprobs == "full"
        checked = [
            checked_logprobs(rows, tokens, number, full, has_others).keeping(keep)
            for number, (rows, tokens) in enumerate(zip(packed, answers, strict=True), 1)
        ]
        if checked and not any(logprobs.counts.any() for logprobs in checked):
            raise EngineError("the engine gave no logprobs at all")
        return checked


def _check_count(answers: Sequence[object], prompts: Sequence[object]) -> None:
    if len(answers) != len(prompts):
        raise EngineError(f"the engine gave {len(answers)} answers to {len(prompts)} prompts")
