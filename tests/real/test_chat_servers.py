"""The `chat` engine against vLLM, llama-server and Ollama, sound and with faults of their own."""

import pytest
from support import real

import quantgate
from quantgate.engines.openai import BEHAVIOURS

pytestmark = pytest.mark.usefixtures("in_this_process")
# What the model's own template writes if a conversation has no system message.
SYSTEM = "SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face"
# The trials of the sampler take most of the tokens.
QUICKER = [name for name in BEHAVIOURS if name not in ("temperature", "top_p")]
PLAIN = ("PARAMETER repeat_penalty 1", "PARAMETER num_thread 1", "PARAMETER num_ctx 512")


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with real.ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def checked(url, quant="bf16", only=None, **args):
    """`only` names the behaviours to try. For one or two, the model's answers are kept short."""
    skip = [name for name in BEHAVIOURS if name not in only] if only is not None else []
    sizes = {"max_prompts": 12, "max_tokens": 4 if only and len(only) < 3 else 16}
    given = {"model": real.MODEL, "quant": quant, "arg": {"skip": skip, **args}, **sizes}
    [check] = quantgate.check(url, **given).checks
    return check


def failed(check):
    return [one.name for one in check.behaviours if one.outcome == "fail"]


@pytest.mark.parametrize(
    ("server", "only"),
    [
        pytest.param("vllm_server", BEHAVIOURS, marks=pytest.mark.vllm),
        pytest.param("llama_server", QUICKER, marks=pytest.mark.llamacpp),
    ],
)
def test_a_sound_server_passes_by_its_logprobs(request, server, only):
    check = checked(request.getfixturevalue(server), only=only)
    assert (check.verdict, check.payload.shown) == ("pass", "logprobs"), check.reason
    assert sum(one.outcome == "pass" for one in check.behaviours) >= len(only) - 3, check.behaviours
    assert check.metrics["equivalent_bits"] > 7


@pytest.mark.llamacpp
def test_a_sound_ollama_passes(ollama, logs):
    url, create = ollama
    create("sound", real.weights("llamacpp", "q8_0", logs), SYSTEM, *PLAIN)
    check = checked(url, "q8_0", QUICKER, served_model="sound", max_length=512)
    assert check.verdict == "pass", check.reason
    assert check.ran.versions == {"ollama": "0.24.0"}


@pytest.mark.llamacpp
def test_four_bits_on_ollama_do_not_pass_for_bf16(ollama, logs):
    url, create = ollama
    create("small", real.weights("llamacpp", "q4_0", logs), SYSTEM, *PLAIN)
    given = {"served_model": "small", "skip": [*BEHAVIOURS]}
    [check] = quantgate.check(url, model=real.MODEL, max_tokens=16, arg=given).checks
    assert (check.failed_gates, check.metrics["completion_tokens"] < 500) == ({"identity"}, True)
    assert 3.7 < check.metrics["equivalent_bits"] < 5


@pytest.mark.llamacpp
def test_ollamas_own_system_prompt_and_its_cut_context_are_named(ollama, logs):
    url, create = ollama
    create("faulty", real.weights("llamacpp", "q8_0", logs), f"{SYSTEM}. Be very polite.", *PLAIN)
    only = ["prompt_tokens", "long_prompt"]
    check = checked(url, "q8_0", only, served_model="faulty", max_length=1024)
    assert (failed(check), "a hidden system prompt" in check.reason) == (only, True)


@pytest.mark.llamacpp
@pytest.mark.parametrize(
    ("flags", "behaviour"),
    [
        (["--no-jinja", "--chat-template", "vicuna"], "prompt_tokens"),
        (["--special"], "marks"),
        (["--ignore-eos"], "end_token"),
    ],
)
def test_a_fault_in_llama_servers_own_settings_is_named(logs, server_key, flags, behaviour):
    command = ["llama-server", "--model", real.weights("llamacpp", "q8_0", logs), "--threads", 1]
    with real.server([*command, *flags], logs / "faulty-llama-server.log") as url:
        assert failed(checked(url, "q8_0", [behaviour])) == [behaviour]
