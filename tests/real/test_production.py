"""The `production` preset on real engines, with a random model."""

import pytest
from support import real
from support.traffic import REPAIRED, SPECULATING, WITH_SUPPORT, write_confident_model, write_matrix

import quantgate

SMALL = {"total_tokens": 1000, "max_length": 1024}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_confident_model(tmp_path / "model")


def test_transformers_passes(model, in_this_process):
    write_matrix(model, {"quantization": "fp32"}, SMALL)
    [check] = quantgate.run(kinds=["drift"], update=True).checks
    assert (check.verdict, check.metrics["cache_hit_rate"]) == ("pass", 0), check.reason


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_in_one_process")
def test_vllm_passes_with_its_prefix_cache_and_speculation(model):
    entry = {"engine": "vllm", "python": real.vllm_python(), "env": WITH_SUPPORT}
    write_matrix(model, entry | {"args": real.VLLM_ARGS | SPECULATING | REPAIRED}, SMALL)
    [check] = quantgate.run(kinds=["drift"], update=True).checks
    assert check.verdict == "pass", check.reason
    assert check.metrics["cache_hit_rate"] > 0.5
    assert 0 < check.metrics["acceptance_rate"] < 1


@pytest.mark.llamacpp
def test_llamacpp_passes_with_its_prefix_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"total_tokens": 1, "max_length": 400, "max_tokens": 2, "max_prompts": 2}
    write_matrix(real.MODEL, {"engine": "llamacpp", "quantization": "q8_0"}, keys)
    [check] = quantgate.run(kinds=["drift"], update=True).checks
    assert (check.verdict, check.metrics["cache_hit_rate"] > 0.3) == ("pass", True), check.reason
