"""From a variant to the arguments of `vllm.LLM`, or the reason why there are none."""

import dataclasses
import inspect
import re
from importlib.util import find_spec
from typing import Any

from quantgate.config.variant import Variant
from quantgate.engines.protocol import Launch
from quantgate.errors import InputError, Unsupported, nearest

PROBE = "quantgate.engines.vllm.probe.Probe"
_OLDEST_RELEASE = (0, 32)
_ON_THE_VARIANT = ("model", "revision", "tokenizer", "trust_remote_code")
_PLUGINS = {"bitsandbytes": "vllm-bnb-plugin", "gguf": "vllm-gguf-plugin"}


def check_supported(variant: Variant) -> None:
    import vllm

    release = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
    # A build from source without tags calls itself 0.1.
    if (0, 1) < release < _OLDEST_RELEASE:
        raise Unsupported(f"vLLM {vllm.__version__} is too old: quantgate needs 0.32 or later")
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
    known |= inspect.signature(vllm.LLM).parameters.keys()
    for name in variant.args:
        if name in _ON_THE_VARIANT:
            raise InputError(f"{name} is not an engine argument here: set it on the variant")
        if name not in known:
            raise InputError(f"vLLM has no argument {name!r}. {nearest(name, known)}")
    if variant.args.get("enable_prefix_caching"):
        raise InputError("enable_prefix_caching would inflate throughput: leave it out")
    if variant.args.get("distributed_executor_backend") == "ray" and not find_spec("ray"):
        raise Unsupported("vLLM's Ray back end needs Ray beside it: pip install 'ray[default]'")
    if variant.quantization == "sparse24":
        raise Unsupported("vLLM has no 2:4 kernels: run sparse24 on the transformers engine")
    if variant.quantization == "int8" and not variant.checkpoint:
        raise Unsupported("vLLM cannot make int8 as it loads: give a `checkpoint`, or use w8a8")
    if (method := _plugin_method(variant)) and method not in _methods():
        raise Unsupported(
            f"this vLLM runs {method} through a plugin: pip install {_PLUGINS[method]}"
        )


def llm_arguments(launch: Launch) -> dict[str, Any]:
    variant = launch.variant
    return {
        "model": launch.weights,
        "tokenizer": launch.tokenizer,
        "trust_remote_code": variant.trust_remote_code,
        "dtype": variant.scheme.dtype or "auto",
        "quantization": _plugin_method(variant),
        "enable_prefix_caching": False,
        # Without this, the checkpoint's own sampling defaults apply.
        "generation_config": "vllm",
        # The times of each request are kept only with the statistics on.
        "disable_log_stats": False,
        "worker_extension_cls": PROBE,
        **variant.args,
    }


def _plugin_method(variant: Variant) -> str | None:
    if variant.scheme.builder == "gguf":
        return "gguf"
    return "bitsandbytes" if variant.quantization in ("nf4", "int8") else None


def _methods() -> list[str]:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return list(QUANTIZATION_METHODS)
