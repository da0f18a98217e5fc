"""Prints, as JSON, what quantgate detects in the layers that the official vLLM makes for a GPU.

It needs no GPU: the compiled kernels are stubbed, the card is made up, and the layers are on the
meta device. Which method and which kernel each layer gets is decided by vLLM's own code.

    python -m support.vllm_layers COMPUTE_CAPABILITY
    python -m support.vllm_layers COMPUTE_CAPABILITY CONFIG_JSON LAYER...
"""

import copy
import json
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch

from support.vendor_configs import CONFIGS

WIDTH = 512
COMPILED = "_C _C_stable_libtorch _moe_C_stable_libtorch _qutlass_C"
COMPILED += " vllm_flash_attn._vllm_fa2_C vllm_flash_attn._vllm_fa3_C"
# The least compute capability for each of CUTLASS's kernels.
CUTLASS = {"fp8": 89, "block_fp8": 90, "fp4": 100}


def pretend_to_have_a_gpu(capability):
    for name in COMPILED.split():
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    for kind, least in CUTLASS.items():
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{kind}", least.__le__)

    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Card(NonNvmlCudaPlatform):
        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(*divmod(capability, 10))

        @classmethod
        def get_device_name(cls, device_id=0):
            return "made-up card"

    # The modules that are imported already hold the CPU's platform object.
    vllm.platforms.current_platform.__class__ = Card

    from vllm.distributed import parallel_state

    alone = SimpleNamespace(world_size=1, rank=0, rank_in_group=0, device_communicator=None)
    for group in ("_TP", "_DP", "_PCP", "_EP", "_PP"):
        setattr(parallel_state, group, alone)
    torch.set_default_dtype(torch.bfloat16)


def config_class(stated, model):
    """As vLLM picks it: a class that claims the config, or else the one that it names."""
    from vllm.model_executor.layers.quantization import (
        QUANTIZATION_METHODS,
        get_quantization_config,
    )

    claims = (
        get_quantization_config(name).override_quantization_method(stated, None, hf_config=model)
        for name in QUANTIZATION_METHODS
    )
    return get_quantization_config(next(filter(None, claims), stated["quant_method"]))


def make_layer(kind, stated, name=None):
    from transformers import PretrainedConfig
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.linear import ReplicatedLinear

    model, config = PretrainedConfig(), VllmConfig(device_config=DeviceConfig("cpu"))
    config.model_config = SimpleNamespace(
        dtype=torch.bfloat16,
        hf_config=model,
        hf_text_config=model,
        quantization=stated["quant_method"],
        quantization_config=None,
    )
    with set_current_vllm_config(config), torch.device("meta"):
        chosen = config_class(stated, model).from_config(copy.deepcopy(stated))
        if name:
            from vllm.model_executor.models.llama import LlamaForCausalLM

            chosen.packed_modules_mapping = LlamaForCausalLM.packed_modules_mapping
        options = {"quant_config": chosen, "prefix": name or f"model.layers.0.mlp.{kind}"}
        if kind == "experts":
            return FusedMoEFactory(4, 2, WIDTH, WIDTH, **options)
        return ReplicatedLinear(WIDTH, WIDTH, False, **options)


def detect(kind, stated, name=None):
    from quantgate.checkpoints.declared import format_of_config
    from quantgate.engines.torch_facts import summarize
    from quantgate.engines.vllm.probe import survey

    try:
        module = make_layer(kind, stated, name)
    except Exception as error:
        return {"refused": f"{type(error).__name__}: {error}"}
    found = summarize([layer for _, layer in survey(module)], None)
    [scheme] = found["format"].with_declared(format_of_config(stated)).schemes
    labels = {"label": scheme.label, "run_as": scheme.run_as}
    return {**asdict(scheme), **labels, "bits": found["bits_per_weight"]}


if __name__ == "__main__":
    pretend_to_have_a_gpu(int(sys.argv[1]))
    if sys.argv[2:]:
        config = json.loads(Path(sys.argv[2]).read_text())["quantization_config"]
        layers = {name: detect(name.rpartition(".")[2], config, name) for name in sys.argv[3:]}
        print(json.dumps({name: found.get("weights", found) for name, found in layers.items()}))
    else:
        kinds = ("linear", "experts")
        print(json.dumps({k: {n: detect(k, c) for n, (_, c) in CONFIGS.items()} for k in kinds}))
