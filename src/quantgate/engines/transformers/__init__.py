"""Hugging Face transformers, on CPU or CUDA.

# transformers

Outside timed rounds, the linear layers skip padding, and a prefix that several prompts share is
computed once. Timed rounds run just as transformers would. A GPU that torch cannot use is an error.
"""

from quantgate.engines.registry import EngineSpec, toggle

SPEC = EngineSpec(
    adapter="quantgate.engines.transformers.adapter:TransformersAdapter",
    extra="transformers",
    takes_lora=True,
    takes_images=True,
    arguments={
        #: `cpu`, `cuda`, `cuda:N` or `auto`. Unset, `cuda` if there is one. `auto` spreads the
        #: model over the GPUs, and offloads what does not fit to memory and then to disk.
        "device": str,
        #: Offloads the weights beyond this much on each GPU, or on the CPU if there is none. Each
        #: step reads them again, so scoring stays fast and decoding is slow.
        "max_memory_gib": float,
        #: Unset, 32, or 8 on a CPU, where an untimed batch may hold more short prompts, up to 4,096
        #: tokens.
        "batch_size": int,
        #: Unset, torch's own number.
        "threads": int,
        #: The data type in which a quantized model computes. Unset, bf16.
        "dtype": str,
        #: Passed to `from_pretrained`.
        "attn_implementation": str,
        #: Uses torch's 2:4 kernels for `sparse24`. It needs Ampere or later.
        "sparse_kernels": bool,
        #: Multiplies 16-bit layers in fp32 and rounds back. Unset, it is on for x86 CPUs without
        #: native bf16, where it is several times faster. Timed rounds never use it.
        "upcast": bool,
        #: More arguments for `from_pretrained`.
        "model_args": dict,
    },
    capacity_arguments=("device", "max_memory_gib", "batch_size", "threads"),
    harmless_changes={
        "threads": toggle("threads", 1, 2),
        "batch": toggle("batch_size", 13, 8),
        "precision": toggle("dtype", "fp32", "bf16"),
        "kernel": toggle("attn_implementation", "eager", "sdpa"),
    },
    faulty_adapters={
        "decode-keys": "quantgate.engines.transformers.adapter:CoarseKeysAdapter",
        "late-keys": "quantgate.engines.transformers.adapter:LateCoarseKeysAdapter",
    },
)
