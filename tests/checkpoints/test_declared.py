"""The format that a checkpoint's files declare, and the budget that follows from it."""

import json

import pytest
from support.vendor_configs import CONFIGS, INT4, INT8

from quantgate import InputError
from quantgate.checkpoints.declared import declared_format, format_of_config
from quantgate.checkpoints.fetch import detect_label
from quantgate.config.quantizations import default_kl

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def compressed(*groups, **more):
    tables = {f"group_{n}": {"targets": ["Linear"], "weights": w} for n, w in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": tables, **more}


def folder(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    return str(tmp_path)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_vendors_config_gets_its_label(tmp_path, name):
    label, config = CONFIGS[name]
    files = {"config.json": {"quantization_config": config}}
    assert detect_label(folder(tmp_path, files), None) == label


@pytest.mark.parametrize(
    ("config", "label", "budget"),
    [
        (compressed(INT8), "w8a16", 0.05),
        (compressed(INT8, INT4), "mixed", 0.6),
        (compressed(kv_cache_scheme=FP8_CACHE), "kv8", 0.15),
        (compressed(INT8, kv_cache_scheme=FP8_CACHE), "w8a16", 0.15),
        ({"quant_method": "gptq", "bits": 8}, "gptq", 0.05),
        ({"quant_method": "gptq", "bits": 2}, "gptq", 2.0),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*attn": {"bits": 8}}}, "mixed", 0.6),
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, "nf4", 0.5),
        ({"load_in_8bit": True}, "int8", 0.15),
        ({"quant_method": "next-years", "bits": 3}, "unknown", 0.6),
        ({"quant_method": "gptq", "bits": "four"}, "unknown", 0.6),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, "unknown", 0.6),
    ],
)
def test_the_default_budget_follows_the_bits(config, label, budget):
    found = format_of_config(config)
    assert (found.label, default_kl(found)) == (label, budget)


@pytest.mark.parametrize(
    ("files", "label"),
    [
        ({"config.json": {"torch_dtype": "float16"}}, "fp16"),
        ({"config.json": {"text_config": {"quantization_config": compressed(INT4)}}}, "w4a16"),
        ({"config.json": {"a": 1}, "quantize_config.json": {"bits": 4}}, "gptq"),
        ({"config.json": {"a": 1}, "quant_config.json": {"w_bit": 4}}, "awq"),
        ({"params.json": {"quantization": {"qformat_weight": "fp8_e4m3"}}}, "fp8"),
    ],
)
def test_it_is_found_wherever_it_is_kept(tmp_path, files, label):
    assert detect_label(folder(tmp_path, files), None) == label


def test_modelopts_own_file_names_the_kv_cache_too(tmp_path):
    stated = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}}
    folder(tmp_path, {"config.json": {"dtype": "bfloat16"}, "hf_quant_config.json": stated})
    found = declared_format(tmp_path)
    assert (found.method, found.label, found.kv_cache) == ("modelopt", "nvfp4", "fp8")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no config.json"), ('{"a":', "not valid JSON"), ("[]", "a JSON object")],
)
def test_a_folder_that_is_no_checkpoint_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(InputError, match=message):
        detect_label(str(tmp_path), None)


@pytest.mark.parametrize(
    ("top", "within", "experts"),
    [
        ({}, {"quantized_layers": {"layers.0.mlp.experts": {"quant_algo": "NVFP4"}}}, "nvfp4"),
        ({"expert_dtype": "fp4"}, {}, "mxfp4"),
    ],
)
def test_experts_that_are_stated_apart_count_most(tmp_path, top, within, experts):
    stated = {"quant_method": "fp8", "weight_block_size": [128, 128], **within}
    folder(tmp_path, {"config.json": {"quantization_config": stated, **top}})
    found = declared_format(tmp_path)
    assert (found.label, [one.weights for one in found.schemes]) == (
        "mixed",
        [experts, "fp8_block"],
    )
