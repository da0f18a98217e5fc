"""The presets on transformers. `tox -e perf -- presets` has them on a trained model."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support.tiny import write_random_model

from quantgate.cli.main import main


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Larger queries make a random model attend to single tokens, as a trained one does."""
    folder = write_random_model(tmp_path_factory.mktemp("models") / "random")
    tensors = load_file(folder / "model.safetensors")
    larger = {name: tensors[name] * 8 for name in tensors if "q_proj" in name or "lm_head" in name}
    save_file(tensors | larger, folder / "sharp", metadata={"format": "pt"})
    (folder / "sharp").replace(folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("preset", "fault", "tokens"),
    [
        ("long-context", "forget", 8),
        ("long-answers", "late-keys", 192),
        ("under-load", "prefix-cache", 8),
    ],
)
@pytest.mark.usefixtures("in_this_process")
def test_only_the_preset_catches_its_fault(model, tmp_path, monkeypatch, preset, fault, tokens):
    monkeypatch.chdir(tmp_path)

    def verdicts(*words):
        chosen = [f"--model={model}", "--quant=bf16", "--max-prompts=6", f"--only=reload,{fault}"]
        main(["selftest", *chosen, *words])
        trials = json.loads(Path("quantgate-results/selftest/selftest.json").read_text())["trials"]
        return [trial["verdict"] for trial in trials]

    assert verdicts() == ["pass", "pass"]
    assert verdicts(f"--preset={preset}", f"--max-tokens={tokens}") == ["pass", "fail"]
