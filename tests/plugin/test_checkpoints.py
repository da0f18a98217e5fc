"""Ready-made checkpoints: their labels and references, and the files that they are served with."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from support.tiny import TEMPLATE
from support.vendor_configs import CONFIGS

import quantgate
from quantgate.cli.main import main

SETTINGS, GENERATION = "tokenizer_config.json", "generation_config.json"


def edit(file, **changes):
    before = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(before | changes))


@pytest.fixture
def checkpoint(project):
    """It is in the matrix as nf4, and is a copy of the model until a test edits it."""
    edit(project.model / GENERATION, eos_token_id=[2], temperature=0.7)
    project.configure([{"quantization": "bf16"}, {"quantization": "nf4", "checkpoint": "built"}])
    return shutil.copytree(project.model, project.path / "built")


@pytest.fixture
def unlabelled(project):
    def unlabelled(name):
        folder = shutil.copytree(project.model, project.path / "builds" / name)
        edit(folder / "config.json", quantization_config=CONFIGS["ct-w4a16"][1])
        return f"builds/{name}"

    return unlabelled


def variants(project):
    return {check["variant"]: check["verdict"] for check in project.results()["checks"]}


def follow_advice(project, check):
    return project.run(*shlex.split(check["details"]["next"][-1])[1:])


def test_a_checkpoint_whose_format_changed_is_told_from_a_new_one(project, unlabelled):
    option = f"--qg-checkpoint={unlabelled('A')}"
    assert project.drift(option, "--snapshot-update").ret == 0
    edit(project.path / "builds/A/config.json", quantization_config=CONFIGS["ct-w8a8"][1])
    assert project.drift(option).ret == 1
    check = project.check("w8a8")
    assert check["reason"].startswith("A was accepted as w4a16, and is now w8a8")
    assert "quantization_config" in check["suspects"][0]["where"]


def test_the_reference_joins_only_when_it_has_to_be_recorded(project, unlabelled):
    first, second = (f"--qg-checkpoint={unlabelled(name)}" for name in ("A", "lr=2"))
    assert project.drift(first).ret == 1
    assert follow_advice(project, project.check("w4a16")).ret == 0
    assert variants(project) == {"scripted-tiny-bf16": "pass", "scripted-tiny-w4a16-A": "pass"}
    assert project.drift(second, "--snapshot-update").ret == 0
    assert project.drift(first, second).ret == 0
    assert project.journal("load") == ["scripted-tiny-w4a16-A", "scripted-tiny-w4a16-lr_2"]
    project.write_prompts([f"Another {number}?" for number in range(6)])
    assert project.drift(first, "--snapshot-update").ret == 0
    assert "scripted-tiny-bf16" in variants(project)


def test_from_python_and_in_the_matrix(project, unlabelled):
    project.configure([{"checkpoint": unlabelled("A")}])
    [check] = quantgate.run(kinds=["drift"]).checks
    assert check.details["next"][-1] == "  quantgate run --snapshot-update"
    results = quantgate.run(kinds=["drift"], update=True)
    assert [(c.quantization, c.name) for c in results.checks] == [("bf16", ""), ("w4a16", "A")]
    assert results.ok


def test_the_other_commands_take_one_too(project, unlabelled, capsys):
    option = f"--checkpoint={unlabelled('A')}"
    assert main(["prepare", option]) == 0
    assert capsys.readouterr().out == f"scripted-tiny-w4a16-A\t{project.path}/builds/A\n"
    assert main(["selftest", option, "--only=reload,bos"]) == 0
    assert "Caught 1 of 1 faults" in capsys.readouterr().out


def test_two_with_one_name_are_refused(project, unlabelled):
    result = project.drift(*(f"--qg-checkpoint={unlabelled(f'{n}/final')}" for n in "ab"))
    assert "two variants are both scripted-tiny-w4a16-final" in result.stderr.str()


@pytest.mark.parametrize("label", ["nvfp4", "w4a8", "Our-Best"])
def test_a_checkpoint_may_have_any_label(project, checkpoint, label):
    project.configure([{"quantization": "bf16"}, {"quantization": label, "checkpoint": "built"}])
    assert project.drift("--snapshot-update").ret == 0
    assert project.verdicts() == {"bf16": "pass", label.lower(): "pass"}


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (SETTINGS, {"chat_template": "nothing"}, "changes the tokens of prompt 'q0'"),
        (SETTINGS, {"chat_template": None}, "changes the tokens"),
        (SETTINGS, {"chat_template": TEMPLATE + "{% if tools %}!{% endif %}"}, "with tools"),
        (SETTINGS, {"eos_token": "<pad>"}, "ends answers at 0 (<pad>), 2 (</s>)"),
        (GENERATION, {"eos_token_id": 0}, "ends answers at 0 (<pad>), where the model ends"),
        (GENERATION, {"stop_strings": ["\n"]}, "changes where answers stop"),
        ("tokenizer.json", {"post_processor": None}, "changes the tokens of plain text"),
        ("tokenizer.json", {"model": 1}, "cannot be served"),
    ],
)
def test_a_file_that_changes_tokens_or_endings_fails(project, checkpoint, file, changes, words):
    project.record()
    edit(checkpoint / file, **changes)
    assert project.drift("-k", "nf4").ret == 1
    check = project.check("nf4")
    assert check["verdict"] == "fail"
    assert f"the checkpoint's {file}" in check["reason"]
    assert words in check["reason"]


def test_a_destroyed_template_and_end_token_are_both_named_on_the_first_run(project, checkpoint):
    edit(checkpoint / SETTINGS, chat_template="nothing")
    for file in ("config.json", GENERATION):
        edit(checkpoint / file, eos_token_id=0)
    assert project.drift("--snapshot-update").ret == 1
    reason = project.check("nf4")["reason"]
    assert (SETTINGS in reason, GENERATION in reason) == (True, True)
    assert not (project.snapshots / "nf4.json").exists()


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (SETTINGS, {"chat_template": "{# tidied #}" + TEMPLATE}, "gives the same tokens"),
        (GENERATION, {"temperature": 1.0}, "has temperature = 1.0, where the model has 0.7"),
    ],
)
def test_a_harmless_difference_is_a_note(project, checkpoint, file, changes, words):
    project.record()
    edit(checkpoint / file, **changes)
    assert project.drift("-k", "nf4").ret == 0
    assert words in " ".join(project.check("nf4")["notes"])


def test_accepting_a_difference_accepts_no_later_one(project, checkpoint):
    project.record()
    edit(checkpoint / SETTINGS, chat_template=TEMPLATE + " ")
    assert project.drift("--snapshot-update").ret == 1
    assert follow_advice(project, project.check("nf4")).ret == 0
    assert project.drift("--snapshot-update").ret == project.drift().ret == 0
    assert "This has been accepted" in " ".join(project.check("nf4")["notes"])
    edit(checkpoint / SETTINGS, chat_template=TEMPLATE + "  ")
    assert project.drift().ret == 1


def test_accepting_another_vocabulary_accepts_no_other_template(project, checkpoint):
    project.record()
    file = checkpoint / "tokenizer.json"
    file.write_text(file.read_text().replace("<pad>", "<unused>"))
    assert project.drift("--snapshot-update", "--qg-accept-files").ret == 0
    edit(checkpoint / SETTINGS, chat_template="{% broken %}")
    assert project.drift().ret == 1
    assert "becomes an error (" in project.check("nf4")["reason"]


def test_an_upgrade_names_an_old_difference_and_stays_green(project, checkpoint):
    project.record()
    snapshot = Path(project.snapshots, "nf4.json")
    stored = json.loads(snapshot.read_text())
    del stored["files"]
    snapshot.write_text(json.dumps(stored))
    edit(checkpoint / GENERATION, eos_token_id=0)
    assert project.drift().ret == 0
    assert "not yet a failure" in " ".join(project.check("nf4")["notes"])
