"""vLLM's offline `LLM`."""

import dataclasses
import inspect
import os
import re
from collections.abc import Sequence
from typing import Any

from quantgate.engines import host
from quantgate.engines.protocol import (
    Completion,
    EngineInfo,
    Launch,
    Position,
    Tokens,
    request_seeds,
)
from quantgate.errors import InputError, Unsupported, nearest
from quantgate.matrix.sampling import Sampling

OLDEST_VERSION = (0, 32)
# vLLM returns Python objects for every prompt position, so scoring goes in slices.
_SCORED_TOKENS_A_CALL = 32_768
_PROBE = "quantgate.engines.vllm.probe.Probe"
_OURS = {
    "model": "set `model` or `checkpoint` on the variant",
    "revision": "set `revision` on the variant",
    "tokenizer": "set `tokenizer` on the variant",
    "trust_remote_code": "set `trust_remote_code` on the variant",
}


class VllmAdapter:
    def __init__(self, launch: Launch) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import vllm

        self._launch, self._vllm = launch, vllm
        release = tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))
        # A build from source without tags calls itself 0.1.
        if (0, 1) < release < OLDEST_VERSION:
            raise Unsupported(f"vLLM {vllm.__version__} is too old: quantgate needs 0.32 or later")
        arguments = _arguments(launch)
        self._has_probe = arguments.get("worker_extension_cls") == _PROBE
        self._llm = vllm.LLM(**arguments)
        self._done = self._total = 0
        self._report_steps()
        # Kernels are compiled on first use. That belongs to loading, not to a round.
        self.generate([(0, 1)], Sampling(max_tokens=2, ignore_eos=True))

    def describe(self) -> EngineInfo:
        from vllm.platforms import current_platform

        from quantgate.engines.torch_facts import Layer, dtype_name, summarize

        config = self._llm.llm_engine.vllm_config
        workers = self._llm.collective_rpc("quantgate_survey") if self._has_probe else []
        quantization, kernels, bits = summarize(
            [Layer(*row) for w in workers for row in w["layers"]]
        )
        device = workers[0]["device"] if workers else current_platform.device_name
        return EngineInfo(
            versions={"vllm": self._vllm.__version__, **host.versions("torch", "transformers")},
            device_type=current_platform.device_type,
            device=f"{len(workers)} x {device}" if len(workers) > 1 else device,
            dtype=dtype_name(config.model_config.dtype),
            quantization=quantization,
            bits_per_weight=bits,
            kernels=kernels,
            weight_bytes=sum(worker["weight_bytes"] for worker in workers) or None,
            max_length=config.model_config.max_model_len,
            settings={
                "max_num_seqs": str(config.scheduler_config.max_num_seqs),
                "kv_cache_dtype": str(config.cache_config.cache_dtype),
            },
        )

    def generate(self, prompts: Sequence[Tokens], sampling: Sampling) -> list[Completion]:
        seeds = request_seeds(prompts, sampling.seed)
        self._done, self._total = 0, len(prompts)
        outputs = self._run(prompts, [self._parameters(sampling, seed) for seed in seeds])
        return [_completion(output) for output in outputs]

    def score(
        self, prompts: Sequence[Tokens], answers: Sequence[Tokens], top: int
    ) -> list[tuple[Position, ...]]:
        # vLLM needs room to generate a token. Where prompt and answer fill the context, that
        # token's position stands in for the answer's last.
        whole = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        limit = self._llm.llm_engine.vllm_config.model_config.max_model_len
        texts = [tokens[: limit - 1] for tokens in whole]
        size = max(1, _SCORED_TOKENS_A_CALL // max(map(len, texts), default=1))
        self._done, self._total = 0, len(texts)
        scored = []
        for at in range(0, len(texts), size):
            some = texts[at : at + size]
            asked = Sampling(max_tokens=1, logprobs=top)
            outputs = self._run(some, self._parameters(asked, 0, prompt_logprobs=top))
            for index, output in enumerate(outputs, at):
                rows = [*output.prompt_logprobs, *output.outputs[0].logprobs][len(prompts[index]) :]
                scored.append(tuple(map(_position, answers[index], rows)))
        return scored

    def peak_memory(self) -> int | None:
        peaks = self._llm.collective_rpc("quantgate_peak_memory") if self._has_probe else [None]
        return None if None in peaks else sum(peaks)

    def _run(self, prompts: Sequence[Tokens], parameters: object) -> list[Any]:
        inputs = [{"prompt_token_ids": list(prompt)} for prompt in prompts]
        return self._llm.generate(inputs, parameters, use_tqdm=False) if inputs else []

    def _parameters(self, sampling: Sampling, seed: int, **more: object) -> Any:
        return self._vllm.SamplingParams(
            n=1,
            max_tokens=sampling.max_tokens,
            min_tokens=0,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=0.0,
            seed=seed if sampling.temperature else None,
            repetition_penalty=sampling.repetition_penalty,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            stop=list(sampling.stop),
            stop_token_ids=[] if sampling.ignore_eos else list(self._launch.end_ids),
            ignore_eos=sampling.ignore_eos,
            logprobs=sampling.logprobs or None,
            detokenize=bool(sampling.stop),
            skip_special_tokens=False,
            **more,
        )

    def _report_steps(self) -> None:
        """vLLM's progress bar moves only as requests end, so a long answer would look hung."""
        engine = self._llm.llm_engine
        step = engine.step

        def reported_step() -> Any:
            outputs = step()
            self._done += sum(output.finished for output in outputs)
            self._launch.progress(self._done, self._total)
            return outputs

        engine.step = reported_step


def _arguments(launch: Launch) -> dict[str, Any]:
    from vllm import LLM, EngineArgs

    variant = launch.variant
    known = {f.name for f in dataclasses.fields(EngineArgs)} | {*inspect.signature(LLM).parameters}
    for name in variant.args:
        if name in _OURS:
            raise InputError(f"{name} is not an engine argument here: {_OURS[name]}")
        if name not in known:
            raise InputError(f"vLLM has no argument {name!r}. {nearest(name, known)}")
    if variant.args.get("enable_prefix_caching"):
        raise InputError("enable_prefix_caching would inflate throughput: leave it out")
    arguments = {
        "model": launch.weights,
        "tokenizer": launch.tokenizer,
        "trust_remote_code": variant.trust_remote_code,
        "dtype": variant.scheme.dtype or "auto",
        "enable_prefix_caching": False,
        # Without this, the checkpoint's own sampling defaults apply.
        "generation_config": "vllm",
        # The times of each request are kept only with the statistics on.
        "disable_log_stats": False,
        "worker_extension_cls": _PROBE,
    }
    if variant.quantization in ("nf4", "int8"):
        _require_bitsandbytes()
        if not variant.checkpoint:
            if variant.quantization == "int8":
                raise Unsupported(
                    "vLLM cannot make int8 as it loads: give a `checkpoint`, or use w8a8"
                )
            arguments["quantization"] = "bitsandbytes"
    return arguments | dict(variant.args)


def _require_bitsandbytes() -> None:
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if "bitsandbytes" not in QUANTIZATION_METHODS:
        raise Unsupported(
            "this vLLM runs bitsandbytes through a plugin: pip install vllm-bnb-plugin"
        )


def _completion(output: Any) -> Completion:
    answer, stats = output.outputs[0], output.metrics
    rows = zip(answer.token_ids, answer.logprobs or (), strict=False)
    return Completion(
        tokens=tuple(answer.token_ids),
        finish_reason="stop" if answer.finish_reason == "stop" else "length",
        logprobs=tuple(_position(token, row) for token, row in rows),
        times=(stats.scheduled_ts, stats.first_token_ts, stats.last_token_ts) if stats else None,
        cached_tokens=output.num_cached_tokens or 0,
    )


def _position(token: int, row: Any) -> Position:
    """`row` holds the top tokens, and one more if the token at that place is not among them."""
    ranked = sorted(((id_, entry.logprob) for id_, entry in row.items()), key=lambda e: -e[1])
    return Position(token, row[token].logprob if token in row else None, tuple(ranked))
