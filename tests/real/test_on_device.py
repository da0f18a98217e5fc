"""The paths that depend on the device, on generated models. `pytest -m gpu` runs them on CUDA.

They run on the CPU too, so that a first run on a GPU meets only what is particular to it.
"""

import json
import os
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import tomli_w
import torch
from support import real
from support.tiny import write_architecture

import quantgate
from quantgate.checkpoints.fetch import detect_label
from quantgate.cli.main import main
from quantgate.config.settings import Settings
from quantgate.engines.devices import visible_devices
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store

ON_CUDA = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no CUDA device"),
]
TRANSFORMERS = ["cpu", pytest.param("cuda", marks=ON_CUDA)]
VLLM = [pytest.param("cpu", marks=pytest.mark.vllm), pytest.param("cuda", marks=ON_CUDA)]
# The GPU's kernels need wider layers.
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 64}


@pytest.fixture
def configure(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def configure(architecture, *entries):
        sizes = {**WIDE, "initializer_range": 0.04} if device == "cuda" else {}
        sizes |= {"moe_intermediate_size": 256} if sizes and "moe" in architecture else {}
        model = write_architecture(Path(architecture), architecture, **sizes)
        matrix = {
            "variants": [{"model": str(model), **entry} for entry in entries],
            "drift": {"max_prompts": 34 if device == "cuda" else 6, "max_tokens": 8},
            "throughput": {"requests": 2, "output_len": 4, "rounds": 1},
        }
        Path("quantgate.toml").write_text(tomli_w.dumps(matrix))

    return configure


GREEN = {"drift": "pass", "speed": "measured"}


def passing(**options):
    """The checks by build and kind, all of which have passed."""
    checks = quantgate.run(strict=True, **options).checks
    assert [(c.variant, c.reason) for c in checks if c.verdict != GREEN[c.kind]] == []
    return {(check.build, check.kind): check for check in checks}


def show(capsys, device, text):
    if device == "cuda":
        with capsys.disabled():
            print(f"\n{torch.cuda.get_device_name()}\n{text}")


@pytest.mark.parametrize("device", TRANSFORMERS)
@pytest.mark.usefixtures("in_this_process")
def test_transformers_records_gates_and_times(configure, device):
    names = ["bf16", "fp16", "nf4", "int8", "w4a16", "fp8"]
    configure("llama", {"quantization": names, "args": {"device": device}})
    passing(kinds=["drift"], update=True)
    checks = passing()
    for name in names:
        timed = checks[name, "speed"]
        assert (timed.ran.device_type, timed.ran.quantization) == (device, name)
        assert timed.metrics["peak_memory_bytes"] > timed.metrics["weight_bytes"]


@pytest.mark.parametrize("device", TRANSFORMERS)
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
@pytest.mark.usefixtures("in_this_process")
def test_harmless_changes_pass_and_a_fault_fails(configure, device, architecture, capsys):
    configure(architecture, {"quantization": ["bf16", "nf4"], "args": {"device": device}})
    status = main(
        ["selftest", "--only=reload,batch,kernel,precision,layer-2bit", "--max-prompts=34"]
    )
    show(capsys, device, capsys.readouterr().out)
    trials = json.loads(Path("quantgate-results/selftest/selftest.json").read_text())["trials"]
    assert (status, [trial["outcome"] for trial in trials]) == (0, [*["quiet"] * 4, "caught"]), (
        " | ".join([trial["reason"] for trial in trials])
    )


@pytest.mark.parametrize("device", TRANSFORMERS)
@pytest.mark.usefixtures("in_this_process")
def test_a_mixture_of_experts_is_tuned_and_passes(configure, device):
    configure("qwen3_moe", {"quantization": ["bf16", "w4a16"], "args": {"device": device}})
    assert main(["tune", "--quant=w4a16", "--max-bits=7", "--out=tuned"]) == 0
    *_, tuned = passing(config="tuned/quantgate.toml", kinds=["drift"], update=True).values()
    assert (tuned.ran.device_type, 5 < tuned.ran.bits_per_weight <= 7) == (device, True)


@pytest.mark.parametrize("device", TRANSFORMERS[1:])
@pytest.mark.usefixtures("in_this_process")
def test_sparse_kernels(configure, device):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("2:4 kernels need Ampere or later")
    configure("llama", {"quantization": ["bf16", "sparse24"], "args": {"sparse_kernels": True}})
    checks = passing(update=True)
    sparse, dense = (checks[name, "speed"].ran for name in ("sparse24", "bf16"))
    assert sparse.kernels == "sparse"
    assert sparse.weight_bytes < 0.8 * dense.weight_bytes


@pytest.mark.parametrize("device", TRANSFORMERS[1:])
def test_the_gpus_that_torch_sees_are_found(device):
    gpus = visible_devices().gpus
    # CUDA shows a process only one MIG slice.
    assert len(gpus) == torch.cuda.device_count() or gpus[0].startswith("MIG-")


def on_vllm(device, quantization, **args):
    if device == "cpu":
        python, args = real.vllm_python(), real.VLLM_ARGS | args
        env = {**real.ON_LOOPBACK, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    elif find_spec("vllm"):
        python, env = sys.executable, real.ON_LOOPBACK
        args = {"max_model_len": 1024, "max_num_seqs": 16, "gpu_memory_utilization": 0.3, **args}
    else:
        pytest.skip("vLLM is not installed: `tox -e gpu` installs it")
    entry = {"engine": "vllm", "quantization": quantization, "python": python, "env": env}
    return {**entry, "args": args}


@pytest.mark.parametrize("device", VLLM)
def test_vllm_records_and_times(configure, device, capsys):
    # On a CPU without VNNI, vLLM's int8 kernel drifts 60 times as far as plain rounding does here.
    budget = {"budget": {"kl": 0.05}} if device == "cpu" else {}
    # From 0.35, vLLM runs Llama and Qwen2 through transformers' own model code.
    plain, quantized = (
        on_vllm(device, name, model_impl="transformers") for name in ("bf16", "w8a8")
    )
    configure("llama", plain, quantized | budget)
    checks = passing(update=True)
    drift, speed = checks["w8a8", "drift"], checks["w8a8", "speed"].metrics
    show(capsys, device, f"vLLM, w8a8: logprob noise {drift.payload.logprob_noise}")
    assert (drift.ran.device_type, drift.ran.kernels) == (device, "quantized")
    assert drift.ran.format.schemes[0].run_as == "w8a8"
    # Up to two 32-bit numbers for each row, which weigh much in rows of 64.
    assert 8 < drift.ran.bits_per_weight < 9
    assert drift.metrics["kl"] > 0
    assert speed["weight_bytes"] < 0.75 * checks["bf16", "speed"].metrics["weight_bytes"]
    for figure in ("prefill_tokens_per_second", "decode_tokens_per_second", "relative_speed"):
        assert speed[figure] > 0
    if device == "cuda":  # The KV cache takes most of the 30% that vLLM is given.
        assert speed["peak_memory_bytes"] > 0.1 * torch.cuda.mem_get_info()[1]


@pytest.mark.parametrize("device", VLLM)
def test_tensor_parallelism_agrees_with_one_worker_and_a_bad_block_is_named(configure, device):
    if (torch.cuda.device_count() if device == "cuda" else os.cpu_count()) < 2:
        pytest.skip("needs two devices")
    two = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp", "enforce_eager": True}
    configure("qwen2", on_vllm(device, "bf16", enforce_eager=True))
    [one] = passing(kinds=["drift"], update=True).values()
    settings = Settings.at({}, Path.cwd())
    matrix = settings.matrix(detect_label)
    [variant] = matrix.variants.values()
    with (
        Runner(matrix, Store(settings.snapshots, settings.out)) as runner,
        runner.load(replace(variant, args=variant.args | two)) as build,
    ):
        [spec] = runner.plan(variant, ["drift"])
        split = runner.run(spec, build)
        assert (split.verdict, len(split.blocks)) == ("pass", 4)
        assert split.ran.device.startswith("2 x ")
        assert split.ran.bits_per_weight == pytest.approx(one.ran.bits_per_weight, abs=0.05)

        build.engine._call("planting a fault", "scale_block", "model.layers.1.mlp", 1.25)
        build._drift.clear()
        faulty = runner.run(spec, build)
        assert (faulty.verdict, faulty.suspects[0].where) == ("fail", "model.layers.1.mlp")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_CUDA)])
@pytest.mark.parametrize(("share", "mode"), [(0.3, "resident"), (0.7, "asleep")])
def test_two_builds_on_vllm_are_timed_in_few_loads(configure, device, share, mode):
    entry = on_vllm(device, "bf16", gpu_memory_utilization=share, enforce_eager=True)
    configure("llama", entry, entry | {"name": "new", "speed_against": "bf16"})
    _, check = quantgate.run(kinds=["speed"]).checks
    how = check.payload.interleaved["bf16"]
    assert (how.mode, how.fell_back) == (mode, None)
    assert check.verdict in ("pass", "inconclusive")


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_CUDA)])
@pytest.mark.skipif(bool(torch.version.hip), reason="NVML is NVIDIA's")
def test_nvml_gives_the_energy_and_sees_a_neighbour(configure, device, capsys):
    configure("llama", {"engine": "transformers", "quantization": "bf16"})

    def timed():
        return quantgate.run(kinds=["speed"], output_len=1000).checks[0]

    alone = timed()
    show(capsys, device, f"NVML: {alone.timing.gpu}, {alone.metrics['joules_per_token']} J/token")
    # An earlier test may have left this process on the GPU.
    assert "shared" in alone.timing.gpu or alone.metrics["joules_per_token"] > 0
    torch.ones(1, device=device)
    beside = timed()
    assert ("shared" in beside.timing.gpu, beside.metrics["joules_per_token"]) == (True, None)
