"""Checkpoints as a team's own llm-compressor script makes them, with none of quantgate's code."""

import os
import shutil

# Its logger keeps the stream of the test that first imports it. Disabling that breaks GPTQ.
os.environ["LLM_COMPRESSOR_LOG_LEVEL"] = "CRITICAL"


def _integers(bits, group_size):
    return {"num_bits": bits, "type": "int", "strategy": "group", "group_size": group_size}


def recipes(group_size):
    """By the name of its folder: the label, and the modifier's arguments."""
    attention = {"targets": [r"re:.*self_attn\..*proj$"], "weights": _integers(8, group_size)}
    mlp = {"targets": [r"re:.*mlp\..*proj$"], "weights": _integers(4, group_size)}
    eight = {"targets": ["Linear"], "weights": _integers(8, group_size)}
    return {
        "W8A16": ("w8a16", {"config_groups": {"all": eight}}),
        "NVFP4A16": ("nvfp4a16", {"targets": "Linear", "scheme": "NVFP4A16"}),
        "MXFP4A16": ("mxfp4a16", {"targets": "Linear", "scheme": "MXFP4A16"}),
        "FP8_BLOCK": ("fp8_block", {"targets": "Linear", "scheme": "FP8_BLOCK"}),
        "mixed": ("mixed", {"config_groups": {"attention": attention, "mlp": mlp}}),
    }


def compress(source, target, arguments, samples=0, transforms=()):
    import torch
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    rows = [{"input_ids": torch.arange(n + 3, n + 35)[None]} for n in range(samples)]
    loader = torch.utils.data.DataLoader(rows, batch_size=None) if rows else None
    recipe = [*transforms, QuantizationModifier(ignore=["lm_head"], **arguments)]
    oneshot(model=model, recipe=recipe, dataset=loader)
    model.save_pretrained(target, save_compressed=True)
    for file in source.glob("tokenizer*"):
        shutil.copyfile(file, target / file.name)
    return target
