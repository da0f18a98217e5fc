"""Users' own tests: with quantgate's fixtures, and with none of them."""

from xml.etree import ElementTree

import pytest
from support.data import sums, write_rows


def test_an_unrelated_run_is_left_alone(pytester):
    pytester.makefile(".toml", quantgate="not even TOML")
    pytester.makepyfile(
        """
        import sys
        import pytest

        @pytest.fixture
        def engine():
            return "a database"

        def test_it(engine):
            assert engine == "a database"
            assert not {"torch", "transformers", "msgspec", "scipy"} & sys.modules.keys()
            ours = {name for name in sys.modules if name.startswith("quantgate.")}
            assert ours == {
                f"quantgate.{name}"
                for name in "config config.options plugin plugin.hooks plugin.xdist_shim".split()
            }
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
    assert not (pytester.path / "quantgate-results").exists()


def test_generating_and_scoring(project):
    project.pytester.makepyfile(
        test_own="""
        from quantgate import Prompt

        def test_it(engine):
            chat, plain = engine.generate(["Hi", Prompt(text="Hi")], max_tokens=5, logprobs=3)
            assert len(chat.text) == 5 and chat.text != plain.text
            [scored] = engine.score(["Hi"], [chat.tokens])
            assert [p.top[:3] for p in scored] == [p.top for p in chat.logprobs]
        """
    )
    project.run("test_own.py").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("fixture", "advice"), [("drift", "drift == snapshot"), ("throughput", "throughput.measure()")]
)
def test_a_test_that_checks_nothing_fails(project, fixture, advice):
    project.pytester.makepyfile(test_own=f"def test_it({fixture}): assert {fixture}")
    result = project.run("test_own.py")
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines([f"INVALID: *{advice}*"])


def test_a_tests_own_assertion_reaches_the_results(project):
    project.record()
    project.pytester.makepyfile(test_own="def test_it(drift): assert drift.metrics['kl'] < 0.001")
    project.run("test_own.py").assert_outcomes(passed=1, failed=1)
    assert project.verdicts() == {"bf16": "measured", "nf4": "fail"}


@pytest.mark.parametrize(("items", "verdict"), [(80, "pass"), (3, "inconclusive")])
def test_an_update_stores_nothing_if_the_tests_own_assertion_fails(project, items, verdict):
    write_rows(project.path / "sums.jsonl", sums(items))
    tasks = [{"name": "gsm8k", "data": "sums.jsonl", "max_tokens": 12}]
    project.configure([{"engine": "solver", "quantization": ["bf16", "nf4"]}], tasks=tasks)
    gate = "def test_it(accuracy, snapshot, qg_variant):\n    assert accuracy == snapshot"
    project.pytester.makepyfile(test_own=f"{gate}\n    assert qg_variant.is_reference")
    assert project.run("test_own.py", "--snapshot-update", "--qg-allow-inconclusive").ret == 1
    check = project.check("nf4", "accuracy")
    assert (check["verdict"], check["gates"][0]["verdict"]) == ("fail", verdict)
    assert list(project.stored()) == ["snapshots/solver/tiny/gsm8k/bf16.json"]


def test_metrics_are_junit_properties(project):
    project.drift("--snapshot-update", "--junitxml=junit.xml")
    case = list(ElementTree.parse(project.path / "junit.xml").iter("testcase"))[-1]
    found = {entry.get("name"): entry.get("value") for entry in case.iter("property")}
    assert found["drift.verdict"] == "pass"
    assert float(found["drift.kl"]) == project.check("nf4")["metrics"]["kl"]


def test_two_tests_share_one_measurement(project):
    project.pytester.makepyfile(test_own="def test_it(drift): assert drift.metrics['kl'] < 1")
    project.run("benchmarks/test_drift.py", "test_own.py", "--snapshot-update").assert_outcomes(4)
    assert len(project.journal("generate")) == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--qg-quant=nf5"], "unknown quantization 'nf5'. Did you mean 'nf4'?"),
        (["--qg-prompts=gone.jsonl"], "gone.jsonl: No such file"),
        (["--qg-out=prompts.jsonl"], "cannot write"),
    ],
)
def test_bad_options_are_one_usage_error_before_any_load(project, args, message):
    result = project.run("benchmarks", *args)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()
    assert "Traceback" not in result.stdout.str() + result.stderr.str()
    assert not project.journal("load")
