"""llama.cpp, through a `llama-server` that this adapter starts and stops."""

import math
import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from quantgate.checkpoints.gguf import read_gguf
from quantgate.config.sampling import Sampling
from quantgate.config.variant import Variant
from quantgate.engines import host
from quantgate.engines.http import Client
from quantgate.engines.llamacpp.api import MOST_LANES, LlamaApi
from quantgate.engines.protocol import (
    OWN_LOGPROB,
    Completion,
    EngineInfo,
    Launch,
    Load,
    Memory,
    Position,
    Served,
    Tokens,
    Traffic,
)
from quantgate.errors import EngineError, InputError, Unsupported
from quantgate.process.logs import exit_reason

_DEFAULT_CONTEXT = 8192
# The server ends an answer one token before its slot is full.
_SPARE_TOKENS = 2
# The server rounds each slot up to a multiple of this, and has this many slots by default.
_CONTEXT_STEP, _SERVER_SLOTS = 256, 4
# Positions to score: on a CPU, which maps the file, and on a GPU, to which it is copied again.
_WORTH_A_RESTART_ON_CPU, _WORTH_A_RESTART_ON_GPU = 128, 1000
# The flags that quantgate sets.
_OURS = ("--host", "--port", "-m", "--model", "--api-key", "-np", "--parallel", "-c", "--ctx-size")


class LlamaCppAdapter:
    @staticmethod
    def require(variant: Variant) -> None:
        if variant.scheme.gguf is None and not variant.is_gguf:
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
        self._timed, self._has_room_for_lanes = False, True
        # One slot unless told otherwise: greedy output varies with what else is in the batch.
        self._untimed_size = (self._args.get("slots", 1), self._context)
        self._server = _LlamaServer(launch, *self._untimed_size)
        self._max_length = self._server.properties["default_generation_settings"]["n_ctx"]

    def describe(self) -> EngineInfo:
        facts = self._facts
        return EngineInfo(
            versions={"llama.cpp": str(self._server.properties.get("build_info"))},
            device_type=self._devices[0].kind if self._devices else "cpu",
            device=", ".join(device.name for device in self._devices) or host.cpu_name(),
            dtype=None,
            quantization=facts.quantization,
            format=facts.format(_kv_cache_type(self._args)),
            bits_per_weight=facts.bits_per_weight,
            kernels="dense" if facts.is_dense else "quantized",
            weight_bytes=facts.weight_bytes,
            max_length=min(self._max_length, self._context) - _SPARE_TOKENS,
            beyond_top="wide",
            scores_by_decoding=True,
            keeps_cache=self._args.get("prefix_cache", False),
            batch_size=4 * self._untimed_size[0],
            settings={"tensor_types": facts.mix},
        )

    def expect(self, load: Load | None) -> None:
        """Resize the server for timed rounds, with a slot for each request in flight."""
        self._timed = load is not None
        if load:
            slots = load.concurrency or self._args.get("slots", _SERVER_SLOTS)
            self._resize(slots, load.tokens + _SPARE_TOKENS)

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, lengths: Sequence[int] = ()
    ) -> list[Completion]:
        with self._running(*self._untimed_size) as api:
            return api.generate(prompts, sampling, lengths)

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        """Teacher-force the answers. For many, the server restarts with more, shorter slots."""
        slots, context = self._untimed_size
        longest = max((len(p + a) for p, a in zip(prompts, answers, strict=True)), default=0)
        needed = _CONTEXT_STEP * math.ceil((longest + _SPARE_TOKENS) / _CONTEXT_STEP)
        lanes = min(MOST_LANES, len(prompts), slots * context // needed)
        least = _WORTH_A_RESTART_ON_GPU if self._devices else _WORTH_A_RESTART_ON_CPU
        is_worth_it = sum(map(len, answers)) >= least
        if lanes > slots and is_worth_it and self._has_room_for_lanes and top != OWN_LOGPROB:
            try:
                self._resize(lanes, needed)
                slots, context = lanes, needed
            except EngineError:  # Recurrent state and sliding windows take memory for each slot.
                self._has_room_for_lanes = False
        with self._running(slots, context) as api:
            return api.score(prompts, answers, top)

    def serve(self, traffic: Traffic) -> Served:
        with self._running(*self._untimed_size) as api:
            return api.serve(traffic)

    def tokenize(self, text: str) -> list[int]:
        return self._server.api.tokenize(text)

    def gpu_memory(self) -> list[Memory]:
        return [device.memory for device in _accelerators(self._args)] if self._devices else []

    def peak_memory(self) -> int | None:
        # The server does not report the memory of a GPU.
        return None if self._devices else host.take_peak_resident(self._server.process.pid)

    @contextmanager
    def _running(self, slots: int, context: int) -> Iterator[LlamaApi]:
        """The API of a server with these slots, unless the server is sized for timed rounds."""
        if not self._timed:
            self._resize(slots, context)
        try:
            yield self._server.api
        except EngineError:
            self._server.check_alive(wait=1.0)  # An exit status explains more than a reset.
            raise

    def _resize(self, slots: int, context: int) -> None:
        if slots != self._server.slots or context > self._server.context:
            self._server.stop()
            self._server = _LlamaServer(self._launch, slots, context)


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


class _Device(NamedTuple):
    kind: str
    name: str
    memory: Memory


def _accelerators(args: Mapping[str, Any]) -> list[_Device]:
    """The devices that layers would be put on."""
    if args.get("gpu_layers") == 0:
        return []
    command = [_find_server(args), "--list-devices"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = re.findall(r"^\s+([A-Za-z]+)\d*: (.+?) \((\d+) MiB(?:, (\d+))?", listing, re.MULTILINE)
    devices = []
    for kind, name, total_mib, free_mib in found:
        if kind not in ("BLAS", "CPU"):
            total, free = int(total_mib) << 20, int(free_mib or 0) << 20
            devices.append(_Device(kind.lower(), name, Memory(total - free, free)))
    return devices


class _LlamaServer:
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
        # The parent's timeout bounds this wait.
        while client.optional_json(f"{root}/health").get("status") != "ok":
            self.check_alive()
            time.sleep(0.02)
        self.properties = client.json(f"{root}/props")
        self.api = LlamaApi(client, root, launch, workers=slots, slots=slots)

    def check_alive(self, wait: float = 0.0) -> None:
        with suppress(subprocess.TimeoutExpired):
            status = self.process.wait(wait)
            raise EngineError(f"llama-server {exit_reason(status)}") from None

    def stop(self) -> None:
        self.slots = 0  # No size is served any more, even if the next server fails to start.
        self.process.kill()
        self.process.wait()
