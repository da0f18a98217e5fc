"""An engine that crashes, hangs or cannot run here, and a run that is interrupted."""

import signal
import subprocess
import sys
import time
from fnmatch import fnmatch

import psutil
import pytest

import quantgate
from quantgate.core.rule import GREEN
from quantgate.report.failure import failure_note


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("kill@load", "was killed (SIGKILL*memory runs out) while loading"),
        ("kill@score", "was killed (SIGKILL*) while scoring"),
        ("segfault@generate", "was killed by signal 11 *while generating"),
        ("hang@load", "hung while loading: no progress for 2 s*`load_timeout`"),
        ("hang@score", "hung while scoring: no progress for 2 s*`timeout`"),
        ("oom@generate", "failed while generating: MemoryError*ran out of memory"),
    ],
)
def test_a_fault_fails_its_own_variant_with_the_end_of_its_log(
    project, child_processes, fault, reason
):
    project.configure({"bf16": {}, "nf4": {}, "int8": {}})
    project.record()
    broken = {"quantization": "nf4", "args": {"fault": fault, "helper": True}}
    if fault.startswith("hang"):
        broken["load_timeout" if fault.endswith("load") else "timeout"] = 2
    (project.path / "journal").write_text("")
    project.configure([{"quantization": "bf16"}, broken, {"quantization": "int8"}])
    red = [check for check in quantgate.run().checks if check.verdict not in GREEN]
    note = f"INVALID: scripted-tiny-nf4 {reason}*\nThe end of *nf4.log:\n*  | last words before*"
    assert [fnmatch(failure_note(check), note) for check in red] == [True, True]
    for kind, sound in (("drift", "pass"), ("speed", "measured")):
        assert project.verdicts(kind) == {"bf16": sound, "nf4": "invalid", "int8": sound}
    assert len(project.journal("load")) == 3
    assert not any(is_alive(int(pid)) for pid in project.journal("pid"))


def test_nan_is_an_error_and_never_a_figure(project):
    project.record()
    project.configure({"nf4": {"nan": True}})
    [check] = quantgate.run(kinds=["drift"]).checks
    assert (check.verdict, check.metrics) == ("invalid", {})
    assert check.reason.startswith("the engine's logprobs are NaN")


def test_a_crash_fails_its_own_tests_with_the_end_of_its_log(project):
    project.record()
    project.configure({"bf16": {}, "nf4": {"fault": "kill@score"}})
    result = project.run("benchmarks")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        ["INVALID: *nf4 was killed*", "The end of *nf4.log:", "  | last words before*"]
    )


@pytest.mark.parametrize(
    ("fault", "reason"), [("unsupported", "add more beads"), ("import", "is not installed")]
)
def test_what_cannot_run_here_is_red_unless_skips_are_allowed(project, fault, reason):
    project.configure({"bf16": {}, "nf4": {"fault": f"{fault}@load"}})
    result = project.speed("--qg-allow-skips")
    result.assert_outcomes(passed=1, skipped=1)
    assert result.ret == 0
    result.stdout.fnmatch_lines([f"skipped: scripted-tiny-nf4, speed: *{reason}*"])
    project.speed().assert_outcomes(passed=1, failed=1)
    assert project.speed("-k", "nf4", "--qg-allow-skips").ret == 1
    assert project.results()["exit_status"] == 1


def test_a_missing_interpreter_is_named(project):
    check = quantgate.run(kinds=["speed"], python="no/such/python").checks[0]
    assert fnmatch(failure_note(check), "INVALID: cannot start *no/such/python: No such file*")


def test_an_interpreter_without_quantgate_can_run_an_engine(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    assert quantgate.run(kinds=["speed"], python="bare/bin/python").verdict == "measured"
    check = quantgate.run(kinds=["speed"], python="bare/bin/python", engine="transformers").checks[
        0
    ]
    assert check.verdict == "skipped"
    assert fnmatch(check.reason, "*torch is not installed in *bare/bin/python*")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_pytest(project, forked_python, number):
    project.configure({"bf16": {}, "nf4": {"fault": "hang@generate", "helper": True}})
    (project.path / "journal").write_text("")
    command = [sys.executable, "-m", "pytest", "benchmarks/test_throughput.py"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, preexec_fn=hear_ctrl_c) as run:
        try:
            wait_until(lambda: project.journal("fault"))
            family = psutil.Process(run.pid).children(recursive=True)
            assert len(family) == 3  # The guard, the engine and its helper.
            run.send_signal(number)
            assert run.wait(60) != 0
        finally:
            run.kill()
    wait_until(lambda: not any(is_alive(process.pid) for process in family))
    # What had finished is kept, and the file does not claim a finished, green run.
    assert project.verdicts("speed") == {"bf16": "measured"}
    assert project.results()["exit_status"] != 0


def hear_ctrl_c():
    """A job started in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
