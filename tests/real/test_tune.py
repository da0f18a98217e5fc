"""`quantgate tune` and `explain`'s attribution, on tiny random models."""

import json
import re
import shutil
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
from support import real
from support.data import write_rows
from support.tiny import write_architecture, write_random_model

from quantgate import Variant
from quantgate.cli.main import main
from quantgate.diagnose.sensitivity.client import Sensitivities
from quantgate.diagnose.sensitivity.estimator import Estimator
from quantgate.diagnose.tune.targets import Compressed
from quantgate.progress import silent

pytestmark = pytest.mark.real
PROMPTS = ["--prompts=prompts.jsonl", "--max-tokens=8"]


@pytest.fixture(autouse=True)
def _project(pytester, in_this_process, monkeypatch):
    monkeypatch.setenv("QUANTGATE_CACHE", str(pytester.path / "cache"))
    rows = [{"prompt": f"Tell me about the number {n * 37}."} for n in range(16)]
    write_rows(pytester.path / "prompts.jsonl", rows)


@pytest.fixture
def model(pytester):
    """One matrix has an outlier in each group, so that it is quantized far more coarsely."""
    from safetensors.torch import load_file, save_file

    file = write_random_model(pytester.path / "model") / "model.safetensors"
    weights = load_file(file)
    weights["model.layers.1.mlp.down_proj.weight"][:, ::32] = 1.0
    weights["model.layers.1.mlp.up_proj.weight"][::32] *= 0.01
    save_file(weights, file, {"format": "pt"})
    return file.parent


def tune(model, quantization, *options, out="tuned"):
    words = [f"--model={model}", f"--quant={quantization}", f"--out={out}"]
    return main(["tune", *words, *PROMPTS, *options])


def gated(out="tuned"):
    """The tuned build's drift check, by the matrix that was written for it."""
    import quantgate

    results = quantgate.run(f"{out}/quantgate.toml", kinds=["drift"], update=True)
    assert results.ok
    return results.checks[-1]


def widths(folder):
    """Of each module in a compressed-tensors checkpoint, by its config."""
    config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]

    def width(name):
        groups = config["config_groups"].values()
        [group] = [g for g in groups if any(re.match(t[3:], name) for t in g["targets"])]
        return group["weights"]["num_bits"]

    return width


def test_a_size_budget_goes_where_it_matters_and_the_gate_confirms_it(model, capsys):
    assert tune(model, "w4a16", "--max-bits=6.3") == 0
    said = capsys.readouterr().out
    check = gated()
    assert f"KL {check.metrics['kl']:.4f} at {check.metrics['bits_per_weight']:.2f} bits" in said
    assert (check.quantization, 6 < check.metrics["bits_per_weight"] <= 6.3) == ("mixed", True)
    width = widths("tuned/checkpoint")
    assert width("model.layers.1.mlp.down_proj") == 8
    for layer in (0, 1):
        assert len({width(f"model.layers.{layer}.self_attn.{x}_proj") for x in "qkv"}) == 1
    curve = [float(kl) for kl in re.findall(r"(\S+) +(?:estimated|measured)", said)]
    assert curve == sorted(curve, reverse=True)
    assert sorted(f.name for f in Path("tuned").iterdir()) == [
        "checkpoint",
        "quantgate.toml",
        "recipe.yaml",
    ]
    assert check.workload == "held-out-tuned"
    assert tune(model, "w4a16", "--max-bits=7", "--engine=llamacpp", out="other") == 2
    assert "llamacpp does not load w4a16" in capsys.readouterr().err
    assert tune(model, "w4a16", "--max-bits=7") == 2
    assert "exists, and is not overwritten" in capsys.readouterr().err


def test_the_recipe_gives_the_same_checkpoint_without_quantgate(model):
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM

    assert tune(model, "w4a16", "--max-bits=5.5") == 0
    alone = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
    oneshot(model=alone, recipe="tuned/recipe.yaml")
    alone.save_pretrained("alone", save_compressed=True)
    ours, theirs = (Path(f, "model.safetensors") for f in ("tuned/checkpoint", "alone"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("quantization", ["gptq", "awq"])
def test_a_kl_budget_is_met_by_the_calibrated_methods(model, quantization):
    Path("quantgate.toml").write_text(
        f'[[variants]]\nmodel = "{model}"\nquantization = ["bf16", "{quantization}"]\n'
        "recipe = { samples = 2, sample_tokens = 64 }"
    )
    assert tune(model, quantization, "--max-kl=0.02") == 0
    check = gated()
    assert (check.metrics["kl"] <= 0.02, check.metrics["bits_per_weight"] < 8) == (True, True)
    assert quantization.upper() in Path("tuned/recipe.yaml").read_text()
    written = tomllib.loads(Path("tuned/quantgate.toml").read_text())
    assert written["variants"][1]["budget"] == {"kl": 0.02}
    assert {entry["model"] for entry in written["variants"]} == {"./../model"}


@pytest.mark.parametrize("budget", ["--max-bits=4", "--max-kl=1e-7"])
def test_a_budget_that_cannot_be_met_is_refused_with_one_that_can(model, capsys, budget):
    assert tune(model, "w4a16", budget) == 2
    nearest = re.search(r"can be met is (--max-\w+) (\d+\.\d+)", capsys.readouterr().err)
    assert not Path("tuned/checkpoint").exists()
    assert tune(model, "w4a16", *nearest.groups()) == 0


def test_a_killed_run_resumes_with_nothing_measured_again(model, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Compressed, "build", die)
        assert tune(model, "w4a16", "--max-bits=5") == 130
    monkeypatch.setattr(Estimator, "__init__", die)
    assert tune(model, "w4a16", "--max-bits=5") == 0


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "gemma3", "qwen3_5"])
def test_experts_towers_and_hybrids_are_tuned_and_load(pytester, family, capsys):
    model = write_architecture(pytester.path / family, family)
    assert tune(model, "w4a16", "--max-bits=7") == 0
    bits = float(re.search(r"at (\S+) bits", capsys.readouterr().out)[1])
    assert 5 < bits <= 7


def test_what_engines_fuse_is_found_by_its_shared_input(pytester):
    model = write_architecture(pytester.path / "model", "qwen3_5")
    variant = Variant(engine="transformers", model=str(model), quantization="w4a16")
    with closing(Sensitivities(variant, model, pytester.path / "log", silent)) as found:
        groups = {}
        for weight in found.layout.weights:
            groups.setdefault(weight.group, set()).add(weight.name.rpartition(".")[2])
    assert {"q_proj", "k_proj", "v_proj"} in groups.values()
    assert {"gate_proj", "up_proj"} in groups.values()
    assert {"o_proj"} in groups.values()
    assert any({"in_proj_qkv", "in_proj_z"} <= group for group in groups.values())


@pytest.mark.parametrize("quantization", ["w4a16", "nf4", "awq"])
def test_explain_shares_out_a_builds_drift_and_the_report_draws_it(model, quantization, capsys):
    texts = (
        "The harbour was dredged twice in the nineteenth century, first for coal barges.",
        "A cell membrane is a double layer of lipids with proteins set into it.",
    )
    write_rows(Path("texts.jsonl"), [{"text": text} for text in texts])
    Path("quantgate.toml").write_text(
        f'[[variants]]\nmodel = "{model}"\nquantization = ["bf16", "{quantization}"]\n'
        'recipe = { calibration = "texts.jsonl", sample_tokens = 64 }\n'
        f"[budget.{quantization}]\nkl = 1e-3"
    )
    assert main(["run", "-k", "drift", "--snapshot-update", *PROMPTS]) == 1
    assert main(["explain", *PROMPTS]) == 0
    said = " ".join(capsys.readouterr().out.split())
    # AWQ is made to take the outliers away.
    assert ("By module: model.layers.1.mlp.down_proj" in said) is (quantization != "awq")
    assert ("A group size of 32 divides every layer" in said) is (quantization != "nf4")
    # Estimates leave out errors that add up across positions, as in this model's flat attention.
    # nf4 rounds the outliers well, so those are a large part of its KL.
    least = 50 if quantization == "nf4" else 70
    assert least < int(re.search(r"which is (\d+)% of the measured KL", said)[1]) < 140
    assert main(["report", "quantgate-results", "--html=report.html"]) == 0
    assert "Where the drift comes from" in Path("report.html").read_text()
    assert main(["explain", "--no-attribution", *PROMPTS]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert ("no accepted snapshot, so whether" in said, "reproduce.py" in said) == (True, False)


def test_a_checkpoint_with_one_coarse_module_has_all_its_drift_there(model, capsys):
    from safetensors.torch import load_file, save_file

    from quantgate.checkpoints.builders import rounded

    folder = Path(shutil.copytree(model, "mine"))
    weights, name = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.v_proj"
    weights[f"{name}.weight"] = rounded(weights[f"{name}.weight"], 3)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    words = [f"--model={model}", "--checkpoint=own=mine", *PROMPTS]
    main(["run", "-k", "drift", "--snapshot-update", "--quant=bf16,own", *words])
    assert main(["explain", "--quant=own", *words]) == 0
    assert f"By module: {name} 100.0%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.vllm
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "mixtral"])
def test_vllms_own_classes_give_each_fused_layer_its_scheme(pytester, family):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "head_dim": 128}
    sizes |= {"moe_intermediate_size": 256} if family == "qwen3_moe" else {}
    assert (
        tune(write_architecture(pytester.path / family, family, **sizes), "w4a16", "--max-bits=6.5")
        == 0
    )
    experts = {"qwen3_moe": "mlp.experts", "mixtral": "block_sparse_moe.experts"}.get(family)
    fused = {"self_attn.qkv_proj": "self_attn.k_proj", "self_attn.o_proj": "self_attn.o_proj"}
    fused |= {experts: f"{experts}.1.w2"} if experts else {"mlp.gate_up_proj": "mlp.up_proj"}
    width, layers = widths("tuned/checkpoint"), [f"model.layers.{n}" for n in range(4)]
    expected = {f"{at}.{k}": f"int{width(f'{at}.{v}')}" for at in layers for k, v in fused.items()}
    assert {*expected.values()} == {"int4", "int8"}
    assert real.in_official_vllm(90, "tuned/checkpoint/config.json", *expected) == expected


@pytest.mark.llamacpp
def test_a_gguf_file_is_tuned_gated_and_explained(capsys):
    words = [f"--model={real.MODEL}", "--quant=q4_k_m", "--max-bits=5.2", "--widths=4,8"]
    assert main(["tune", *words, "--out=tuned", *PROMPTS, "--max-prompts=4", "--max-tokens=4"]) == 0
    check = gated()
    assert 5.1 < check.metrics["bits_per_weight"] <= 5.2
    assert f"KL {check.metrics['kl']:.4f}" in capsys.readouterr().out
    assert len(Path("tuned/tensor-types.txt").read_text().splitlines()) == 30 * 7
    assert main(["explain", "--config=tuned/quantgate.toml"]) == 0
    assert "The estimates of its 210 modules" in " ".join(capsys.readouterr().out.split())
