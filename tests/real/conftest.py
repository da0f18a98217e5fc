import pytest
from support import real
from support.in_process import InProcess

from quantgate.process.remote import Remote


@pytest.fixture
def real_project(pytester, tiny_tokenizer):
    return real.RealProject(pytester)


class InProcessCompressor(InProcess):
    def close(self):
        """llm-compressor changes how transformers loads experts, for the rest of the process."""
        from transformers import conversion_mapping

        conversion_mapping._checkpoint_conversion_mapping_cache = None
        conversion_mapping.USER_REGISTERED_MAPPINGS.clear()
        super().close()


@pytest.fixture
def in_this_process(monkeypatch):
    """For a test with many loads, each of which would import torch again in a child process."""

    def remote(label, log, progress, python, *rest):
        # llama-server is stopped through the process group of its parent.
        needs_child = python or label.startswith("llamacpp")
        return (Remote if needs_child else InProcess)(label, log, progress, python, *rest)

    monkeypatch.setattr("quantgate.engines.loading.Remote", remote)
    monkeypatch.setattr("quantgate.drift.plain.Remote", InProcess)
    monkeypatch.setattr("quantgate.checkpoints.build.Remote", InProcessCompressor)
    monkeypatch.setattr("quantgate.diagnose.sensitivity.client.Remote", InProcess)


@pytest.fixture
def vllm_in_one_process(monkeypatch):
    """vLLM then imports itself once, and not three times."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="session")
def server_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", real.KEY)
        yield


@pytest.fixture(scope="session")
def vllm_server(logs, server_key):
    command = [*real.vllm_server_command(real.weights("vllm", "bf16", logs)), "--dtype=float32"]
    with real.server(command, logs / "vllm-server.log", {"VLLM_NO_USAGE_STATS": "1"}) as url:
        yield url


@pytest.fixture(scope="session")
def llama_server(logs, server_key):
    command = ["llama-server", "--model", real.weights("llamacpp", real.QUICK, logs)]
    # Threads that share a busy core wait on each other for most of the time.
    command += ["--parallel", 2, "--ctx-size", 2048, "--threads", 1]
    with real.server(command, logs / "llama-server.log") as url:
        yield url
