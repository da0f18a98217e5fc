"""`--quick`: drift by teacher-forced scoring alone."""

import shlex
from pathlib import Path

import pytest

from quantgate.cli.main import main


def test_it_gives_the_same_kl_decodes_nothing_and_says_so(project):
    project.record()
    project.drift()
    whole = project.check("nf4")
    result = project.drift("--qg-quick", "--qg-strict")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["This was a quick run: * It did not look at decoding*"])
    quick = project.check("nf4")
    assert not project.journal("generate")
    assert quick["reason"] == whole["reason"] + " (quick: teacher-forced scoring only)"
    assert (quick["metrics"]["kl"], quick["metrics"]["exact_match"]) == (
        whole["metrics"]["kl"],
        None,
    )
    left_out = {gate["name"] for gate in whole["gates"]} - {g["name"] for g in quick["gates"]}
    assert left_out == {"decode_gap", "empty_answers"}


def test_a_failure_shows_no_answer_of_its_own_and_is_accepted_by_a_whole_run(project, capsys):
    project.record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    result = project.drift("--qg-quick")
    result.stdout.fnmatch_lines(["FAIL: KL rose*", '    bf16    "*"', "    Nothing was decoded*"])
    result.stdout.no_fnmatch_line('    nf4     "*')
    assert main(["report", "quantgate-results", "--html", "report.html"]) == 0
    page = Path("report.html").read_text()
    assert ("in a quick run" in page, 'class="answer"' in page) == (True, False)
    command = project.check("nf4")["details"]["next"][-1]
    project.run(*shlex.split(command)[1:]).assert_outcomes(passed=1)


def test_it_cannot_be_recorded(project):
    assert "leave out --quick" in project.drift("--qg-quick", "--snapshot-update").stderr.str()
    assert not project.stored()


@pytest.mark.parametrize("option", [[], ["--qg-quick"]])
def test_fewer_logprobs_than_the_snapshot_had_are_still_invalid(project, monkeypatch, option):
    project.record()
    monkeypatch.setattr("quantgate.engines.engine.MAX_LOGPROBS", 16)
    project.drift(*option)
    assert set(project.verdicts().values()) == {"invalid"}
