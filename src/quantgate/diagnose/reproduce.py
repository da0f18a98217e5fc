"""Writes a script that shows a drift failure on one prompt, with no part of quantgate."""

import json
from collections.abc import Mapping
from pathlib import Path
from pprint import pformat
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from quantgate.allow_list import HASHED
from quantgate.checkpoints.declared import declared_format, read_config
from quantgate.config.quantizations import quantization_named
from quantgate.core.payloads import DriftPayload
from quantgate.core.results import Check
from quantgate.core.thresholds import Thresholds
from quantgate.data.image_tokens import images_of
from quantgate.drift.measure import Measurement
from quantgate.drift.metrics import chosen_logprobs, token_mean
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Floats
from quantgate.engines.vllm import plugin_method
from quantgate.files import shown, write_atomic
from quantgate.masking import HIDDEN, hidden, mask, masked

# A script is written if the fault is this many times what noise may give on one prompt.
_CLEARLY = 1.5
_SERVERS = ("llamacpp", "openai")


def write_script(
    path: Path,
    check: Check,
    engine: Engine,
    measured: tuple[Workload, Measurement],
    accepted: Mapping[str, Floats],
) -> str:
    """Write the script, and return a sentence on it, or on why there is none.

    `accepted` are the snapshot's logprobs by prompt id. Without them the reference's are expected.
    A private task's questions are never drift prompts, so they cannot come into it.
    """
    (workload, measurement), variant, tokenizer = measured, engine.variant, engine.tokenizer
    is_decoding, is_server = check.failed_gates == {"decode_gap"}, variant.engine in _SERVERS
    if variant.engine not in ("transformers", "vllm", *_SERVERS) or (is_decoding and is_server):
        return f"No script can show this on {variant.engine}."
    encoded = {prompt.id: tokenizer.encode(prompt) for prompt in workload.prompts}
    candidates = []
    for drift in measurement.prompts:
        answer = measurement.reference.answers[drift.id]
        expected = accepted.get(drift.id, chosen_logprobs(answer.logprobs))
        text = tokenizer.decode(encoded[drift.id] + answer.completion.tokens, special=True)
        if drift.positions and mask(text) == text and hidden(text) == text:
            shift = float(np.abs(drift.own_logprobs - expected).mean())
            gap = token_mean([drift.decode_gaps]) or 0.0
            candidates.append((gap if is_decoding else shift, drift.id, expected))
    if not candidates:
        return "No script was written, as no prompt has logprobs and is free of secrets."
    _, id_, expected = max(candidates, key=lambda candidate: candidate[0])
    prompt, tokens = encoded[id_], measurement.reference.answers[id_].completion.tokens
    # Measured again as the script will do it: alone, and greedily.
    answer_tokens, baseline = tokens, expected
    if is_decoding:
        [own] = engine.generate([prompt], max_tokens=len(tokens), logprobs=1, ignore_eos=True)
        answer_tokens, baseline = own.tokens, np.array([p.logprob or 0.0 for p in own.logprobs])
    [scored] = engine.score_tokens([prompt], [answer_tokens])
    seen = float(np.abs(chosen_logprobs(scored) - baseline).mean())
    payload = check.payload_as(DriftPayload) or DriftPayload()
    noise = 2 * payload.logprob_noise or Thresholds.own_logprob
    if seen < _CLEARLY * noise:
        return (
            f"No script was written: alone, the worst prompt's logprobs move by only {seen:.3f} a "
            "token, which is too near their noise."
        )
    if images_of(prompt) or (variant.adapter and not is_server):
        return "No script was written: it could not apply this check's images or adapter."
    facts = check.provenance
    config = read_config(engine.weights) if engine.weights else {}
    environment = Environment(
        loader=PackageLoader("quantgate.diagnose"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = _literal
    script = environment.get_template("reproduce.py.jinja").render(
        engine=variant.engine,
        server=is_server,
        decoding=is_decoding,
        auto_class=f"AutoModelFor{'ImageTextToText' if 'vision_config' in config else 'CausalLM'}",
        seen_on={k: v for k, v in facts.items() if k.startswith(("version.", "device", "dtype"))},
        model=facts.get("setting.served_model") or mask(_source(engine)),
        arguments=_without_secrets({} if is_server else _arguments(engine)),
        environment={
            key.removeprefix("env."): value
            for key, value in facts.items()
            if key.startswith("env.") and HIDDEN not in value and not value.startswith(HASHED)
        },
        prompt=prompt,
        answer=tokens,
        pieces=[tokenizer.decode([token], special=True) for token in tokens],
        expected=expected.round(3).tolist(),
        seen=seen,
        limit=max(seen / 2, noise),
    )
    write_atomic(path, script)
    return (
        f"{shown(path)} shows it on the prompt {id_!r} without quantgate. It holds that prompt and "
        "its answer, so mind that before you share it."
    )


def _literal(value: object) -> str:
    """Plain data as Python source. A date from the matrix file becomes a string."""
    return pformat(json.loads(json.dumps(value, default=str)), 4, 96, compact=True)


def _source(engine: Engine) -> str:
    """The Hub id where the weights came from the Hub, since that is of use to others."""
    variant, weights = engine.variant, engine.weights
    is_from_hub = weights is None or weights.parent.name == "snapshots"
    return (variant.checkpoint or variant.model) if is_from_hub else str(weights)


def _arguments(engine: Engine) -> dict[str, Any]:
    """For `vllm.LLM`, or for transformers' `from_pretrained`."""
    variant, args = engine.variant, engine.variant.args
    shared: dict[str, Any] = {"trust_remote_code": variant.trust_remote_code}
    if engine.weights and engine.weights.parent.name == "snapshots":
        shared["revision"] = engine.weights.name
    if variant.engine == "vllm":
        shared |= {"dtype": variant.scheme.dtype or "auto", "quantization": plugin_method(variant)}
        return {**shared, "enable_prefix_caching": False, **args}
    dtype = quantization_named(engine.info.dtype or "bf16").dtype
    shared |= {"dtype": dtype, "device_map": args.get("device", engine.info.device_type)}
    shared["attn_implementation"] = engine.info.settings["attention"]
    if engine.weights and not declared_format(engine.weights).method:
        four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        on_load = {"nf4": {"load_in_4bit": True, **four_bits}, "int8": {"load_in_8bit": True}}
        if variant.quantization in on_load:
            shared["bitsandbytes"] = on_load[variant.quantization]
    return {**shared, **args.get("model_args", {})}


def _without_secrets(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value for key, value in masked(hidden(arguments)).items() if HIDDEN not in str(value)
    }
