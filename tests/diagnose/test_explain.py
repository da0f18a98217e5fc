import shutil
import sys
from itertools import product

import pytest

import quantgate
from quantgate.cli.main import main
from quantgate.core.results import Check
from quantgate.diagnose.judge import first_bad

HARMLESS = {"memory": 5, "version": "2", "max_length": 999, "cached": 0}
NAMES = dict.fromkeys(("id", "variant", "engine", "model", "quantization", "workload"), "")


@pytest.fixture
def explain(project, capsys):
    project.record()

    def explain(*words):
        stored, _ = project.stored(), capsys.readouterr()
        (project.path / "journal").write_text("")
        assert main(["explain", *words]) == 0
        assert project.stored() == stored
        return " ".join(capsys.readouterr().out.split())

    return explain


def test_it_finds_the_one_harmful_change_among_five(project, explain):
    project.configure({"bf16": {}, "nf4": {**HARMLESS, "noise": 0.9}})
    quantgate.run(kinds=["drift"])
    results = project.results()
    text = explain()
    assert "The cause is the argument noise (unset -> 0.9)" in text
    assert "passes, though the other changes stay" in text
    assert set(project.journal("load")) == {"scripted-tiny-nf4"}
    assert project.results() == results


def test_two_changes_that_each_do_harm_are_named_together(project, explain):
    project.configure({"nf4": {"noise": 0.9, "window": 3}})
    assert "None of the 2 that were tried alone ends the failure, but all do" in explain()


def test_an_argument_that_stops_the_load_is_found(project, explain):
    project.configure({"nf4": {"memory": 5, "fault": "oom@load"}})
    assert "The cause is the argument fault (unset -> hash 873b)" in explain()


def test_settings_that_do_not_explain_it_cost_one_load(project, explain):
    project.configure({"nf4": HARMLESS})
    (project.model / "model.safetensors").write_text("other weights")
    text = explain("--other-engine=twin")
    assert "does not restore the accepted result" in text
    assert "The likeliest cause that is left is the weight files" in text
    assert "the fault is in the checkpoint" in text
    assert len(project.journal("load")) == 3


@pytest.mark.parametrize(
    "pattern", ["NF4", "test_drift[scripted-tiny-nf4-default]", "drift and not bf16", "x or nf4"]
)
def test_a_sound_build_has_nothing_to_explain(project, explain, pattern):
    text = explain("-k", pattern)
    assert text.startswith("scripted-tiny-nf4, drift passes now. Each module's share of the KL")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-k", "int8"], "no check matches 'int8'"),
        (["--revisions", "a", "b"], "Choose it with -k"),
        (["-k", "nf4", "--revisions", "a"], "two or more different"),
        (["-k", "nf4", "--revisions", "a,b"], "there is no checkpoint at"),
        (["-k", "nf4", "--pythons", "a/python", "b/python"], "there is no interpreter at"),
        (["--other-engine", "scripted"], "takes another engine"),
        (["--other-engine", "openai"], "takes another engine that loads weights"),
        (["--other-engine", "vlm"], "Did you mean 'vllm'"),
    ],
)
def test_a_mistake_is_refused_before_any_load(project, capsys, words, message):
    assert main(["explain", *words]) == 2
    assert message in capsys.readouterr().err
    assert not (project.path / "journal").exists()


def test_it_bisects_checkpoints(project, explain):
    for number in range(8):
        folder = shutil.copytree(project.model, project.path / f"r{number}")
        if number >= 5:
            (folder / "model.safetensors").write_text("broken")
    text = explain("-k", "nf4", "--revisions", *(f"r{number}" for number in range(8)))
    assert "The first bad one is r5, and r4 before it passes" in text
    assert len(project.journal("load")) <= 4


def test_it_bisects_interpreters_and_passes_over_a_broken_one(project, explain):
    broken = shutil.which("false")
    text = explain("-k", "nf4", "--pythons", broken, sys.executable)
    assert f"The last one, {sys.executable}, passes" in text
    assert f"{broken} could not be judged" in explain(
        "-k", "nf4", "--pythons", sys.executable, broken
    )


@pytest.mark.parametrize(("bad", "unjudged"), [*product(range(9), [None, *range(8)])])
def test_bisection_never_names_the_wrong_one(bad, unjudged):
    loads = []

    def judge(at):
        loads.append(at)
        verdict = "invalid" if at == unjudged else "fail" if at >= bad else "pass"
        return Check(kind="drift", verdict=verdict, reason="why", **NAMES)

    text = first_bad([f"r{number}" for number in range(8)], judge)
    assert len(loads) <= 4 + (unjudged is not None)
    if unjudged in (bad, bad - 1):
        assert f"r{unjudged}" in text
        assert "could not be judged" in text
    else:
        expected = {0: "Even the oldest, r0,", 8: "The last one, r7, passes"}.get(
            bad, f"The first bad one is r{bad},"
        )
        assert text.startswith(expected)


@pytest.mark.parametrize(
    ("args", "words", "status"),
    [
        ({}, [], 0),
        ({"noise": 0.9}, [], 1),
        ({"fault": "import@load"}, [], 125),
        ({"fault": "oom@load"}, [], 125),
        ({"nan": True}, [], 1),
        ({}, ["--python=gone/bin/python"], 128),
        ({}, ["--snapshots=nowhere"], 128),
        ({}, ["--config=gone.toml"], 128),
        ({}, ["--no-such-option"], 128),
    ],
)
def test_git_bisect_gets_its_exit_codes(project, args, words, status):
    project.record()
    project.configure({"nf4": args})
    assert main(["explain", "--git-bisect", *words]) == status
