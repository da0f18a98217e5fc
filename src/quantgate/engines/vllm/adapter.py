"""vLLM's offline `LLM`."""

import dataclasses
import inspect
import json
import os
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch
from uuid import uuid4

import torch
import vllm
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest

from quantgate.checkpoints.declared import LORA_CONFIG, LORA_WEIGHTS, safetensors_header
from quantgate.config.formats import Scheme
from quantgate.config.sampling import MAX_LOGPROBS, UNSEEDED, WIDE_LOGPROBS, Sampling
from quantgate.config.variant import Variant
from quantgate.data.image_tokens import images_of
from quantgate.engines import host
from quantgate.engines.lora import require_effect
from quantgate.engines.protocol import (
    Completion,
    EngineInfo,
    Launch,
    Memory,
    Position,
    RawTrace,
    Tokens,
    samplings,
)
from quantgate.engines.torch_facts import Layer, dtype_name, summarize
from quantgate.engines.vllm import PLUGINS, SPECULATION_COUNTERS, plugin_method
from quantgate.errors import InputError, Unsupported, nearest
from quantgate.progress import StepProgress

_PROBE = "quantgate.engines.vllm.probe.Probe"
_OLDEST_RELEASE = (0, 32)
_ON_THE_VARIANT = ("model", "revision", "tokenizer", "trust_remote_code")
# vLLM returns Python objects for every prompt position, so scoring goes in slices.
_LOGPROBS_PER_CALL = 32_768 * MAX_LOGPROBS
# About how many of those positions an image takes.
_IMAGE_TOKENS = 1024


class VllmAdapter:
    @staticmethod
    def require(variant: Variant) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        release = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
        # A build from source without tags calls itself 0.1.
        if (0, 1) < release < _OLDEST_RELEASE:
            raise Unsupported(f"vLLM {vllm.__version__} is too old: quantgate needs 0.32 or later")
        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        known |= inspect.signature(vllm.LLM).parameters.keys()
        for name in variant.args:
            if name in _ON_THE_VARIANT:
                raise InputError(
                    f"{name} is not an engine argument here: set it in the [[variants]] entry"
                )
            if name not in known:
                raise InputError(f"vLLM has no argument {name!r}. {nearest(name, known)}")
        if variant.args.get("data_parallel_size", 1) != 1:
            raise InputError(
                "vLLM's offline engine cannot run data_parallel_size: leave it out, or start a "
                "server with it and use the openai engine"
            )
        if variant.args.get("distributed_executor_backend") == "ray":
            _require_ray()
        if variant.quantization == "sparse24":
            raise Unsupported("vLLM has no 2:4 kernels: run sparse24 on the transformers engine")
        if variant.quantization == "int8" and not variant.checkpoint:
            raise Unsupported("vLLM cannot make int8 as it loads: give a `checkpoint`, or use w8a8")
        method = plugin_method(variant)
        if method and method not in _methods():
            raise Unsupported(
                f"this vLLM runs {method} through a plugin: pip install {PLUGINS[method]}"
            )

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        arguments = _llm_arguments(launch)
        self._has_probe = arguments.get("worker_extension_cls") == _PROBE
        self._llm = vllm.LLM(**arguments)
        self._lora = LoRARequest("adapter", 1, launch.lora) if launch.lora else None
        self._steps = _StepWatcher(self._llm.llm_engine.engine_core, launch.progress)
        # Kernels are compiled on first use. That is load time, not part of a round.
        self.generate([launch.sample], Sampling(max_tokens=2, ignore_eos=True))
        if launch.lora:
            require_effect(launch.lora, self._next_logprobs)

    def describe(self) -> EngineInfo:
        from vllm.platforms import current_platform

        config = self._llm.llm_engine.vllm_config
        workers = self._llm.collective_rpc("quantgate_survey") if self._has_probe else []
        rows = (row for worker in workers for row in worker["layers"])
        layers = [Layer(Scheme(*scheme), *rest) for scheme, *rest in rows]
        caches = {name for worker in workers for name in worker["kv_cache_types"]}
        caches.add(str(config.cache_config.cache_dtype))
        quantized = sorted(name for name in caches if not re.fullmatch(r"auto|b?float\d\d", name))
        device = workers[0]["device"] if workers else current_platform.device_name
        return EngineInfo(
            versions={"vllm": vllm.__version__, **host.versions("torch", "transformers")},
            device_type=current_platform.device_type,
            device=f"{len(workers)} x {device}" if len(workers) > 1 else device,
            dtype=dtype_name(config.model_config.dtype),
            **summarize(layers, quantized[0].partition("_e")[0] if quantized else None),
            weight_bytes=sum(worker["weight_bytes"] for worker in workers) or None,
            max_length=config.model_config.max_model_len,
            batch_size=config.scheduler_config.max_num_seqs,
            beyond_top="wide" if _lists_widely(config.model_config) else "none",
            traces=self._traces,
            keeps_cache=bool(config.cache_config.enable_prefix_caching),
            settings={
                "max_num_seqs": str(config.scheduler_config.max_num_seqs),
                "kv_cache_dtype": str(config.cache_config.cache_dtype),
            },
        )

    def generate(
        self, prompts: Sequence[Tokens], sampling: Sampling, lengths: Sequence[int] = ()
    ) -> list[Completion]:
        each = samplings(prompts, sampling, lengths)
        self._steps.begin(sum(one.max_tokens for one in each))
        each = [replace(one, seed=UNSEEDED) for one in each] if sampling.seed == UNSEEDED else each
        outputs = self._run(prompts, [self._parameters(one) for one in each])
        return [_completion(output, self._steps.times) for output in outputs]

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        # vLLM needs room to generate a token. Where prompt and answer fill the context, that
        # token's position stands in for the answer's last.
        whole = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        limit = self._llm.llm_engine.vllm_config.model_config.max_model_len
        texts = [tokens[: limit - 1] for tokens in whole]
        longest = max(
            (len(text) + _IMAGE_TOKENS * len(images_of(text)) for text in texts), default=1
        )
        size = max(1, _LOGPROBS_PER_CALL // max(top, MAX_LOGPROBS) // longest)
        self._steps.begin(len(texts))
        scored = []
        for at in range(0, len(texts), size):
            some = texts[at : at + size]
            asked = self._parameters(Sampling(max_tokens=1), prompt_logprobs=top, logprobs=top)
            outputs = self._run(some, asked)
            for index, output in enumerate(outputs, at):
                # The placeholders of images have grown.
                start = len(prompts[index]) + len(output.prompt_token_ids) - len(texts[index])
                rows = [*output.prompt_logprobs, *output.outputs[0].logprobs][start:]
                scored.append(tuple(map(_position, answers[index], rows)))
        return scored

    def trace(
        self, texts: Sequence[Tokens], places: Sequence[Sequence[int]], dither: int
    ) -> RawTrace:
        """Take a layer trace, one request at a time, so that a block's rows are of one text."""
        call = self._llm.collective_rpc
        found: RawTrace = defaultdict(list)
        self._steps.begin(len(texts))
        call("quantgate_start_trace", args=(dither, any(map(images_of, texts))))
        try:
            for text, some in zip(texts, places, strict=True):
                [output] = self._run([text], self._parameters(Sampling(max_tokens=1)))
                length = len(output.prompt_token_ids)
                moved = [place + length - len(text) for place in some]
                workers = call("quantgate_take_trace", args=(length, moved))
                # Pipeline stages hold different blocks.
                for name in dict.fromkeys(name for worker in workers for name in worker):
                    found[name] += _whole([worker[name] for worker in workers if name in worker])
        finally:
            call("quantgate_stop_trace")
        trace = {name: rows for name, rows in found.items() if len(rows) == sum(map(len, places))}
        blocks = [name for names in call("quantgate_blocks") for name in names]
        return trace | {name: [] for name in blocks if name not in trace}

    def scale_block(self, name: str, factor: float) -> None:
        if not self._traces:
            raise Unsupported("a block of vLLM can be changed only under enforce_eager")
        if not any(name in names for names in self._llm.collective_rpc("quantgate_blocks")):
            raise Unsupported(f"the engine has no block {name}")
        self._llm.collective_rpc("quantgate_scale_block", args=(name, factor))

    @property
    def _traces(self) -> bool:
        """Whether a layer trace is possible. Compiled graphs bypass a module's hooks."""
        return self._has_probe and self._llm.llm_engine.vllm_config.model_config.enforce_eager

    def speculation(self) -> tuple[int, int]:
        counts: Counter[str] = Counter()
        for metric in self._llm.get_metrics() if self._llm.llm_engine.log_stats else ():
            counts[metric.name] += getattr(metric, "value", 0)
        drafted, accepted = (int(counts[name]) for name in SPECULATION_COUNTERS)
        return drafted, accepted

    def peak_memory(self) -> int | None:
        peaks = self._llm.collective_rpc("quantgate_peak_memory") if self._has_probe else []
        return sum(peaks) if peaks and None not in peaks else None

    def gpu_memory(self) -> list[Memory]:
        workers = self._llm.collective_rpc("quantgate_gpu_memory") if self._has_probe else []
        return [Memory(*memory) for worker in workers for memory in worker]

    def sleep(self) -> None:
        """Free the GPU: level 1 moves the weights to the host, and drops the KV cache."""
        self._llm.sleep(level=1)

    def wake_up(self) -> None:
        self._llm.wake_up()

    def _run(self, prompts: Sequence[Tokens], parameters: object) -> list[Any]:
        inputs = [*map(_as_input, prompts)]
        if not inputs:
            return []
        try:
            outputs = self._llm.generate(
                inputs, parameters, use_tqdm=False, lora_request=self._lora
            )
        except ValueError as error:  # Such as a prompt that its images have made too long.
            if not any(map(images_of, prompts)):
                raise
            raise InputError(
                f"vLLM refused a prompt with an image: {error} To test text alone, set `images = "
                "false` on the build's [[variants]] entry."
            ) from None
        return list(outputs)

    def _next_logprobs(self, uses_lora: bool) -> list[float]:
        with patch.object(self, "_lora", self._lora if uses_lora else None):
            [answer] = self.generate([self._launch.sample], Sampling(max_tokens=1, logprobs=5))
        return [logprob for _, logprob in answer.logprobs[0].top]

    def _parameters(self, sampling: Sampling, **more: object) -> Any:
        return vllm.SamplingParams(
            n=1,
            max_tokens=sampling.max_tokens,
            min_tokens=0,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=0.0,
            seed=sampling.seed if sampling.temperature and sampling.seed != UNSEEDED else None,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            stop=list(sampling.stop),
            stop_token_ids=[] if sampling.ignore_eos else list(self._launch.end_ids),
            ignore_eos=sampling.ignore_eos,
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            **{"logprobs": sampling.logprobs or None, **more},
        )


class _StepWatcher:
    """Watches the engine's steps: for progress in tokens, and for the time of each token."""

    def __init__(self, core: Any, progress: StepProgress) -> None:
        self._next_step, self._progress = core.get_output, progress
        self.begin(0)
        core.get_output = self._watched_step

    def begin(self, tokens: int) -> None:
        self._done, self._total = 0.0, tokens
        # On the clock of each request's own statistics.
        self.times: list[float] = []

    def _watched_step(self) -> Any:
        step = self._next_step()
        if step.outputs:
            self.times.append(step.timestamp)
            self._done += sum(len(output.new_token_ids) for output in step.outputs)
        self._progress(self._done, self._total)
        return step


def _as_input(prompt: Tokens) -> dict[str, Any]:
    given: dict[str, Any] = {"prompt_token_ids": list(prompt)}
    if images := images_of(prompt):
        given["multi_modal_data"] = {"image": [image.opened() for image in images]}
        # With a new name, an image goes through the tower again, as timings and traces need.
        given["multi_modal_uuids"] = {"image": [uuid4().hex for _ in images]}
    return given


def _llm_arguments(launch: Launch) -> dict[str, Any]:
    variant = launch.variant
    return {
        "model": launch.weights,
        "tokenizer": launch.tokenizer,
        "trust_remote_code": variant.trust_remote_code,
        "dtype": variant.scheme.dtype or "auto",
        "quantization": plugin_method(variant),
        "enable_prefix_caching": False,
        # Without this, the checkpoint's own sampling defaults apply.
        "generation_config": "vllm",
        # The times of each request are kept only with the statistics on.
        "disable_log_stats": False,
        "worker_extension_cls": _PROBE,
        "max_logprobs": WIDE_LOGPROBS,
        **(_lora_arguments(Path(launch.lora)) if launch.lora else {}),
        **variant.args,
    }


def _lora_arguments(folder: Path) -> dict[str, Any]:
    config = json.loads((folder / LORA_CONFIG).read_bytes())
    rank, sizes = config.get("r", 1), get_args(MaxLoRARanks)
    most = next((size for size in sizes if size >= max(rank, 8)), rank)
    # vLLM 0.32 otherwise wraps the head too, and then fails on prompt logprobs.
    paths = [key.partition(".lora_")[0] for key in safetensors_header(folder / LORA_WEIGHTS)]
    names = {path.rpartition(".")[2] for path in paths}
    names |= {"experts"} if any(".experts" in path for path in paths) else set()
    return {"enable_lora": True, "max_lora_rank": most, "lora_target_modules": sorted(names)}


def _lists_widely(config: Any) -> bool:
    most = config.max_logprobs if config.max_logprobs >= 0 else WIDE_LOGPROBS
    return bool(min(most, config.get_vocab_size()) >= WIDE_LOGPROBS)


def _whole(parts: Sequence[list[list[float]]]) -> list[list[float]]:
    """A block's output from those of its tensor-parallel workers.

    Most models reduce it in the block, so that they agree. Some leave that to the next norm.
    """
    stacked = torch.tensor(parts, dtype=torch.float64, device="cpu")
    is_reduced = (stacked - stacked[0]).norm() <= 0.01 * stacked.norm()
    return list((stacked[0] if is_reduced else stacked.sum(0)).tolist())


def _require_ray() -> None:
    from vllm.platforms import current_platform

    # vLLM finds this out only after it has started a cluster.
    if not current_platform.ray_device_key:
        raise Unsupported(
            f"vLLM has no Ray back end on {current_platform.device_name}, for which it names no "
            'Ray resource: use distributed_executor_backend = "mp"'
        )
    if not find_spec("ray"):
        raise Unsupported("vLLM's Ray back end needs Ray beside it: pip install 'ray[default]'")


def _methods() -> list[str]:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return list(QUANTIZATION_METHODS)


def _completion(output: Any, steps: Sequence[float]) -> Completion:
    answer, times = output.outputs[0], None
    if stats := output.metrics:
        first, last = stats.first_token_ts, stats.last_token_ts
        between = steps[bisect_right(steps, first) : bisect_left(steps, last)]
        times = (stats.scheduled_ts, first, *between, last)
    rows = zip(answer.token_ids, answer.logprobs or (), strict=False)
    return Completion(
        tokens=tuple(answer.token_ids),
        finish_reason="stop" if answer.finish_reason == "stop" else "length",
        logprobs=tuple(_position(token, row) for token, row in rows),
        times=times,
        cached_tokens=output.num_cached_tokens or 0,
    )


def _position(token: int, row: Any) -> Position:
    """`row` holds the top tokens, and one more if the token at that place is not among them."""
    ranked = sorted(((id_, entry.logprob) for id_, entry in row.items()), key=lambda e: -e[1])
    return Position(token, row[token].logprob if token in row else None, tuple(ranked))
