"""Every task from data to figures, on transformers with random weights."""

import json
from pathlib import Path

from support import real
from support.data import public, read_rows, science, write_rows
from support.tiny import write_random_model

from quantgate.cli.main import main


def lines(*parts):
    return public(*parts).read_text().splitlines()


def all_five(folder):
    pairs = zip(lines("cochrane", "test.source"), lines("cochrane", "test.target"), strict=True)
    shortest = sorted(pairs, key=lambda pair: len("".join(pair)))[:1]
    health = [
        {"doc_id": n, "label": "low_health_literacy", "fulltext": text, "summary": summary}
        for n, (text, summary) in enumerate(shortest)
    ]
    (folder / "health.json").write_text(json.dumps(health))
    write_rows(folder / "gpqa.jsonl", science(2))
    english, hindi = (str(public("ntrex", f"newstest2019-{n}.txt")) for n in ("src.eng", "ref.hin"))
    tasks = [
        {"name": "gsm8k", "data": str(public("gsm8k", "test.jsonl"))},
        {"name": "math500", "data": str(public("math500", "test.json"))},
        {"name": "gpqa", "data": "gpqa.jsonl"},
        {"name": "translation", "data": english, "references": hindi, "tgt": "hi"},
        {"name": "health_literacy", "data": "health.json"},
    ]
    return [{**task, "limit": 2, "max_tokens": 12} for task in tasks]


def test_all_five_generate_score_and_gate(real_project, in_this_process, capsys):
    tasks = all_five(real_project.path)
    model = write_random_model(real_project.path / "model", max_position_embeddings=16384)
    real_project.configure([{"model": str(model), "quantization": "bf16"}], tasks=tasks)
    names = [task["name"] for task in tasks]
    assert main(["generate", "--out=out", *(f"--task={name}" for name in names)]) == 0
    graded = {}
    for name, file in zip(names, capsys.readouterr().out.splitlines(), strict=True):
        assert main(["score", f"--task={name}", file]) == 0
        graded[name] = [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]
        assert all(row["n_tokens"] and row["outcome"] != "error" for row in graded[name])
    checks = real_project.run("-k", "accuracy", "--snapshot-update")
    assert len(checks) == 5
    assert real.verdicts(checks) <= {"pass", "inconclusive"}
    gated = read_rows(next(Path("quantgate-results/outputs").glob("*/gsm8k_run0.jsonl")))
    assert [row["output"] for row in gated] == [row["output"] for row in graded["gsm8k"]]
