"""The presets on a scripted engine. tests/real has them on real ones."""

import json
from pathlib import Path

import pytest

from quantgate import InputError
from quantgate.cli.main import main

SMALL = {"max_prompts": 5, "max_tokens": 8}


def by_group(check, name):
    return {gate.group: gate.verdict for gate in check.gates if gate.name == name}


def test_each_length_is_judged_apart_and_fills_its_context(project, record, run):
    project.configure(drift={"preset": "long-context", **SMALL})
    record()
    project.configure({"nf4": {"window": 2000}}, drift={"preset": "long-context", **SMALL})
    check = run()["nf4"]
    assert check.workload == "long-context"
    expected = {"256 tokens": "pass", "1,024 tokens": "pass", "4,096 tokens": "fail"}
    assert by_group(check, "kl_regression") == expected
    assert check.reason.startswith("4,096 tokens: KL")
    assert int(project.journal("longest")[-1]) > 4096 - 32


def test_the_lengths_end_at_the_stated_cap_and_a_useless_length_is_named(project, run):
    project.configure({"bf16": {}}, drift={"preset": "long-context", "max_length": 1200, **SMALL})
    check = run(update=True)["bf16"]
    assert [*by_group(check, "kl_budget")] == ["300 tokens", "1,200 tokens"]
    assert "does not recall the start of most prompts of 300 tokens and 1,200" in check.notes[0]


def test_a_fault_late_in_an_answer_fails_its_band_alone(project, record, run):
    drift = {"preset": "long-answers", "max_prompts": 5, "max_tokens": 100}
    project.configure(drift=drift)
    record()
    project.configure({"nf4": {"decode_noise": 0.5, "exact_tokens": 64}}, drift=drift)
    check = run()["nf4"]
    assert by_group(check, "decode_gap") == {"tokens 1 to 64": "pass", "tokens 65 to 100": "fail"}
    assert [g.value for g in check.gates if g.name == "kl_regression"] == pytest.approx(
        [1, 1], 1e-4
    )


def test_a_fault_under_load_cannot_be_recorded(project, run):
    crowded = {"decode_noise": 0.5, "exact_requests": 4}
    project.configure({"bf16": {}, "nf4": crowded}, drift={"preset": "under-load", **SMALL})
    check = run(update=True)["nf4"]
    assert by_group(check, "decode_gap") == {"alone": "pass", "under load": "fail"}
    assert check.update == "refused"
    gaps = [prompt.decode_gap for prompt in check.worst_prompts]
    assert gaps == sorted(gaps, reverse=True)
    assert {prompt.tags[0] for prompt in check.worst_prompts} == {"under load"}

    assert "set `decode_gap = 0.17` under [regression]" in check.next_steps[-1].text
    drift, regression = {"preset": "under-load", **SMALL}, {"decode_gap": 1}
    project.configure({"bf16": {}, "nf4": crowded}, drift=drift, regression=regression)
    assert run(update=True)["nf4"].update == "stored"


@pytest.mark.parametrize(
    ("preset", "key"), [("long-context", "max_length"), ("long-answers", "max_tokens")]
)
def test_builds_with_different_context_limits_are_told_what_to_set(project, run, preset, key):
    limits = {"bf16": {"max_length": 300}, "nf4": {"max_length": 280}}
    project.configure(limits, drift={"preset": preset, "max_prompts": 1})
    check = run(update=True)["nf4"]
    assert check.verdict == "invalid"
    assert (
        f"limit of 280 tokens, so if the reference has another, first set `{key}`" in check.reason
    )


@pytest.mark.parametrize(
    ("fault", "preset"), [("forget", "long-context"), ("prefix-cache", "under-load")]
)
def test_the_self_test_has_a_fault_that_only_the_preset_catches(project, capsys, fault, preset):
    def outcomes(*words):
        main(["selftest", f"--only=reload,{fault}", "--max-prompts=5", "--max-tokens=4", *words])
        trials = json.loads(Path("quantgate-results/selftest/selftest.json").read_text())["trials"]
        return [trial["outcome"] for trial in trials]

    assert outcomes() == ["quiet", "missed"]
    assert f"the drift preset {preset} is made to catch this" in capsys.readouterr().out
    assert outcomes(f"--preset={preset}") == ["quiet", "caught"]


def test_generated_prompts_never_change(project, run):
    """Users' snapshots hold their hashes."""
    tables = [{"preset": "long-context", "max_length": 256}, {"preset": "under-load"}]
    project.configure({"bf16": {}}, drift=tables)
    run(update=True, max_prompts=1)
    files = sorted(project.path.glob("snapshots/**/bf16.json"))
    hashes = [json.loads(file.read_bytes())["fingerprint"]["prompts"] for file in files]
    assert [[*found.values()][-1] for found in hashes] == ["f1787d3db5c4f97e", "9ee34a938836f2d6"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({}, {"preset": "long_contxt"}, "unknown preset 'long_contxt'.*long-context"),
        ({"preset": "long"}, {}, "long"),
        ({"preset": "under-load", "prompts": "prompts.jsonl"}, {}, "writes its own prompts"),
        ({}, {"preset": "long-context", "prompts": "prompts.jsonl"}, "writes its own prompts"),
        ({"max_length": 512}, {}, "`max_length` is for preset"),
    ],
)
def test_a_bad_preset_is_refused(project, run, table, options, message):
    project.configure(drift=table)
    with pytest.raises(InputError, match=message):
        run(**options)


def test_a_context_that_is_too_short_is_named(project, run):
    project.configure({"bf16": {"max_length": 100}})
    check = run(update=True, preset="long-context")["bf16"]
    assert (check.verdict, "100 tokens is too short" in check.reason) == ("invalid", True)
