import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from subprocess import Popen

import pytest
from support.data import write_rows

from quantgate.engines.devices import visible_devices

THREE = {"bf16": {}, "nf4": {}, "int8": {}}


@pytest.fixture
def parallel(project, forked_python, monkeypatch):
    """Runs pytest in a process of its own, which believes that it has these GPUs."""

    def parallel(*args, gpus="GPU-a,GPU-b"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        (project.path / "journal").write_text("")
        return project.pytester.runpytest_subprocess("benchmarks", *args, timeout=300)

    return parallel


def test_workers_record_and_time_side_by_side_and_the_controller_gathers(
    parallel, project, monkeypatch
):
    # No forks here: the controller, the workers and the engines all start as a user's would.
    monkeypatch.setattr("subprocess.Popen", Popen)
    # The reference is slow, so that the others would reach its snapshot before it does.
    project.configure({**THREE, "bf16": {"delay": 1}}, speed={"history": "nights"})
    result = parallel("-n2", "--snapshot-update", "--benchmark-json=b.json", "--qg-rounds=2")
    result.assert_outcomes(passed=6)
    assert "automatically disabled" not in result.stdout.str() + result.stderr.str()
    assert len(set(project.journal("load"))) == len(project.journal("load")) == 3
    assert {line.split()[1] for line in project.journal("devices")} == {"GPU-a", "GPU-b"}
    assert [c["quantization"] for c in project.results()["checks"][::2]] == [*THREE]
    assert project.check("nf4", "speed")["metrics"]["relative_speed"] > 1
    timings = json.loads((project.path / "b.json").read_text())
    assert [len(timing["stats"]["data"]) for timing in timings["benchmarks"]] == [2, 2, 2]
    assert len(timings["machine_info"]["quantgate"]) == 3
    compared = project.pytester.run(sys.executable, "-m", "pytest_benchmark", "compare", "b.json")
    compared.stdout.fnmatch_lines(["test_throughput[[]scripted-tiny-int8-default]*"])
    assert len(list((project.path / "nights").iterdir())) == 1
    project.configure(THREE)
    project.drift().assert_outcomes(passed=3)


def test_a_slowdown_does_not_pass_for_running_in_parallel(parallel, project):
    project.configure({"bf16": {"seconds": 1}})
    project.speed("--benchmark-save=base")
    project.configure({"bf16": {"seconds": 5}})
    compare = ["--benchmark-compare", "--benchmark-compare-fail=median:10%"]
    result = parallel("-n1", "-k", "throughput", *compare)
    result.assert_outcomes(failed=1)
    assert "Traceback" not in result.stdout.str() + result.stderr.str()


def test_a_wide_variant_goes_to_the_worker_that_has_the_gpus(parallel, project, child_processes):
    project.configure({**THREE, "int8": {"tensor_parallel_size": 2}})
    parallel("-n2", "-k", "throughput", gpus="5,6,7").assert_outcomes(passed=3)
    assert sorted(project.journal("devices")) == ["bf16 5", "int8 5,6", "nf4 7"]


def test_on_a_cpu_each_worker_has_its_own_cores(parallel, project, child_processes):
    if len(visible_devices().cores) < 2 or sys.platform != "linux":
        pytest.skip("needs two cores, and Linux to pin them")
    parallel("-n2", "-k", "throughput", gpus="").assert_outcomes(passed=2)
    first, second = (set(line.split()) for line in project.journal("cores"))
    assert first.isdisjoint(second)


def test_timing_on_a_shared_device_is_a_usage_error_and_its_fix_works(parallel, project):
    result = parallel("-n2", gpus="0")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["ERROR: *two workers would share GPU 0*(-n 1)*not throughput*"])
    assert not project.journal("load")
    parallel("-n2", "-k", "not throughput", "--snapshot-update", gpus="0").assert_outcomes(2)


def test_a_bad_matrix_is_one_usage_error(parallel):
    result = parallel("-n1", "--qg-quant=nf5")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["ERROR: unknown quantization 'nf5'*"])


@pytest.mark.parametrize("restarts", [[], ["--max-worker-restart=0"]], ids=["replaced", "not"])
def test_a_killed_worker_loses_no_finished_result_and_the_run_is_red(parallel, project, restarts):
    project.configure(THREE)
    project.record()
    project.configure({**THREE, "int8": {"fault": "kill worker@score"}})
    assert parallel("-n2", *restarts).ret == pytest.ExitCode.TESTS_FAILED
    assert project.verdicts() == {"bf16": "pass", "nf4": "pass", "int8": "invalid"}
    assert "crashed in this test" in project.check("int8")["reason"]
    assert ("int8" in project.verdicts("speed")) == (not restarts)
    lost = "1 of 6 checks were never made or stored: test_throughput[scripted-tiny-int8-default]."
    assert project.results()["problems"] == [f"The run stopped early, and {lost}"] * len(restarts)


@pytest.mark.parametrize("workers", [[], ["-n2"]], ids=["alone", "xdist"])
def test_an_update_whose_verdict_across_tasks_fails_stores_nothing(parallel, project, workers):
    for task, name in enumerate("abc"):
        terms = range(1000 * task, 1000 * task + 200)
        rows = [{"question": f"{n}+7?", "answer": f"#### {n + 7}"} for n in terms]
        write_rows(project.path / f"{name}.jsonl", rows)
    # Four items of each task, which no task shows alone.
    builds = {"bf16": {}, "nf4": {"wrong": [1000 * t + n for t in range(3) for n in range(4)]}}
    project.configure(
        [{"engine": "solver", "quantization": q, "args": args} for q, args in builds.items()],
        tasks=[{"name": n, "task": "gsm8k", "data": f"{n}.jsonl", "max_tokens": 12} for n in "abc"],
        throughput=[],
    )
    result = parallel(*workers, "--snapshot-update")
    assert result.ret == project.results()["exit_status"] == 1
    result.stdout.fnmatch_lines_random(
        ["FAIL: *on 600 items of 3 tasks*", "4 snapshots failed. 4 snapshots generated."]
    )
    checks = {c["workload"]: c for c in project.results()["checks"] if c["quantization"] == "nf4"}
    assert [name for name, check in checks.items() if check["verdict"] == "fail"] == ["all tasks"]
    assert {checks[name]["update"] for name in ("a", "b", "c", "default")} == {"refused"}
    assert [name.rpartition("/")[2] for name in project.stored()] == ["bf16.json"] * 4


def test_an_update_stores_nothing_for_a_build_that_crashed_a_worker(parallel, project):
    crash = "def test_it(drift, qg_variant): drift.metrics; qg_variant.is_reference or os._exit(1)"
    project.record()
    gate = "def test_then(drift, snapshot): assert drift == snapshot"
    project.pytester.makepyfile(**{"benchmarks/test_crash": f"import os\n{crash}\n{gate}"})
    (project.snapshots / "nf4.json").unlink()
    assert (
        parallel("-n1", "--snapshot-update", "--qg-accept-regression", "-k", "test_crash").ret == 1
    )
    *_, crashed, drift = project.results()["checks"]
    assert (crashed["verdict"], drift["verdict"], drift["update"]) == ("invalid", "pass", "refused")
    assert not (project.snapshots / "nf4.json").exists()


def test_no_worker_accepts_a_build_whose_reference_was_withheld(parallel, project):
    project.record()
    before = project.stored()
    changed = {"bf16": {}, "nf4": {"noise": 0.7}}
    project.configure(changed, budget={"bf16": {"peak_memory_gib": 1e-9}})
    assert parallel("-n2", "--snapshot-update").ret == 1
    assert project.check("nf4")["reason"].startswith("bf16 was not recorded")
    assert project.stored() == before


def test_other_tests_keep_xdists_own_scheduler(pytester, forked_python):
    pytester.makepyfile("def test_a(): pass\ndef test_b(): pass")
    result = pytester.runpytest_subprocess("-n1", "-v")
    result.stdout.fnmatch_lines(["scheduling tests via LoadScheduling", "*2 passed*"])


# execnet's own server, but on a port that the system chooses.
SERVE = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
listening = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listening.getsockname()[1], flush=True)
socketserver.startserver(listening, loop=True)
"""


@pytest.fixture
def hosts(project, forked_python, tmp_path):
    """Two workers on loopback, each with a copy of the project and a GPU."""
    project.configure(THREE)
    project.pytester.makeini("[pytest]\naddopts = --import-mode=importlib\ntestpaths = benchmarks")
    with ExitStack() as stack:
        options = ["--dist=load"]
        for name in "ab":
            folder = shutil.copytree(project.path, tmp_path / name)
            command = [sys.executable, "-c", SERVE]
            env = {**os.environ, "CUDA_VISIBLE_DEVICES": f"GPU-{name}"}
            server = subprocess.Popen(
                command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True
            )
            stack.enter_context(server)
            stack.callback(server.kill)
            options += [
                "--tx",
                f"socket=127.0.0.1:{server.stdout.readline().strip()}//chdir={folder}",
            ]
        yield options


def test_remote_workers_need_no_shared_disk(project, hosts, tmp_path):
    def run(*args):
        return project.pytester.runpytest_subprocess(*hosts, *args, timeout=300)

    run("--snapshot-update").assert_outcomes(passed=6)
    assert {line.split()[1] for line in project.journal("devices")} == {"GPU-a", "GPU-b"}
    assert (len(project.stored()), len(project.results()["checks"])) == (3, 6)
    assert len(list(project.path.glob("quantgate-results/logs/*.log"))) == 3
    assert not list(tmp_path.glob("?/snapshots"))
    run("-k", "drift").assert_outcomes(passed=3)
    project.configure(THREE, regression={"ratio": 1.01})
    run().stdout.fnmatch_lines(["ERROR: worker * has another matrix file*"])
