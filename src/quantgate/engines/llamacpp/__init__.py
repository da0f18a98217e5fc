"""llama.cpp, through a `llama-server` that quantgate starts."""

from quantgate.engines.registry import Args, ArgsChange, EngineSpec, toggle


def _with_flags(*flags: str) -> ArgsChange:
    return lambda args: {"extra_args": [*args.get("extra_args", []), *flags]}


def _as_served(args: Args) -> Args:
    """Four short slots take the memory of the default single one."""
    slots, context = max(args.get("slots", 1), 4), min(args.get("context", 2048), 2048)
    return {"prefix_cache": True, "slots": slots, "context": context}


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
        "prefix_cache": bool,
        "extra_args": list,
    },
    zero_allowed=("gpu_layers",),
    capacity_arguments=("server", "threads", "slots"),
    serving_changes=_as_served,
    length_argument="context",
    harmless_changes={
        "threads": toggle("threads", 1, 2),
        "batch": _with_flags("-ub", "13"),
        "kernel": _with_flags("-fa", "off"),
    },
)
