"""llama.cpp, through a `llama-server` that this adapter starts and stops."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantgate.checkpoints.gguf import is_gguf, read_gguf
from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.engines import host
from quantgate.engines.http import Client
from quantgate.engines.llamacpp.api import LlamaApi
from quantgate.engines.protocol import (
    Completion,
    EngineInfo,
    Launch,
    Load,
    Position,
    Served,
    Tokens,
)
from quantgate.errors import EngineError, InputError, Unsupported
from quantgate.process.logs import exit_reason

_DEFAULT_CONTEXT = 8192
# The server ends an answer one token before its slot is full.
_SPARE_TOKENS = 2
# The flags that quantgate sets.
_OURS = ("--host", "--port", "-m", "--model", "--api-key", "-np", "--parallel", "-c", "--ctx-size")


class LlamaCppAdapter:
    @staticmethod
    def require(variant: Variant) -> None:
        if variant.scheme.gguf is None and not is_gguf(Path(variant.checkpoint or "")):
            raise Unsupported(
                f"llama.cpp has no {variant.quantization}: use a GGUF type, such as q4_k_m"
            )
        _find_server(variant.args)

    def __init__(self, launch: Launch) -> None:
        self._launch, self._args = launch, launch.variant.args
        self._facts = read_gguf(Path(launch.weights))
        self._devices = _accelerators(self._args)
        trained = self._facts.context or _DEFAULT_CONTEXT
        self._context: int = self._args.get("context", min(trained, _DEFAULT_CONTEXT))
        self._timed = False
        # One slot unless told otherwise: greedy output varies with what else is in the batch.
        self._untimed_size = (self._args.get("slots", 1), self._context)
        self._server = _Server(launch, *self._untimed_size)
        self._max_length = self._server.properties["default_generation_settings"]["n_ctx"]

    def describe(self) -> EngineInfo:
        facts = self._facts
        return EngineInfo(
            versions={"llama.cpp": str(self._server.properties.get("build_info"))},
            device_type=self._devices[0][0] if self._devices else "cpu",
            device=", ".join(name for _, name in self._devices) or host.cpu_name(),
            dtype=None,
            quantization=facts.quantization,
            format=facts.format(_kv_cache_type(self._args)),
            bits_per_weight=facts.bits_per_weight,
            kernels="dense" if facts.is_dense else "quantized",
            weight_bytes=facts.weight_bytes,
            max_length=min(self._max_length, self._context) - _SPARE_TOKENS,
            scores_by_decoding=True,
            batch_size=4 * self._untimed_size[0],
            settings={"tensor_types": facts.mix},
        )

    def expect(self, load: Load | None) -> None:
        """Timed rounds get a slot for each request in flight."""
        self._timed = load is not None
        if load:
            self._resize(load.concurrency, load.tokens + _SPARE_TOKENS)

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Completion]:
        with self._running() as api:
            return api.generate(prompts, sampling, self._server.slots)

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        with self._running() as api:
            # One at a time: scoring token by token needs the slot's KV cache to itself.
            return api.score(prompts, answers, top, workers=1)

    def serve(self, prompts: Sequence[Tokens], sampling: Sampling, concurrency: int) -> Served:
        with self._running() as api:
            return api.serve(prompts, sampling, concurrency)

    def peak_memory(self) -> int | None:
        # The server does not report the memory of a GPU.
        return None if self._devices else host.take_peak_resident(self._server.process.pid)

    @contextmanager
    def _running(self) -> Iterator[LlamaApi]:
        if not self._timed:
            self._resize(*self._untimed_size)
        try:
            yield self._server.api
        except EngineError:
            self._server.check_alive(wait=1.0)  # An exit status explains more than a reset.
            raise

    def _resize(self, slots: int, context: int) -> None:
        if slots != self._server.slots or context > self._server.context:
            self._server.stop()
            self._server = _Server(self._launch, slots, context)


def _find_server(args: Mapping[str, Any]) -> str:
    name: str = args.get("server", "llama-server")
    found = shutil.which(name)
    if found is None:
        raise Unsupported(f"{name} was not found: put llama.cpp on PATH, or set `args.server`")
    for word in args.get("extra_args", []):
        if word in _OURS:
            raise InputError(f"{word} cannot be in extra_args: quantgate sets it")
    return found


def _kv_cache_type(args: Mapping[str, Any]) -> str | None:
    flags = " ".join(map(str, args.get("extra_args", [])))
    return min(re.findall(r"(?:-ct[kv]|--cache-type-[kv])[ =](i?q\w+)", flags), default=None)


def _accelerators(args: Mapping[str, Any]) -> list[tuple[str, str]]:
    """(type, name) of each device that layers would be put on."""
    if args.get("gpu_layers") == 0:
        return []
    command = [_find_server(args), "--list-devices"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = re.findall(r"^\s+([A-Za-z]+)\d*: (.+?) \(\d+ MiB", listing, re.MULTILINE)
    return [(kind.lower(), name) for kind, name in found if kind not in ("BLAS", "CPU")]


class _Server:
    """A `llama-server` on a free loopback port. Its output goes to the variant's log."""

    def __init__(self, launch: Launch, slots: int, context: int) -> None:
        args = launch.variant.args
        self.slots, self.context = slots, context
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        root = f"http://127.0.0.1:{port}"
        options = {
            "--model": launch.weights,
            "--host": "127.0.0.1",
            "--port": port,
            "--parallel": slots,
            "--ctx-size": slots * context,
            # Each streamed request holds an HTTP thread.
            "--threads-http": slots + 2,
            "--cache-ram": 0,
            "--threads": args.get("threads") or host.allotted_cores(),
            "--n-gpu-layers": args.get("gpu_layers"),
        }
        words = [str(word) for pair in options.items() if pair[1] is not None for word in pair]
        command = [_find_server(args), *words, *map(str, args.get("extra_args", []))]
        print("starting", *command)
        # If another server takes the port first, it will reject this key.
        key = secrets.token_hex(16)
        self.process = subprocess.Popen(command, env={**os.environ, "LLAMA_API_KEY": key})
        client = Client(
            key=key, key_name="LLAMA_API_KEY", timeout=1e6, retries=0, use_proxies=False
        )
        # The parent's `load_timeout` bounds this wait.
        while client.optional_json(f"{root}/health").get("status") != "ok":
            self.check_alive()
            time.sleep(0.1)
        self.properties = client.json(f"{root}/props")
        self.api = LlamaApi(client, root, launch.progress, args.get("prefix_cache", False))

    def check_alive(self, wait: float = 0.0) -> None:
        try:
            status = self.process.wait(wait)
        except subprocess.TimeoutExpired:
            return
        raise EngineError(f"llama-server {exit_reason(status)}") from None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
