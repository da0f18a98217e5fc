"""Inspects the loaded weights and the memory use inside each vLLM worker.

It is a worker extension, which needs no pickled code. It returns plain lists and dicts, as
vLLM's RPC carries nothing else.
"""

from dataclasses import astuple
from typing import Any

from quantgate.engines.torch_facts import device_name, take_peak_memory, tensor_bytes
from quantgate.engines.vllm.layers import survey


class Probe:
    # These come from the worker that this class is mixed into.
    device: Any
    get_model: Any
    model_runner: Any

    def quantgate_survey(self) -> dict[str, Any]:
        model = self.get_model()
        decoder = model.get_language_model() if hasattr(model, "get_language_model") else model
        layers = list(survey(decoder))
        surveyed = {id(p) for module, _ in layers for p in module.parameters()}
        others = tensor_bytes(p for p in model.parameters() if id(p) not in surveyed)
        caches = {str(getattr(module, "kv_cache_dtype", "auto")) for module in decoder.modules()}
        return {
            "layers": [astuple(layer) for _, layer in layers],
            "weight_bytes": others + sum(layer.stored_bytes for _, layer in layers),
            "kv_cache_types": sorted(caches),
            "device": device_name([self.device]),
        }

    def quantgate_peak_memory(self) -> int | None:
        peak = take_peak_memory([self.device])
        # From 0.35 the KV cache may be mapped outside torch's allocator, where it used to count.
        outside = getattr(self.model_runner, "extensible_kv_cache", None)
        return peak and peak + getattr(outside, "physical_bytes", 0)
