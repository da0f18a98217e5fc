"""quantgate's figures on vLLM, beside other tools', and on servers whose capacity is known."""

import json
import os
import re
import shutil
import statistics
import subprocess
import threading
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import tomli_w
from perf.harness import throughput
from support import real
from support.server import serving
from support.timings import md1_rate, simulated_engine, through_a_queue
from support.tiny import write_tokenizer

import quantgate
from quantgate.config.schema import Slo
from quantgate.core.speeds import on_machine_of
from quantgate.engines.devices import visible_devices
from quantgate.report.tradeoff import Candidate, Tradeoff

REQUESTS, STREAMS, INPUT_LEN, OUTPUT_LEN = 12, 4, 64, 32
# The `vllm` script does not start in the CPU build. This runs the command once for each line.
VLLM_BENCH = """
import json, sys
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser
serve.add_cli_args(parser := FlexibleArgumentParser())
for line in sys.stdin:
    found = serve.main(parser.parse_args(json.loads(line)))
    print("FIGURES", found["output_throughput"], found["median_ttft_ms"], found["median_tpot_ms"])
"""


def step_times(scratch, runs=5):
    """A batch of 8 whose prefill takes several steps, in which the first requests decode too."""
    batch = 8
    args = {"max_num_batched_tokens": 256, "enable_logging_iteration_details": True}
    fields = {"args": real.VLLM_ARGS | args | {"max_num_seqs": batch}, "env": real.ON_LOOPBACK}
    pure = rf"0 context requests, 0 context tokens, {batch} generation req.*?time: ([\d.]+) ms"
    with real.engine("vllm", scratch, python=real.vllm_python(), **fields) as engine:
        for _ in range(int(runs)):
            skipped = len(engine.log.read_text())
            shape = {"requests": batch, "input_len": 128, "output_len": 32}
            found = throughput(engine, warmup=0, rounds=1, **shape)["decode_tokens_per_second"]
            steps = [float(ms) for ms in re.findall(pure, engine.log.read_text()[skipped:])]
            theirs = 1000 * batch / statistics.fmean(steps)
            yield f"{found:.1f} tokens/s against {theirs:.1f}, in {len(steps)} steps"


def other_tools(scratch, rounds=6):
    """On one server, in turn. The server has the first core, and the clients have the others."""
    model, (first, *others) = real.weights("vllm", "bf16", scratch), visible_devices().cores
    os.environ.update(OPENAI_API_KEY=real.KEY, GUIDELLM__MAX_WORKER_PROCESSES="1")
    command = ["taskset", "-c", first, *real.vllm_server_command(model)]
    command += ["--no-enable-prefix-caching"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    os.sched_setaffinity(0, others or [first])
    with (
        subprocess.Popen([real.vllm_python(), "-u", "-c", VLLM_BENCH], text=True, **pipes) as bench,
        real.server(command, scratch / "server.log", real.ON_LOOPBACK) as url,
        real.engine("openai", scratch, args={"base_url": url}) as engine,
    ):
        root = url.removesuffix("/v1")
        tools = {
            "vllm bench": lambda seed: vllm_bench(bench, root, model, seed),
            "quantgate": lambda seed: ours(engine, seed),
            "GuideLLM": lambda seed: guidellm(scratch, root, model, seed),
        }
        if not shutil.which("guidellm"):  # It needs an environment of its own.
            del tools["GuideLLM"]
        found = {name: [] for name in tools}
        ours(engine, 0)
        for turn in range(int(rounds)):
            for name in [*tools][:: -1 if turn % 2 else 1]:
                found[name].append(tools[name](turn))
                yield "{}: {:.1f} tokens/s, TTFT {:.0f} ms, TPOT {:.1f} ms".format(
                    name, *found[name][-1]
                )
    for name in found.keys() - {"quantgate"}:
        for at, metric in enumerate(("throughput", "TTFT", "TPOT")):
            ratios = [a[at] / b[at] for a, b in zip(found["quantgate"], found[name], strict=True)]
            yield (
                f"{metric} over {name}'s: {statistics.geometric_mean(ratios):.3f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )


def ours(engine, seed):
    shape = {"requests": REQUESTS, "input_len": INPUT_LEN, "output_len": OUTPUT_LEN}
    found = throughput(engine, concurrency=STREAMS, warmup=0, rounds=1, seed=seed, **shape)
    return found["output_tokens_per_second"], 1000 * found["ttft_p50"], 1000 * found["tpot_p50"]


def vllm_bench(process, root, model, seed):
    options = {
        "base-url": root,
        "model": real.MODEL,
        "tokenizer": model,
        "dataset-name": "random",
        "random-input-len": INPUT_LEN,
        "random-output-len": OUTPUT_LEN,
        "num-prompts": REQUESTS,
        "max-concurrency": STREAMS,
        "temperature": 0,
        "seed": seed,
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    print(json.dumps([*words, "--ignore-eos", "--disable-tqdm"]), file=process.stdin, flush=True)
    line = next(line for line in process.stdout if line.startswith("FIGURES"))
    return tuple(map(float, line.split()[1:]))


def guidellm(scratch, root, model, seed):
    """Its inter-token latency is what vLLM and quantgate call the time per output token."""
    backend = {"kind": "openai_http", "target": root, "model": real.MODEL, "api_key": real.KEY}
    options = {
        "backend": backend
        | {"request_format": "/v1/completions", "extras": {"body": {"temperature": 0}}},
        "profile": {"kind": "concurrent", "streams": [STREAMS]},
        "constraint": {"kind": "max_requests", "count": REQUESTS},
        "tokenizer": {"kind": "huggingface_auto", "model": str(model)},
        "data": {"kind": "synthetic_text", "prompt_tokens": INPUT_LEN, "output_tokens": OUTPUT_LEN},
        "seed": {"kind": "static", "value": seed},
        "output": {"kind": "json", "path": str(scratch / "guidellm.json")},
    }
    words = [f"--{name}={json.dumps(value)}" for name, value in options.items()]
    subprocess.run(["guidellm", "run", "--disable-console", *words], check=True, cwd=scratch)
    metrics = json.loads((scratch / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    return (
        metrics["output_tokens_per_second"]["successful"]["mean"],
        metrics["time_to_first_token_ms"]["successful"]["median"],
        metrics["inter_token_latency_ms"]["successful"]["median"],
    )


def known_capacity(scratch, runs=5):
    """A server that takes exactly 20 ms for each request, one at a time."""
    service, slo, price, answer = 0.02, 0.08, 2.0, 4
    turn, free = threading.Lock(), [0.0]

    def queue(handler, body):
        with turn:
            free[0] = done = max(free[0], time.monotonic()) + service * bool(body.get("stream"))
        time.sleep(max(done - time.monotonic(), 0))

    truth = md1_rate(service, slo - service, 0.9)
    true_cost = 1e6 * price / (3600 * truth * answer)
    model = str(write_tokenizer(scratch / "model"))
    with serving() as server:
        server.fault = queue
        entry = {
            "engine": "openai",
            "model": model,
            "quantization": "bf16",
            "price_per_hour": price,
        }
        shape = {"requests": 200, "input_len": 4, "output_len": answer, "warmup": 0}
        for run in range(int(runs)):
            sweep = shape | {"request_rate": "sweep", "slo": {"latency": slo}, "seed": 10 * run}
            matrix = {"variants": [entry | {"args": {"base_url": server.url}}], "throughput": sweep}
            (scratch / "quantgate.toml").write_text(tomli_w.dumps(matrix))
            found = quantgate.run(
                config=scratch / "quantgate.toml", kinds=["speed"], out=scratch / "out"
            )
            get = found.checks[0].metrics.get
            rate = [get(f"max_request_rate{end}") / truth for end in ("", "_low", "_high")]
            cost = get("cost_per_million_tokens") / true_cost
            yield "of the truth: the rate is {:.3f} [{:.3f}, {:.3f}], the cost {:.3f}".format(
                *rate, cost
            )


def equal_builds(scratch, runs=1000):
    """How often one run names the cheapest among builds that are all the same simulated queue."""
    rng = np.random.default_rng(0)

    def build(number):
        luck = rng.lognormal(0, 0.03)
        engine = simulated_engine(partial(through_a_queue, service=0.1 * luck))
        keys = {"request_rate": "sweep", "slo": Slo(latency=0.4), "seed": 10 * number}
        metrics = throughput(engine, requests=200, input_len=2, output_len=2, warmup=0, **keys)
        timed = SimpleNamespace(metrics=metrics, timing=None)
        cost = on_machine_of(timed, timed, "max_request_rate").inverse
        return Candidate(str(number), cost, 1, None, None, "pass", "")

    pool = [*map(build, range(200))]
    for builds in (2, 5):
        draws = (rng.choice(len(pool), builds, replace=False) for _ in range(int(runs)))
        named = [Tradeoff("", [pool[at] for at in drawn], True).has_winner for drawn in draws]
        yield f"among {builds} equal builds, a winner is named {np.mean(named):.1%} of the time"
