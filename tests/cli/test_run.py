import shlex
import sys

from quantgate.cli.main import main


def quantgate(project, *args):
    return project.pytester.run(sys.executable, "-m", "quantgate", *args)


def test_run_works_in_any_folder_and_its_advice_works(project, request):
    # Neither belongs to quantgate's own run.
    project.pytester.makeconftest("raise SystemExit('not ours')")
    project.pytester.makeini("[pytest]\naddopts = --no-such-option")
    result = quantgate(project, "run", "--out", "my out", "--quant", "bf16", "-k", "drift")
    assert result.ret == 1
    assert "Warning" not in result.stdout.str()
    advice = next(line for line in result.outlines if line.startswith("  quantgate run"))
    request.getfixturevalue("forked_python")  # The run above has covered a fresh start.
    assert quantgate(project, *shlex.split(advice)[1:]).ret == 0
    assert list(project.stored()) == ["snapshots/scripted/tiny/default/bf16.json"]
    results = (project.path / "my out" / "results.json").read_text()
    assert '"id": "benchmarks/test_drift.py::test_drift[scripted-tiny-bf16-default]"' in results
    assert (project.path / "my out" / "logs" / "scripted-tiny-bf16.log").exists()


def test_init_writes_a_project_that_collects_and_keeps_what_is_there(pytester, tiny_tokenizer):
    assert main(["init"]) == 0
    result = pytester.runpytest("--collect-only", "-q")
    result.stdout.fnmatch_lines(["*test_drift[[]transformers-SmolLM2-135M-Instruct-nf4-default]"])
    (pytester.path / "quantgate.toml").write_text("mine")
    assert main(["init"]) == 0
    assert (pytester.path / "quantgate.toml").read_text() == "mine"


def test_bad_input_is_one_line(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["init", str(tmp_path / "file")]) == 2
    assert capsys.readouterr().err.startswith("quantgate: cannot write")
