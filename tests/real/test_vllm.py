import pytest
from support import real
from support.project import CHECKOUT

pytestmark = pytest.mark.vllm


def entry(quantization, **more):
    return {
        "engine": "vllm",
        "quantization": quantization,
        "python": real.vllm_python(),
        "args": real.VLLM_ARGS,
        **more,
    }


def test_throughput_and_drift_for_bf16_and_w8a8(real_project):
    real_project.configure(
        [entry(["bf16", "w8a8"])],
        drift={"max_prompts": 6, "max_tokens": 16},
        throughput={"requests": 2, "output_len": 8},
    )
    checks = real_project.run("--snapshot-update")
    assert (len(checks), real.verdicts(checks)) == (4, {"pass"})
    drift, speed = checks["w8a8", "drift"], checks["w8a8", "speed"]["metrics"]
    assert 0.005 < drift["metrics"]["kl"] < 0.1
    assert (drift["ran"]["quantization"], drift["ran"]["kernels"]) == ("w8a8", "quantized")
    assert drift["ran"]["bits_per_weight"] == pytest.approx(8, abs=0.2)
    assert speed["weight_bytes"] < 0.7 * checks["bf16", "speed"]["metrics"]["weight_bytes"]
    for figure in ("prefill_tokens_per_second", "decode_tokens_per_second", "relative_speed"):
        assert speed[figure] > 0


def test_what_vllm_cannot_run_is_explained_and_the_rest_completes(real_project):
    avx2 = {"PYTHONPATH": str(CHECKOUT / "tests" / "support" / "avx2")}
    real_project.configure(
        [entry("w4a16", env=avx2), entry("nf4"), {"quantization": "bf16"}],
        throughput={"requests": 1},
    )
    checks = real_project.run("-k", "throughput", "--qg-rounds=1", "--qg-warmup=0")
    assert [check["verdict"] for check in checks.values()] == ["invalid", "skipped", "pass"]
    assert "needs AVX-512" in checks["w4a16", "speed"]["reason"]
    assert "pip install vllm-bnb-plugin" in checks["nf4", "speed"]["reason"]


def test_an_unknown_argument_is_named(logs):
    with (
        real.engine(
            "vllm", logs, python=real.vllm_python(), args={"max_model_length": 9}
        ) as engine,
        pytest.raises(Exception, match="Did you mean 'max_model_len'"),
    ):
        engine.generate(["Hello"])
