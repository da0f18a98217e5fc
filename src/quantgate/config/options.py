"""The options, declared once: `--qg-NAME` for pytest, `--NAME` for the `quantgate` command.

Every pytest run imports this module, so it imports nothing that is slow.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

CONFIG_NAME = "quantgate.toml"
DEFAULT_OUT = "quantgate-results"


def option(help: str, metavar: str, type: type = str, many: bool = False) -> dict[str, Any]:
    return {"help": help, "metavar": metavar, "type": type, "action": "append" if many else "store"}


def flag(help: str) -> dict[str, Any]:
    return {"help": help, "action": "store_true", "default": None}


MATRIX = {
    "config": option(
        "the matrix file (default: the nearest quantgate.toml, else the shipped one)", "FILE"
    ),
    "engine": option(
        "transformers (default), vllm, llamacpp, openai or chat; may be repeated", "NAME", many=True
    ),
    "reference": option("the reference's quantization, for a model with no bf16 release", "QUANT"),
    "reference-engine": option("compare drift and tasks with this engine's bf16", "NAME"),
    "model": option(
        "the unquantized model: a Hub id or a folder; may be repeated", "MODEL", many=True
    ),
    "quant": option(
        "a quantization, such as bf16, nf4 or q4_k_m; may be repeated", "QUANT", many=True
    ),
    "revision": option("the model's branch, tag or commit on the Hub", "REV"),
    "checkpoint": option(
        "weights that are already quantized; may be repeated", "[QUANT=]PATH", many=True
    ),
    "adapter": option("apply this LoRA adapter to each build and its reference", "PATH|NAME"),
    "arg": option("an engine argument, such as batch_size=4", "KEY=VALUE", many=True),
    "python": option("the interpreter that runs the engine", "PATH"),
    "builder-python": option("the interpreter that builds checkpoints", "PATH"),
    "timeout": option("seconds without progress after which an engine is hung", "S", float),
    "trust-remote-code": flag("let the model run code of its own"),
}
SAMPLING = {
    "temperature": option("0 is greedy", "T", float),
    "top-p": option("keep the likeliest tokens that make up this probability", "P", float),
    "top-k": option("keep this many of the likeliest tokens; 0 keeps all", "K", int),
    "seed": option("seeds sampling and synthetic prompts", "N", int),
}
THROUGHPUT = {
    "throughput-prompts": option("time these prompts in place of synthetic ones", "FILE"),
    "requests": option("requests in a round", "N", int),
    "input-len": option("tokens in a synthetic prompt", "N|MIN-MAX"),
    "output-len": option("tokens generated for each request", "N|MIN-MAX|logged"),
    "lengths": option("take both lengths from this log of token counts", "FILE"),
    "warmup": option("untimed rounds", "N", int),
    "rounds": option("timed rounds", "N", int),
    "concurrency": option("stream from a server, this many requests at once", "N[,N...]"),
    "request-rate": option(
        "send this many requests a second; or find the most that meet --slo; or replay a log",
        "R[,R...]|sweep|logged",
    ),
    "shared-prefix": option("begin every request with the same N tokens", "N|logged"),
    "slo": option(
        "latency targets in seconds; requests that meet them are goodput",
        "ttft=S,tpot=S",
        many=True,
    ),
    **SAMPLING,
    "price-per-hour": option(
        "the hardware's price, for the cost of a million tokens", "PRICE", float
    ),
    "history": option(
        "compare speed with the earlier runs in this folder, and add this run", "DIR"
    ),
    "accept-speed": flag("take this run's timings as the new baseline in the history"),
    "show-outputs": flag("print the last round's outputs"),
}
DRIFT = {
    "preset": option(
        "run production, images, long-context, long-answers or under-load; may be repeated",
        "NAME",
        many=True,
    ),
    "prompts": option("measure drift on these prompts in place of the shipped ones", "FILE"),
    "max-prompts": option("use no more than N prompts", "N", int),
    "prompt-seed": option("sample the prompts at random, with this seed", "N", int),
    "max-tokens": option("tokens compared for each prompt", "N", int),
    "quick": flag(
        "score the reference's text and generate nothing: faster, but misses decoding faults"
    ),
    "trace": flag("take the layer trace even where it needs one more load, as on compiled vLLM"),
    "accept-files": flag("with --snapshot-update: accept a checkpoint's own tokenizer and configs"),
}
TASK_DATA = {
    "data": option("the task's rows: a file, a folder or a data set on the Hub", "SOURCE"),
    "limit": option("use only this many of the task's items", "N", int),
}
ACCURACY = {
    "task": option(
        "check accuracy on this task, such as gsm8k; may be repeated", "NAME", many=True
    ),
    **TASK_DATA,
}
RUN = {
    "out": option(f"the folder for results and logs (default: {DEFAULT_OUT})", "DIR"),
    "snapshots": option("the folder of snapshots (default: snapshots)", "DIR"),
    "accept-regression": flag("with --snapshot-update: also accept a build that has got worse"),
    "shard": option("run only part I of N of the builds", "I/N"),
    "allow-skips": flag("exit with 0 even if checks are skipped, as when a GPU is missing"),
    "allow-inconclusive": flag("exit with 0 even if checks have too little evidence for a verdict"),
    "no-skips": flag("fail skipped checks (the default), even if allow-skips is given too"),
    "strict": flag("fail xfailed checks too, and override allow-skips and allow-inconclusive"),
}
GROUPS = {
    "matrix": MATRIX,
    "drift": DRIFT,
    "throughput": THROUGHPUT,
    "accuracy": ACCURACY,
    "run": RUN,
}
# What `quantgate run --help` lists first.
COMMON = ("model", "quant", "checkpoint", "engine", "prompts", "task", "history", "config")
ALL = {name: spec for group in GROUPS.values() for name, spec in group.items()}
# They change what is stored, which run fails or how much it sees. `quantgate explain` does none.
NOT_FOR_EXPLAIN = (
    *("accept-speed", "accept-files", "accept-regression"),
    *("shard", "allow-skips", "allow-inconclusive", "no-skips", "strict", "quick"),
)


def value_in(words: Sequence[str], option: str) -> str | None:
    """The value of `option`, from a command line that may be too wrong to parse."""
    found = None
    for word, following in zip_longest(words, words[1:]):
        if word == option:
            found = following
        elif word.startswith(f"{option}="):
            found = word.partition("=")[2]
    return found


def dest(name: str) -> str:
    return "qg_" + name.replace("-", "_")
