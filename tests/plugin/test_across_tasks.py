"""The verdict across a variant's tasks, and the budget on the length of its answers."""

import json
import shlex
from pathlib import Path

import pytest
from support.data import write_rows

import quantgate
from quantgate.cli.main import main

SIZES = {"a": 200, "b": 200, "c": 200}
# Four items of each task: 2 points, with p = 0.06 alone.
A_LITTLE = {"wrong": [1000 * task + n for task in range(3) for n in range(4)]}


@pytest.fixture
def configure(project):
    def configure(nf4, sizes=SIZES, others=(), **tables):
        for task, (name, size) in enumerate(sizes.items()):
            terms = range(1000 * task, 1000 * task + size)
            rows = [{"question": f"{n}+7?", "answer": f"#### {n + 7}"} for n in terms]
            write_rows(project.path / f"{name}.jsonl", rows)
        builds = {"bf16": {}, "nf4": nf4, **{name: {} for name in others}}
        tasks = [
            {"name": n, "task": "gsm8k", "data": f"{n}.jsonl", "max_tokens": 24} for n in sizes
        ]
        project.configure(
            [{"engine": "solver", "quantization": q, "args": args} for q, args in builds.items()],
            **{"tasks": tasks, "drift": [], "throughput": [], **tables},
        )

    return configure


def checks(folder="quantgate-results"):
    found = json.loads(Path(folder, "results.json").read_text())["checks"]
    return {check["workload"]: check for check in found if check["quantization"] == "nf4"}


def failed(folder="quantgate-results"):
    return [name for name, check in checks(folder).items() if check["verdict"] == "fail"]


def test_a_drop_that_no_task_shows_alone_fails_them_together(configure, project):
    configure({})
    assert project.run("benchmarks", "--snapshot-update").ret == 0
    assert checks()["all tasks"]["verdict"] == "pass"
    configure(A_LITTLE)
    result = project.run("benchmarks", "--junitxml=junit.xml")
    assert (result.ret, failed()) == (1, ["all tasks"])
    result.stdout.fnmatch_lines(["FAIL: *98.0% against 100.0% on 600 items of 3 tasks*"])
    assert "600 items of 3 tasks" in Path("junit.xml").read_text()
    found = checks()["all tasks"]["metrics"]
    assert found["p_value"] == pytest.approx(0.5**12)
    assert found["recovery_low"] < found["recovery"] == pytest.approx(0.98)
    assert found["recovery"] < found["recovery_high"] < 1
    results = quantgate.run()
    assert [check.workload for check in results.checks if check.verdict == "fail"] == ["all tasks"]
    assert not results.ok


def test_selecting_a_variant_keeps_its_verdict_and_selecting_tasks_gives_none(configure, project):
    configure({})
    project.run("benchmarks", "--snapshot-update")
    configure(A_LITTLE)
    project.run("benchmarks")
    whole = checks()["all tasks"]["gates"]
    assert project.run("benchmarks", "-k", "nf4").ret == 1
    assert checks()["all tasks"]["gates"] == whole
    assert project.run("benchmarks", "-k", "nf4-a or nf4-b").ret == 0
    assert "no verdict across tasks: 2 of its 3" in " ".join(checks()["a"]["notes"])


def test_workers_and_shards_reach_the_same_verdict(configure, project, forked_python, monkeypatch):
    configure({}, others=["int8"])
    project.run("benchmarks", "--snapshot-update")
    configure(A_LITTLE, others=["int8"])
    project.run("benchmarks")
    whole = checks()["all tasks"]["gates"]
    for index in (1, 2):
        project.run("benchmarks", f"--qg-shard={index}/2", f"--qg-out=parts/{index}")
    assert main(["merge", "parts", "--out=all"]) == 1
    assert checks("all")["all tasks"]["gates"] == whole
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert project.pytester.runpytest_subprocess("benchmarks", "-n2", timeout=300).ret == 1
    assert checks()["all tasks"]["gates"] == whole


def test_a_small_tasks_collapse_fails_though_the_pool_hides_it(configure, project):
    configure({"wrong": [*range(2000, 2012)]}, {"a": 700, "b": 700, "small": 12})
    assert project.run("benchmarks", "--snapshot-update").ret == 1
    assert failed() == ["small"]


def test_the_same_answers_graded_twice_count_once(configure, project):
    twice = [{"name": n, "task": "gsm8k", "data": "a.jsonl", "max_tokens": 24} for n in "abc"]
    configure(A_LITTLE, tasks=twice)
    assert project.run("benchmarks", "--snapshot-update").ret == 0


def test_of_overlapping_tasks_the_largest_is_pooled(configure, project):
    def task(name, data="a", **keys):
        return {"name": name, "task": "gsm8k", "data": f"{data}.jsonl", "max_tokens": 24, **keys}

    samples = [task(f"r{n}", limit=100, subset="random", subset_seed=n) for n in (1, 2)]
    wrong = [1000 * at + 100 + n for at in range(3) for n in range(4)]
    whole = [task(name, name) for name in "abc"]
    configure({"wrong": wrong}, tasks=[task("smoke", limit=10), *samples, *whole])
    project.run("benchmarks", "--snapshot-update")
    found = checks()["all tasks"]["metrics"]
    assert (found["items"], found["right_to_wrong"]) == (600, 12)


def test_the_rerun_fails_again_where_a_task_is_skipped(configure, project):
    project.pytester.makeconftest("""
        import pytest

        def pytest_collection_modifyitems(items):
            for item in (item for item in items if item.name.endswith("-d]")):
                item.add_marker(pytest.mark.skip("no logprobs"))
    """)
    configure({}, SIZES | {"d": 20})
    project.run("benchmarks", "--snapshot-update")
    configure(A_LITTLE, SIZES | {"d": 20})
    project.run("benchmarks")
    command = checks()["all tasks"]["details"]["next"][1]
    assert (project.run(*shlex.split(command)[1:]).ret, failed()) == (1, ["all tasks"])


def test_first_release_snapshots_keep_their_level_and_are_not_pooled(
    configure, project, monkeypatch
):
    configure({})
    project.run("benchmarks", "--snapshot-update")
    monkeypatch.setattr("quantgate.accuracy.tasks.base.Task.is_revised", False)
    project.run("benchmarks")
    assert [*checks()] == [*SIZES]
    # One test of bf16 and two of nf4, on each task.
    assert checks()["a"]["gates"][0]["details"]["alpha"] == pytest.approx(0.01 / 9)


@pytest.mark.parametrize(("limit", "verdict"), [(None, "pass"), (1.5, "pass"), (1.2, "fail")])
def test_longer_answers_are_reported_and_may_be_limited(configure, project, limit, verdict):
    budget = {"nf4": {"length_ratio": limit}} if limit else {}
    configure({"thinking": "So "}, {"a": 200}, budget=budget)
    project.run("benchmarks", "--snapshot-update")
    check = checks()["a"]
    low, ratio, high = (check["metrics"][f"length_ratio{end}"] for end in ("_low", "", "_high"))
    assert 1.3 < low < ratio < high < 1.4
    assert check["verdict"] == verdict
    assert ("as long as the reference's" in check["reason"]) is bool(limit)
