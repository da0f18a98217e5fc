"""vLLM's offline engine. Its adapter checks the arguments against the installed vLLM's own.

# vllm

`args` go to `vllm.LLM` as they are. Prefix caching is off unless you set `enable_prefix_caching` or
use the preset `production` or `under-load`. vLLM 0.32 is tested on a CPU, also with a tensor
parallel size of 2, and the adapter was checked against the source of 0.35.

- Peak memory includes the KV cache that vLLM reserves, so compare builds by their weights.
- The folder of `python` is put first on the engine's PATH.
- For a model that spans hosts, set `distributed_executor_backend = "ray"` on a running Ray cluster.
  Every node needs quantgate, and the model at the same path. This has not been run, because vLLM
  refuses Ray on a CPU.
- `data_parallel_size` is refused, as `vllm.LLM` refuses it. Start a server with it, and use
  `openai`.
"""

from quantgate.config.variant import Variant
from quantgate.engines.registry import EngineSpec, gpus_by_parallel_sizes, toggle

# The quantization methods that have moved out of vLLM, and their packages.
PLUGINS = {"bitsandbytes": "vllm-bnb-plugin", "gguf": "vllm-gguf-plugin"}
SPECULATION_COUNTERS = "vllm:spec_decode_num_draft_tokens", "vllm:spec_decode_num_accepted_tokens"
# A sleeping engine keeps some of the GPU, and a waking one takes back all that it had.
_SLEEPING = {"enable_sleep_mode": True, "gpu_memory_utilization": 0.85}


def plugin_method(variant: Variant) -> str | None:
    if variant.is_gguf:
        return "gguf"
    return "bitsandbytes" if variant.quantization in ("nf4", "int8") else None


def _plugins(variant: Variant) -> list[str]:
    method = plugin_method(variant)
    packages = [PLUGINS[method]] if method else []
    if variant.args.get("distributed_executor_backend") == "ray":
        packages.append("ray")
    return packages


SPEC = EngineSpec(
    adapter="quantgate.engines.vllm.adapter:VllmAdapter",
    extra="vllm",
    plugins=_plugins,
    takes_lora=True,
    takes_images=True,
    # The adapter refuses data parallelism, so no GPU is set aside for it.
    gpus=lambda args: gpus_by_parallel_sizes({**args, "data_parallel_size": 1}),
    harmless_changes={
        "batch": toggle("max_num_seqs", 13, 8),
        # Not the other way round: a model that is run eagerly may not compile.
        "kernel": lambda _: {"enforce_eager": True},
    },
    tracing_changes=lambda _: {"enforce_eager": True},
    sleeping_changes=lambda device: _SLEEPING if device != "cpu" else None,
    # None leaves it to vLLM, which caches prefixes for every model that can.
    serving_changes=lambda _: {"enable_prefix_caching": None},
)
