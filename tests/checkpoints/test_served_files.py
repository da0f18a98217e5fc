"""Whole configs and tokenizers are compared, and only what is harmless is excused."""

import json
import shutil

import pytest
from support.tiny import write_tokenizer

from quantgate.checkpoints.served_files import compare_files
from quantgate.data.tokenizer import Tokenizer

ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE |= {"original_max_position_embeddings": 8192}
CONFIG = {
    "model_type": "mistral",
    "max_position_embeddings": 131072,
    "sliding_window": 1024,
    "rope_parameters": ROPE | {"rope_theta": 500000.0},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("model"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    return Tokenizer(folder)


@pytest.fixture
def differences(model, tmp_path):
    def differences(changes, file="config.json"):
        """By key, whether it is harmless. A key whose value is `...` is removed."""
        copy = shutil.copytree(model.folder, tmp_path / "copy")
        changed = json.loads((copy / file).read_text()) | changes
        (copy / file).write_text(json.dumps({k: v for k, v in changed.items() if v is not ...}))
        return {one.where: one.is_harmless for one in compare_files(model, copy, [])}

    return differences


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
            "rope_parameters.rope_type",
        ),
        ({"sliding_window": ...}, "sliding_window"),
        ({"sliding_window": None}, "sliding_window"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"max_position_embeddings": 4096}, "max_position_embeddings"),
    ],
)
def test_any_setting_that_the_model_reads_fails(differences, changes, key):
    assert differences(changes)[key] is False


@pytest.mark.parametrize(
    ("changes", "noted"),
    [
        ({"rope_parameters": ..., "rope_scaling": ROPE, "rope_theta": 500000}, []),
        ({"hidden_act": "silu", "use_cache": False, "torch_dtype": "float16"}, []),
        ({"quantization_config": {"quant_method": "fp8"}, "pad_token_id": 0}, []),
        ({"unsloth_fixed": True, "vocab_size": 32064}, ["unsloth_fixed", "vocab_size"]),
    ],
)
def test_what_tools_change_in_a_sound_checkpoint_passes(differences, changes, noted):
    assert differences(changes) == dict.fromkeys(noted, True)


def test_a_generation_config_is_compared_whole(differences):
    changes = {"num_beams": 4, "temperature": 0.6, "transformers_version": "9"}
    assert differences(changes, "generation_config.json") == {
        "num_beams": False,
        "temperature": True,
    }
