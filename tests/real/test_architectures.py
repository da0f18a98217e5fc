"""Today's architectures, as random two-layer models from transformers' own config classes."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.tiny import ARCHITECTURES, write_architecture

import quantgate
from quantgate.diagnose.plant import ModelCopy

pytestmark = pytest.mark.usefixtures("in_this_process")
SMALL = {"kinds": ["drift"], "max_prompts": 5, "max_tokens": 4}
# By the names in the saved files, which is not how quantgate finds them.
LEFT_ALONE = re.compile(r"\.(gate|router)\.|vision|visual|projector")
COMPOSITE = [
    name for name, config in ARCHITECTURES.items() if re.search("expert|vision", str(config))
]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANTGATE_CACHE", str(tmp_path / "cache"))


def verdicts(results):
    return {check.quantization: check.verdict for check in results.checks}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_records_passes_and_fails_on_a_planted_fault(name):
    model = write_architecture(Path("sound", name).absolute(), name)
    ModelCopy(model, Path("faulty", name)).scale_down_proj(4)
    assert quantgate.run(model=model, quant=["bf16", "nf4"], update=True, **SMALL).ok
    assert verdicts(quantgate.run(model=model, quant="nf4", **SMALL)) == {"nf4": "pass"}
    assert verdicts(quantgate.run(model=f"faulty/{name}", quant="nf4", **SMALL)) == {"nf4": "fail"}


def build(model, quantization, **recipe):
    """Its drift check, and the tensors of the model and of the checkpoint."""
    entry = f'model = "{model}"\nquantization = ["bf16", "{quantization}"]'
    recipe = "\n".join(f"recipe.{key} = {json.dumps(value)}" for key, value in recipe.items())
    Path("quantgate.toml").write_text(f"[[variants]]\n{entry}\n{recipe}")
    _, check = quantgate.run(update=True, allow_inconclusive=True, **SMALL).checks
    # Random routers flip so easily that five prompts may be too few for later runs to pass.
    undecided = {gate.name for gate in check.gates if gate.verdict != "pass"}
    assert (check.update, undecided - {"power"}) == ("stored", set()), check.reason
    [folder] = Path("cache").glob(f"**/*{quantization}*/config.json")
    return check, *(load_file(f / "model.safetensors") for f in (model, folder.parent))


@pytest.mark.parametrize("name", COMPOSITE)
def test_it_builds_to_w4a16_with_routers_and_towers_intact(name):
    check, before, after = build(write_architecture(Path(name), name), "w4a16")
    kept = [key for key in before if LEFT_ALONE.search(key)]
    assert kept
    assert all(torch.equal(before[key], after[key]) for key in kept)
    assert check.ran.quantization == "w4a16"
    assert 4 < check.ran.bits_per_weight < 5.2
    assert 0 < check.metrics["kl"] < 1.5 * check.metrics["plain_kl"]


@pytest.mark.parametrize(
    ("name", "quantization"),
    [("gemma3", "gptq"), ("qwen3_moe", "nvfp4"), ("qwen3_moe", "w8a8"), ("qwen2", "mxfp4")],
)
def test_calibration_and_activations(name, quantization):
    model = write_architecture(Path(name), name)
    check, _, _ = build(model, quantization, samples=2, sample_tokens=32)
    assert 0 < check.metrics["kl"] < 0.2
    # transformers' fused experts take no hook on their inputs.
    assert ("but ran as" in " ".join(check.notes)) == (name == "qwen3_moe")


def test_a_recipe_leaves_alone_what_it_is_told_to():
    model = write_architecture(Path("m"), "qwen3_moe")
    ignore = ["model.layers.0", r"re:.*\.o_proj"]
    check, _, after = build(model, "w8a16", ignore=ignore)
    packed = {key for key in after if key.endswith("weight_packed")}
    assert len(packed) == 3 + 4 * 3
    assert not [key for key in packed if ".layers.0." in key or "o_proj" in key]
    assert "of the weights in its blocks are quantized" in " ".join(check.notes)
    with pytest.raises(AssertionError, match=r"'model\.layer\.0' matches no layer"):
        build(model, "w4a16", ignore=["model.layer.0"])


def test_bits_per_weight_count_the_experts_that_nf4_leaves_dense():
    sizes = {"moe_intermediate_size": 128, "num_experts": 16}
    model = write_architecture(Path("experts"), "qwen3_moe", **sizes)
    _, check = quantgate.run(model=model, quant=["bf16", "nf4"], update=True, **SMALL).checks
    assert check.metrics["bits_per_weight"] == pytest.approx(15.6, abs=0.1)
    assert "only 4% of the weights in its blocks are quantized" in " ".join(check.notes)
