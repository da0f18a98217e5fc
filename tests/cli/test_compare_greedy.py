"""Greedy outputs have no score, but a collapse is never a pass."""

import json

import pytest

from quantgate.cli.main import main

ANSWERS = [
    "Paris is the capital of France.",
    "Water boils at one hundred degrees.",
    "Seven and five make twelve.",
    "Bees carry pollen between flowers.",
]


@pytest.mark.parametrize(
    ("reference", "new", "statuses", "words"),
    [
        (ANSWERS, ANSWERS, (0, 0), "4/4 exact"),
        (ANSWERS, [text[:12] + "and so on." for text in ANSWERS], (0, 0), "0/4 exact"),
        (ANSWERS, ["!" * 30] * 4, (1, 1), "FAIL: chrF++ 0.0"),
        (ANSWERS, [text[0] + "!" * 30 for text in ANSWERS], (1, 1), "next to nothing in common"),
        (ANSWERS, [ANSWERS[0], "", " ", "\n"], (1, 1), "3 of 4 answers have become empty"),
        (ANSWERS, [f"Well, {text}" for text in ANSWERS], (0, 1), "INCONCLUSIVE: only 0 of 4"),
        ([ANSWERS[0], "", "", ""], ANSWERS, (2, 2), "3 of the reference's 4 answers are empty"),
        ([""] * 4, [""] * 4, (2, 2), "4 of the reference's 4 answers are empty"),
    ],
    ids=["same", "noise", "garbage", "decoding", "emptied", "other start", "few", "none"],
)
def test_exit_status_with_and_without_allowing_inconclusive(
    tmp_path, capsys, reference, new, statuses, words
):
    files = [tmp_path / "reference.json", tmp_path / "new.json"]
    for file, texts in zip(files, (reference, new), strict=True):
        file.write_text(json.dumps({f"q{n}": {"text": text} for n, text in enumerate(texts)}))
    command = ["compare", *map(str, files)]
    assert (main([*command, "--allow-inconclusive"]), main(command)) == statuses
    assert main([*command, "--allow-inconclusive", "--strict"]) == statuses[1]
    assert words in capsys.readouterr().out
