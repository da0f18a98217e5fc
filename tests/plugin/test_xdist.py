import pytest


@pytest.mark.parametrize("args", [["-n2"], ["-n2", "--dist=loadgroup"], ["--dist=load"]])
def test_timing_under_xdist_is_a_usage_error(project, args):
    result = project.pytester.runpytest_subprocess("benchmarks", *args)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert (
        "throughput cannot be timed under pytest-xdist" in result.stdout.str() + result.stderr.str()
    )


def test_drift_under_xdist_needs_groups(project):
    result = project.pytester.runpytest_subprocess("benchmarks", "-n1", "--benchmark-skip")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*add --dist loadgroup*"])


def test_drift_runs_in_groups_and_results_reach_the_controller(project):
    args = ["benchmarks/test_drift.py", "-n2", "--dist=loadgroup", "--snapshot-update"]
    project.pytester.runpytest_subprocess(*args).assert_outcomes(passed=2)
    assert project.journal("load") == ["scripted-tiny-bf16", "scripted-tiny-nf4"]
    assert project.check("nf4")["id"].endswith("::test_drift[scripted-tiny-nf4-default]")
