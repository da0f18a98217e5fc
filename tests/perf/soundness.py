"""`quantgate check` on sound builds and on broken ones, with no snapshot and no budget."""

import os
import time
from contextlib import closing
from unittest.mock import patch

import psutil
import torch
from support import real
from support.compress import compress
from support.in_process import InProcess

import quantgate
from quantgate import Engine, Variant
from quantgate.checkpoints.build import Compressor
from quantgate.checkpoints.builders import rounded
from quantgate.checkpoints.fetch import fetch_weights, load_tokenizer, weight_files
from quantgate.config.variant import Recipe
from quantgate.data.prompts import read_prompts
from quantgate.diagnose.plant import ModelCopy
from quantgate.engines import host
from quantgate.engines.loading import weights_for
from quantgate.progress import silent

SOUND = "nf4,int8,w8a8,w4a16,gptq,awq,fp8,q8_0,q4_k_m"
# llm-compressor has no AWQ mappings for an MLP whose first two projections are one.
FUSED_AWQ = """
default_stage:
  default_modifiers:
    AWQModifier:
      mappings:
        - smooth_layer: "re:.*input_layernorm$"
          balance_layers: ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"]
        - {smooth_layer: "re:.*post_attention_layernorm$", balance_layers: ["re:.*input_linear$"]}
    QuantizationModifier: {targets: [Linear], scheme: W4A16_ASYM, ignore: [lm_head]}
"""
BY_ROW = "one scale a row"
DOWN = "(down_proj|output_linear)"


def edited(pattern, change):
    return lambda copy: copy._edit(copy._in_layer(pattern), change, pattern)


def swap(copy):
    from safetensors.torch import load_file, save_file

    [file] = copy.folder.glob("*.safetensors")
    tensors = load_file(file)
    # Some models store the first two as one tensor.
    has_up = any(".up_proj." in name for name in tensors)
    first, second = ("up_proj", "gate_proj") if has_up else ("k_proj", "v_proj")
    for one in copy._in_layer(rf"\.{first}\."):
        other = one.replace(first, second)
        tensors[one], tensors[other] = tensors[other], tensors[one]
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})


def on_packed(change):
    """Edit the 4-bit integers of a layer's MLP output, or of all its projections."""

    def plant(copy):
        from compressed_tensors.compressors import pack_to_int32, unpack_from_int32
        from safetensors.torch import load_file, save_file

        [file] = copy.folder.glob("*.safetensors")
        tensors = load_file(file)
        for name in copy._in_layer(rf"{pattern}\.weight_packed$"):
            shape = torch.Size(tensors[name.replace("packed", "shape")].tolist())
            values = edit(unpack_from_int32(tensors[name], 4, shape).float())
            tensors[name] = pack_to_int32(
                values.round().clamp(-8, 7).to(torch.int8), 4
            ).contiguous()
        file.unlink()
        save_file(tensors, file, metadata={"format": "pt"})

    pattern, edit = change
    return plant


FAULTS = {
    "a layer at 2 bits": on_packed(("(proj|linear)", lambda values: rounded(values, 2))),
    "scales doubled": edited(rf"{DOWN}\.weight_scale$", lambda scales: scales * 2),
    "scales halved": edited(rf"{DOWN}\.weight_scale$", lambda scales: scales / 2),
    "a zeroed projection": edited(r"o_proj\.weight_scale$", torch.zeros_like),
    "swapped tensors": swap,
    "permuted rows": on_packed(("v_proj", lambda values: values.roll(1, 0))),
    "wrong zero points": on_packed((DOWN, lambda values: values + 1)),
    "a wrong RoPE base": lambda copy: copy.set_config("rope_theta", lambda base: base / 10),
    "a wrong epsilon": lambda copy: copy.set_config("rms_norm_eps", lambda _: 1e-2),
}


def built(model, quantization, scratch):
    engine = "llamacpp" if quantization.startswith("q") else "transformers"
    # Little calibration text saves time, and leaves larger errors for the gates to let through.
    few = Recipe(samples=8 if quantization == "gptq" else 2, sample_tokens=256)
    recipe = few if quantization in ("gptq", "awq") and model != real.MODEL else Recipe()
    variant = Variant(engine=engine, model=model, quantization=quantization, recipe=recipe)
    tokenizer, log = load_tokenizer(variant, silent), scratch / "build.log"
    if quantization != "awq" or "granite" not in model:
        return weights_for(variant, tokenizer, log, silent)
    (scratch / "recipe.yaml").write_text(FUSED_AWQ)
    with closing(Compressor(variant, log, silent)) as compressor:
        compressor.build(tokenizer.folder, tokenizer, scratch / "awq", scratch / "recipe.yaml")
    return scratch / "awq"


def targets(model, names, scratch):
    """Each build's name, and the arguments that check it. The faults are planted in w4a16."""
    names = names.replace("faults", ",".join([*FAULTS, BY_ROW])).split(",")
    for name in names:
        if name in ("nf4", "int8"):
            yield name, model, {"quant": name}
        elif name in FAULTS:
            copy = ModelCopy(built(model, "w4a16", scratch), scratch / name.replace(" ", "-"))
            FAULTS[name](copy)
            yield name, copy.folder, {"model": model}
        elif name != BY_ROW:
            yield name, built(model, name, scratch), {"model": model}
    if BY_ROW not in names:
        return
    by_row = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "channel"}}
    source = fetch_weights(model, None, silent)
    made = compress(source, scratch / "by-row", {"config_groups": {"all": by_row}})
    yield BY_ROW, made, {"model": model}


def verdicts(scratch, model=real.MODEL, builds=f"{SOUND},faults", prompts=35, tokens=32):
    os.chdir(scratch)
    for name, target, options in targets(model, builds, scratch):
        # Importing torch again for each load would take most of the time.
        with patch("quantgate.engines.loading.Remote", InProcess):
            [check] = quantgate.check(
                target, max_prompts=prompts, max_tokens=tokens, **options
            ).checks
        kl, plain = check.metrics.get("kl") or 0.0, check.metrics.get("plain_kl") or float("nan")
        values = {gate.name: gate.value for gate in check.gates}
        block, matrix = (values.get(name, 0.0) for name in ("block_error", "weight_error"))
        yield (
            f"{name}: {check.verdict} {sorted(check.failed_gates) or check.problem or ''}; KL "
            f"{kl:.4f}, {kl / plain:.2f} times its peer's; as good as "
            f"{check.metrics.get('equivalent_bits') or 0:.1f} bits; worst block {block:.2f} times; "
            f"worst matrix {matrix:.2f} times; {''.join(one.where for one in check.suspects[:1])}"
        )


def offloaded(scratch, model="HuggingFaceTB/SmolLM2-1.7B-Instruct", gib=0.5, prompts=6):
    """The time and the peak resident memory of scoring, with and without a limit on the weights."""
    size = sum(file.stat().st_size for file in weight_files(fetch_weights(model, None, silent)))
    for args in ({}, {"max_memory_gib": float(gib)}):
        variant = Variant(engine="transformers", model=model, quantization="bf16", args=args)
        with Engine(variant, scratch) as engine:
            asked = sorted(map(engine.tokenizer.encode, read_prompts(None)), key=len)[
                : int(prompts)
            ]
            _ = engine.info
            start = time.perf_counter()
            engine.score_tokens(asked, [prompt[-32:] for prompt in asked])
            seconds = time.perf_counter() - start
            peak = max(
                host.take_peak_resident(one.pid) or 0 for one in psutil.Process().children(True)
            )
        yield f"{args or 'whole'}: {seconds:.1f} s, and a peak of {peak / size:.0%} of the weights"
