"""The workflows that `quantgate init --github` writes."""

import configparser
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from support.project import CHECKOUT, git

from quantgate.cli.main import main
from quantgate.cli.prepare import extras_for
from quantgate.config.settings import Settings


@pytest.fixture
def play(project, monkeypatch):
    """Runs a workflow's own steps. Gives the gate's status and the summary."""
    assert main(["init", "--github"]) == 0
    # The example asks about France, which the scripted engine knows nothing of.
    example = project.path / "test_quantgate.py"
    example.write_text(example.read_text().partition("def test_knows")[0])
    summary = project.path / "summary.md"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def in_shell(step):
        return project.pytester.run("bash", "-ec", step).ret

    def in_process(step):
        """Much faster: the shell runs the step, but leaves its Python command to this process."""
        stubs = "".join(f'{p}() {{ printf "%s\\n" {p} "$@"; }}\n' for p in ("pytest", "quantgate"))
        echoed = subprocess.check_output(["bash", "-ec", stubs + step], text=True)
        program, *words = echoed.splitlines()
        return main(words) if program == "quantgate" else project.run(*words).ret

    def play(name, shell=False, record=False):
        run = in_shell if shell else in_process
        workflow = yaml.safe_load(Path(f".github/workflows/quantgate-{name}.yml").read_text())
        steps = {step.get("name"): step for step in workflow["jobs"]["gate"]["steps"]}
        assert "cancelled" in steps["Report"]["if"]
        summary.write_text("")
        if record:
            assert steps["Record"]["if"] == "${{ inputs.record }}"
            assert run(steps["Record"]["run"]) == 0
        gate, report = (run(steps[name]["run"]) for name in ("Gate", "Report"))
        assert report == 0
        return gate, summary.read_text().replace("<!---->", "")

    return play


def test_green_nights_and_then_a_red_one(play, project):
    def configure(**nf4):
        project.configure(
            {"bf16": {"seconds": 1}, "nf4": {"seconds": 0.5, **nf4}}, speed={"min_runs": 3}
        )

    configure()
    status, summary = play("nightly")
    assert (status, "no reference snapshot" in summary, project.stored()) == (1, True, {})
    shutil.rmtree("quantgate-history")
    nights = [play("nightly", record=night == 0) for night in range(4)]
    assert [status for status, _ in nights] == [0] * 4
    assert "quantgate: pass" in nights[-1][1]
    configure(noise=0.8, seconds=0.7, version="2")
    status, summary = play("nightly")
    assert status == 1
    assert "**scripted-tiny-nf4**, fail\n\n- drift: KL rose" in summary
    assert "- speed: speed is 0.71x that of the last 5 runs" in summary
    assert "Suspect: scripted (version): 1 -\\> 2" in summary
    page = (project.path / "quantgate-results" / "report.html").read_text()
    assert "(6 runs in all)" in page
    assert "scripted: 1 -&gt; 2" in page[page.index('id="trends"') :]


def test_a_pull_request(play, project):
    project.record()
    git("init", "-q")
    git("add", "snapshots")
    git("commit", "-qm", "Record")
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    assert project.drift("--snapshot-update", "--qg-accept-regression").ret == 0
    git("commit", "-qam", "Accept more drift")
    status, summary = play("pull-request", shell=True)
    top, _, _ = summary.partition("2 of 2 builds passed")
    assert (status, "nf4.json: KL 0.08" in top, top != summary) == (0, True, True)


@pytest.mark.parametrize(
    ("entry", "extras", "packages"),
    [
        ({"engine": "vllm", "quantization": "bf16"}, "[vllm]", {"vllm"}),
        ({"engine": "vllm", "quantization": "nf4"}, "[vllm]", {"vllm", "vllm-bnb-plugin"}),
        ({"engine": "vllm", "quantization": "fp8"}, "[quantize,vllm]", {"vllm", "llmcompressor"}),
        ({"engine": "vllm", "checkpoint": "owner/not-fetched"}, "[vllm]", {"vllm"}),
        ({"engine": "vllm", "quantization": "bf16", "python": "env/bin/python"}, "", set()),
        ({"engine": "openai", "quantization": "awq"}, "", set()),
        ({"engine": "chat", "quantization": "awq", "ladder": False}, "", set()),
    ],
)
def test_they_install_what_the_matrix_names(project, capsys, entry, extras, packages):
    project.configure([entry])
    assert main(["init", "--github"]) == 0
    requirement = Path("requirements-quantgate.txt").read_text().splitlines()[-1]
    assert re.match(r"pytest-quantgate(\[.*?])?", requirement)[0] == f"pytest-quantgate{extras}"
    # The matrix may change later, so each run asks again.
    for workflow in Path(".github/workflows").iterdir():
        assert "quantgate prepare --requirements >" in workflow.read_text()
    capsys.readouterr()
    assert main(["prepare", "--requirements"]) == 0
    assert {Requirement(line).name for line in capsys.readouterr().out.splitlines()} == packages


@pytest.mark.parametrize("name", ["gpu.toml", "gpu-24gb.toml"])
def test_the_gpu_matrices_need_nothing_that_the_nightly_lacks(name):
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(CHECKOUT / "tox.ini")
    matrix = Settings.at({"config": name}, CHECKOUT / "fixtures").matrix_offline()
    matrix = matrix
    variants = matrix.variants.values()
    assert not any(variant.python or variant.recipe.python for variant in variants)
    assert {*extras_for(matrix)} <= {*tox["testenv:nightly"]["extras"].split(", ")}


@pytest.mark.tools
def test_actionlint_accepts_them(tmp_path):
    main(["init", "--github", str(tmp_path)])
    workflows = list(tmp_path.glob(".github/workflows/*.yml"))
    assert len(workflows) == 2
    subprocess.run(["actionlint", *workflows], check=True)
