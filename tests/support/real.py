"""Real models, engines and servers for the tests that need them."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import tomli_w

from quantgate import Engine, Variant
from quantgate.checkpoints.fetch import fetch_weights, load_tokenizer
from quantgate.engines.loading import weights_for
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import PackedPositions
from quantgate.process.group import ProcessGroup
from quantgate.progress import silent

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Most CPUs emulate bf16, several times more slowly.
QUICK = "fp32"
KEY = "sk-only-for-these-tests"
VLLM_ARGS = {
    "enforce_eager": True,
    "max_model_len": 1024,
    "kv_cache_memory_bytes": 1 << 29,
    "gpu_memory_utilization": 0.3,
}
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def vllm_python():
    if "QUANTGATE_TEST_VLLM" not in os.environ:
        pytest.fail("run these through `tox -e vllm`")
    return str(Path(os.environ["QUANTGATE_TEST_VLLM"], "bin", "python"))


def in_official_vllm(*words):
    """What `support.vllm_layers` prints."""
    python, tests = vllm_python(), Path(__file__).parents[1]
    paths = [Path(python).parents[1] / "official", tests, tests.parent / "src"]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_NO_USAGE_STATS": "1",
    }
    command = [python, "-m", "support.vllm_layers", *map(str, words)]
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def vllm_server_command(model):
    # The `vllm` script does not start in the CPU build, whose distribution has another name.
    command = [vllm_python(), "-m", "vllm.entrypoints.launchers.api_server.entry"]
    command += ["--model", model, "--served-model-name", MODEL, "--enable-prompt-tokens-details"]
    for name, value in VLLM_ARGS.items():
        command.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}"))
    return command


def engine(name, logs, quantization="bf16", **fields):
    return Engine(Variant(engine=name, model=MODEL, quantization=quantization, **fields), logs)


def weights(name, quantization, logs):
    variant = Variant(engine=name, model=MODEL, quantization=quantization)
    return weights_for(variant, load_tokenizer(variant, silent), logs / "build.log", silent)


def as_arrays(positions):
    return Logprobs.unpack(PackedPositions.of(positions))


def copy_model(folder):
    return shutil.copytree(fetch_weights(MODEL, None, silent), folder)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def server(command, log, env=None):
    """Run a server on loopback, behind `KEY`, and yield its base URL once it is healthy."""
    port = free_port()
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port), "--api-key", KEY]
    with _running(words, log, env or {}, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def ollama(folder):
    """Run Ollama on loopback. Yields its base URL, and a function that adds a model to it."""
    address = f"127.0.0.1:{free_port()}"
    env = {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}

    def create(name, weights, *lines):
        (folder / "Modelfile").write_text("\n".join([f"FROM {weights}", *lines]))
        command = ["ollama", "create", name, "-f", folder / "Modelfile"]
        subprocess.run(command, env=os.environ | env, check=True, capture_output=True)

    with _running(["ollama", "serve"], folder / "ollama.log", env, f"http://{address}/"):
        yield f"http://{address}/v1", create


@contextmanager
def _running(words, log, env, health_url):
    group = ProcessGroup(words, log, env)
    try:
        deadline = time.monotonic() + 600
        while not _healthy(health_url):
            assert group.process.poll() is None, log.read_text()[-3000:]
            assert time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.5)
        yield
    finally:
        group.process.terminate()
        group.close(grace=15)


def _healthy(url):
    try:
        return httpx.get(url, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


class RealProject:
    """A folder in which the shipped benchmarks run on real engines."""

    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        shutil.copytree(Path(__file__).parents[2] / "benchmarks", self.path / "benchmarks")
        pytester.makeini("[pytest]\naddopts = --import-mode=importlib")

    def configure(self, variants, **tables):
        matrix = {"variants": [{"model": MODEL, **entry} for entry in variants], **tables}
        (self.path / "quantgate.toml").write_text(tomli_w.dumps(matrix))

    def run(self, *args):
        """The checks by quantization and kind, or by workload for those that are named."""
        self.result = self.pytester.runpytest_inprocess("benchmarks", *args)
        checks = json.loads((self.path / "quantgate-results" / "results.json").read_text())[
            "checks"
        ]
        return {
            (c["quantization"], c["kind"] if c["workload"] == "default" else c["workload"]): c
            for c in checks
        }


def verdicts(checks):
    return {check["verdict"] for check in checks.values()}
