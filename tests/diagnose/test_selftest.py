import json
from pathlib import Path

from quantgate.cli.main import main


def stored():
    return json.loads(Path("quantgate-results/selftest/selftest.json").read_text())["trials"]


def outcomes():
    return {trial["change"]: trial["outcome"] for trial in stored()}


def test_what_was_caught_and_what_does_not_apply(project, capsys):
    assert main(["selftest", "--only=reload,kernel,bos,template,head"]) == 0
    assert outcomes() == {
        "reload": "quiet",
        "kernel": "not applicable",
        "bos": "caught",
        "template": "caught",
        "head": "not applicable",
    }
    assert "Caught 2 of 2 faults; falsely flagged 0 of 1" in capsys.readouterr().out
    assert not project.stored()
    assert not list(project.path.glob("quantgate-results/selftest/scratch*"))


def test_a_gate_that_catches_nothing_is_no_success(project):
    # The scripted engine ignores penalties, so this fault changes nothing.
    assert main(["selftest", "--only=decode-penalty,template"]) == 1
    assert outcomes() == {"decode-penalty": "missed", "template": "caught"}


def test_a_false_alarm_is_no_success(project):
    project.configure({"bf16": {}, "nf4": {"noise_seed": "each load"}})
    assert main(["selftest", "--only=reload,bos"]) == 1
    assert outcomes()["reload"] == "false alarm"
