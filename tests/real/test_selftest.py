import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantgate.cli.main import main
from quantgate.diagnose.plant import CannotPlant, ModelCopy
from quantgate.diagnose.trials import TRIALS


def stored():
    return json.loads(Path("quantgate-results/selftest/selftest.json").read_text())["trials"]


@pytest.mark.parametrize("name", [name for name, trial in TRIALS.items() if trial.edit])
def test_each_fault_changes_the_copy_and_never_the_model(random_model, tmp_path, name):
    before = {file.name: file.read_bytes() for file in random_model.iterdir()}
    copy = ModelCopy(random_model, tmp_path / "copy")
    if name == "eps-1e-6":  # That is this model's own value.
        with pytest.raises(CannotPlant):
            TRIALS[name].edit(copy)
        return
    TRIALS[name].edit(copy)
    assert {file.name: file.read_bytes() for file in random_model.iterdir()} == before
    old, new = (load_file(folder / "model.safetensors") for folder in (random_model, copy.folder))
    changed = {key for key in old if not torch.equal(old[key], new[key])}
    if name.startswith(("rope", "eps")):
        assert not changed
        assert json.loads((copy.folder / "config.json").read_text()) != json.loads(
            before["config.json"]
        )
    else:
        assert changed
        assert all(key.startswith(("model.layers.1.", "lm_head")) for key in changed)


def test_faults_in_a_real_engine(random_model, tmp_path, monkeypatch, in_this_process):
    monkeypatch.chdir(tmp_path)
    words = [f"--model={random_model}", "--quant=nf4", "--max-prompts=6", "--max-tokens=16"]
    assert main(["selftest", *words, "--only=down-x2,decode-keys"]) == 0
    weights, decoding = stored()
    assert weights["outcome"] == "caught"
    # Random weights hardly attend, so this shows only that the fault is in decoding alone.
    assert decoding["metrics"]["decode_gap"] > 2 * weights["metrics"]["decode_gap"]
    assert decoding["metrics"]["own_logprob_shift"] < 0.001
