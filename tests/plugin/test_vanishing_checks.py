"""Every check that was planned is accounted for, however its test ends."""

import shutil

import pytest
from support.project import CHECKOUT

import quantgate
from quantgate.checkpoints.fetch import detect_label
from quantgate.cli.main import main
from quantgate.config.settings import Settings

# With no snapshot, this check is invalid.
GATE = "def test_gate(drift, snapshot): assert drift == snapshot"
# A test of quantgate's that passes with no engine, so that not everything is skipped.
HEAD = "import contextlib, pytest\ndef test_other(qg_variant): pass\n"
SKIPS = {
    "skip": f"@pytest.mark.skip\n{GATE}",
    "not run": f"@pytest.mark.xfail(run=False)\n{GATE}",
    "empty list": "@pytest.mark.parametrize('n', [])\ndef test_gate(drift, n): pass",
    "skip inside": "def test_gate(drift): pytest.skip()",
    "xfail inside": "def test_gate(drift): pytest.xfail()",
}


@pytest.fixture
def own(project):
    project.configure({"bf16": {}})

    def own(source, *args):
        (project.path / "test_own.py").write_text(HEAD + source)
        return project.run("test_own.py", *args)

    return own


@pytest.mark.parametrize("how", SKIPS)
def test_any_skip_fails_the_run(own, project, how):
    result = own(SKIPS[how])
    assert (result.ret, project.verdicts()) == (1, {"bf16": "skipped"})
    result.stdout.fnmatch_lines(["SKIPPED, which this run counts as a failure*"])


def test_a_skip_can_be_allowed_unless_nothing_else_is_judged(own):
    assert own(SKIPS["not run"], "--qg-allow-skips").ret == 0
    assert own(SKIPS["not run"], "--qg-allow-skips", "--qg-no-skips").ret == 1
    result = own(SKIPS["not run"], "--qg-allow-skips", "-k", "test_gate")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["Nothing was judged*"])


@pytest.mark.parametrize("option", ["--benchmark-only", "--benchmark-skip", "--benchmark-disable"])
def test_a_strict_run_fails_what_pytest_benchmark_skips(project, option):
    project.configure({"bf16": {}})
    result = project.run("benchmarks", "--snapshot-update", "--qg-strict", option)
    assert result.ret == 1
    timing = "measured" if option == "--benchmark-only" else "skipped"
    drift = "skipped" if option == "--benchmark-only" else "pass"
    assert [check["verdict"] for check in project.results()["checks"]] == [drift, timing]
    result.stdout.fnmatch_lines(["SKIPPED, which this run counts as a failure*--benchmark-*"])


def test_xfail_excuses_a_failure_unless_the_run_is_strict(own, project):
    assert own(f"@pytest.mark.xfail\n{GATE}").ret == 0
    result = own(f"@pytest.mark.xfail\n{GATE}", "--qg-strict")
    result.assert_outcomes(passed=1, failed=1)
    assert result.ret == project.results()["exit_status"] == 1


@pytest.mark.parametrize("then", ["pass", "pytest.skip()"])
def test_a_test_cannot_swallow_its_failure(own, then):
    body = f"  with contextlib.suppress(BaseException): assert drift == snapshot\n  {then}"
    result = own(f"def test_gate(drift, snapshot):\n{body}")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["INVALID: *no reference snapshot*", "The test caught this*"])


@pytest.mark.parametrize(
    ("first", "args"), [("assert False", ["-x"]), ("pytest.exit('done', returncode=0)", [])]
)
def test_a_run_that_stops_early_names_what_it_left(own, project, first, args):
    assert own(f"def test_first(): {first}\n{GATE}", *args).ret == 1
    [problem] = project.results()["problems"]
    assert (
        "1 of 1 checks were never made or stored: test_gate[scripted-tiny-bf16-default]" in problem
    )


def test_an_update_that_stops_before_its_snapshots_are_stored_fails(own, project):
    last = "def test_last(qg_variant): pytest.exit('done', returncode=0)"
    assert (own(f"{GATE}\n{last}", "--snapshot-update").ret, project.stored()) == (1, {})
    assert "never made or stored: test_gate" in project.results()["problems"][0]


def test_exiting_with_0_does_not_undo_a_failure(own):
    assert own(f"{GATE}\ndef test_last(qg_variant): pytest.exit('done', returncode=0)").ret == 1


@pytest.mark.parametrize(("args", "status"), [([], 1), (["--qg-allow-skips"], 0)])
def test_a_file_of_gates_that_skips_itself_is_named(project, args, status):
    skip = "import pytest\npytest.importorskip('no_such_engine')\n"
    project.pytester.makepyfile(
        test_gates=skip + GATE, test_db=skip + "def test_db(): pass", test_it="def test_it(): pass"
    )
    result = project.run("--ignore=benchmarks", *args)
    assert result.ret == status
    [line] = project.results()["problems" if status else "warnings"]
    assert line.startswith("No check of test_gates.py was made")
    assert "no_such_engine" in result.stdout.str()


class TestAccuracyWithNoTask:
    TEST = "def test_scores(accuracy, snapshot): assert accuracy == snapshot"

    def test_it_is_refused_unless_it_is_deselected_or_skips_are_allowed(self, own):
        result = own(self.TEST, "--qg-allow-skips")
        assert result.ret == 0
        result.stdout.fnmatch_lines(["Warning: test_own.py::test_scores checks nothing*"])
        result = own(self.TEST)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        assert "the matrix has no task" in result.stderr.str()
        assert own(self.TEST, "--qg-strict", "-k", "not scores").ret == 0

    @pytest.mark.parametrize(
        ("args", "status"),
        [
            (["benchmarks", "test_quantgate.py"], 0),
            (["benchmarks", "-k", "drift or accuracy"], 4),
            (["benchmarks/test_drift.py", "benchmarks/test_accuracy.py"], 4),
        ],
    )
    def test_the_shipped_tests_need_one_only_when_named(self, project, args, status):
        shutil.copy(CHECKOUT / "fixtures/init/example_test.py", "test_quantgate.py")
        assert project.run(*args, "--qg-strict", "--collect-only").ret == status

    def test_from_python(self, project):
        with pytest.raises(quantgate.InputError, match="no workload for accuracy"):
            quantgate.run(kinds=["drift", "accuracy"])


def test_workers_account_for_their_checks_too(project, forked_python):
    project.configure([{"quantization": "nf4", "budget": {"kl": 0.1}}])
    skipped = SKIPS["skip"].replace("test_gate", "test_skipped")
    project.pytester.makepyfile(test_own=f"{HEAD}@pytest.mark.xfail\n{GATE}\n{skipped}")
    result = project.pytester.runpytest_subprocess(
        "test_own.py", "-n1", "--qg-strict", "--qg-quant=int8"
    )
    result.assert_outcomes(passed=1, failed=1, errors=1)
    assert result.ret == 1
    assert "has the default budget" in project.results()["warnings"][0]


class TestFromASubFolder:
    @pytest.mark.parametrize("how", ["pytest", "command", "python"])
    def test_the_projects_matrix_snapshots_and_results_are_used(self, project, monkeypatch, how):
        project.configure({"bf16": {}})
        below = project.pytester.mkdir("below")
        # This makes the sub-folder pytest's root.
        (below / "pytest.ini").write_text("[pytest]\naddopts = -p no:hypothesispytest")
        (below / "test_own.py").write_text(GATE)
        monkeypatch.chdir(below)
        monkeypatch.setattr("sys.dont_write_bytecode", False)  # The command sets it.
        run = {
            "pytest": lambda: project.run("--snapshot-update").ret,
            "command": lambda: main(["run", "--snapshot-update", "-k", "drift"]),
            "python": lambda: quantgate.run(kinds=["drift"], update=True).exit_status,
        }
        assert run[how]() == 0
        assert project.check("bf16")["engine"] == "scripted"
        assert list(project.stored()) == ["snapshots/scripted/tiny/default/bf16.json"]

    def test_a_matrix_beside_the_tests_is_not_passed_over(self, project):
        below = project.pytester.mkdir("below")
        shutil.move("quantgate.toml", below)
        (below / "test_own.py").write_text(GATE)
        result = project.run("below")
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        assert f"run pytest in {below}" in result.stderr.str()

    def test_the_search_ends_with_the_repository_and_the_default_is_announced(self, tmp_path):
        (tmp_path / "quantgate.toml").touch()
        (tmp_path / "other" / ".git").mkdir(parents=True)
        [warning] = Settings.at({}, tmp_path / "other").matrix(detect_label).warnings
        assert "the shipped matrix ran" in warning

    def test_snapshots_mark_a_project_whose_matrix_is_named(self, tmp_path):
        def record(folder):
            file = folder / "snapshots/engine/model/default/bf16.json"
            file.parent.mkdir(parents=True)
            file.write_text('{"format": "quantgate-reference"}')

        below, given = tmp_path / "below", {"config": "ci.toml"}
        record(tmp_path)
        assert Settings.at(given, below).project == tmp_path
        (tmp_path / "quantgate.toml").touch()
        record(below)
        assert Settings.at(given, below).project == below
        assert Settings.at({}, below).project == tmp_path
