import json
import shutil

import pytest
from msgspec import structs

import quantgate
from quantgate.checkpoints.fingerprints import TensorChange
from quantgate.cli.main import main
from quantgate.core.payloads import BlockShift
from quantgate.core.results import Check
from quantgate.report.failure import failure_note
from quantgate.runner.suspects import Tensors, rank_suspects

QUIET = BlockShift(name="", distance=0.01, gain=1, jumps=0, noise=0.01, noise_jumps=0, limit=3)


def ranked(changed, first_block=None, tensors=None, kind="drift"):
    """`first_block` counts blocks, two to a layer. `changed` are keys of the provenance."""
    names = [f"model.layers.{layer}.{part}" for layer in range(9) for part in ("self_attn", "mlp")]
    first = len(names) if first_block is None else first_block
    blocks = [
        structs.replace(QUIET, name=name, distance=0.01 if at < first else 0.2)
        for at, name in enumerate(names)
    ]
    if tensors is not None:
        rest = [f"model.layers.{layer}.other.{n}" for layer in range(9) for n in range(10)]
        tensors = Tensors(tensors, [*(change.name for change in tensors), *rest])
    fields = dict.fromkeys(("id", "variant", "model", "quantization", "workload"), "")
    check = Check(kind=kind, engine="vllm", blocks=blocks * (kind == "drift"), **fields)
    before, now = ({key: side + key for key in changed} for side in ("old ", "new "))
    return [(one.kind, one.where) for one in rank_suspects(check, before, now, tensors)]


def drift_of_nf4(**options):
    return quantgate.run(kinds=["drift"], **options).checks[-1]


def test_a_harmless_argument_ranks_below_the_rest_unless_the_speed_failed():
    changed = ["arg.max_num_seqs", "version.vllm", "arg.kv_cache_dtype", "config.rope_theta"]
    assert ranked(changed, first_block=0) == [
        ("config", "rope_theta"),
        ("argument", "kv_cache_dtype"),
        ("version", "vllm"),
        ("layer", "model.layers.0.self_attn"),
        ("argument", "max_num_seqs"),
    ]
    assert ranked(changed, kind="speed")[0] == ("argument", "max_num_seqs")


def test_a_block_deep_in_the_model_ranks_above_what_would_move_them_all():
    assert ranked(["version.vllm", "device"], first_block=9)[0] == ("layer", "model.layers.4.mlp")


def test_the_tensor_in_the_first_block_ranks_above_one_that_changed_more():
    later, here = "model.layers.7.mlp.up_proj.weight", "model.layers.4.mlp.down_proj.weight_scale"
    tensors = [TensorChange(later, "changed", 0.9), TensorChange(here, "changed", 0.1)]
    found = [where for _, where in ranked(["weights"], 9, tensors)]
    assert found == [here, "model.layers.4.mlp", later]


def test_a_tower_or_a_draft_head_is_not_taken_for_the_decoder():
    names = ["vision_tower.encoder.layers.4.mlp.fc1", "mtp.layers.0.w", "model.layers.4.norm.w"]
    found = [
        where for _, where in ranked(["weights"], 9, [TensorChange(n, "changed") for n in names])
    ]
    assert found == [names[2], "model.layers.4.mlp", *names[:2]]


def test_when_everything_changed_it_is_summed_up_and_an_outlier_is_named():
    changes = [TensorChange(f"model.layers.{n}.w", "changed", 0.02) for n in range(100)]
    assert ranked(["weights"], None, changes) == [("weights", "most tensors")]
    changes[50] = changes[50]._replace(size=0.7)
    assert ranked(["weights"], 0, changes)[:2] == [
        ("weights", "model.layers.50.w"),
        ("weights", "most tensors"),
    ]


def test_suspects_are_in_the_message_the_results_and_both_reports(project):
    project.record()
    env = {"VLLM_USE_<b>": "1", "DB_LOGIN": "hunter2", "CUDA_VISIBLE_DEVICES": "3"}
    project.configure([{"quantization": "nf4", "args": {"noise": 0.9}, "env": env}])
    message = failure_note(drift_of_nf4())
    first, *others = project.check("nf4")["suspects"]
    assert first == {"kind": "argument", "where": "noise", "evidence": "changed from unset to 0.9"}
    assert [one["where"] for one in others] == ["DB_LOGIN", "VLLM_USE_<b>"]
    assert "hunter2" not in json.dumps(project.results())
    assert "quantgate explain -k 'drift[scripted-tiny-nf4-default]'" in message
    assert main(["report", "quantgate-results", "--html=r.html", "--markdown=r.md"]) == 0
    html, markdown = ((project.path / name).read_text() for name in ("r.html", "r.md"))
    assert "noise (engine argument): changed from unset to 0.9" in message
    assert "Possible cause: noise (engine argument): changed from unset to 0.9" in markdown
    assert "VLLM_USE_&lt;b&gt; (environment variable): changed from unset to 1" in html


def test_it_says_so_when_there_is_no_suspect(project):
    project.configure({"bf16": {}, "nf4": {"noise_seed": "each load"}})
    drift_of_nf4(update=True)
    check = drift_of_nf4()
    assert (check.verdict, check.suspects) == ("fail", [])
    assert "No cause found. The weights, settings, versions and device have not" in failure_note(
        check
    )


def test_a_build_that_no_longer_loads_has_suspects(project):
    project.record()
    project.configure({"nf4": {"fault": "oom@load"}})
    (project.model / "config.json").write_text('{"rope_theta": 5}')
    found = [(one.where, one.evidence) for one in drift_of_nf4().suspects]
    assert found == [
        ("rope_theta", "changed from 10000 to 5"),
        ("fault", "changed from unset to (hash 873b)"),
    ]


@pytest.mark.parametrize("name", ["VLLM_ATTENTION_BACKEND", "NCCL_ALGO"])
def test_an_inherited_variable_is_a_suspect_and_alone_fails_nothing(project, monkeypatch, name):
    project.record()
    monkeypatch.setenv(name, "OTHER")
    checks = quantgate.run(kinds=["drift"]).checks
    assert [(check.verdict, check.suspects) for check in checks] == [("pass", [])] * 2
    shutil.copyfile(project.model / "config.json", project.model / "model.safetensors")
    kinds = [(one.kind, one.where) for one in drift_of_nf4().suspects]
    assert kinds == [("weights", "the weight files"), ("environment", name)]


def test_only_a_plain_value_of_an_engines_variable_is_stored(project, monkeypatch):
    plain = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "VLLM_X": "fp8_e4m3", "VLLM_Y": "FLASH_ATTN"}
    secret = {"VLLM_HOOK": "https://chat.example/T0/sekret", "TRITON_LICENSE": "a8Zk2sekret9Qx"}
    for name, value in (plain | secret | {"HIPAA_SALT": "sekret"}).items():
        monkeypatch.setenv(name, value)
    drift_of_nf4(update=True)
    stored = (project.snapshots / "nf4.json").read_text()
    assert "sekret" not in stored
    assert "HIPAA" not in stored
    provenance = json.loads(stored)["provenance"]
    assert {name: provenance[f"env.{name}"] for name in plain} == plain
