"""llama.cpp, through a `llama-server` that this adapter starts and stops."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantgate.checkpoints.gguf import read_gguf
from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.engines import host
from quantgate.engines.llamacpp.server import Server, accelerators, find_server
from quantgate.engines.protocol import (
    Completion,
    EngineInfo,
    Launch,
    Load,
    Position,
    Served,
    Tokens,
)
from quantgate.engines.servers.api import Driver
from quantgate.engines.servers.llama_api import LlamaApi
from quantgate.errors import EngineError, Unsupported

_DEFAULT_CONTEXT = 8192
# The server ends an answer a token before its slot is full.
_SPARE_TOKENS = 2


class LlamaCppAdapter:
    @staticmethod
    def require(variant: Variant) -> None:
        if variant.scheme.gguf is None:
            raise Unsupported(
                f"llama.cpp has no {variant.quantization}: use a GGUF type, such as q4_k_m"
            )
        find_server(variant.args)

    def __init__(self, launch: Launch) -> None:
        self._launch, self._args = launch, launch.variant.args
        self._facts = read_gguf(Path(launch.weights))
        self._devices = accelerators(self._args)
        trained = self._facts.context or _DEFAULT_CONTEXT
        self._context: int = self._args.get("context", min(trained, _DEFAULT_CONTEXT))
        self._timed = False
        # One slot unless told otherwise: greedy output varies with what else is in the batch.
        self._usual = (self._args.get("slots", 1), self._context)
        self._start(*self._usual)
        self._max_length = self._server.properties["default_generation_settings"]["n_ctx"]

    def describe(self) -> EngineInfo:
        facts = self._facts
        return EngineInfo(
            versions={"llama.cpp": str(self._server.properties.get("build_info"))},
            device_type=self._devices[0][0] if self._devices else "cpu",
            device=", ".join(name for _, name in self._devices) or host.cpu_name(),
            dtype=None,
            quantization=facts.quantization,
            bits_per_weight=facts.bits_per_weight,
            kernels="dense" if facts.quantization in ("bf16", "fp16", "fp32") else "quantized",
            weight_bytes=facts.weight_bytes,
            max_length=min(self._max_length, self._context) - _SPARE_TOKENS,
            scores_by_decoding=True,
            batch_size=4 * self._usual[0],
            settings={"tensor_types": facts.mix},
        )

    def expect(self, load: Load | None) -> None:
        """Timed rounds get a slot for each request in flight."""
        self._timed = load is not None
        if load:
            self._resize(load.concurrency, load.tokens + _SPARE_TOKENS)

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Completion]:
        with self._running() as driver:
            return driver.generate(prompts, sampling, self._server.slots)

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        with self._running() as driver:
            # Position by position, each answer needs a slot's cache to itself.
            return driver.score(prompts, answers, top, workers=1)

    def serve(self, prompts: Sequence[Tokens], sampling: Sampling, concurrency: int) -> Served:
        with self._running() as driver:
            return driver.serve(prompts, sampling, concurrency)

    def peak_memory(self) -> int | None:
        # The server does not report the memory of a GPU.
        return None if self._devices else host.take_peak_resident(self._server.process.pid)

    @contextmanager
    def _running(self) -> Iterator[Driver]:
        if not self._timed:
            self._resize(*self._usual)
        try:
            yield self._driver
        except EngineError:
            self._server.check_alive(wait=1.0)  # Its death says more than the broken connection.
            raise

    def _resize(self, slots: int, context: int) -> None:
        if slots != self._server.slots or context > self._server.context:
            self._server.stop()
            self._start(slots, context)

    def _start(self, slots: int, context: int) -> None:
        self._server = Server(self._launch.weights, self._args, slots, context)
        self._driver = Driver(
            LlamaApi(self._server.client, self._server.root), self._launch.progress
        )
