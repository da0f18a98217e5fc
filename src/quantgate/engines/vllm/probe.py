"""Inspects the weights, the memory use and the blocks' outputs inside each vLLM worker.

It is a worker extension, which needs no pickled code. It returns plain lists and dicts, as
vLLM's RPC carries nothing else.
"""

from contextlib import ExitStack
from dataclasses import astuple
from typing import Any

import torch

from quantgate.engines.blocks import Blocks
from quantgate.engines.protocol import RawTrace
from quantgate.engines.torch_facts import device_name, gpu_memory, take_peak_memory, tensor_bytes
from quantgate.engines.vllm.layers import survey


class Probe:
    # These come from the worker that this class is mixed into.
    device: Any
    get_model: Any
    model_runner: Any
    vllm_config: Any

    def quantgate_survey(self) -> dict[str, Any]:
        model = self.get_model()
        decoder = _blocks(model).decoder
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
        return peak + getattr(outside, "physical_bytes", 0) if peak else peak

    def quantgate_gpu_memory(self) -> list[list[int]]:
        return [[*memory] for memory in gpu_memory([self.device])]

    def quantgate_start_trace(self, dither: int) -> None:
        width = self.vllm_config.model_config.get_hidden_size()
        self._quantgate_hooks = ExitStack()
        recording = _blocks(self.get_model()).recording(width, dither)
        self._quantgate_outputs = self._quantgate_hooks.enter_context(recording)

    def quantgate_take_trace(self, length: int, places: list[int]) -> RawTrace:
        """The layer trace of the one request, of `length` tokens, since the last call."""
        # A prompt may run in chunks, and a block that layers share runs several times.
        whole = {name: torch.cat(runs) for name, runs in self._quantgate_outputs.items()}
        self._quantgate_outputs.clear()
        return {n: t[-length:][places].tolist() for n, t in whole.items() if len(t) % length == 0}

    def quantgate_stop_trace(self) -> None:
        self._quantgate_hooks.close()

    def quantgate_blocks(self) -> list[str]:
        return [*_blocks(self.get_model()).by_name]

    def quantgate_scale_block(self, name: str, factor: float) -> None:
        if name in self.quantgate_blocks():  # It may be in another pipeline stage.
            _blocks(self.get_model()).scale(name, factor)


def _blocks(model: Any) -> Blocks:
    decoder = model.get_language_model() if hasattr(model, "get_language_model") else model
    return Blocks(model, decoder)
