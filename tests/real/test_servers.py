"""The `openai` engine against real servers, beyond the conformance suite."""

import pytest
from support import real

from quantgate import EngineError, Prompt
from quantgate.drift.kl import divergence

SERVERS = [
    pytest.param("vllm_server", marks=pytest.mark.vllm),
    pytest.param("llama_server", marks=pytest.mark.llamacpp),
]
SMALL = {"requests": 2, "input_len": 40, "output_len": 6, "rounds": 2}
OPEN_LOOP = {**SMALL, "name": "open", "request_rate": 4, "slo": {"ttft": 60}, "rounds": 1}


@pytest.mark.parametrize("server", SERVERS)
def test_drift_throughput_and_serving_twice_over(request, real_project, server):
    url = request.getfixturevalue(server)
    real_project.configure(
        [{"engine": "openai", "quantization": "bf16", "args": {"base_url": url}}],
        drift={"max_prompts": 5, "max_tokens": 8},
        throughput=[SMALL, {"name": "serve", "concurrency": [1, 2], **SMALL}, OPEN_LOOP],
    )
    assert real.verdicts(real_project.run("--snapshot-update")) == {"pass", "measured"}
    # The server's prefix cache is warm now, and must not serve these rounds.
    checks = real_project.run("--junitxml=junit.xml")
    assert (len(checks), real.verdicts(checks)) == (5, {"pass", "measured"})
    serving = checks["bf16", "serve-c2"]["metrics"]
    assert (serving["errors"], serving["output_tokens"]) == (0, 12)
    assert 0 < serving["tpot_p50"] < serving["latency_p50"]
    assert checks["bf16", "open-r4"]["metrics"]["slo_attainment"] == 1
    written = [file.read_bytes() for file in real_project.path.rglob("*") if file.is_file()]
    assert real.KEY.encode() not in b"".join(written)


@pytest.mark.parametrize(
    ("server", "route"),
    [
        pytest.param("vllm_server", "echo", marks=pytest.mark.vllm),
        pytest.param("vllm_server", "stepwise", marks=pytest.mark.vllm),
        pytest.param("llama_server", "stepwise", marks=pytest.mark.llamacpp),
    ],
)
def test_the_lesser_scoring_routes_agree_with_the_best(request, logs, server, route):
    url = request.getfixturevalue(server)
    prompts = [Prompt(text="The river flows past the"), Prompt(text="def add(a, b):")]
    scored = []
    for args in ({}, {"scoring": route}):
        with real.engine("openai", logs, args={"base_url": url, **args}) as engine:
            scored.append(
                sum(engine.score(prompts, [" old stone mill.", "\n    return a + b"]), ())
            )
            assert engine.generate(prompts[:1], max_tokens=3)[0].n_tokens == 3
    found = divergence(*map(real.as_arrays, scored))
    assert found.kl.max() < 0.02
    assert found.mass.min() > 0.1


@pytest.mark.parametrize("server", SERVERS)
def test_a_wrong_key_is_named_and_not_shown(request, logs, monkeypatch, server):
    url = request.getfixturevalue(server)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-the-right-one")
    with real.engine("openai", logs, args={"base_url": url}) as engine:
        with pytest.raises(EngineError, match=r"rejected the key in \$OPENAI_API_KEY") as raised:
            engine.generate(["Hello"])
    assert "sk-not" not in str(raised.value)


@pytest.mark.llamacpp
def test_a_server_whose_size_belies_the_label_is_invalid(llama_server, logs):
    with real.engine("openai", logs, "q4_k_m", args={"base_url": llama_server}) as engine:
        with pytest.raises(EngineError, match="labelled q4_k_m, but the loaded weights are 32"):
            engine.generate(["Hello"])
