"""The private parts of other plugins that the shims rely on, and running without those plugins.

If one of the first three fails after an upgrade, adapt the shim that it names, and then raise the
version bound in pyproject.toml.
"""

import inspect
from importlib.metadata import version

import pytest
from pytest_benchmark import fixture, session, stats
from syrupy.assertion import SnapshotAssertion
from syrupy.extensions.single_file import SingleFileSnapshotExtension
from xdist.dsession import DSession
from xdist.scheduler.protocol import Scheduling
from xdist.workermanage import WorkerController

from quantgate.plugin.parallel.scheduler import VariantScheduling


def assert_still_has(shim, package, relied_on):
    for owner, names in relied_on.items():
        source = inspect.getsource(owner)
        gone = [n for n in names.split() if not hasattr(owner, n) and f"self.{n}" not in source]
        assert not gone, (
            f"{owner.__name__} has no {gone} in {package} {version(package)}: see {shim}"
        )


def test_xdist():
    scheduler = " ".join(name for name in vars(Scheduling) if not name.startswith("_"))
    relied_on = {
        DSession: "sched nodemanager shouldstop _summary_report",
        WorkerController: "gateway workerinput shutting_down shutdown send_runtest_some",
        VariantScheduling: scheduler,
    }
    assert_still_has("plugin/xdist_shim.py", "pytest-xdist", relied_on)


def test_pytest_benchmark(pytestconfig):
    relied_on = {
        session.BenchmarkSession: "benchmarks compare_fail compared_mapping "
        "performance_regressions xdist_benchmark_found",
        fixture.BenchmarkFixture: "disabled group stats fullname extra_info pedantic",
        stats.Metadata: "as_dict update",
    }
    assert_still_has("plugin/benchmark_shim.py", "pytest-benchmark", relied_on)
    assert isinstance(pytestconfig._benchmarksession, session.BenchmarkSession)


def test_syrupy():
    relied_on = {
        SnapshotAssertion: "use_extension update_snapshots update_new_snapshots_only",
        SingleFileSnapshotExtension: "_write_mode discover_snapshots matches_test_location "
        "get_location read_snapshot_data_from_location write_snapshot_collection",
    }
    assert_still_has("plugin/syrupy_shim.py", "syrupy", relied_on)


def test_syrupy_counts_what_was_written(project):
    project.drift("--snapshot-update").stdout.fnmatch_lines(["2 snapshots generated."])
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    project.drift().stdout.fnmatch_lines(["1 snapshot failed. 1 snapshot passed."])
    result = project.drift("--snapshot-update", "--qg-accept-regression")
    result.stdout.fnmatch_lines(["1 snapshot passed. 1 snapshot updated."])


@pytest.mark.parametrize("plugin", ["benchmark", "syrupy", "xdist", "cacheprovider", "capture"])
def test_the_gates_work_without(project, plugin):
    project.record()
    nf4 = {"quantization": "nf4", "args": {"noise": 0.8}, "budget": {"peak_memory_gib": 1e-6}}
    project.configure([{"quantization": "bf16"}, nf4], speed={"confirmations": 0})
    project.run("benchmarks", "-p", f"no:{plugin}").assert_outcomes(passed=2, failed=2)
    assert project.verdicts() == {"bf16": "pass", "nf4": "fail"}
    assert project.verdicts("speed") == {"bf16": "measured", "nf4": "fail"}


def test_other_tests_are_told_what_is_switched_off(project):
    project.pytester.makepyfile(test_own="def test_own(snapshot): ...")
    result = project.drift("test_own.py", "-k", "own", "-p", "no:syrupy")
    result.stdout.fnmatch_lines(["`snapshot` needs syrupy, which is switched off"])
