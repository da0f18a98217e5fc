import csv
import json
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data import read_rows, sums, write_rows

from quantgate.cli.main import main
from quantgate.data.records import read_records
from quantgate.data.tables import guarded, unguarded
from quantgate.ownership import locked

GSM8K = ("generate", "--task=gsm8k", "--data=sums.jsonl", "--out=out", "--max-tokens=16")


@pytest.fixture
def solver(project):
    def configure(**args):
        project.configure([{"engine": "solver", "quantization": "bf16", "args": args}])

    write_rows(project.path / "sums.jsonl", sums(10))
    configure(chunk=3)
    return configure


def test_rows_have_the_columns_that_scripts_read(solver, capsys):
    solver(wrong=[4])
    assert main(GSM8K) == 0
    rows = read_rows("out/gsm8k_run0.jsonl")
    assert [row["problem_id"] for row in rows] == [f"gsm8k_{n}" for n in range(10)]
    columns = "question gold_answer model quantization output n_tokens tokens_per_second"
    assert rows[0].keys() >= set(columns.split())
    assert rows[0]["time_seconds"] == pytest.approx(rows[0]["batch_wall_seconds"] / 10, abs=1e-6)
    assert "90.0%" in capsys.readouterr().err


def test_a_killed_run_resumes_with_every_row_exactly_once(
    solver, project, forked_python, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("SOLVER_KILLS_PARENT_AT", "3")
        assert (
            project.pytester.run(sys.executable, "-m", "quantgate", *GSM8K).ret == -signal.SIGKILL
        )
    file = project.path / "out" / "gsm8k_run0.jsonl"
    kept = file.read_bytes()
    assert kept.count(b"\n") == 6
    file.write_bytes(kept + b'{"problem_id":"gsm8k_6","que')
    assert main(GSM8K) == 0
    assert file.read_bytes().startswith(kept)
    assert [row["output"] for row in read_rows(file)] == [f"#### {n + 7}" for n in range(10)]


def test_a_file_that_is_being_written_is_refused_and_left_whole(solver, capsys):
    main(GSM8K)
    file = Path("out/gsm8k_run0.jsonl")
    before = read_rows(file)
    with locked(file):
        assert main(GSM8K) == 2
    assert "another process is writing out/gsm8k_run0.jsonl" in capsys.readouterr().err
    assert main(GSM8K) == 0
    assert read_rows(file) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--temperature=0.5", "temperature: 0.0 -> 0.5"),
        ("--limit=4", "items: 10 -> 4"),
        ("--system=Hi", "prompts: "),
    ],
)
def test_other_settings_are_refused_and_nothing_is_lost(solver, capsys, change, named):
    main(GSM8K)
    before = read_rows("out/gsm8k_run0.jsonl")
    assert main([*GSM8K, change]) == 2
    assert named in capsys.readouterr().err
    assert read_rows("out/gsm8k_run0.jsonl") == before


def test_runs_are_seeded_in_turn_and_an_offset_appends(solver, project, capsys):
    solver(luck=0.4)
    assert main([*GSM8K, "--runs=2", "--seed=10", "--temperature=1"]) == 0
    assert "gsm8k, 2 runs: accuracy" in capsys.readouterr().err
    assert main([*GSM8K, "--run-offset=2", "--seed=10", "--temperature=1"]) == 0
    assert project.journal("asked") == ["10 10", "10 11", "10 12"]
    assert main(["compare", "out", "out", "--allow-inconclusive"]) == 0


def test_runs_of_two_builds_are_never_averaged(solver, capsys):
    main(GSM8K)
    assert main([*GSM8K, "--quant=nf4", "--run-offset=1"]) == 2
    assert "quantization: bf16 -> nf4" in capsys.readouterr().err
    other = [{**row, "quantization": "nf4"} for row in read_rows("out/gsm8k_run0.jsonl")]
    write_rows(Path("out/gsm8k_run1.jsonl"), other)
    assert main(["compare", "out", "out", "--allow-inconclusive"]) == 2
    assert "not runs of one build" in capsys.readouterr().out
    assert main(["compare", "out", "out", "--out=out/gsm8k_run0_meta.json"]) == 2
    assert "is not overwritten" in capsys.readouterr().err


def test_an_overlong_prompt_is_that_rows_error(solver, project):
    rows = sums(3)
    rows[1]["question"] *= 400
    write_rows(project.path / "sums.jsonl", rows)
    assert main(GSM8K) == 1
    found = read_rows("out/gsm8k_run0.jsonl")
    assert [row["finish_reason"] for row in found] == ["stop", "error", "stop"]
    assert "maximum length of 4096" in found[1]["error"]


def test_a_tsv_is_safe_in_a_spreadsheet_and_scores_as_it_was_written(solver, project, capsys):
    texts = ["=SUM(A1)", '"Quoted\tcell', "-5", "'@x"]
    write_rows(project.path / "in.jsonl", [{"en": text, "hi": text} for text in texts])
    command = ["generate", "--task=translation", "--data=in.jsonl", "--tgt=hi"]

    def cells(out, *more):
        assert main([*command, f"--out={out}", *more]) == 0
        with (project.path / out / "en-hi" / "outputs.tsv").open(newline="") as file:
            return [row["output"] for row in csv.DictReader(file, delimiter="\t")]

    assert cells("safe") == ["'=SUM(A1)", '"Quoted\tcell', "-5", "''@x"]
    assert cells("raw", "--raw-cells") == texts
    capsys.readouterr()
    assert main(["score", "--task=translation", "safe/en-hi/outputs.tsv"]) == 0
    assert [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()] == [1] * 4


def test_a_subset_of_translations_is_scored_against_its_own_references(solver, capsys):
    Path("en.txt").write_text("".join(f"Line {n}\n" for n in range(9)))
    Path("other.txt").write_text("Other\n" * 9)
    words = ["--task=translation", "--tgt=hi", "--references=en.txt"]
    assert (
        main(["generate", *words, "--data=en.txt", "--limit=3", "--subset=random", "--out=o"]) == 0
    )
    assert ["chrF++", "100.0"] in map(str.split, capsys.readouterr().err.splitlines())
    assert main(["score", *words, "--references=other.txt", "o/en-hi/outputs.tsv"]) == 2
    assert "9 references for 3 texts" in capsys.readouterr().err


def test_health_literacy_rows_and_their_meta_file(solver, project, capsys):
    solver(reply='```json\n{"low_health_literacy": "Rest helps the knee in 9 days."}\n```')
    row = {"doc_id": "d", "fulltext": "A trial of rest.", "summary": "Rest helps a sore knee. Yes."}
    labels = ["low_health_literacy", "proficient_health_literacy", "other"]
    (project.path / "in.json").write_text(json.dumps([{**row, "label": label} for label in labels]))
    assert main(["generate", "--task=health_literacy", "--data=in.json", "--out=out"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("out/tiny_in_2")
    rows = read_rows(printed.out.strip())
    assert [r["generated_text"] for r in rows] == ["Rest helps the knee in 9 days.", "", ""]
    assert rows[0]["subclaims"] == ["Rest helps a sore knee."]
    assert "Skipped, bad label: 1." in printed.err
    assert ["valid", "JSON", "rate", "50.0%"] in map(str.split, printed.err.splitlines())
    meta = project.path / printed.out.strip().replace(".jsonl", "_meta.json")
    assert json.loads(meta.read_text())["settings"]["temperature"] == 0


def test_greedy_outputs_are_one_json_object(solver, project):
    solver(reply="Hi")
    assert main(["generate", "--task=greedy", "--data=prompts.jsonl", "--out=out"]) == 0
    outputs = json.loads((project.path / "out" / "greedy.json").read_text())
    assert (len(outputs), outputs["q0"]["text"], len(outputs["q0"]["token_ids"])) == (12, "Hi", 3)


@given(st.text("'=+-@\t 1a"))
def test_guarding_a_cell_can_be_undone(cell):
    assert unguarded(guarded(cell)) == cell
    assert not guarded(cell).lstrip().startswith(("=", "@"))


CELLS = st.text('ab ,;\t"\nन0', max_size=6).map(lambda text: f"x{text}x") | st.just('"x" y')


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from([(".csv", ","), (".csv", ";"), (".tsv", "\t")]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_table_that_a_csv_writer_made_reads_back(tmp_path_factory, rows, form, encoding):
    path = tmp_path_factory.getbasetemp() / f"table{form[0]}"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=form[1]).writerows([("input", "output"), *rows])
    assert [tuple(r.fields.values()) for r in read_records(path, ["input", "output"])] == rows


@pytest.mark.parametrize("words", [(*GSM8K, "--runs=10000000"), ("run", "--requests=100000000")])
def test_a_huge_count_is_refused_before_anything_is_built(solver, capsys, words):
    assert main(words) in (2, pytest.ExitCode.USAGE_ERROR)
    assert "<= 1000" in capsys.readouterr().err
