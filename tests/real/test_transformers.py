import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support import real

from quantgate.engines.devices import visible_devices

pytestmark = pytest.mark.real


def test_a_planted_fault_fails_and_another_batch_size_passes(real_project, in_this_process):
    model = real.copy_model(real_project.path / "model")
    real_project.configure(
        [{"model": "model", "quantization": "bf16", "ladder": False}],
        drift={"max_prompts": 6, "max_tokens": 8},
        false_alarms=1,
    )
    assert real.verdicts(real_project.run("-k", "drift", "--snapshot-update")) == {"pass"}
    assert real.verdicts(real_project.run("-k", "drift", "--qg-arg=batch_size=4")) == {"pass"}

    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.15.mlp.down_proj.weight"] *= 2
    save_file(tensors, model / "doubled", metadata={"format": "pt"})
    (model / "doubled").replace(model / "model.safetensors")
    checks = real_project.run("-k", "drift")
    assert real.verdicts(checks) == {"fail"}
    assert all(check["changes"][0].startswith("weights: ") for check in checks.values())


def test_two_workers_give_the_verdicts_of_a_serial_run(
    real_project, random_model, monkeypatch, in_this_process
):
    if len(visible_devices().cores) < 2:
        pytest.skip("needs two cores")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    entry = {"model": str(random_model), "quantization": ["bf16", "nf4"]}
    real_project.configure([entry], drift={"max_prompts": 6, "max_tokens": 8})
    assert (
        real_project.pytester.runpytest_subprocess(
            "benchmarks", "-n2", "--benchmark-json=timings.json", "--snapshot-update"
        ).ret
        == 0
    )
    parallel = json.loads(Path("quantgate-results/results.json").read_text())["checks"]
    serial = real_project.run("-k", "drift")
    assert real.verdicts(serial) == {"pass"}
    assert [check["verdict"] for check in parallel] == ["pass", "measured"] * 2
    assert serial["nf4", "drift"]["metrics"]["kl"] == pytest.approx(
        parallel[2]["metrics"]["kl"], rel=0.05
    )
    assert len(json.loads(Path("timings.json").read_text())["benchmarks"]) == 2
