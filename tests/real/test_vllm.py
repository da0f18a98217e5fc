import pytest
from support import real
from support.project import CHECKOUT
from support.tiny import write_architecture

pytestmark = pytest.mark.vllm


def entry(quantization, **more):
    return {
        "engine": "vllm",
        "quantization": quantization,
        "python": real.vllm_python(),
        "args": real.VLLM_ARGS,
        **more,
    }


def test_what_vllm_cannot_run_is_explained_and_the_rest_completes(real_project, tmp_path):
    avx2 = {"PYTHONPATH": str(CHECKOUT / "tests" / "support" / "avx2")}
    model = {"model": str(write_architecture(tmp_path / "llama", "llama"))}
    real_project.configure(
        [
            entry("w4a16", env=avx2, **model),
            entry("nf4", **model),
            {"quantization": "bf16", **model},
        ],
        throughput={"requests": 1},
    )
    checks = real_project.run("-k", "throughput", "--qg-rounds=1", "--qg-warmup=0")
    assert [check["verdict"] for check in checks.values()] == ["invalid", "skipped", "measured"]
    assert "needs AVX-512" in checks["w4a16", "speed"]["reason"]
    assert "pip install vllm-bnb-plugin" in checks["nf4", "speed"]["reason"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"max_model_length": 9}, "Did you mean 'max_model_len'"),
        ({"data_parallel_size": 2}, "cannot run data_parallel_size"),
        ({"distributed_executor_backend": "ray"}, "no Ray back end on cpu"),
    ],
)
def test_an_argument_that_cannot_work_is_named(logs, args, words):
    with (
        real.engine("vllm", logs, python=real.vllm_python(), args=args) as engine,
        pytest.raises(Exception, match=words),
    ):
        engine.generate(["Hello"])
