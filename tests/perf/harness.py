"""What quantgate adds to the work that it measures. Each benchmark yields lines of figures."""

import os
import statistics
import subprocess
import sys
import time

from support import real
from support.project import CHECKOUT
from support.tiny import write_random_model, write_tokenizer

import quantgate
from quantgate import Engine, Launch, Variant
from quantgate.config.schema import ThroughputWorkload
from quantgate.data.prompts import read_prompts
from quantgate.data.tokenizer import Tokenizer
from quantgate.drift.reference import Reference
from quantgate.speed.measure import ThroughputProbe
from quantgate.speed.requests import Requests


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def throughput(engine, **workload):
    return ThroughputProbe(engine, ThroughputWorkload(**workload)).measure()


def startup(scratch):
    (scratch / "test_it.py").write_text(
        "import sys\ndef test_it(): assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-m", "pytest", "-q"]
    options = {"cwd": scratch, "check": True, "stdout": subprocess.DEVNULL}
    pairs = [
        [timed(subprocess.run, command + more, **options) for more in ([], ["-p", "no:quantgate"])]
        for _ in range(30)
    ]
    added = statistics.median(with_it - without for with_it, without in pairs)
    base = statistics.median(without for _, without in pairs)
    yield f"the plugin adds {added * 1000:.0f} ms to {base * 1000:.0f} ms (median of 30 pairs)"


def overhead(scratch):
    from quantgate.engines.transformers.adapter import TransformersAdapter
    from quantgate.engines.transformers.decoding import Decoder

    with real.engine("transformers", scratch) as engine:
        share = throughput(engine, rounds=10)["harness_overhead"]
    yield f"sending and checking take {share:.2%} on top of the timed time, and are not timed"

    folder = real.weights("transformers", "bf16", scratch)
    launch = Launch(
        variant=engine.variant, weights=str(folder), tokenizer="", end_ids=(), sample=()
    )
    adapter, workload = TransformersAdapter(launch), ThroughputWorkload()
    inside, choosing = [], []
    generate, choose = adapter._model.generate, Decoder.choose
    adapter._model.generate = lambda **kwargs: inside.append(timed(generate, **kwargs))
    Decoder.choose = lambda *args: choosing.append(timed(choose, *args)) or args[2]
    requests = Requests(workload, Tokenizer(folder))
    adapter.expect(requests.load)
    rounds = map(requests.for_round, range(10))
    whole = sum(timed(adapter.generate, one.prompts, one.sampling) for one in rounds)
    Decoder.choose = choose
    yield f"{1 - sum(inside) / whole:.3%} of the timed time is outside model.generate"
    yield f"{sum(choosing) / whole:.2%} of it is quantgate's choice of tokens inside model.generate"


def forced(scratch):
    [path] = CHECKOUT.glob("snapshots/transformers/*135M*/default/bf16.json")
    answers = [answer.completion.tokens for answer in Reference.read(path).answers.values()]
    for name in ("bf16", "nf4"):
        with real.engine("transformers", scratch, name) as engine:
            seconds = timed(engine.score, read_prompts(None), answers)
        yield f"{name} scores {sum(map(len, answers))} positions in {seconds:.1f} s"


def calibration(scratch):
    """The default matrix's drift. Gating does all the work of recording but the calibration."""
    options = {"model": real.MODEL, "snapshots": scratch / "snapshots", "out": scratch}
    for name in ("bf16", "nf4"):
        record, gate = (
            timed(quantgate.run, kinds=["drift"], update=update, quant=name, **options)
            for update in (True, False)
        )
        yield f"{name}: recording takes {record:.0f} s and gating {gate:.0f} s"


def logits(scratch):
    vocabulary, prompts, length = 150_000, 8, 8000
    model = write_random_model(
        scratch / "m", "float32", vocab_size=vocabulary, max_position_embeddings=10_000
    )
    with Engine(
        Variant(engine="transformers", model=str(model), quantization="fp32"), scratch
    ) as engine:
        for scored in (64, 1024):
            engine.peak_memory()
            idle = engine.peak_memory()
            engine.score([[5] * length] * prompts, [[6] * scored] * prompts)
            whole = 4 * vocabulary * prompts * (length + scored) / 2**30
            yield (
                f"{prompts} prompts of {length} tokens, {scored} scored: peak rises by "
                f"{(engine.peak_memory() - idle) / 2**20:.0f} MiB; "
                f"all logits would be {whole:.0f} GiB"
            )


def streaming(scratch):
    """The server sends as fast as it can, so the client is the limit."""
    command = [sys.executable, "-m", "support.server"]
    env = {**os.environ, "PYTHONPATH": str(CHECKOUT / "tests")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as server:
        args = {"base_url": server.stdout.readline().strip()}
        model = str(write_tokenizer(scratch / "m"))
        with Engine(
            Variant(engine="openai", model=model, quantization="bf16", args=args), scratch
        ) as engine:
            for streams in (1, 16, 64):
                found = throughput(engine, requests=128, output_len=256, concurrency=streams)
                yield (
                    f"{streams} streams: {found['output_tokens_per_second']:,.0f} chunks/s, "
                    f"with the client busy for {found['client_cpu']:.0%} of the time"
                )
