"""quantgate's figures on vLLM, beside vLLM's own step times, `vllm bench serve` and GuideLLM."""

import json
import os
import re
import shutil
import statistics
import subprocess

from perf.harness import throughput
from support import real

from quantgate.engines.devices import visible_devices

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
    if not shutil.which("guidellm"):
        raise SystemExit("put guidellm on PATH, from an environment of its own")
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
        found = {name: [] for name in tools}
        ours(engine, 0)
        for turn in range(int(rounds)):
            for name in [*tools][:: -1 if turn % 2 else 1]:
                found[name].append(tools[name](turn))
                yield "{}: {:.1f} tokens/s, TTFT {:.0f} ms, TPOT {:.1f} ms".format(
                    name, *found[name][-1]
                )
    for name in ("vllm bench", "GuideLLM"):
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
