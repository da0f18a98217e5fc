"""Hugging Face transformers, on CPU or CUDA."""

from quantgate.engines.registry import EngineSpec, toggle

SPEC = EngineSpec(
    adapter="quantgate.engines.transformers.adapter:TransformersAdapter",
    extra="transformers",
    takes_lora=True,
    takes_images=True,
    arguments={
        "device": str,
        "max_memory_gib": float,
        "batch_size": int,
        "threads": int,
        "dtype": str,
        "attn_implementation": str,
        "sparse_kernels": bool,
        "upcast": bool,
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
