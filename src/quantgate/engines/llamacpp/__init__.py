"""llama.cpp, through a `llama-server` that quantgate starts.

# llamacpp

quantgate starts `llama-server` on a free loopback port, and stops it afterwards. It is tested with
build 9222.

- The server gives no logprobs for a prompt, so teacher-forced scoring advances up to eight answers
  by one token in each request. For that, the server restarts with more slots. Larger batches would
  be faster, but their kernels skip the 8-bit rounding of activations that decoding has.
- There is no memory figure on a GPU.
- llama.cpp's frequency and presence penalties also count the prompt.
- The server refuses an answer that is not valid UTF-8, so timed rounds and `long-answers` send a
  grammar that allows any valid text.
"""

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
        #: Unset, the `llama-server` on PATH.
        "server": str,
        #: Unset, llama.cpp's own number.
        "threads": int,
        #: The tokens in each slot. Unset, the model's, up to 8,192.
        "context": int,
        #: Unset, llama.cpp's own number.
        "gpu_layers": int,
        #: Unset, 1: with more, greedy output varies between runs. Timed rounds get one slot for
        #: each concurrent request, and at a `request_rate` they get `slots`, or else four.
        "slots": int,
        #: Lets requests reuse a slot's cached prompt. The presets `production` and `under-load` set
        #: it, with at least four slots.
        "prefix_cache": bool,
        #: A list of further command-line arguments.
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
