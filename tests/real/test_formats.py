"""Checkpoints that other people's scripts made, gated on transformers with no label."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.compress import compress, recipes
from support.tiny import write_architecture, write_random_model
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import quantgate
from quantgate.cli.main import main

pytestmark = pytest.mark.usefixtures("in_this_process")
SMALL = {"kinds": ["drift"], "max_prompts": 5, "max_tokens": 4}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gate(model, checkpoint, **options):
    options = SMALL | options
    return quantgate.run(model=model, checkpoint=checkpoint, update=True, **options).checks[-1]


def declare(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def bits_on_disk(model, checkpoint):
    def tensors(folder):
        stored = load_file(folder / "model.safetensors")
        return [tensor for name, tensor in stored.items() if "_proj" in name]

    return 8 * sum(t.nbytes for t in tensors(checkpoint)) / sum(t.numel() for t in tensors(model))


def test_one_command_gates_five_checkpoints_each_with_its_bits():
    # Neither width is a multiple of FP8_BLOCK's 128.
    model = write_random_model(Path("model"), hidden_size=192, intermediate_size=320)
    made = {name: compress(model, Path(name), how) for name, (_, how) in recipes(64).items()}
    words = ["run", "--model=model", "--max-prompts=5", "--max-tokens=4", "-k", "drift"]
    words += [f"--checkpoint={name}" for name in made]
    assert main([*words, "--snapshot-update"]) == main(words) == 0
    checks = json.loads(Path("quantgate-results/results.json").read_text())["checks"]
    assert {c["name"]: c["quantization"] for c in checks} == {
        name: label for name, (label, _) in recipes(64).items()
    }
    for check in checks:
        expected = bits_on_disk(model, made[check["name"]])
        assert check["metrics"]["bits_per_weight"] == pytest.approx(expected, abs=0.02)
    kl = {check["name"]: check["metrics"]["kl"] for check in checks}
    assert 0 < kl["W8A16"] < kl["FP8_BLOCK"] < kl["mixed"] < kl["MXFP4A16"]


def test_w4a8_is_told_from_fp8(random_model):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    check = gate(random_model, compress(random_model, Path("c"), {"config_groups": {"g": group}}))
    assert (check.quantization, check.ran.quantization, check.verdict) == ("w4a8", "w4a8", "pass")


def test_a_quantized_kv_cache_is_run_and_reported(random_model):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    check = gate(random_model, compress(random_model, Path("c"), {"kv_cache_scheme": cache}, 2))
    assert (check.quantization, check.ran.format.kv_cache, check.verdict) == ("kv8", "fp8", "pass")
    assert check.metrics["kl"] > 1e-5


def test_an_unknown_format_is_judged_on_its_outputs(random_model):
    folder = shutil.copytree(random_model, Path("c"))
    declare(folder, {"quant_method": "next-years"})
    tensors = load_file(folder / "model.safetensors")
    coarse = {name: (tensor * 64).round() / 64 for name, tensor in tensors.items()}
    save_file(coarse, folder / "new", metadata={"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    check = gate(random_model, folder)
    assert (check.quantization, check.verdict) == ("unknown", "pass")
    assert (
        "(next-years). It is judged on its outputs, and its label is unverified" in check.notes[0]
    )


def test_a_format_that_transformers_would_load_without_its_scales_is_refused(random_model):
    folder = shutil.copytree(random_model, Path("c"))
    declare(folder, {"quant_method": "modelopt", "quant_algo": "FP8"})
    check = gate(random_model, folder)
    assert check.verdict == "invalid"
    assert "cannot load modelopt's fp8: run it on the vllm engine" in check.reason


def test_a_bitsandbytes_checkpoint(random_model):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(random_model, quantization_config=config)
    model.save_pretrained("c")
    check = gate(random_model, "c")
    assert (check.quantization, check.ran.bits_per_weight, check.verdict) == ("nf4", 4.5, "pass")
    assert "tokenizer.json is missing" in " ".join(check.notes)


def test_native_mxfp4_is_seen_though_transformers_expands_it():
    model = write_architecture(Path("model"), "gpt_oss")
    tensors, random = load_file(model / "model.safetensors"), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, columns, rows = tensors.pop(name).shape
        shape = (experts, rows, columns // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=random).byte()
        tensors[f"{name}_scales"] = torch.full(shape, 121).byte()
    save_file(tensors, model / "new", metadata={"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    declare(model, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    # Such a model is only published so. Expanded, it is its own reference.
    check = gate(model, model)
    assert (check.quantization, check.ran.kernels, check.verdict) == (
        "mxfp4a16",
        "expanded",
        "pass",
    )
    assert check.ran.format.schemes[0].share == pytest.approx(0.75, abs=0.01)


def test_a_model_that_is_published_in_fp8_is_expanded_on_every_gpu(monkeypatch):
    model = write_random_model(Path("model"), hidden_size=128, intermediate_size=128)
    tensors = load_file(model / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
    save_file(tensors, model / "new", metadata={"format": "pt"})
    (model / "new").replace(model / "model.safetensors")
    declare(
        model,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    )
    # On a GPU with FP8 kernels, this step leaves the weights as they are.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    [check] = quantgate.run(model=model, quant="bf16", update=True, **SMALL).checks
    assert (check.verdict, check.ran.quantization) == ("pass", "bf16"), check.reason
