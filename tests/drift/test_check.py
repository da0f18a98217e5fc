"""A drift check against its snapshots, on a scripted engine."""

import re
import shutil
import tomllib

import numpy as np
import pytest
from support.data import write_rows
from support.tiny import TEMPLATE, write_tokenizer

from quantgate.drift.probe import DriftProbe
from quantgate.drift.trace import Traced
from quantgate.report.failure import failure_note

BOTH_PASS = {"bf16": "pass", "nf4": "pass"}


def test_changed_weights_and_config_are_suspects_not_excuses(project, record, run):
    record()
    (project.model / "model.safetensors").write_text("other weights")
    (project.model / "config.json").write_text('{"rope_theta": 500}')
    checks = run()
    assert [check.verdict for check in checks.values()] == ["fail", "fail"]
    pytest.LineMatcher(failure_note(checks["bf16"]).splitlines()).fnmatch_lines(
        [
            "FAIL: KL * from its own snapshot is over the limit*",
            "Likely cause: the weight files (weights): their hash went from * to *",
            "  rope_theta (config): changed from 10000 to 500",
        ]
    )


def test_the_reference_may_move_within_noise(project, record, run):
    record()
    project.configure({"bf16": {"noise": 0.04}, "nf4": {}})
    checks = run()
    assert [check.verdict for check in checks.values()] == ["pass", "pass"]
    assert checks["bf16"].metrics["kl"] > 0


@pytest.mark.parametrize("name", ["bf16", "nf4", "int8"])
def test_a_fault_in_decoding_alone_fails(project, record, run, name):
    project.configure({"bf16": {}, name: {}})
    record()
    project.configure({name: {"decode_noise": 0.5}})
    check = run()[name]
    assert check.failed_gates == {"decode_gap"}
    assert check.reason.startswith("the build's logprobs differ between decode and prefill")


@pytest.mark.parametrize(("name", "verdict"), [("nf4", "fail"), ("int8", "pass")])
def test_a_weight_only_build_may_not_move_sideways(project, record, run, name, verdict):
    """Other noise of the same size: no further from the reference, but not the same build."""
    project.write_prompts([f"Question {number}?" for number in range(40)])
    project.configure({"bf16": {}, name: {}})
    record()
    project.configure({name: {"noise_seed": 1}})
    check = run()[name]
    assert (check.verdict, "from those in its snapshot" in check.reason) == (
        verdict,
        verdict == "fail",
    )
    assert check.metrics["own_logprob_shift"] > 0.045


def test_an_improvement_passes_and_a_pass_says_what_it_could_have_seen(project, record, run):
    record()
    could_see = run()["nf4"].could_see
    assert (could_see.startswith("a rise in KL to 0."), "in logprobs" in could_see) == (True,) * 2
    project.configure({"nf4": {"noise": 0.2}})
    check = run()["nf4"]
    assert check.verdict == "pass"
    pytest.LineMatcher(check.notes).fnmatch_lines(["*nf4 has improved*--snapshot-update -k *nf4*"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda p: p.write_prompts([f"Question {n}{'?!'[n == 4]}" for n in range(12)]),
            "text*'q4'",
        ),
        (lambda p: p.write_prompts([f"Question {n}?" for n in range(11)]), "removed: 'q11'"),
        (lambda p: p.write_prompts([f"Question {n}?" for n in range(13)]), "added: 'q12'"),
        (lambda p: write_tokenizer(p.model, "{{ messages[0].content }}"), "chat template*9 more"),
        (lambda p: p.configure(drift={"prompts": "prompts.jsonl"}), "max_tokens: 12 -> 64"),
    ],
)
def test_a_changed_fingerprint_is_invalid_and_named(project, record, run, change, named):
    record()
    change(project)
    checks = run().values()
    assert [check.verdict for check in checks] == ["invalid", "invalid"]
    for check in checks:
        pytest.LineMatcher([check.reason]).fnmatch_lines([f"this run is not comparable*{named}*"])


def test_the_order_of_prompts_does_not_matter(project, record, verdicts):
    record()
    file = project.path / "prompts.jsonl"
    file.write_text("\n".join(reversed(file.read_text().splitlines())))
    assert verdicts() == BOTH_PASS


def test_over_budget_the_worst_prompt_is_the_one_with_most_drift(project, record, run):
    record()
    project.configure(budget={"nf4": {"kl": 0.001}})
    check = run(quant="nf4")["nf4"]
    kls = [prompt.kl for prompt in check.worst_prompts]
    assert (check.failed_gates, check.remedy) == ({"kl_budget"}, "raise_budget")
    assert kls == sorted(kls, reverse=True)


@pytest.mark.parametrize(
    ("args", "budget", "keys"),
    [
        ({"noise": 3}, {}, {"kl"}),
        ({}, {"top1_agreement": 0.99}, {"top1_agreement"}),
        ({}, {"kl": 0.001, "top1_agreement": 0.99}, {"kl", "top1_agreement"}),
        ({"decode_noise": 0.6}, {}, {"decode_gap"}),
    ],
)
def test_the_limits_that_a_failure_suggests_let_it_pass(project, run, args, budget, keys):
    builds = {"bf16": {}, "nf4": args}
    project.configure(builds, budget={"nf4": budget})
    advice = run(update=True)["nf4"].next_steps[-1].text
    limits = tomllib.loads("\n".join(re.findall(r"`(\w+ = .*?)`", advice)))
    assert {*limits} == keys
    tables = {"regression": limits} if "[regression]" in advice else {"budget": {"nf4": limits}}
    project.configure(builds, **tables)
    assert [run(update=True)["nf4"].verdict, run()["nf4"].verdict] == ["pass", "pass"]


@pytest.mark.parametrize(("noise", "if_moved"), [(0.5, "fail"), (0.2, "pass")])
def test_an_improvement_excuses_a_moved_trace_but_not_a_lost_one(
    project, record, run, monkeypatch, noise, if_moved
):
    outputs = np.random.default_rng(0).normal(size=(96, 8))
    monkeypatch.setattr(DriftProbe, "trace", lambda *_, **__: traced)
    traced = Traced("sample", {"layers.0.mlp": outputs})
    record()
    project.configure({"nf4": {"noise": noise}})
    traced = Traced("sample", {"layers.0.mlp": 2 * outputs})
    assert run()["nf4"].verdict == if_moved
    traced = Traced(error="out of memory")
    check = run()["nf4"]
    assert (check.verdict, check.cause) == ("invalid", "lost_trace")


def test_an_engine_that_stops_giving_a_trace_is_invalid(record, run, monkeypatch):
    traced = Traced("sample", {"layers.0.mlp": np.random.default_rng(0).normal(size=(96, 8))})
    with monkeypatch.context() as patch:
        patch.setattr(DriftProbe, "trace", lambda *_, **__: traced)
        record()
    for check in run().values():
        assert (check.verdict, check.cause) == ("invalid", "lost_trace")
        assert "its engine gives none" in check.reason


def test_the_cap_on_prompts_is_reported(record):
    assert "used 5 of 12 prompts" in " ".join(record(max_prompts=5)["nf4"].notes)


@pytest.fixture
def shipped(project, record, monkeypatch):
    """The recorded snapshots, moved to where the shipped ones are."""
    record()
    shutil.move(project.path / "snapshots", project.path / "package" / "snapshots")
    monkeypatch.setattr("quantgate.store.snapshots.shipped_root", lambda: project.path / "package")


@pytest.mark.usefixtures("shipped")
class TestShippedSnapshots:
    def test_they_gate_on_the_same_type_of_device(self, project, verdicts):
        project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
        assert verdicts() == {"bf16": "pass", "nf4": "fail"}

    def test_only_the_budget_applies_on_another(self, project, run):
        project.configure({"nf4": {"noise": 0.8, "device_type": "cuda"}})
        check = run()["nf4"]
        assert check.verdict == "pass"
        pytest.LineMatcher(check.notes).fnmatch_lines(["*only the budget applies*snapshot-update*"])
        project.configure({"nf4": {"noise": 3, "device_type": "cuda"}})
        assert run()["nf4"].verdict == "fail"

    def test_an_update_writes_the_projects_own(self, project, record):
        project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
        before = {p: p.read_bytes() for p in (project.path / "package").rglob("*.json")}
        record()
        assert len(project.stored()) == 2
        assert {p: p.read_bytes() for p in before} == before


def test_ones_own_snapshot_gates_on_any_device(project, record, run):
    record()
    project.configure({"nf4": {"noise": 0.8, "device_type": "cuda"}})
    check = run()["nf4"]
    assert (check.verdict, check.reason.startswith("KL rose")) == ("fail", True)
    assert "device_type (device): changed from cpu to cuda" in map(str, check.suspects)


def test_secrets_in_arguments_are_not_stored(project, record):
    project.configure({"bf16": {"hf_token": "hunter2", "max_num_batched_tokens": 512}})
    record()
    stored = b"".join(project.stored().values()).decode() + str(project.results())
    assert "hunter2" not in stored
    assert '"arg.max_num_batched_tokens": "512"' in stored
    assert str(project.path) not in stored


def test_a_log_is_sampled_by_seed_and_its_other_rows_are_noted(project, record, run, verdicts):
    audio = {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}
    write_rows(project.path / "prompts.jsonl", [audio, *({"prompt": f"{n}?"} for n in range(99))])
    notes = record(max_prompts=6, prompt_seed=3)["nf4"].notes
    pytest.LineMatcher(notes).fnmatch_lines(
        ["*used 6 of 99 prompts*", "*skipped 1 rows that hold more*"]
    )
    assert verdicts(max_prompts=6, prompt_seed=3) == BOTH_PASS
    check = run(max_prompts=6, prompt_seed=4)["nf4"]
    assert (check.verdict, "prompts added" in check.reason) == ("invalid", True)


def test_template_variables_reach_the_prompts_and_a_mismatch_is_named(project, record, run):
    write_tokenizer(project.model, TEMPLATE + "{{ enable_thinking }}")
    thinking = {"quantization": ["bf16", "nf4"], "chat_template_kwargs": {"enable_thinking": True}}
    workload = {"prompts": "prompts.jsonl", "max_tokens": 4, "chat_template_kwargs": {"thnk": 1}}
    project.configure([thinking], drift=[workload])
    assert "has no variable thnk" in run(update=True)["bf16"].reason
    # It may be meant for the other model.
    shutil.copytree(project.model, "other")
    project.configure([thinking, {"model": "other", "quantization": "bf16"}], drift=[workload])
    assert "has no variable thnk" in record()["nf4"].notes[0]
    project.configure([{"quantization": ["bf16", "nf4"]}], drift=[workload])
    check = run()["nf4"]
    assert check.verdict == "invalid"
    assert "chat_template_kwargs.enable_thinking: true -> unset" in check.reason
