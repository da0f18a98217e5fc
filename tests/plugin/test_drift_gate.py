import shlex
import shutil
from xml.etree import ElementTree

import pytest
from support.data import write_rows
from support.tiny import TEMPLATE, write_tokenizer


def test_a_failure_reads_in_order_and_its_command_works(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8, "version": "2"}})
    result = project.drift("--junitxml=junit.xml")
    result.stdout.fnmatch_lines(
        [
            "FAIL: KL rose from the accepted 0.0*, x* (at least *; the default limit is x1.10*",
            "Worst prompts:",
            "  q*: KL 0.*, accepted 0.*",
            '    prompt  "Question *?"',
            '    bf16    "*"',
            '    nf4     "*"',
            '    They part at token *: "*" became "*". KL peaks at token *',
            "Suspects, the likeliest first:",
            "  scripted (version): 1 -> 2",
            "Run it again:",
            "Find the cause:",
            accept := "Only if the change is intended, accept it:",
        ]
    )
    [failure] = ElementTree.parse(project.path / "junit.xml").iter("failure")
    assert "FAIL: KL rose" in failure.get("message")
    command = result.outlines[result.outlines.index(accept) + 1]
    project.run(*shlex.split(command)[1:]).assert_outcomes(passed=1)
    project.drift().assert_outcomes(passed=2)


def test_changed_weights_and_config_are_suspects_not_excuses(project):
    project.record()
    (project.model / "model.safetensors").write_text("other weights")
    (project.model / "config.json").write_text('{"rope_theta": 500}')
    project.drift().stdout.fnmatch_lines(
        [
            "FAIL: KL * over the default noise limit*",
            "  the weight files (weights): their hash went from * to *",
            "  rope_theta (config): 10000 -> 500",
        ]
    )
    assert project.verdicts() == {"bf16": "fail", "nf4": "fail"}


def test_the_reference_may_move_within_noise(project):
    project.record()
    project.configure({"bf16": {"noise": 0.04}, "nf4": {}})
    project.drift().assert_outcomes(passed=2)
    assert project.check("bf16")["metrics"]["kl"] > 0


@pytest.mark.parametrize("name", ["bf16", "nf4", "int8"])
def test_a_fault_in_decoding_alone_fails(project, name):
    project.configure({"bf16": {}, name: {}})
    project.record()
    project.configure({name: {"decode_noise": 0.5}})
    project.drift().stdout.fnmatch_lines(["FAIL: decoding differs from teacher-forced*"])


@pytest.mark.parametrize(("name", "verdict"), [("nf4", "fail"), ("int8", "pass")])
def test_a_weight_only_build_may_not_move_sideways(project, name, verdict):
    """Other noise of the same size: no further from the reference, but not the same build."""
    project.write_prompts([f"Question {number}?" for number in range(40)])
    project.configure({"bf16": {}, name: {}})
    project.record()
    project.configure({name: {"noise_seed": 1}})
    project.drift()
    check = project.check(name)
    assert (check["verdict"], "own accepted" in check["reason"]) == (verdict, verdict == "fail")
    assert check["metrics"]["own_logprob_shift"] > 0.045


def test_an_improvement_passes_and_a_pass_says_what_it_could_have_seen(project):
    project.record()
    project.drift().stdout.fnmatch_lines(["  *nf4, drift: KL rising to 0.*; its own logprobs*"])
    project.configure({"nf4": {"noise": 0.2}})
    project.drift().stdout.fnmatch_lines(["*nf4 has improved*--snapshot-update -k *nf4*"])
    assert project.verdicts() == {"nf4": "pass"}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda p: p.write_prompts([f"Question {n}{'?!'[n == 4]}" for n in range(12)]), "ids*'q4'"),
        (lambda p: p.write_prompts([f"Question {n}?" for n in range(11)]), "removed: 'q11'"),
        (lambda p: p.write_prompts([f"Question {n}?" for n in range(13)]), "added: 'q12'"),
        (lambda p: write_tokenizer(p.model, "{{ messages[0].content }}"), "chat template changed"),
        (lambda p: p.configure(drift={"prompts": "prompts.jsonl"}), "max_tokens: 12 -> 64"),
    ],
)
def test_a_changed_fingerprint_is_invalid_and_named(project, change, named):
    project.record()
    change(project)
    project.drift().stdout.fnmatch_lines([f"INVALID: this run is not comparable*{named}*"])
    assert project.verdicts() == {"bf16": "invalid", "nf4": "invalid"}


def test_the_order_of_prompts_does_not_matter(project):
    project.record()
    file = project.path / "prompts.jsonl"
    file.write_text("\n".join(reversed(file.read_text().splitlines())))
    project.drift().assert_outcomes(passed=2)


def test_too_few_prompts_are_inconclusive_and_fail_when_strict(project):
    project.write_prompts(["One?", "Two?"])
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    result = project.drift()
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["inconclusive: *nf4, drift: KL rose*3 more prompts"])
    project.drift("--qg-strict").assert_outcomes(passed=1, failed=1)


def test_over_budget_the_worst_prompt_is_the_one_with_most_drift_and_advice_has_one_k(project):
    project.record()
    project.configure(budget={"nf4": {"kl": 0.001}})
    project.drift("-k", "nf4").assert_outcomes(failed=1)
    kls = [prompt["kl"] for prompt in project.check("nf4")["worst_prompts"]]
    assert kls == sorted(kls, reverse=True)
    project.configure({"nf4": {"noise": 0.8}})
    project.drift("-k", "nf4")
    assert project.check("nf4")["details"]["next"][1].count(" -k ") == 1


def test_the_cap_on_prompts_is_reported(project):
    result = project.drift("--snapshot-update", "--qg-max-prompts=5")
    result.stdout.fnmatch_lines(["*used 5 of 12 prompts*"])


@pytest.fixture
def shipped(project, monkeypatch):
    """The recorded snapshots, moved to where the shipped ones are."""
    project.record()
    shutil.move(project.path / "snapshots", project.path / "package" / "snapshots")
    monkeypatch.setattr("quantgate.store.snapshots.shipped_root", lambda: project.path / "package")


@pytest.mark.usefixtures("shipped")
class TestShippedSnapshots:
    def test_they_gate_on_the_same_type_of_device(self, project):
        project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
        project.drift()
        assert project.verdicts() == {"bf16": "pass", "nf4": "fail"}

    def test_only_the_budget_applies_on_another(self, project):
        project.configure({"nf4": {"noise": 0.8, "device_type": "cuda"}})
        result = project.drift()
        result.assert_outcomes(passed=1)
        result.stdout.fnmatch_lines(["*only the budget applies*pytest *--snapshot-update*"])
        project.configure({"nf4": {"noise": 3, "device_type": "cuda"}})
        project.drift().assert_outcomes(failed=1)

    def test_an_update_writes_the_projects_own(self, project):
        project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
        before = {p: p.read_bytes() for p in (project.path / "package").rglob("*.json")}
        project.record()
        assert len(project.stored()) == 2
        assert {p: p.read_bytes() for p in before} == before


def test_ones_own_snapshot_gates_on_any_device(project):
    project.record()
    project.configure({"nf4": {"noise": 0.8, "device_type": "cuda"}})
    project.drift().stdout.fnmatch_lines(["FAIL: KL rose*", "  device_type (device): cpu -> cuda"])


def test_secrets_in_arguments_are_not_stored(project):
    project.configure({"bf16": {"hf_token": "hunter2", "max_num_batched_tokens": 512}})
    project.record()
    stored = b"".join(project.stored().values()).decode() + str(project.results())
    assert "hunter2" not in stored
    assert '"arg.max_num_batched_tokens": "512"' in stored
    assert str(project.path) not in stored


def test_a_log_is_sampled_by_seed_and_its_other_rows_are_noted(project):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}
    write_rows(project.path / "prompts.jsonl", [image, *({"prompt": f"{n}?"} for n in range(99))])
    options = ["--qg-max-prompts=6", "--qg-prompt-seed=3"]
    result = project.drift("--snapshot-update", *options)
    result.stdout.fnmatch_lines(["*used 6 of 99 prompts*", "*passed over 1 rows that hold more*"])
    assert project.drift(*options).ret == 0
    assert project.drift(*options, "--qg-prompt-seed=4").ret == 1
    assert "prompts added" in project.check("nf4")["reason"]


def test_snapshots_of_a_log_with_its_answers_still_gate(project, monkeypatch):
    answer = {"role": "assistant", "content": "So."}
    rows = [{"messages": [{"role": "user", "content": f"{n}?"}, answer]} for n in range(12)]
    write_rows(project.path / "prompts.jsonl", rows)
    with monkeypatch.context() as first_release:
        first_release.setattr("quantgate.data.prompts._without_answer", lambda prompt: prompt)
        project.drift("--snapshot-update")
    result = project.drift()
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*as they are written*--snapshot-update"])
    assert project.drift("--qg-arg=noise=1").ret == 1
    assert project.drift("--snapshot-update").ret == 0
    project.drift().stdout.no_fnmatch_line("*as they are written*")


def test_template_variables_reach_the_prompts_and_a_mismatch_is_named(project):
    write_tokenizer(project.model, TEMPLATE + "{{ enable_thinking }}")
    thinking = {"quantization": ["bf16", "nf4"], "chat_template_kwargs": {"enable_thinking": True}}
    workload = {"prompts": "prompts.jsonl", "max_tokens": 4, "chat_template_kwargs": {"thnk": 1}}
    project.configure([thinking], drift=[workload])
    project.drift("--snapshot-update").stdout.fnmatch_lines(["*has no variable thnk*"])
    project.configure([{"quantization": ["bf16", "nf4"]}], drift=[workload])
    assert project.drift().ret == 1
    assert "chat_template_kwargs.enable_thinking: true -> unset" in project.check("nf4")["reason"]
