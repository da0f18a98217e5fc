"""A `llama-server` of our own, on a free loopback port."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Mapping
from typing import Any

from quantgate.engines import host
from quantgate.engines.servers.client import Client
from quantgate.errors import EngineError, InputError, Unsupported
from quantgate.process.logs import exit_reason

_OURS = ("--host", "--port", "-m", "--model", "--api-key", "-np", "--parallel", "-c", "--ctx-size")


def find_server(args: Mapping[str, Any]) -> str:
    name: str = args.get("server", "llama-server")
    found = shutil.which(name)
    if found is None:
        raise Unsupported(f"{name} was not found: put llama.cpp on PATH, or set `args.server`")
    for word in args.get("extra_args", []):
        if word in _OURS:
            raise InputError(f"{word} cannot be in extra_args: quantgate sets it")
    return found


def accelerators(args: Mapping[str, Any]) -> list[tuple[str, str]]:
    """(type, name) of each device that layers would be put on."""
    if args.get("gpu_layers") == 0:
        return []
    command = [find_server(args), "--list-devices"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    found = re.findall(r"^\s+([A-Za-z]+)\d*: (.+?) \(\d+ MiB", listing, re.MULTILINE)
    return [(kind.lower(), name) for kind, name in found if kind not in ("BLAS", "CPU")]


class Server:
    """It writes to this process's output, which is the variant's log."""

    def __init__(self, model: str, args: Mapping[str, Any], slots: int, context: int) -> None:
        self.slots, self.context = slots, context
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.root = f"http://127.0.0.1:{port}"
        options = {
            "--model": model,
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
        command = [find_server(args), *words, *map(str, args.get("extra_args", []))]
        print("starting", *command)
        # Should another server take the port first, it will not know this key.
        key = secrets.token_hex(16)
        self.process = subprocess.Popen(command, env={**os.environ, "LLAMA_API_KEY": key})
        self.client = Client(
            key=key, key_name="LLAMA_API_KEY", timeout=1e6, retries=0, use_proxies=False
        )
        # The parent's `load_timeout` bounds this wait.
        while self.client.optional_json(f"{self.root}/health").get("status") != "ok":
            self.check_alive()
            time.sleep(0.1)
        self.properties = self.client.json(f"{self.root}/props")

    def check_alive(self, wait: float = 0.0) -> None:
        try:
            status = self.process.wait(wait)
        except subprocess.TimeoutExpired:
            return
        raise EngineError(f"llama-server {exit_reason(status)}") from None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
