"""The workflows that `quantgate init --github` writes."""

import configparser
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.actions import Runner
from support.project import CHECKOUT, git

from quantgate.cli.main import main
from quantgate.cli.prepare import extras_for
from quantgate.config.settings import Settings


@pytest.fixture
def runner(project, monkeypatch):
    assert main(["init", "--github"]) == 0
    # The example asks about France, which the scripted engine knows nothing of.
    example = project.path / "test_quantgate.py"
    example.write_text(example.read_text().partition("def test_knows")[0])
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return Runner(project, monkeypatch)


@pytest.fixture
def play(runner):
    """Runs a workflow. Gives its status and its summary."""

    def play(name, record=False):
        status = 0 if runner.run(name, {"record": record}) else 1
        return status, runner.summary.read_text().replace("<!---->", "")

    return play


def test_green_nights_and_then_a_red_one(play, project):
    def configure(**nf4):
        project.configure(
            {"bf16": {"seconds": 1}, "nf4": {"seconds": 0.5, **nf4}}, speed={"min_runs": 3}
        )

    configure()
    status, summary = play("nightly")
    assert (status, "no reference snapshot" in summary, project.stored()) == (1, True, {})
    nights = [play("nightly", record=night == 0) for night in range(4)]
    assert [status for status, _ in nights] == [0] * 4
    assert "quantgate: pass" in nights[-1][1]
    configure(noise=0.8, seconds=0.7, version="2")
    status, summary = play("nightly")
    assert status == 1
    assert "**scripted-tiny-nf4**, fail\n\n- drift: KL rose" in summary
    assert "- speed: speed is 0.71x that of the last 5 runs" in summary
    assert "Possible cause: scripted (version): changed from 1 to 2" in summary
    page = (project.path / "quantgate-results" / "report.html").read_text()
    assert "the latest of 6" in page
    assert "scripted: 1 -&gt; 2" in page[page.index('id="trends"') :]


def test_a_pull_request(play, project):
    project.record()
    git("init", "-q")
    git("add", "snapshots")
    git("commit", "-qm", "Record")
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    assert project.drift("--snapshot-update", "--qg-accept-regression").ret == 0
    git("commit", "-qam", "Accept more drift")
    status, summary = play("pull-request")
    top, _, _ = summary.partition("Both builds passed")
    assert (status, "nf4.json: KL 0.08" in top, top != summary) == (0, True, True)


@pytest.mark.tools
@pytest.mark.parametrize("inputs", [{}, {"record": True, "accept-speed": True}])
def test_a_night_on_which_any_step_fails_is_red_and_keeps_the_history(runner, project, inputs):
    project.configure({"bf16": {"seconds": 1}})
    assert runner.run("nightly", {"record": True})
    assert runner.run("nightly", inputs)
    steps = runner.ran
    assert len(steps) == 13 + len(inputs)
    for step in steps:
        before = runner.newest_cache("quantgate-history-")
        assert not runner.run("nightly", inputs, failing=step), step
        assert runner.newest_cache("quantgate-history-").items() >= before.items() != set(), step
    assert runner.run("nightly", {})


@pytest.mark.tools
def test_a_pull_request_on_which_any_step_fails_is_red(runner, project):
    project.configure([{"quantization": "bf16"}, {"engine": "vllm", "quantization": "bf16"}])
    assert project.drift("--snapshot-update", "-k", "drift and scripted").ret == 0
    git("init", "-q")
    git("add", "snapshots")
    git("commit", "-qm", "Record")
    git("commit", "-qm", "Change nothing", "--allow-empty")
    assert runner.run("pull-request", {})
    assert "vllm" not in (runner.temp / "engines.txt").read_text()
    for step in runner.ran:
        assert not runner.run("pull-request", {}, failing=step), step


def test_checkpoints_are_built_apart_from_the_engines(project, capsys):
    project.configure([{"engine": "vllm", "quantization": "fp8"}])
    assert main(["init", "--github"]) == 0
    assert [file.name for file in Path(".github/workflows").iterdir()] == ["quantgate-nightly.yml"]

    def packages(*options):
        capsys.readouterr()
        assert main(["prepare", *options]) == 0
        return {Requirement(line).name for line in capsys.readouterr().out.splitlines()}

    assert packages("--requirements", f"--builder-python={sys.executable}") == {"vllm"}
    assert {"llmcompressor", "vllm"} & packages("--builder-requirements") == {"llmcompressor"}


@pytest.mark.parametrize(
    ("entry", "packages"),
    [
        ({"engine": "vllm", "quantization": "bf16"}, {"vllm"}),
        ({"engine": "vllm", "quantization": "nf4"}, {"vllm", "vllm-bnb-plugin"}),
        ({"engine": "vllm", "quantization": "fp8"}, {"vllm", "llmcompressor"}),
        ({"engine": "vllm", "checkpoint": "owner/not-fetched"}, {"vllm"}),
        ({"engine": "vllm", "quantization": "bf16", "python": "env/bin/python"}, set()),
        ({"engine": "openai", "quantization": "awq"}, set()),
        ({"engine": "chat", "quantization": "awq", "ladder": False}, set()),
    ],
)
def test_they_install_what_the_matrix_names(project, capsys, entry, packages):
    project.configure([entry])
    assert main(["init", "--github"]) == 0
    requirement = Path("requirements-quantgate.txt").read_text().splitlines()[-1]
    assert re.match("pytest-quantgate[ =]", requirement)
    # The matrix may change later, so each run asks again.
    for workflow in Path(".github/workflows").iterdir():
        assert "quantgate prepare --requirements " in workflow.read_text()
    capsys.readouterr()
    assert main(["prepare", "--requirements"]) == 0
    assert {Requirement(line).name for line in capsys.readouterr().out.splitlines()} == packages


@pytest.mark.parametrize("name", ["gpu.toml", "gpu-24gb.toml"])
def test_the_gpu_matrices_need_nothing_that_the_nightly_lacks(name):
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(CHECKOUT / "tox.ini")
    matrix = Settings.at({"config": name}, CHECKOUT / "fixtures").matrix_offline()
    variants = matrix.variants.values()
    assert not any(variant.python or variant.recipe.python for variant in variants)
    assert all(variant.trace for variant in variants)
    assert {*extras_for(matrix)} - {"quantize"} <= {*tox["testenv:nightly"]["extras"].split(", ")}


@pytest.mark.tools
def test_actionlint_accepts_them(tmp_path):
    main(["init", "--github", str(tmp_path)])
    workflows = list(tmp_path.glob(".github/workflows/*.yml"))
    assert len(workflows) == 2
    subprocess.run(["actionlint", *workflows], check=True)
