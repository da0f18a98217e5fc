"""The last run's passes are never left to be taken for this run's."""

import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support.nights import night

import quantgate
from quantgate.cli.main import main
from quantgate.store.results import Results, Shard

LAST = Path("quantgate-results/results.json")
GATE = "def test_gate(drift, snapshot): assert drift == snapshot"


@pytest.fixture(autouse=True)
def _last_night(project):
    project.configure(speed={"history": "nights"})
    project.pytester.makepyfile(test_unit="def test_it(): pass")
    history = Path("nights/2026-01-01T00-00-00-a.json")
    for file in (LAST, history):
        night(0).write(file)
    before = history.read_bytes()
    yield
    assert {file: file.read_bytes() for file in Path("nights").iterdir()} == {history: before}


def is_superseded(file=LAST):
    results = Results.read(file)
    return (results.checks, results.verdict) == ([], "invalid")


@pytest.mark.parametrize(
    "args",
    [
        ["benchmarks", "-k", "typo"],
        ["benchmarks", "test_unit.py", "-k", "test_it"],
        ["benchmarks/test_accuracy.py"],
        ["tiny"],
        ["typo.py"],
        ["--no-such-option"],
        ["--qg-rounds=many"],
        ["benchmarks", "--qg-quant=nf5"],
    ],
    ids=" ".join,
)
def test_pytest_makes_no_check(project, args):
    project.run(*args)
    assert is_superseded()


@pytest.mark.parametrize("name", ["conftest", "test_gates"])
def test_a_file_cannot_be_imported(project, name):
    project.pytester.makepyfile(**{name: f"import no_such_module\n{GATE}"})
    assert project.run("--ignore=benchmarks", "--continue-on-collection-errors").ret != 0
    assert is_superseded()


def test_the_command_or_the_function_is_refused(project):
    other = Path("other/results.json")
    for attempt in (
        lambda: main(["run", "--rounds=many", "--out", "other"]),
        lambda: main(["run", "--tx=popen", "--out=other"]),
        lambda: project.run("--qg-rounds=many", "--qg-out=other"),
        lambda: quantgate.run(out="other", rounds="many"),
    ):
        night(0).write(other)
        with suppress(SystemExit, quantgate.InputError):
            attempt()
        assert is_superseded(other)
        assert not Results.read(other).ok
    assert Results.read(LAST).verdict == "pass"


def test_a_run_is_killed_while_it_collects(project):
    junit, reports = Path("junit.xml"), [LAST.with_name(f"report.{end}") for end in ("html", "md")]
    junit.write_text("<testsuites/>")
    heads = "<!DOCTYPE html><title>quantgate: pass", "## ✅ quantgate: pass\n"
    for file, head in zip(reports, heads, strict=True):
        file.write_text(head)
    project.pytester.makepyfile(test_killed="import os\nos._exit(9)")
    assert project.pytester.runpytest_subprocess("--junitxml=junit.xml").ret == 9
    assert Results.read(LAST).all_problems() == ["The run did not finish."]
    assert not any(file.exists() for file in (junit, *reports))


def test_the_disk_is_full(monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(quantgate.InputError, match=r"results\.json: No space left"):
        quantgate.run()
    assert not LAST.exists()


@pytest.mark.parametrize(
    "args",
    [
        ["test_unit.py"],
        ["--help"],
        ["--collect-only", "--qg-quant=nf5"],
        ["--collect-only", "--no-such-option"],
        ["--fixtures", "--qg-strict"],
        ["--setup-plan"],
        ["--markers"],
    ],
    ids=" ".join,
)
def test_a_listing_or_a_run_of_other_tests_touches_nothing(project, args):
    before = LAST.read_bytes()
    project.run(*args)
    assert LAST.read_bytes() == before


def test_a_project_without_results_gets_none(project):
    LAST.unlink()
    assert project.run("tiny").ret == pytest.ExitCode.NO_TESTS_COLLECTED
    assert not LAST.exists()


class TestMergeAndReport:
    @pytest.fixture(autouse=True)
    def _merged(self, _last_night):
        for index in (1, 2):
            self.write(index)
        assert main(["merge", "parts", "--out=all"]) == 0

    def write(self, index, **changes):
        results = night(0)
        results.shard = Shard(index, 2, "matrix", [])
        for name, value in changes.items():
            setattr(results, name, value)
        results.write(Path(f"parts/{index}/results.json"))

    def assert_red(self, capsys, cause):
        assert main(["merge", "parts", "--out=all"]) == 1
        assert cause in capsys.readouterr().out
        for place in ("parts", "all"):
            main(["report", place])
            assert "quantgate: invalid" in capsys.readouterr().out

    def test_a_shard_collects_nothing(self, project, capsys):
        project.run("benchmarks", "--qg-shard=2/2", "--qg-out=parts/2", "-k", "typo")
        self.assert_red(capsys, "A run made no check. pytest exited with 5")

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [({"checks": []}, "It made no check"), ({"exit_status": None}, "The run did not finish")],
    )
    def test_a_shard_is_empty_or_partial(self, capsys, changes, cause):
        self.write(2, **changes)
        self.assert_red(capsys, f"Shard 2 of 2: {cause}")

    def test_a_merge_that_is_refused_leaves_no_earlier_one_and_spares_a_shard(self):
        assert main(["merge", "typo", "--out=all"]) == 2
        assert is_superseded(Path("all/results.json"))
        assert main(["merge", "typo", "--out=parts/1"]) == 2
        assert Results.read(Path("parts/1/results.json")).checks

    def test_a_report_that_is_refused_leaves_no_earlier_one(self):
        assert main(["report", "all", "--markdown=r.md"]) == 0
        assert main(["report", "nights", "typo", "--markdown=r.md"]) == 2
        assert not Path("r.md").exists()


@pytest.mark.parametrize(
    ("number", "options"),
    [("SIGTERM", []), ("SIGTERM", ["--qg-quant=nf4"]), ("SIGKILL", ["--qg-quant=nf4"])],
)
@pytest.mark.parametrize("name", ["conftest", "test_gates"])
def test_pytest_is_ended_while_it_imports_a_file(project, forked_python, name, number, options):
    project.pytester.makepyfile(**{name: f"import signal\nsignal.raise_signal(signal.{number})"})
    result = project.pytester.runpytest_subprocess("--ignore=benchmarks", *options)
    assert (result.ret, is_superseded()) == (-getattr(signal, number), True)


def test_other_tests_run_with_the_usual_handler(project):
    project.pytester.makepyfile(
        test_unit="import signal\ndef test_it(): assert signal.getsignal(15) == signal.SIG_DFL"
    )
    assert (project.run("test_unit.py").ret, is_superseded()) == (0, False)
