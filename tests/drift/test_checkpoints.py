"""Ready-made checkpoints: their labels and references, and the files that they are served with."""

import json
import shutil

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


def test_a_checkpoint_whose_format_changed_is_told_from_a_new_one(project, unlabelled, record, run):
    path = unlabelled("A")
    record(checkpoint=path)
    edit(project.path / "builds/A/config.json", quantization_config=CONFIGS["ct-w8a8"][1])
    check = run(checkpoint=path)["w8a8"]
    assert check.verdict == "invalid"
    assert check.reason.startswith("A was accepted as w4a16, and is now w8a8")
    assert "quantization_config" in check.suspects[0].where


def test_the_reference_joins_only_when_it_has_to_be_recorded(project, unlabelled, record, verdicts):
    first, second = map(unlabelled, ("A", "lr=2"))
    assert verdicts(checkpoint=first) == {"w4a16": "invalid"}
    assert [*record(checkpoint=first)] == ["bf16", "w4a16"]
    assert [*record(checkpoint=second)] == ["w4a16"]
    assert quantgate.run(kinds=["drift"], checkpoint=[first, second]).ok
    assert project.journal("load")[-2:] == ["scripted-tiny-w4a16-A", "scripted-tiny-w4a16-lr_2"]
    assert "scripted-tiny-bf16" not in project.journal("load")
    project.write_prompts([f"Question {number}?" for number in range(13)])
    assert "bf16" in record(checkpoint=first)


def test_in_the_matrix(project, unlabelled, record, run):
    project.configure([{"checkpoint": unlabelled("A")}])
    [check] = run().values()
    assert str(check.next_steps[-1].run) == "quantgate run --snapshot-update"
    assert [(c.quantization, c.name) for c in record().values()] == [("bf16", ""), ("w4a16", "A")]


def test_the_other_commands_take_one_too(project, unlabelled, capsys):
    option = f"--checkpoint={unlabelled('A')}"
    assert main(["prepare", option]) == 0
    assert capsys.readouterr().out == f"scripted-tiny-w4a16-A\t{project.path}/builds/A\n"
    assert main(["selftest", option, "--only=reload,bos"]) == 0
    assert "Caught 1 of 1 faults" in capsys.readouterr().out


def test_two_with_one_name_are_told_apart_by_their_folders(unlabelled):
    checkpoints = [unlabelled(f"{folder}/final") for folder in "ab"]
    checks = quantgate.run(kinds=["drift"], checkpoint=checkpoints).checks
    assert [check.name for check in checks] == ["a-final", "b-final"]


@pytest.mark.parametrize("label", ["nvfp4", "w4a8", "Our-Best"])
def test_a_checkpoint_may_have_any_label(project, checkpoint, verdicts, label):
    project.configure([{"quantization": "bf16"}, {"quantization": label, "checkpoint": "built"}])
    assert verdicts(update=True) == {"bf16": "pass", label.lower(): "pass"}


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (SETTINGS, {"chat_template": "nothing"}, "changes the tokens of prompt 'q0'"),
        (SETTINGS, {"chat_template": None}, "changes the tokens"),
        (SETTINGS, {"chat_template": TEMPLATE + "{% if tools %}!{% endif %}"}, "with tools"),
        (SETTINGS, {"eos_token": "<pad>"}, "ends answers at 0 (<pad>), 2 (</s>)"),
        (GENERATION, {"eos_token_id": 0}, "ends answers at 0 (<pad>), where the model ends"),
        (GENERATION, {"stop_strings": ["\n"]}, "changes its answers: stop_strings"),
        ("tokenizer.json", {"post_processor": None}, "changes the tokens of plain text"),
        ("tokenizer.json", {"model": 1}, "cannot be served"),
    ],
)
def test_a_file_that_changes_tokens_or_endings_fails(checkpoint, record, run, file, changes, words):
    record()
    edit(checkpoint / file, **changes)
    check = run(quant="nf4")["nf4"]
    assert check.verdict == "fail"
    assert f"the checkpoint's {file}" in check.reason
    assert words in check.reason


def test_a_destroyed_template_and_end_token_are_both_named_at_once(project, checkpoint, run):
    edit(checkpoint / SETTINGS, chat_template="nothing")
    for file in ("config.json", GENERATION):
        edit(checkpoint / file, eos_token_id=0)
    check = run(update=True)["nf4"]
    assert check.verdict == "fail"
    assert (SETTINGS in check.reason, GENERATION in check.reason) == (True, True)
    assert not (project.snapshots / "nf4.json").exists()


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (SETTINGS, {"chat_template": "{# tidied #}" + TEMPLATE}, "gives the same tokens"),
        (GENERATION, {"temperature": 1.0}, "has temperature = 1.0, where the model has 0.7"),
    ],
)
def test_a_harmless_difference_is_a_note(checkpoint, record, run, file, changes, words):
    record()
    edit(checkpoint / file, **changes)
    check = run(quant="nf4")["nf4"]
    assert check.verdict == "pass"
    assert words in " ".join(check.notes)


def test_accepting_a_difference_accepts_no_later_one(checkpoint, record, run):
    record()
    edit(checkpoint / SETTINGS, chat_template=TEMPLATE + " ")
    check = run(update=True)["nf4"]
    assert (check.verdict, check.remedy) == ("fail", "accept_files")
    record(accept_files=True)
    record()
    check = run()["nf4"]
    assert (check.verdict, "This has been accepted" in " ".join(check.notes)) == ("pass", True)
    edit(checkpoint / SETTINGS, chat_template=TEMPLATE + "  ")
    assert run()["nf4"].verdict == "fail"


def test_accepting_another_vocabulary_accepts_no_other_template(checkpoint, record, run):
    record()
    file = checkpoint / "tokenizer.json"
    file.write_text(file.read_text().replace("<pad>", "<unused>"))
    record(accept_files=True)
    edit(checkpoint / SETTINGS, chat_template="{% broken %}")
    check = run()["nf4"]
    assert (check.verdict, "becomes an error (" in check.reason) == ("fail", True)


def test_the_references_own_checkpoint_is_compared_too(project, checkpoint, run):
    edit(checkpoint / SETTINGS, chat_template="{{ messages[0].content }}")
    project.configure([{"quantization": "bf16", "checkpoint": "built"}])
    check = run(update=True)["bf16"]
    assert (check.failed_gates, check.update) == ({"files"}, "refused")
    assert "--accept-files" in check.next_steps[-1].run.command
    assert run(update=True, accept_files=True)["bf16"].update == "stored"
    assert run()["bf16"].verdict == "pass"
    edit(checkpoint / GENERATION, eos_token_id=[7])
    assert "ends answers at 7" in run()["bf16"].reason


@pytest.mark.parametrize(
    ("quantization", "advice"),
    [("bf16", "give --reference fp8 --quant fp8"), ("w4a16", "only from an unquantized model")],
)
def test_a_model_with_no_bf16_is_refused_before_it_loads_as_another(
    project, run, quantization, advice
):
    edit(project.model / "config.json", quantization_config={"quant_method": "fp8"})
    project.configure([{"quantization": "bf16"}])
    assert advice in run(quant=quantization, update=True)[quantization].reason
    assert project.journal("load") == []
    assert run(quant="fp8", reference="fp8", update=True)["fp8"].reason == "recorded the reference"
