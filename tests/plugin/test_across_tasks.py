"""How pytest reports the verdict across a variant's tasks, which no test holds."""

import json
import shlex
from functools import partial
from pathlib import Path

import pytest
from msgspec import convert
from support.gated import A_LITTLE, SIZES, configure_tasks

import quantgate
from quantgate.core.results import NextStep


@pytest.fixture
def configure(project):
    return partial(configure_tasks, project)


def checks():
    found = json.loads(Path("quantgate-results/results.json").read_text())["checks"]
    return {check["workload"]: check for check in found if check["quantization"] == "nf4"}


def failed():
    return [name for name, check in checks().items() if check["verdict"] == "fail"]


def test_a_drop_that_no_task_shows_alone_fails_them_together(configure, project):
    configure({})
    assert project.run("benchmarks", "--snapshot-update").ret == 0
    assert checks()["all tasks"]["verdict"] == "pass"
    configure(A_LITTLE)
    result = project.run("benchmarks", "--junitxml=junit.xml")
    assert (result.ret, failed()) == (1, ["all tasks"])
    result.stdout.fnmatch_lines(
        ["FAIL: *98.0% against the reference's 100.0% on 600 items of 3 tasks*"]
    )
    assert "600 items of 3 tasks" in Path("junit.xml").read_text()
    results = quantgate.run()
    assert [check.workload for check in results.checks if check.verdict == "fail"] == ["all tasks"]
    assert not results.ok


def test_selecting_a_variant_keeps_its_verdict_and_selecting_tasks_gives_none(configure, project):
    configure({})
    quantgate.run(update=True)
    configure(A_LITTLE)
    quantgate.run()
    whole = checks()["all tasks"]["gates"]
    assert project.run("benchmarks", "-k", "nf4").ret == 1
    assert checks()["all tasks"]["gates"] == whole
    assert project.run("benchmarks", "-k", "nf4-a or nf4-b", "--qg-allow-inconclusive").ret == 0
    assert "no verdict across tasks: 2 of its 3" in " ".join(checks()["a"]["notes"])


def test_workers_reach_the_same_verdict(configure, project, forked_python, monkeypatch):
    configure({}, others=["int8"])
    quantgate.run(update=True)
    configure(A_LITTLE, others=["int8"])
    quantgate.run()
    whole = checks()["all tasks"]["gates"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert project.pytester.runpytest_subprocess("benchmarks", "-n2", timeout=300).ret == 1
    assert checks()["all tasks"]["gates"] == whole


def test_the_rerun_fails_again_where_a_task_is_skipped(configure, project):
    project.pytester.makeconftest("""
        import pytest

        def pytest_collection_modifyitems(items):
            for item in (item for item in items if item.name.endswith("-d]")):
                item.add_marker(pytest.mark.skip("no logprobs"))
    """)
    configure({}, SIZES | {"d": 20})
    project.run("benchmarks", "--snapshot-update", "--qg-allow-skips")
    configure(A_LITTLE, SIZES | {"d": 20})
    project.run("benchmarks")
    rerun = convert(checks()["all tasks"]["next_steps"][0], NextStep).run
    assert (project.run(*shlex.split(str(rerun))[1:]).ret, failed()) == (1, ["all tasks"])
