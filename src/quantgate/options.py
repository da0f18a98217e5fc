"""The options, declared once: `--qg-NAME` for pytest, `--NAME` for the `quantgate` command.

Every pytest run imports this module, so it imports nothing that is slow.
"""

from typing import Any

DEFAULT_OUT = "quantgate-results"


def _option(help: str, metavar: str, type: type = str, many: bool = False) -> dict[str, Any]:
    return {"help": help, "metavar": metavar, "type": type, "action": "append" if many else "store"}


def _flag(help: str) -> dict[str, Any]:
    return {"help": help, "action": "store_true", "default": None}


MATRIX = {
    "config": _option("the matrix file (default: quantgate.toml, else the shipped one)", "FILE"),
    "engine": _option("run this engine; may be repeated", "NAME", many=True),
    "model": _option("run this Hub id or folder; may be repeated", "MODEL", many=True),
    "quant": _option("run this quantization; may be repeated", "QUANT", many=True),
    "revision": _option("the model's branch, tag or commit on the Hub", "REV"),
    "checkpoint": _option("ready-made weights for a quantization", "QUANT=MODEL", many=True),
    "arg": _option("an engine argument, such as batch_size=4", "KEY=VALUE", many=True),
    "python": _option("the interpreter that runs the engine", "PATH"),
    "timeout": _option("seconds without progress after which an engine is hung", "S", float),
    "trust-remote-code": _flag("let the model run code of its own"),
}
SAMPLING = {
    "temperature": _option("0 is greedy", "T", float),
    "top-p": _option("keep the likeliest tokens that make up this probability", "P", float),
    "top-k": _option("keep this many of the likeliest tokens; 0 keeps all", "K", int),
    "seed": _option("seeds sampling and synthetic prompts", "N", int),
}
THROUGHPUT = {
    "throughput-prompts": _option("time these prompts in place of synthetic ones", "FILE"),
    "requests": _option("requests in a round", "N", int),
    "input-len": _option("tokens in a synthetic prompt", "N", int),
    "output-len": _option("tokens generated for each request", "N", int),
    "warmup": _option("untimed rounds", "N", int),
    "rounds": _option("timed rounds", "N", int),
    "concurrency": _option("stream from a server, this many requests at once", "N[,N...]"),
    **SAMPLING,
    "show-outputs": _flag("print the last round's outputs"),
}
DRIFT = {
    "prompts": _option("measure drift on these prompts in place of the shipped ones", "FILE"),
    "max-prompts": _option("use no more than the first N prompts", "N", int),
    "max-tokens": _option("tokens compared for each prompt", "N", int),
}
RUN = {
    "out": _option(f"the folder for results and logs (default: {DEFAULT_OUT})", "DIR"),
    "snapshots": _option("the folder of snapshots (default: snapshots)", "DIR"),
    "strict": _flag("fail inconclusive and skipped checks too"),
}
GROUPS = {"matrix": MATRIX, "drift": DRIFT, "throughput": THROUGHPUT, "run": RUN}


def dest(name: str) -> str:
    return "qg_" + name.replace("-", "_")
