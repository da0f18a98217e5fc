"""What an update stores and refuses, and snapshots that are missing or cannot be read."""

import json

import pytest

import quantgate

BOTH_PASS = {"bf16": "pass", "nf4": "pass"}


def test_recording_again_changes_nothing(project, record, verdicts):
    assert record()["nf4"].metrics["kl"] > 0.01
    before = project.stored()
    assert sorted(path.name for path in project.snapshots.iterdir()) == ["bf16.json", "nf4.json"]
    assert verdicts() == BOTH_PASS
    record()
    assert project.stored() == before


def test_a_quantized_variant_cannot_change_the_reference(project, record, verdicts):
    record()
    reference = (project.snapshots / "bf16.json").read_bytes()
    project.configure({"nf4": {"noise": 0.7}, "bf16": {"fault": "kill@load"}})
    assert verdicts(update=True, accept_regression=True) == {"bf16": "invalid", "nf4": "pass"}
    assert (project.snapshots / "bf16.json").read_bytes() == reference


def test_quantized_weights_labelled_bf16_cannot_write_the_reference(project, run):
    project.configure({"bf16": {"found": "nf4"}})
    check = run(update=True)["bf16"]
    assert check.verdict == "invalid"
    assert "labelled bf16, but the loaded weights are nf4" in check.reason
    assert project.stored() == {}


def test_a_former_reference_is_not_overwritten_with_accepted_drift(project, record, run):
    record()
    reference = (project.snapshots / "bf16.json").read_bytes()
    project.configure({"fp32": {}, "bf16": {}}, reference="fp32")
    check = run(update=True)["bf16"]
    assert check.verdict == "invalid"
    pytest.LineMatcher([check.reason]).fnmatch_lines(["*bf16.json holds*Move it*"])
    assert (project.snapshots / "bf16.json").read_bytes() == reference


def test_drift_over_budget_is_never_accepted(project, record, run):
    record()
    before = project.stored()
    project.configure({"bf16": {}, "nf4": {"noise": 3}})
    check = run(update=True, accept_regression=True)["nf4"]
    assert (check.verdict, check.update) == ("fail", "refused")
    assert check.reason.endswith("is over the budget of 0.5. No snapshot was written")
    assert check.metrics["kl"] > 0.5
    assert project.stored() == before


def test_an_improvement_is_accepted_though_it_would_pass(project, record, verdicts):
    record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.2}})
    record()
    project.configure()
    assert verdicts() == {"bf16": "pass", "nf4": "fail"}


def test_a_new_reference_voids_accepted_drift(project, record, run, verdicts):
    record()
    (project.model / "model.safetensors").write_text("other weights")
    notes = record(quant="bf16", accept_regression=True)["bf16"].notes
    assert notes[0].startswith("Updated scripted-tiny-bf16, drift: answers ")
    assert "was replaced (its logprobs moved)" in notes[1]
    check = run()["nf4"]
    assert check.verdict == "invalid"
    assert "nf4.json was accepted against a reference that has" in check.reason
    record()
    assert verdicts() == BOTH_PASS


@pytest.mark.parametrize("name", ["bf16", "nf4"])
def test_a_missing_snapshot_is_named_with_its_fix(project, record, run, name):
    record()
    (project.snapshots / f"{name}.json").unlink()
    assert run(quant=name)[name].reason.endswith("was recorded, and is now missing.")
    (project.path / "snapshots" / "recorded.txt").unlink()
    check = run(quant=name)[name]
    assert check.verdict == "invalid"
    assert f" snapshot at snapshots/scripted/tiny/default/{name}.json." in check.reason
    assert "--snapshot-update" in check.next_steps[-1].run.command


@pytest.mark.parametrize("name", ["bf16", "nf4"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"<<<<<<< HEAD\n" + data,
        lambda data: data.replace(b'"id":"q3"', b'"id":"zz"'),
    ],
    ids=["cut", "empty", "conflict", "edited"],
)
def test_a_damaged_snapshot_is_named_with_its_fix(project, record, run, name, damage):
    record()
    path = project.snapshots / f"{name}.json"
    good = path.read_bytes()
    path.write_bytes(damage(good))
    check = run(quant=name)[name]
    assert check.verdict == "invalid"
    pytest.LineMatcher([check.reason]).fnmatch_lines([f"*{name}.json is damaged*"])
    assert check.next_steps[-1].text.startswith("Restore the snapshot from git")
    assert "--snapshot-update --accept-regression" in check.next_steps[-1].run.command
    assert (run(True, quant=name)[name].verdict, path.read_bytes()) == ("invalid", damage(good))
    record(quant=name, accept_regression=True)
    assert path.read_bytes() == good


@pytest.mark.parametrize("name", ["bf16", "nf4"])
@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (
            lambda text: json.dumps({**json.loads(text), "version": 99}).encode(),
            " has format version 99*Upgrade quantgate.",
        ),
        (lambda text: text.encode("utf-16"), "*Save it as UTF-8."),
    ],
    ids=["newer format", "other encoding"],
)
def test_an_unreadable_snapshot_is_never_overwritten(project, record, run, name, rewrite, words):
    record()
    path = project.snapshots / f"{name}.json"
    path.write_bytes(rewrite(path.read_text()))
    before = project.stored()
    for update in (False, True):
        check = run(update, quant=name)[name]
        assert check.verdict == "invalid"
        pytest.LineMatcher([check.reason]).fnmatch_lines([f"*{name}.json{words}"])
    assert project.stored() == before


def test_snapshots_checked_out_with_windows_line_ends_still_pass(project, record, verdicts):
    record()
    for path in project.snapshots.iterdir():
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert verdicts() == BOTH_PASS


def test_nothing_is_accepted_against_a_reference_that_was_to_be_replaced(project, record):
    record()
    before = project.stored()
    changed = {"bf16": {}, "nf4": {"noise": 0.7}}
    project.configure(changed, budget={"bf16": {"peak_memory_gib": 1e-9}})
    checks = {(c.quantization, c.kind): c for c in quantgate.run(update=True).checks}
    assert checks["bf16", "speed"].verdict == "fail"
    assert checks["bf16", "drift"].reason.startswith("not recorded, since another check")
    nf4 = checks["nf4", "drift"]
    assert (nf4.verdict, nf4.next_steps) == ("invalid", [])
    assert nf4.reason.startswith("bf16 was not recorded, since one of its checks is red")
    assert project.stored() == before


def test_a_refused_update_names_what_changed_since_the_builds_snapshot(project, record, run):
    record()
    fewer_tokens = {"prompts": "prompts.jsonl", "max_tokens": 8}
    project.configure({"bf16": {}, "nf4": {"noise": 3}}, drift=fewer_tokens)
    assert "noise" in [suspect.where for suspect in run(update=True)["nf4"].suspects]
