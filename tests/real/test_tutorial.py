"""The tutorial, from its first block to its last, on transformers with a tiny random model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.project import CHECKOUT

from quantgate.cli.main import main

pytestmark = [pytest.mark.real, pytest.mark.tools]
# The tiny model has two layers.
TUTORIAL = (CHECKOUT / "docs" / "tutorial.md").read_text().replace("layers.15.", "layers.1.")


def test_each_step_does_what_the_tutorial_says(
    random_model, tmp_path, monkeypatch, capfd, in_this_process
):
    monkeypatch.chdir(tmp_path)
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", TUTORIAL):
        if language == "toml":
            Path("quantgate.toml").write_text(text)
        elif language == "python":
            exec(text, {})
        for line in text.splitlines() if language == "console" else ():
            program, *words = shlex.split(line[2:], comments=True)
            if program == "hf":
                shutil.copytree(random_model, words[words.index("--local-dir") + 1])
            elif program == "mv":
                shutil.move(*words)
            else:
                assert main(words) == line.endswith("# Exits with 1."), line
    assert "Likely cause: model.layers.1.mlp.down_proj.weight" in capfd.readouterr().out
    assert Path("report.html").exists()
    assert Path(".github/workflows/quantgate-nightly.yml").exists()
