"""`--quick`: drift by teacher-forced scoring alone."""

from pathlib import Path

import pytest

from quantgate import InputError
from quantgate.cli.main import main
from quantgate.report.failure import failure_note


def test_it_gives_the_same_kl_decodes_nothing_and_says_so(project, record, run):
    record()
    whole, checks = run()["nf4"], run(quick=True)
    quick = checks["nf4"]
    assert [check.verdict for check in checks.values()] == ["pass", "pass"]
    assert quick.notes[0].startswith("This was a quick run: ")
    assert not project.journal("generate")
    assert quick.reason == whole.reason + " (quick: teacher-forced scoring only)"
    assert (quick.metrics["kl"], quick.metrics["exact_match"]) == (whole.metrics["kl"], None)
    left_out = {gate.name for gate in whole.gates} - {gate.name for gate in quick.gates}
    assert left_out == {"decode_gap", "empty_answers"}


def test_a_failure_shows_no_answer_of_its_own(project, record, run):
    record()
    project.configure({"bf16": {}, "nf4": {"noise": 0.8}})
    note = pytest.LineMatcher(failure_note(run(quick=True)["nf4"]).splitlines())
    note.fnmatch_lines(["FAIL: KL rose*", '    bf16    "*"', "    Nothing was generated*"])
    note.no_fnmatch_line('    nf4     "*')
    assert main(["report", "quantgate-results", "--html", "report.html"]) == 0
    page = Path("report.html").read_text()
    assert ("in a quick run" in page, 'class="answer"' in page) == (True, False)


def test_it_cannot_be_recorded(project, run):
    with pytest.raises(InputError, match="leave out --quick"):
        run(update=True, quick=True)
    assert not project.stored()


@pytest.mark.parametrize("quick", [False, True])
def test_fewer_logprobs_than_the_snapshot_had_are_invalid(record, verdicts, monkeypatch, quick):
    record()
    monkeypatch.setattr("quantgate.engines.engine.MAX_LOGPROBS", 16)
    assert verdicts(quick=quick) == {"bf16": "invalid", "nf4": "invalid"}
