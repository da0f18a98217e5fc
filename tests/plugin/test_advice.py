"""Each command that a failure prints is run, and must turn the failed run green."""

import shlex

import pytest

import quantgate
from quantgate.cli.main import main
from quantgate.store.results import Results

DRIFT = "benchmarks/test_drift.py"
NODE = f"{DRIFT}::test_drift[scripted-tiny-nf4-default]"


def advice(project):
    checks = Results.read(project.path / "quantgate-results" / "results.json").checks
    [command] = {str(check.next_steps[-1].run) for check in checks if check.next_steps}
    return shlex.split(command)


@pytest.mark.parametrize("has_snapshots", [True, False], ids=["accept", "record"])
@pytest.mark.parametrize(
    "words",
    [
        (DRIFT, "--qg-shard=2/2", "--qg-history", "nights", "--lf"),
        (NODE,),
        ("benchmarks", "-k", "drift and nf4", "--qg-quant", "nf4"),
    ],
    ids=" ".join,
)
def test_for_drift(project, words, has_snapshots):
    if has_snapshots:
        project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    assert project.run(*words).ret == 1
    assert project.run(*advice(project)[1:]).ret == 0
    assert project.run(*words).ret == 0


def test_for_speed_in_a_shard(project):
    speed = {"history": "nights", "min_runs": 3, "confirmations": 0}
    project.configure({"bf16": {"seconds": 1}, "nf4": {"seconds": 1}}, speed=speed)
    for _ in range(3):
        quantgate.run(kinds=["speed"], quant="nf4")
    project.configure({"bf16": {"seconds": 1}, "nf4": {"seconds": 2}}, speed=speed)
    assert project.speed("--qg-shard=2/2").ret == 1
    assert project.run(*advice(project)[1:]).ret == 0
    assert project.speed("--qg-shard=2/2").ret == 0


def test_under_xdist(project, forked_python):
    run = project.pytester.runpytest_subprocess
    assert run(DRIFT, "-n1", "-k", "nf4").ret == 1
    assert run(*advice(project)[1:]).ret == 0
    assert project.drift().ret == 0


def test_from_python(project, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    assert not quantgate.run(kinds=["drift"], quant="nf4", max_prompts=6).ok
    assert main(advice(project)[1:]) == 0
    assert quantgate.run(kinds=["drift"], quant="nf4", max_prompts=6).ok
