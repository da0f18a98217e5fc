"""A write that fails gives one line that names the file, and loses nothing."""

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from support.data import read_rows, sums, write_rows

from quantgate.accuracy.batch import generate
from quantgate.cli.main import main

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
GSM8K = ("generate", "--task=gsm8k", "--data=sums.jsonl", "--out=out", "--max-tokens=16")
SCORE = ("score", "--task=gsm8k", "rows.jsonl")


@pytest.fixture(autouse=True)
def _files(project, child_processes):
    project.configure([{"engine": "solver", "quantization": "bf16", "args": {"chunk": 3}}])
    write_rows(Path("sums.jsonl"), sums(30))
    write_rows(Path("rows.jsonl"), [{"problem_id": 1, "output": "1" * 9000, "gold_answer": "1"}])


def quantgate(
    *words, max_bytes=None, stdout=os.devnull, stderr=subprocess.PIPE, unbuffered="", status=2
):
    """Runs the command, checks its status, and returns the lines on standard error."""

    def limit():
        if max_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    with Path(stdout).open("wb") as out:
        done = subprocess.run(
            [sys.executable, "-m", "quantgate", *words],
            stdout=out,
            stderr=stderr,
            text=True,
            # Under the limit, Python would cache compiled modules that are cut short.
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered, "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=limit,
        )
    assert done.returncode == status, done.stderr
    # A busy machine also gets lines of progress.
    return re.sub(r"(?m)^  .* \(\d+ s\)\n", "", done.stderr or "").strip().splitlines()


@pytest.mark.parametrize(
    "words",
    [SCORE, ("compare", "--task=gsm8k", "rows.jsonl", "rows.jsonl"), GSM8K, ("--help",)],
    ids=lambda words: words[0],
)
def test_standard_output_is_full(words, request):
    if words == GSM8K:
        request.getfixturevalue("forked_python")
    assert quantgate(*words, stdout="/dev/full") == [
        "quantgate: cannot write standard output: No space left on device"
    ]


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_standard_output_fills_up_within_the_last_row(unbuffered):
    assert quantgate(*SCORE, stdout="graded", max_bytes=100, unbuffered=unbuffered) == [
        "quantgate: cannot write standard output: File too large"
    ]


def test_standard_error_is_full_too():
    quantgate(*SCORE, stdout="/dev/full", stderr=subprocess.STDOUT)


def test_the_rows_fill_the_disk_and_a_rerun_resumes(forked_python):
    file = Path("out/gsm8k_run0.jsonl").absolute()
    assert quantgate(*GSM8K, max_bytes=3000) == [f"quantgate: cannot write {file}: File too large"]
    kept = file.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") > 3
    assert main(GSM8K) == 0
    assert file.read_bytes().startswith(kept)
    assert [row["output"] for row in read_rows(file)] == [f"#### {n + 7}" for n in range(30)]


def test_an_engine_outlives_a_log_that_fills_the_disk(forked_python, monkeypatch):
    monkeypatch.setenv("SCRIPTED_JOURNAL", os.devnull)
    [line] = quantgate(*GSM8K, max_bytes=10)
    assert line.endswith("out/gsm8k_run0_meta.json: File too large")


def test_the_tsv_fills_the_disk_and_a_rerun_completes_it(monkeypatch, capsys):
    Path("en.txt").write_text("".join(f"Line {n}\n" for n in range(9)))
    words = ["generate", "--task=translation", "--data=en.txt", "--tgt=hi", "--out=out"]
    tsv, append = Path("out/en-hi/outputs.tsv"), generate.append_text

    def append_then_fill_the_disk(path, text):
        append(path, text)
        tsv.unlink()
        tsv.symlink_to("/dev/full")

    with monkeypatch.context() as patch:
        patch.setattr(generate, "append_text", append_then_fill_the_disk)
        assert main(words) == 2
    assert capsys.readouterr().err.endswith(f"write {tsv.absolute()}: No space left on device\n")
    tsv.unlink()
    assert main(words) == 0
    assert len(tsv.read_text().splitlines()) == 1 + 9


def test_a_run_cannot_write_its_results(forked_python, project):
    [line] = quantgate("run", "-k", "drift", "-p", "no:cacheprovider", max_bytes=10, status=4)
    assert line.endswith("results.json: File too large")


def test_a_run_cannot_write_a_snapshot_and_keeps_the_old_one(forked_python, project):
    project.configure({"bf16": {}})
    project.record()
    before = project.stored()
    project.configure({"bf16": {"version": "2"}})
    words = ("run", "-k", "drift", "--snapshot-update")
    assert quantgate(*words, max_bytes=15_000, status=1) == []
    assert project.check("bf16")["reason"].endswith("File too large. No snapshot was written")
    assert "bf16.json" in project.check("bf16")["reason"]
    assert project.stored() == before


def test_a_run_cannot_write_to_the_terminal(forked_python):
    assert quantgate("run", "-k", "throughput", stdout="/dev/full") == [
        "quantgate: cannot write standard output: No space left on device"
    ]
