"""The speed check from end to end. `tests/speed` has its rules and its steps."""

import shlex
from xml.etree import ElementTree

from msgspec import convert

import quantgate
from quantgate.core.results import NextStep


def test_a_slowdown_fails_in_junit_until_the_suggested_command_accepts_it(project):
    def configure(seconds):
        project.configure(
            {"bf16": {"seconds": seconds}}, speed={"history": "nights", "min_runs": 3}
        )

    for seconds in (1.0, 1.01, 0.99):
        configure(seconds)
        quantgate.run(kinds=["speed"], update=seconds == 1)
    configure(1.5)
    project.speed("--junitxml=junit.xml").assert_outcomes(failed=1)
    [failure] = ElementTree.parse(project.path / "junit.xml").iter("failure")
    assert "FAIL: speed is 0.67x that of the last 3 runs" in failure.get("message")
    accept = convert(project.check("bf16", "speed")["next_steps"][-1], NextStep).run
    project.run(*shlex.split(str(accept))[1:]).assert_outcomes(passed=1)
    assert quantgate.run(kinds=["speed"]).checks[0].verdict == "pass"


def test_the_engine_is_there_again_for_a_later_test(project):
    project.configure({"bf16": {}}, budget={"bf16": {"peak_memory_gib": 1e-6}})
    project.pytester.makepyfile(test_z="def test_it(engine): assert engine.generate(['Hi'])")
    project.run("benchmarks/test_throughput.py", "test_z.py").assert_outcomes(passed=1, failed=1)


def test_recording_only_new_snapshots_begins_no_history(project):
    assert project.speed("--qg-history=nights", "--snapshot-update-new-only").ret == 1
    assert project.speed("--qg-history=nights", "--snapshot-update").ret == 0
