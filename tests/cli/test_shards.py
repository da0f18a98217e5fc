import json
import shutil
from pathlib import Path

import pytest

import quantgate
from quantgate.cli.main import main
from quantgate.store.history import read_history


@pytest.fixture
def shards(project):
    project.configure({"bf16": {}, "nf4": {}, "int8": {}})
    project.record()
    loads = []
    for index in (1, 2):
        (project.path / "journal").write_text("")
        assert quantgate.run(shard=f"{index}/2", out=f"parts/{index}").ok
        loads.append([name.rpartition("-")[2] for name in project.journal("load")])
    return loads


def test_shards_split_the_variants_and_merge_into_one_run(shards, capsys):
    assert shards == [["bf16", "int8"], ["nf4"]]
    assert main(["merge", "parts", "--out=all", "--history=nights"]) == 0
    checks = json.loads(Path("all/results.json").read_text())["checks"]
    assert [check["quantization"] for check in checks[::2]] == ["bf16", "nf4", "int8"]
    assert checks[3]["metrics"]["relative_speed"] > 0
    assert len(list(Path("nights").iterdir())) == 1
    capsys.readouterr()
    assert main(["report", "parts"]) == 0
    assert "quantgate: pass\n\nAll 3 builds passed" in capsys.readouterr().out


def test_a_missing_repeated_or_foreign_shard_is_noticed(shards, project, capsys):
    assert main(["merge", "parts/2", "--out=all"]) == 1
    assert "Shard 1 of 2: Its results are missing." in capsys.readouterr().out
    main(["report", "parts/2"])
    assert "quantgate: invalid" in capsys.readouterr().out
    for shard, message in (("2/2", "shard 2 is there twice"), ("3/3", "of different matrices")):
        quantgate.run(shard=shard, out="other")
        assert main(["merge", "parts", "other", "--out=all"]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "0/2"}, "I from 1 to N"),
        ({"shard": "1/3"}, "the matrix has 2 variants"),
        ({"shard": "1/2", "update": True}, "each build is recorded beside its own"),
    ],
)
def test_shards_that_cannot_work_are_refused(project, options, message):
    with pytest.raises(quantgate.InputError, match=message):
        quantgate.run(**options)


def test_a_shard_that_is_all_skips_is_judged_with_the_rest(project):
    project.configure({"bf16": {}, "nf4": {"fault": "unsupported@load"}})
    for index in (1, 2):
        shard = f"--qg-shard={index}/2", f"--qg-out=parts/{index}"
        assert project.speed(*shard, "--qg-allow-skips").ret == 0
    assert main(["merge", "parts", "--out=all"]) == 0
    assert project.speed("--qg-shard=2/2").ret == 1


def test_a_stale_shard_is_noticed_and_a_timing_merged_twice_counts_once(shards, capsys):
    main(["merge", "parts/1", "--out=all", "--history=nights"])
    file = Path("parts/2/results.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "started": "2020-01-01T00:00Z"}))
    assert main(["merge", "parts", "--out=all", "--history=nights"]) == 1
    assert "Shard 2 is left from an earlier run" in capsys.readouterr().out
    assert [len(one.runs) for _, one in read_history(Path("nights")).series] == [1, 1, 1]


def test_a_run_that_is_refused_leaves_no_earlier_pass_behind(project, capsys):
    project.record()
    project.drift("--qg-shard=9/2")
    capsys.readouterr()
    main(["report", "quantgate-results"])
    assert "quantgate: invalid" in capsys.readouterr().out


def run_shards(*indices):
    for index in indices:
        assert quantgate.run(shard=f"{index}/2", out=f"parts/{index}").ok


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize(("again", "stale"), [((1,), 2), ((2,), 1), ((1, 2), None)])
def test_a_shard_that_never_started_is_not_replaced_by_its_last_run(
    shards, capsys, again, stale, is_merged
):
    if is_merged:
        assert main(["merge", "parts", "--out=all"]) == 0
    run_shards(*again)
    for _ in range(2 if stale else 1):
        assert main(["merge", "parts", "--out=all"]) == bool(stale)
    assert (f"Shard {stale} is left from an earlier run" in capsys.readouterr().out) == bool(stale)


@pytest.mark.parametrize("index", [1, 2])
def test_a_leftover_beside_a_shard_from_a_fresh_machine_is_noticed(shards, index):
    assert main(["merge", "parts", "--out=all"]) == 0
    shutil.rmtree(f"parts/{index}")
    run_shards(index)
    assert [main(["merge", "parts", "--out=all"]) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("variable", ["QUANTGATE_RUN_ID", "GITHUB_RUN_ID"])
def test_shards_with_one_id_may_be_repeated_and_another_id_is_stale(shards, monkeypatch, variable):
    monkeypatch.setenv(variable, "41")
    run_shards(2, 1, 2)
    assert main(["merge", "parts", "--out=all"]) == 0
    monkeypatch.setenv(variable, "42")
    assert main(["merge", "parts", "--out=all"]) == 1
    shutil.rmtree("parts/1")
    run_shards(1)
    assert main(["merge", "parts", "--out=elsewhere"]) == 1


def test_shards_that_have_been_merged_do_not_stand_for_the_next_run(shards, capsys):
    assert [main(["merge", "parts", "--out=all"]) for _ in range(3)] == [0, 1, 1]
    assert "Every shard began before the last merge" in capsys.readouterr().out


@pytest.mark.parametrize(
    "other", [["-k", "throughput"], ["--deselect", "benchmarks/test_drift.py"]]
)
def test_shards_that_select_other_tests_are_not_merged(shards, project, other, capsys):
    project.run("benchmarks", "--qg-shard=1/2", "--qg-out=own/1")
    project.run("benchmarks", "--qg-shard=2/2", "--qg-out=own/2", *other)
    assert main(["merge", "own", "--out=all"]) == 2
    assert "different matrices, options" in capsys.readouterr().err
