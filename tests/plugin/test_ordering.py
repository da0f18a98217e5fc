import pytest

THREE = {"nf4": {}, "int8": {}, "bf16": {}}
IN_ORDER = ["scripted-tiny-bf16", "scripted-tiny-nf4", "scripted-tiny-int8"]


def test_each_variant_loads_once_and_the_reference_first(project):
    project.configure(THREE)
    project.run("benchmarks", "--snapshot-update").assert_outcomes(passed=6)
    assert project.journal("load") == IN_ORDER


def test_ids_are_readable(project):
    project.run("benchmarks", "--collect-only", "-q").stdout.fnmatch_lines(
        [
            "benchmarks/test_drift.py::test_drift[[]scripted-tiny-bf16-default]",
            "benchmarks/test_throughput.py::test_throughput[[]scripted-tiny-bf16-default]",
            "benchmarks/test_drift.py::test_drift[[]scripted-tiny-nf4-default]",
        ]
    )
    assert not (project.path / "quantgate-results").exists()


def test_selecting_with_k_loads_only_what_is_selected(project):
    project.configure(THREE)
    project.run("benchmarks", "--snapshot-update", "-k", "int8 or bf16").assert_outcomes(passed=4)
    assert project.journal("load") == [IN_ORDER[0], IN_ORDER[2]]


@pytest.mark.parametrize("flag", ["--ff", "--nf"])
def test_failures_first_does_not_reorder_variants(project, flag):
    project.configure(THREE)
    project.record()
    project.configure({**THREE, "int8": {"noise": 0.3}})
    project.run("benchmarks").assert_outcomes(passed=5, failed=1)
    project.run("benchmarks", flag).assert_outcomes(passed=5, failed=1)
    assert project.journal("load") == IN_ORDER


def test_an_engine_is_gone_before_the_next_loads_even_after_a_failure(project, child_processes):
    project.pytester.makepyfile(
        test_own="""
        import psutil
        from pathlib import Path

        def test_fails(engine):
            lines = Path("journal").read_text().splitlines()
            pids = [int(line.split()[1]) for line in lines if line.startswith("pid")]
            raise AssertionError(f"alive: {sum(map(psutil.pid_exists, pids))} of {len(pids)}")
        """
    )
    project.run("test_own.py").stdout.fnmatch_lines(["E *alive: 1 of 1", "E *alive: 1 of 2"])


def test_a_reference_that_was_not_asked_for_is_not_loaded(project):
    project.record()
    project.drift("--qg-quant=NF4").assert_outcomes(passed=1)
    assert project.journal("load") == ["scripted-tiny-nf4"]
