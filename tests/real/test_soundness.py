"""The ladder, plain peers and `quantgate check`, on a small model with random weights."""

import json
from pathlib import Path

import pytest
import torch
from support.compress import compress, recipes
from support.tiny import write_architecture

import quantgate
from quantgate.cli.main import main
from quantgate.config.grids import Grid
from quantgate.diagnose.plant import ModelCopy
from quantgate.engines.transformers.rounding import rounded

pytestmark = pytest.mark.usefixtures("in_this_process")
SMALL = {"max_prompts": 8, "max_tokens": 12}
WORDS = ["--max-prompts=8", "--max-tokens=12"]


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def eight_bits(random_model):
    return compress(random_model, Path("eight"), recipes(64)["W8A16"][1])


def test_plain_nf4_is_that_of_bitsandbytes():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    theirs = dequantize_4bit(*quantize_4bit(weights, blocksize=64, quant_type="nf4"))
    assert torch.isclose(rounded(weights, Grid("nf4", 4, 64)), theirs).float().mean() > 0.99


def test_a_recording_keeps_the_ladder_and_holds_later_runs_to_the_peer(random_model):
    options = {"model": random_model, "quant": ["bf16", "nf4"], "kinds": ["drift"], **SMALL}
    first, again = (quantgate.run(update=u, **options).checks[1] for u in (True, False))
    stored = json.loads(next(Path("snapshots").rglob("bf16.json")).read_text())
    rungs = [stored["ladder"]["rungs"][bits][0] for bits in "86543"]
    assert rungs == sorted(rungs)
    assert first.metrics["kl"] == pytest.approx(first.metrics["plain_kl"], rel=0.1)
    assert 3.5 < again.metrics["equivalent_bits"] < 4.7
    limits = {(c.gates[0].limit_source, round(c.gates[0].limit, 4)) for c in (first, again)}
    assert [source for source, _ in limits] == ["peer"]


def test_targets_are_ranked_and_the_broken_one_gets_a_suspect(random_model, eight_bits, capsys):
    mixed = compress(random_model, Path("mixed"), recipes(64)["mixed"][1])
    ModelCopy(eight_bits, Path("broken")).scale_down_proj(2)
    (mixed / "README.md").write_text(f"---\nbase_model: {random_model}\n---\n")
    assert main(["check", "broken", "mixed", "eight", "--card=card.md", *WORDS]) == 1
    screen = capsys.readouterr().out
    verdicts = [line.split()[:2] for line in screen.splitlines() if line[:5] in ("pass:", "fail:")]
    assert [verdict for verdict, _ in verdicts] == ["pass:", "pass:", "fail:"]
    assert verdicts[-1][1] == "broken"
    assert "Likely cause: model.layers.1.mlp.down_proj (weights)" in screen
    assert Path("card.md").read_text().count("✅") == 2
    assert not Path("snapshots").exists()


def test_the_command_that_a_pass_suggests_records_the_build(random_model, eight_bits):
    [check] = quantgate.check(eight_bits, model=random_model, **SMALL).checks
    assert check.metrics["weight_bytes"] == (eight_bits / "model.safetensors").stat().st_size
    words = check.next_steps[0].run.command.split()[1:]
    assert main([*words, "-k", "drift"]) == main([*words[:-1], "-k", "drift"]) == 0


def test_zero_points_that_are_off_by_one_in_one_matrix_are_found(random_model, eight_bits):
    from safetensors.torch import load_file, save_file

    tensors, name = load_file(eight_bits / "model.safetensors"), "model.layers.0.self_attn.q_proj"
    packed = tensors[f"{name}.weight_packed"].view(torch.uint8)
    packed += packed < 255
    save_file(tensors, eight_bits / "model.safetensors", {"format": "pt"})
    [check] = quantgate.check(eight_bits, model=random_model, **SMALL).checks
    assert ("weight_error" in check.failed_gates, check.suspects[0].where) == (True, name)


@pytest.mark.parametrize("method", ["smoothed", "rotated"])
def test_a_sound_checkpoint_whose_weights_were_transformed_passes(random_model, method):
    from llmcompressor.modifiers.transform import SpinQuantModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    first = SmoothQuantModifier() if method == "smoothed" else SpinQuantModifier(rotations=["R1"])
    samples = 4 if method == "smoothed" else 0
    # SpinQuant centres the embeddings, which changes a model as narrow as this one.
    model = ModelCopy(random_model, Path("centred"))
    model._edit(["model.embed_tokens.weight"], lambda rows: rows - rows.mean(1, keepdim=True), "")
    made = compress(model.folder, Path(method), recipes(64)["W8A16"][1], samples, [first])
    [check] = quantgate.check(made, model=model.folder, **SMALL).checks
    assert check.verdict == "pass", check.reason
    assert "weight_error" in {gate.name for gate in check.gates}


def test_a_users_budget_wins(random_model, eight_bits):
    ModelCopy(eight_bits, Path("broken")).scale_down_proj(2)
    Path("quantgate.toml").write_text("[budget.w8a16]\nkl = 50\n")
    assert quantgate.check("broken", model=random_model, **SMALL).ok


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_other_architectures_have_a_peer(family):
    model = write_architecture(Path("model"), family)
    [check] = quantgate.check(model, quant="nf4", **SMALL).checks
    assert check.verdict == "pass", check.reason
    assert check.metrics["kl"] == pytest.approx(check.metrics["plain_kl"], rel=0.5, abs=0.002)


def test_an_offloaded_model_gives_the_same_reference(random_model):
    def recorded(folder, **args):
        options = {"model": random_model, "quant": "bf16", "snapshots": folder, "arg": args or None}
        [check] = quantgate.run(kinds=["drift"], update=True, **options, **SMALL).checks
        stored = json.loads(next(Path(folder).rglob("bf16.json")).read_text())
        return check.ran.settings.get("offloaded"), stored["hash"], stored["ladder"]

    whole, offloaded = recorded("whole"), recorded("offloaded", max_memory_gib=0.0001)
    assert (whole[0], offloaded[0], whole[1:]) == (None, "true", offloaded[1:])


def test_a_model_that_fails_while_it_is_rounded_is_not_excused(random_model, monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr("quantgate.engines.transformers.rounding.rounded", out_of_memory)
    options = {"model": random_model, "quant": "bf16", "kinds": ["drift"], **SMALL}
    [check] = quantgate.run(update=True, **options).checks
    assert (check.verdict, "`ladder = false`" in check.reason) == ("invalid", True)
