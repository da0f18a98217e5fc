"""Small LoRA adapters with seeded random weights."""

import json
import shutil


def write_lora(model, folder, modules=("q_proj", "v_proj", "down_proj"), size=0.1):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=[*modules], task_type="CAUSAL_LM")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=size)
    adapted.save_pretrained(folder)
    return folder


def scaled_copy(lora, folder, factor):
    shutil.copytree(lora, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    config["lora_alpha"] *= factor
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def renamed_copy(lora, folder):
    """As if it had been trained on a class that holds the decoder under another name."""
    from safetensors.torch import load_file, save_file

    file = shutil.copytree(lora, folder) / "adapter_model.safetensors"
    tensors = load_file(file)
    save_file({key.replace(".layers.", ".text.layers."): t for key, t in tensors.items()}, file)
    return folder
