"""Only runs of one setup, each with a seed of its own, are added to a folder or averaged."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from support.data import read_rows, sums, write_rows
from support.project import CHECKOUT

from quantgate.accuracy.tasks.base import Task
from quantgate.cli.main import main

RELEASED = CHECKOUT / "tests/release/v1/project/generated/nf4/gsm8k_run0.jsonl"
SAMPLED = ("generate", "--task=gsm8k", "--data=sums.jsonl", "--out=out", "--temperature=1")


def test_generate_adds_only_runs_of_the_same_setup(project, capsys):
    def refusal(*options):
        assert main([*SAMPLED, "--run-offset=0", *options]) == 2
        assert sorted(Path("out").glob("*.jsonl")) == [Path("out/gsm8k_run1.jsonl")]
        return capsys.readouterr().err

    project.configure([{"engine": "solver", "quantization": "bf16"}])
    write_rows(project.path / "sums.jsonl", sums(4))
    # There is no run 0, so every run in the folder has to be looked at.
    assert main([*SAMPLED, "--run-offset=1"]) == 0
    assert "temperature: 1.0 -> 0.5" in refusal("--temperature=0.5")
    assert "max_tokens: 1024 -> 9" in refusal("--max-tokens=9")
    assert "both are sampled with seed 1" in refusal("--seed=1")
    assert len(project.journal("load")) == 1
    assert "prompts: " in refusal("--system=Hurry")
    assert "engine arguments: " in refusal("--arg=luck=0.5")
    weights = project.model / "model.safetensors"
    before = weights.read_text()
    weights.write_text(before + "retrained")
    assert "weights: " in refusal()
    weights.write_text(before)
    assert main([*SAMPLED, "--arg=batch_size=2", "--arg=device=another"]) == 0
    assert main(["compare", "out", "out", "--allow-inconclusive"]) == 0


def add_run(folder, number, row=None, **settings):
    """A copy of a run that `quantgate generate` wrote."""
    file = folder / f"gsm8k_run{number}.jsonl"
    write_rows(file, [stored | (row or {}) for stored in read_rows(RELEASED)])
    meta = json.loads(RELEASED.with_name("gsm8k_run0_meta.json").read_text())
    meta["settings"] |= {"run": number, "seed": number, "temperature": 1.0, **settings}
    file.with_name(f"{file.stem}_meta.json").write_text(json.dumps(meta))
    return file


@pytest.fixture
def average(tmp_path, capsys):
    """The exit status of `compare` on the folder, its output, and the summary of `score`."""

    def average():
        status = main(["compare", str(tmp_path), str(tmp_path), "--allow-inconclusive"])
        compared = "".join(capsys.readouterr())
        assert main(["score", "--task=gsm8k", *map(str, sorted(tmp_path.glob("*.jsonl")))]) == 0
        return status, compared, capsys.readouterr().err

    return average


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"weights": "other"}, "weights: 94131955ffb60018 -> other"),
        ({"prompts": "other"}, "prompts: e8b23877af3fd34c -> other"),
        ({"top_p": 0.5}, "top_p: 1.0 -> 0.5"),
        ({"seed": 1}, "both are sampled with seed 1"),
        ({"row": {"quantization": "bf16"}}, "not runs of one build"),
    ],
)
def test_files_that_were_copied_together_are_not_averaged(tmp_path, average, change, cause):
    add_run(tmp_path, 0), add_run(tmp_path, 1), add_run(tmp_path, 2, **change)
    status, compared, scored = average()
    assert (status, cause in compared, cause in scored) == (2, True, True)
    assert "3 runs" not in scored


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"row": {"model": "/another/machine/tiny"}}),
        ({"temperature": 0.0}, {"temperature": 0.0, "seed": 0}),
    ],
    ids=["another machine", "greedy, where the seed does nothing"],
)
def test_runs_of_one_setup_are_averaged(tmp_path, average, first, second):
    add_run(tmp_path, 0, **first), add_run(tmp_path, 7, **second)
    status, _, scored = average()
    assert (status, "2 runs: accuracy" in scored) == (0, True)


@pytest.mark.parametrize("with_meta", [0, 1])
def test_files_with_no_meta_file_are_averaged_with_a_warning_beside_ours(
    tmp_path, average, with_meta
):
    add_run(tmp_path, 0) if with_meta else shutil.copy(RELEASED, tmp_path)
    shutil.copy(RELEASED, tmp_path / "gsm8k_run1.jsonl")
    status, compared, scored = average()
    assert (status, "2 runs: accuracy" in scored) == (0, True)
    assert ("unchecked" in compared) == ("unchecked" in scored) == bool(with_meta)


@pytest.mark.parametrize("runs", [4, 16])
def test_each_run_is_read_a_fixed_number_of_times(tmp_path, average, monkeypatch, runs):
    for number in range(runs):
        add_run(tmp_path, number, row={"finish_reason": "length"})
    reads, read = Counter(), Task.read_outputs
    monkeypatch.setattr(Task, "read_outputs", lambda t, path: reads.update([path]) or read(t, path))
    average()
    assert max(reads.values()) == 5
