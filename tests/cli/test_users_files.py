"""No command changes or removes a file that quantgate did not write."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.data import sums, write_rows
from support.nights import night

import quantgate
from quantgate.cli.main import main
from quantgate.diagnose.tune.search import _working_in
from quantgate.errors import InputError
from quantgate.ownership import locked
from quantgate.store.results import Results, Shard

NEWER = json.dumps({"format": "quantgate-results", "version": 3, "checks": []})
# Each has a name that quantgate also uses, or resembles one of its outputs.
USERS_FILES = {
    "mine/results.json": b'{"results": {"gsm8k": 0.9}}',
    "mine/report.md": b"# Notes on quantgate: what we saw\n",
    "mine/report.html": b"<!DOCTYPE html><title>Our report</title>quantgate: pass",
    "mine/greedy_meta.json": b'{"tool": "another"}',
    "mine/gsm8k_run0.jsonl": b'{"problem_id": "gsm8k_0"}\n{"cut',
    "mine/prompts.csv": b"run,prompt\n1,Hello\n",
    "mine/labels.json": b'{\n "label": "cat",\n "count": 3\n}',
    "mine/wide.json": '{"format": "quantgate-accepted"}'.encode("utf-16"),
    "mine/recorded.txt": b"Recorded on Tuesday\n",
    "mine/quantgate.toml": b"# Ours\n",
    "newer/results.json": NEWER.encode(),
}
ROWS = [{"problem_id": n, "output": "1", "gold_answer": "1"} for n in range(9)]
GREEDY = ("generate", "--task=greedy", "--data=prompts.jsonl", "--max-tokens=4")


@pytest.fixture(autouse=True)
def _files(project):
    project.configure([{"engine": "solver", "quantization": "bf16"}])
    write_rows(Path("rows.jsonl"), ROWS)
    write_rows(Path("sums.jsonl"), sums(3))
    shard = night(0)
    shard.shard = Shard(1, 1, "matrix", [])
    shard.write(Path("shard/results.json"))
    for name, content in USERS_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    Path("mine/link.md").symlink_to("report.md")


def assert_untouched():
    assert {name: Path(name).read_bytes() for name in USERS_FILES} == USERS_FILES
    assert Path("mine/link.md").is_symlink()


def options(**choices):
    """Any mix of these options, each with one of its values."""
    chosen = st.fixed_dictionaries({}, optional=choices)
    return chosen.map(lambda found: [f"--{name}={value}" for name, value in found.items()])


def command(*parts):
    strategies = (st.just([part]) if isinstance(part, str) else part for part in parts)
    return st.tuples(*strategies).map(lambda words: [word for some in words for word in some])


def one_of(*words):
    return st.sampled_from(words).map(lambda word: [word])


FILES = st.sampled_from([*USERS_FILES, "mine/link.md", "mine", "new/file"])
FOLDERS = st.sampled_from(["mine", "newer", "new", "mine/report.md"])
OUT = FOLDERS.map(lambda folder: [f"--out={folder}"])
RUNS = one_of("shard", "mistyped", "mine")
COMMANDS = st.one_of(
    command("report", RUNS, options(html=FILES, markdown=FILES, csv=FILES)),
    command("merge", RUNS, OUT, options(history=FOLDERS)),
    command("compare", "--task=gsm8k", "rows.jsonl", one_of("rows.jsonl", "x"), options(out=FILES)),
    command(*GREEDY, OUT, options(name=st.sampled_from(["greedy", "results", "labels"]))),
    command("generate", "--task=gsm8k", "--data=sums.jsonl", "--max-tokens=4", OUT),
    command("run", "-k", "throughput", OUT, one_of("--rounds=1", "--rounds=many", "--quant=nf5")),
    command("selftest", "--only=reload", "--quant=nf5", OUT),
    command("run", "-k", "drift", "--snapshot-update", options(snapshots=FOLDERS, out=FOLDERS)),
    command("explain", OUT),
    command("tune", "--quant=w4a16", "--max-kl=0.1", "--model=missing/", OUT),
    command("init", FOLDERS.map(lambda folder: [folder])),
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(COMMANDS, min_size=1, max_size=2))
def test_with_any_mix_of_options(commands):
    shutil.rmtree("new", ignore_errors=True)
    for words in commands:
        with suppress(SystemExit):
            main(words)
        assert_untouched()


@pytest.mark.parametrize(
    "words",
    [
        ("report", "mistyped", "--markdown=mine/report.md", "--csv=mine/prompts.csv"),
        ("report", "shard", "--csv=mine/wide.json"),
        ("report", "shard", "--markdown=mine/link.md"),
        ("report", "shard", "--markdown=/dev/null"),
        ("merge", "shard", "--out=mine"),
        ("merge", "shard", "--out=newer"),
        ("compare", "--task=gsm8k", "rows.jsonl", "rows.jsonl", "--out=mine/labels.json"),
        (*GREEDY, "--out=mine"),
        ("run", "--out=mine"),
        ("run", "--out=newer"),
    ],
    ids=" ".join,
)
def test_the_command_is_refused(words, capsys):
    assert main(words) in (2, pytest.ExitCode.USAGE_ERROR)
    assert "is not overwritten" in capsys.readouterr().err
    assert_untouched()


def test_each_output_replaces_an_earlier_one_even_through_a_link(monkeypatch):
    Path("link.md").symlink_to("r.md")
    monkeypatch.setenv("QUANTGATE_RUN_ID", "1")  # Lets the same shard be merged twice.
    for _ in range(2):
        assert main(["merge", "shard", "--out=all"]) == 0
        assert main(["report", "all", "--html=r.html", "--markdown=link.md", "--csv=r.csv"]) == 0
        assert main(["compare", "--task=gsm8k", "rows.jsonl", "rows.jsonl", "--out=c.json"]) == 1
    assert Path("link.md").is_symlink()
    assert "quantgate: " in Path("r.md").read_text()


def test_a_second_run_cannot_replace_the_results_of_one_that_is_going(project, capsys):
    file = Path("quantgate-results/results.json")
    night(1).write(file)
    before = file.read_bytes()
    with locked(file):
        with pytest.raises(InputError, match="another process is writing"):
            quantgate.run()
        assert project.speed().ret == pytest.ExitCode.USAGE_ERROR
        assert main(["merge", "shard", "--out=quantgate-results"]) == 2
        project.run("--no-such-option")
    assert file.read_bytes() == before
    assert quantgate.run(kinds=["speed"]).run == Results.read(file).run


def test_a_run_holds_its_folder_until_it_ends(project):
    project.pytester.makepyfile(
        test_two="import pytest, quantgate\n"
        "def test_it(engine):\n"
        "    with pytest.raises(quantgate.InputError, match='another process'): quantgate.run()"
    )
    assert project.run("test_two.py").ret == 0


def test_an_edited_export_survives_the_same_command(capsys):
    write_rows(Path("in.jsonl"), [{"en": text, "hi": text} for text in ("One", "Two")])
    words = ["generate", "--task=translation", "--data=in.jsonl", "--tgt=hi", "--out=out"]
    assert main(words) == 0
    tsv, rows = Path("out/en-hi/outputs.tsv"), Path("out/en-hi/outputs.jsonl")
    edited = tsv.read_bytes().replace(b"One", b"Uno")
    without_last_row = b"".join(tsv.read_bytes().splitlines(keepends=True)[:-1])
    tsv.write_bytes(without_last_row)
    assert (main(words), tsv.read_bytes()) == (0, without_last_row)
    tsv.write_bytes(edited)
    assert main(words) == 0
    assert "outputs.tsv has been edited, and is left as it is" in capsys.readouterr().err
    rows.write_text(rows.read_text().splitlines(keepends=True)[0])
    assert main(words) == 2
    assert tsv.read_bytes() == edited


@pytest.mark.parametrize("name", ["quantgate.toml", "recipe.yaml"])
def test_a_file_that_was_written_after_a_refused_tune_is_kept(name):
    with pytest.raises(InputError, match="no mix"), _working_in(Path("tuned"), "recipe.yaml"):
        raise InputError("no mix fits")
    Path("tuned", name).write_text("mine")
    with pytest.raises(InputError, match="is not overwritten"):
        _working_in(Path("tuned"), "recipe.yaml").__enter__()
