"""A random model and a matrix for the `production` preset on real engines."""

import json
from pathlib import Path

import tomli_w

from support.tiny import write_random_model

_NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
SPECULATING = {"speculative_config": _NGRAMS | {"prompt_lookup_max": 3}, "max_num_seqs": 16}
REPAIRED = {"worker_extension_cls": "support.vllm_repair.Repair"}
WITH_SUPPORT = {"PYTHONPATH": str(Path(__file__).parents[1])}


def write_confident_model(folder):
    """It is about as sure of its tokens as a trained model, and samples as many of those do."""
    from transformers import AutoModelForCausalLM

    write_random_model(folder, max_position_embeddings=8192)
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data *= 6
    model.save_pretrained(folder)
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    return folder


def write_matrix(model, entry, keys):
    entry = {"model": str(model), "quantization": "bf16", **entry}
    tables = {"reference": entry["quantization"], "drift": [{"preset": "production", **keys}]}
    Path("quantgate.toml").write_text(tomli_w.dumps({"variants": [entry], **tables}))
