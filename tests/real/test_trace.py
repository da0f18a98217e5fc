"""The layer trace, suspects and `explain`, on transformers with tiny random models."""

import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tomli_w
from safetensors.torch import load_file, save_file
from support.tiny import ARCHITECTURES, write_architecture, write_random_experts, write_random_model

import quantgate
from quantgate.cli.main import main
from quantgate.diagnose.plant import ModelCopy
from quantgate.engines.provenance import NOT_RECORDED
from quantgate.engines.transformers import SPEC
from quantgate.engines.transformers.adapter import TransformersAdapter

pytestmark = pytest.mark.usefixtures("in_this_process")
DOWN = "model.layers.2.mlp.down_proj.weight"
# The default limit, which hides a fault of 4%. The calibrated one sees it on some CPUs.
UNCALIBRATED = {"own_logprob": 0.045}


def configure(**entry):
    matrix = {
        "variants": [{"model": "model", "quantization": ["bf16", "nf4"], **entry}],
        "drift": {"max_prompts": 6, "max_tokens": 6},
    }
    Path("quantgate.toml").write_text(tomli_w.dumps(matrix))


def gate(quant="nf4", **options):
    [check] = quantgate.run(kinds=["drift"], quant=quant, **options).checks
    return check


@pytest.fixture(scope="module")
def recordings():
    return []


@pytest.fixture
def model(tmp_path, monkeypatch, recordings, tmp_path_factory):
    """A recorded project, whose model can be edited."""
    if not recordings:
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("recorded"))
        ModelCopy(write_random_model(Path("source"), num_hidden_layers=4), Path("model"))
        configure()
        assert quantgate.run(kinds=["drift"], update=True).ok
        recordings.append(folder)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(recordings[0] / "snapshots", "snapshots")
    configure()
    return ModelCopy(recordings[0] / "source", Path("model"))


@pytest.mark.parametrize("quant", ["bf16", "nf4"])
def test_a_fault_that_the_logprobs_hide_fails_and_is_named(model, quant):
    assert gate(quant, arg={"attn_implementation": "eager"}).verdict == "pass"
    model.scale_down_proj(1.04)
    configure(budget=UNCALIBRATED)
    check = gate(quant)
    assert [one.name for one in check.gates if one.verdict == "fail"] == ["layer_trace"]
    assert [one.where for one in check.suspects] == [DOWN, "model.layers.2.mlp"]
    assert "1.04 times" in check.suspects[0].evidence
    assert main(["report", "quantgate-results", "--html=r.html"]) == 0
    assert "limit is model.layers.2.mlp: its output changed" in Path("r.html").read_text()
    assert quantgate.run(kinds=["drift"], update=True).ok
    assert gate(quant).verdict == "pass"


@pytest.mark.parametrize(
    "entry",
    [{"trace": False}, {"budget": {"layer_trace": float("inf")}}, {"budget": {"own_logprob": 1}}],
)
def test_the_gate_can_be_switched_off_and_a_changed_tensor_alone_passes(model, entry):
    model.scale_down_proj(1.04)
    configure(**entry | {"budget": UNCALIBRATED | entry.get("budget", {})})
    check = gate()
    assert check.verdict != "fail"
    assert any(f"Those that changed most: {DOWN}" in note for note in check.notes)
    assert ("layer_trace" in [one.name for one in check.gates], check.suspects) == (False, [])


def test_a_snapshot_with_no_trace_is_judged_as_before_and_an_update_adds_it(model):
    for file in Path("snapshots").rglob("*.json"):
        stored = json.loads(file.read_text())
        kept = {k: v for k, v in stored["provenance"].items() if not k.startswith("file")}
        kept["file"] = NOT_RECORDED
        del stored["trace"], stored["tensors"]
        file.write_text(json.dumps({**stored, "provenance": kept}))
    check = gate()
    assert (check.verdict, check.changes, check.blocks) == ("pass", [], [])
    assert any("no layer trace" in note for note in check.notes)
    assert gate("bf16", update=True).verdict == gate().verdict == "pass"
    assert len(gate("bf16").blocks) == 8


def test_a_trace_that_needs_other_arguments_is_a_load_that_is_asked_for(model, monkeypatch):
    """As on compiled vLLM."""
    describe, batches = TransformersAdapter.describe, []

    def only_in_threes(adapter):
        batches.append(adapter._batch_size)
        return replace(describe(adapter), traces=batches[-1] == 3)

    monkeypatch.setattr(TransformersAdapter, "describe", only_in_threes)
    spec = replace(SPEC, tracing_changes=lambda _: {"batch_size": 3})
    monkeypatch.setattr("quantgate.engines.transformers.SPEC", spec)
    model.scale_down_proj(1.04)
    check = gate("bf16")
    assert (check.verdict, check.cause, batches) == ("invalid", "lost_trace", [8])
    assert "Set `trace = true`" in check.reason
    check = gate("bf16", trace=True)
    assert (check.verdict, batches, check.ran.batch_size) == ("fail", [8, 8, 3], 8)
    configure(trace=False)
    assert gate("bf16").verdict == "pass"


def test_a_trace_that_cannot_be_taken_is_invalid_until_it_is_accepted(model, monkeypatch):
    monkeypatch.setattr(TransformersAdapter, "trace", lambda *_: 1 / 0)
    check = gate()
    assert (check.verdict, "ZeroDivisionError" in check.reason) == ("invalid", True)
    check = gate(update=True)
    assert check.verdict == "pass"
    assert any("without a layer trace: ZeroDivisionError" in note for note in check.notes)


def test_a_block_that_is_no_longer_traced_is_named_and_hides_no_other(model, monkeypatch):
    trace, lost = TransformersAdapter.trace, {"model.layers.2.self_attn": []}
    monkeypatch.setattr(TransformersAdapter, "trace", lambda *given: trace(*given) | lost)
    check = gate()
    assert (check.verdict, "such as model.layers.2.self_attn" in check.reason) == ("invalid", True)
    model.scale_down_proj(1.04)
    assert gate().suspects[1].where == "model.layers.2.mlp"
    _, again = quantgate.run(kinds=["drift"], update=True, accept_regression=True).checks
    assert any("leaves out 1 of its blocks" in note for note in again.notes)


@pytest.mark.parametrize("quant", ["bf16", "nf4"])
def test_explain_finds_a_config_key_and_its_script_shows_the_fault(
    model, quant, capsys, monkeypatch, recordings
):
    model.set_config("rope_theta", lambda theta: theta / 10)
    configure(args={"batch_size": 3}, env={"HF_TOKEN": "hf_not_for_the_script"})
    assert main(["explain", "-k", quant]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "The cause is the config key rope_parameters.rope_theta (10000.0 -> 1000.0)" in text
    [script] = Path("quantgate-results/explain").glob("*/reproduce.py")
    assert "hf_not" not in script.read_text()
    assert "import quantgate" not in script.read_text()
    for arguments, status in (([], 1), ([str(recordings[0] / "source")], 0)):
        monkeypatch.setattr(sys, "argv", [script.name, *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(script), run_name="__main__")
        assert stop.value.code == status


@pytest.mark.parametrize("fault_is_in", ["engine", "checkpoint", "both"])
def test_a_second_engine_tells_a_bad_kernel_from_a_bad_checkpoint(
    model, fault_is_in, capsys, monkeypatch
):
    """The second engine is transformers under another name."""
    monkeypatch.setattr("quantgate.engines.registry._installed_spec", lambda *_: SPEC)
    describe, loads = TransformersAdapter.describe, []

    def faulty(adapter):
        loads.append(adapter)
        if fault_is_in == "both" or (len(loads) == 1 and fault_is_in == "engine"):
            adapter.scale_block("model.layers.1.self_attn", 1.3)
        return describe(adapter)

    monkeypatch.setattr(TransformersAdapter, "describe", faulty)
    if fault_is_in == "checkpoint":
        model.scale_down_proj(1.3)
    assert main(["explain", "-k", "nf4", "--other-engine=twin"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    expected = {
        "engine": ["is in transformers or its", "first differ at model.layers.1.self_attn"],
        "both": ["is in what both engines share"],
        "checkpoint": ["is in the checkpoint", "agree on all 8 blocks"],
    }
    assert [words for words in expected[fault_is_in] if words not in text] == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_fault_in_one_block_of_any_architecture_is_named(architecture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_architecture(Path("model"), architecture)
    configure(quantization="bf16")
    assert main(["selftest", "--only=kernel,attention-x1.25,mlp-x1.25"]) == 0
    trials = json.loads(Path("quantgate-results/selftest/selftest.json").read_text())["trials"]
    assert [trial["suspect_is_right"] for trial in trials] == [None, True, True]
    assert trials[1]["planted_in"] != trials[2]["planted_in"]


def test_a_copy_of_the_reference_may_move_by_its_noise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(write_random_experts(Path("model")), "copy")
    options = {"model": "model", "checkpoint": "copy", "max_prompts": 6, "max_tokens": 6}
    assert quantgate.run(kinds=["drift"], update=True, **options).ok
    [same] = quantgate.run(kinds=["drift"], **options).checks
    assert (same.metrics["kl"], same.payload.has_improved) == (pytest.approx(0, abs=1e-6), False)
    [moved] = quantgate.run(kinds=["drift"], arg="attn_implementation=eager", **options).checks
    assert (moved.verdict, moved.metrics["kl"] > 0.001) == ("pass", True), moved.reason


def test_weights_that_no_longer_load_are_named(model):
    file = model.folder / "model.safetensors"
    tensors, whole = load_file(file), file.read_bytes()
    file.unlink()
    file.write_bytes(whole[:-100])
    assert "model.safetensors is damaged" in gate().suspects[0].evidence
    del tensors[DOWN]
    save_file(tensors, file, metadata={"format": "pt"})
    assert str(gate().suspects[0]) == f"{DOWN} (weights): it is gone"
