"""What `quantgate tune` gains over other ways to spend the same bits, and what it costs."""

import io
import json
import os
import random
import re
import subprocess
import sys
import time
from contextlib import closing, redirect_stdout, suppress

import psutil
from perf.outside import perplexity
from support import real
from support.data import public

from quantgate import Variant
from quantgate.checkpoints.fetch import fetch_weights, load_tokenizer
from quantgate.checkpoints.gguf import read_gguf
from quantgate.cli.main import main
from quantgate.config.schema import DriftWorkload
from quantgate.diagnose.sensitivity.client import Sensitivities
from quantgate.diagnose.sensitivity.protocol import ScoredText, place_of
from quantgate.diagnose.tune.allocate import Knapsack
from quantgate.diagnose.tune.prompts import HeldOut, split_prompts
from quantgate.diagnose.tune.search import build_and_measure
from quantgate.diagnose.tune.targets import Compressed
from quantgate.progress import silent

PLAIN, WIDE = "int4-g64", "int8-g64"


def model_of(size):
    return real.MODEL.replace("135M", size)


def against_others(scratch, size="135M"):
    """One more bit than w4a16. Tuned on WikiText-2, and measured on the shipped prompts."""
    variant = Variant(engine="transformers", model=model_of(size), quantization="w4a16")
    folder, tokenizer = fetch_weights(variant.model, None, silent), load_tokenizer(variant, silent)
    lines = public("wikitext2", "wiki.test.raw").read_text().splitlines()
    passages = [line for line in lines if len(line) > 700][::40][:16]
    texts = [ScoredText(tokenizer.encode_text(passage)[:128], 1) for passage in passages]
    with closing(Sensitivities(variant, folder, scratch / "log", silent)) as sensitivities:
        target = Compressed(variant, folder, tokenizer, sensitivities, (), scratch, silent)
        problem = target.problem(texts)
    reference = Variant(engine="transformers", model=variant.model, quantization="bf16")
    split = split_prompts(DriftWorkload(), tokenizer, variant.recipe)
    held_out = HeldOut(reference, split, sensitivities.key, scratch / "logs", silent)
    two = {
        g: {o.label: o for o in options if o.label in (PLAIN, WIDE)}
        for g, options in problem.options.items()
    }
    plain = problem.plan({group: options[PLAIN] for group, options in two.items()})
    bits = round(plain.bits + 1, 2)

    def widened(order):
        chosen = {group: options[PLAIN] for group, options in two.items()}
        for group in order:
            if problem.plan(more := chosen | {group: two[group][WIDE]}).bits <= bits:
                chosen = more
        return problem.plan(chosen)

    last = max(place_of(group)[1] for group in two)
    only_widths = Knapsack(
        {g: [*o.values()] for g, o in two.items()}, problem.count, problem.fixed_size
    )
    plans = {
        "plain w4a16": plain,
        "tune": problem.within_bits(bits),
        "tune, with groups of 64 alone": only_widths.within_bits(bits),
        "first and last layers": widened(
            sorted(two, key=lambda g: min(place_of(g)[1], last - place_of(g)[1]))
        ),
        "at random": widened(random.Random(0).sample([*two], len(two))),
        "llm-compressor's allocator": widened(widened_by_higgs(folder, two)),
    }
    first = None
    for name, plan in plans.items():
        found = build_and_measure(plan, target, held_out).measured
        first = first or found.kl
        less = 1 - found.kl / first
        yield f"{size}, {name}: {found.bits} bits, KL {found.kl:.4f}, {less:.0%} less"


def widened_by_higgs(folder, groups):
    """It needs `pip install pulp`."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor.entrypoints.higgs.base import get_higgs_config

    schemes = [
        QuantizationScheme(
            targets=["Linear"],
            weights=QuantizationArgs(num_bits=n, strategy="group", group_size=64),
        )
        for n in (4, 8)
    ]
    # Its average leaves out the scales, which take a quarter of a bit.
    ignored = ["lm_head", "re:.*embed_tokens"]
    config = get_higgs_config(folder, schemes, ignore=ignored, target_avg_bitwidth=5.0)
    [wide] = [g.targets for g in config.config_groups.values() if g.weights.num_bits == 8]
    return [group for group in groups if any(re.match(one[3:], group) for one in wide)]


def against_stock_gguf(scratch, *names):
    """By `llama-perplexity` on WikiText-2, which tuning on the shipped text does not see."""
    shape = {"context": 512, "chunks": 8}
    perplexity(scratch, real.weights("llamacpp", "bf16", scratch), **shape)
    for name in names or ("q3_k_m", "q4_k_m"):
        stock = real.weights("llamacpp", name, scratch)
        budget = f"--max-bits={read_gguf(stock).bits_per_weight - 0.01:.2f}"
        words = [f"--model={real.MODEL}", f"--quant={name}", budget, "--max-prompts=4"]
        assert main(["tune", *words, f"--out={scratch / name}"]) == 0
        for kind, file in (("stock", stock), ("tuned", scratch / name / "checkpoint/model.gguf")):
            kl = re.search(
                r"Mean +KLD: +(.*)", perplexity(scratch, file, "--kl-divergence", **shape)
            )
            size = f"{read_gguf(file).bits_per_weight} bits, {file.stat().st_size / 1e6:.1f} MB"
            yield f"{name}, {kind}: {size}, KL {' '.join(kl[1].split())}"


def promise(scratch, size="135M", budgets="kl=0.15,bits=5", prompts=12, tokens=16):
    """Whether the drift gate that tuning prints passes, for each budget."""
    words = [f"--model={model_of(size)}", "--quant=w4a16", f"--max-prompts={prompts}"]
    os.chdir(scratch)
    for budget in budgets.split(","):
        out, said = scratch / budget.replace("=", "-"), io.StringIO()
        with redirect_stdout(said):
            options = [f"--max-{budget}", f"--max-tokens={tokens}", f"--out={out}"]
            assert main(["tune", *words, *options]) == 0
        command = said.getvalue().rpartition("quantgate run")[2].split()
        gate = [sys.executable, "-m", "quantgate", "run", *command, "-k", "drift"]
        gate.append(f"--out={out / 'results'}")
        status = subprocess.run(gate, capture_output=True, check=False).returncode
        check = json.loads((out / "results" / "results.json").read_text())["checks"][-1]
        yield (
            f"{size}, --max-{budget}: {' '.join(said.getvalue().splitlines()[:2])} The gate exits "
            f"with {status}, at KL {check['metrics'].get('kl') or 0:.4f}. {check['reason']}"
        )


def cost(scratch, size="135M", quantization="w4a16", bits=5.25):
    """The whole command with an empty cache. Memory is summed over its processes."""
    words = [f"--model={model_of(size)}", f"--quant={quantization}", f"--max-bits={bits}"]
    env = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    start, peak = time.monotonic(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "quantgate", "tune", *words, f"--out={scratch / 'out'}"],
        env=env | {"QUANTGATE_CACHE": str(scratch / "cache")},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(True))))
        time.sleep(0.1)
    assert process.returncode == 0
    said = process.communicate()[0].splitlines()[0]
    yield f"{size}, {quantization}: {time.monotonic() - start:.0f} s, {peak / 1e9:.2f} GB. {said}"
