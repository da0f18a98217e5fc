"""llama.cpp, through a `llama-server` that quantgate starts."""

from quantgate.engines.registry import ArgsChange, EngineSpec, toggle


def _with_flags(*flags: str) -> ArgsChange:
    return lambda args: {"extra_args": [*args.get("extra_args", []), *flags]}


SPEC = EngineSpec(
    adapter="quantgate.engines.llamacpp.adapter:LlamaCppAdapter",
    weights="gguf",
    streams=True,
    arguments={
        "server": str,
        "threads": int,
        "context": int,
        "gpu_layers": int,
        "slots": int,
        "extra_args": list,
    },
    zero_allowed=("gpu_layers",),
    capacity_arguments=("server", "threads", "slots"),
    harmless_changes={
        "threads": toggle("threads", 1, 2),
        "batch": _with_flags("-ub", "13"),
        "kernel": _with_flags("-fa", "off"),
    },
)
