"""quantgate's figures beside those of llama.cpp's own tools."""

import json
import os
import re
import statistics
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

from perf.harness import throughput, timed
from support import real
from support.data import write_rows

from quantgate import Variant
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.drift.metrics import best_divergence, token_mean
from quantgate.drift.reference import ReferenceAnswer, as_stored
from quantgate.engines.devices import visible_devices
from quantgate.engines.llamacpp.api import MOST_LANES
from quantgate.progress import silent

CONTEXT, CHUNKS, THREADS = 256, 4, len(visible_devices().cores)


def perplexity(scratch, model, *more, context=CONTEXT, chunks=CHUNKS):
    """`model` is a file or a type. With no `more`, it writes the logits to compare with."""
    file = model if isinstance(model, Path) else real.weights("llamacpp", model, scratch)
    text = Path(os.environ["QUANTGATE_TEST_DATA"], "wikitext2", "wiki.test.raw")
    command = ["llama-perplexity", "-m", file, "-f", text]
    command += ["-c", context, "--chunks", chunks, "-t", THREADS]
    command += ["--kl-divergence-base", scratch / "base.kld", *more]
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def scored_halves(scratch, context=CONTEXT, chunks=CHUNKS):
    """The prompts and the answers that make up `llama-perplexity`'s chunks."""
    perplexity(scratch, "bf16", context=context, chunks=chunks)
    with (scratch / "base.kld").open("rb") as file:
        # The file starts with a magic word, three counts, and the tokens that were used.
        file.seek(8 + 3 * 4)
        texts = [struct.unpack(f"{context}i", file.read(4 * context)) for _ in range(chunks)]
    split = context // 2 + 1
    return [text[:split] for text in texts], [text[split:] for text in texts]


def llama_forced(scratch, name="q8_0", pairs=3):
    """The time to score the same 504 positions, eight in each step. Both sides load the model."""
    shape = {"context": 128, "chunks": MOST_LANES}
    prompts, answers = scored_halves(scratch, **shape)
    ratios = []
    for _ in range(int(pairs)):
        with real.engine("llamacpp", scratch, name, args={"threads": THREADS}) as engine:
            ours = timed(engine.score_tokens, prompts, answers)
        theirs = timed(perplexity, scratch, name, "--kl-divergence", "-ub", MOST_LANES, **shape)
        ratios.append(ours / theirs)
        yield f"{name}: {ours:.1f} s against {theirs:.1f} s"
    blas = timed(perplexity, scratch, name, "--kl-divergence", **shape)
    with real.engine("llamacpp", scratch, name, args={"threads": THREADS}) as engine:
        singly = sum(
            timed(engine.score_tokens, [p], [a]) for p, a in zip(prompts, answers, strict=True)
        )
    yield (
        f"{name}: {statistics.median(ratios):.2f} times as long; one answer at a time takes "
        f"{singly:.1f} s, and llama-perplexity in its default batches {blas:.1f} s"
    )


def check_time(scratch, chunks=4, context=128):
    """`quantgate check` with an empty cache, and then on a second file, on as many tokens."""
    shape = {"context": int(context), "chunks": int(chunks)}
    prompts, answers = scored_halves(scratch, **shape)
    tokenizer = load_tokenizer(
        Variant(engine="llamacpp", model=real.MODEL, quantization="bf16"), silent
    )
    write_rows(scratch / "prompts.jsonl", [{"text": tokenizer.decode(one)} for one in prompts])
    command = [sys.executable, "-m", "quantgate", "check", f"--model={real.MODEL}"]
    command += ["--prompts=prompts.jsonl", f"--max-tokens={len(answers[0])}"]
    env = os.environ | {"QUANTGATE_CACHE": str(scratch / "cache")}
    run = partial(subprocess.run, cwd=scratch, env=env, capture_output=True, check=True)
    files = [real.weights("llamacpp", name, scratch) for name in ("bf16", "q4_k_m", "q8_0")]
    first, second = (timed(run, [*command, file]) for file in files[1:])
    for more in ([], ["-ub", MOST_LANES]):
        base = timed(partial(perplexity, scratch, files[0], *more, **shape))
        one, other = (
            timed(partial(perplexity, scratch, file, "--kl-divergence", *more, **shape))
            for file in files[1:]
        )
        yield (
            f"against llama-perplexity {' '.join(map(str, more))}: the first check {first:.0f} s "
            f"to {base + one:.0f} s, and the second {second:.0f} s to {other:.0f} s"
        )


def llama_kl(scratch):
    """Both score the second half of each chunk of the same wikitext tokens."""
    prompts, answers = scored_halves(scratch)

    def score(name, wanted):
        with real.engine("llamacpp", scratch, name, args={"threads": THREADS}) as engine:
            return engine.score_tokens(prompts, answers, wanted)

    reference = [ReferenceAnswer.of(None, one) for one in score("bf16", [None] * len(prompts))]
    for name in ("q8_0", "q4_k_m", "q2_k"):
        scored = map(as_stored, score(name, [one.wanted for one in reference]))
        found = list(map(best_divergence, (one.logprobs for one in reference), scored))
        ours = token_mean(d.kl for d in found)
        # Large batches go through BLAS, which leaves the activations unrounded. Decoding rounds
        # them to 8 bits, as small batches do. That matters only where the weights lose as little.
        for more in ([], ["-ub", "16"]) if name == "q8_0" else ([],):
            report = perplexity(scratch, name, "--kl-divergence", *more)
            kl, error = map(
                float, re.search(r"Mean\s+KLD:\s+([\d.]+) ±\s+([\d.]+)", report).groups()
            )
            same = float(re.search(r"Same top p:\s+([\d.]+)", report)[1])
            yield (
                f"{' '.join([name, *more])}, {len(found)} chunks: "
                f"KL {ours:.4f} against {kl:.4f} ± {error:.4f} ({ours / kl:.0%}); "
                f"top-1 {token_mean(d.same_top for d in found):.1%} against {same:.1f}%"
            )


def llama_speed(scratch, tokens=32, pairs=5):
    """One request, decoding from a near-empty context, in alternation."""
    for name in ("bf16", "q8_0", "q4_k_m"):
        file = real.weights("llamacpp", name, scratch)
        command = [
            "llama-bench",
            "-m",
            file,
            "-p",
            0,
            "-n",
            tokens,
            "-r",
            1,
            "-t",
            THREADS,
            "-o",
            "json",
        ]
        ours, theirs = [], []
        with real.engine("llamacpp", scratch, name, args={"threads": THREADS}) as engine:
            for pair in range(pairs):
                workload = {"requests": 1, "input_len": 1, "output_len": tokens, "rounds": 1}
                ours.append(
                    throughput(engine, warmup=int(not pair), **workload)["decode_tokens_per_second"]
                )
                done = subprocess.run([*map(str, command)], capture_output=True, check=True)
                theirs.append(json.loads(done.stdout)[0]["avg_ts"])
        ratios = sorted(a / b - 1 for a, b in zip(ours, theirs, strict=True))
        yield (
            f"{name}: {statistics.median(ours):.1f} against {statistics.median(theirs):.1f} "
            f"tokens/s; gap {statistics.median(ratios):+.0%} "
            f"(pairs from {ratios[0]:+.0%} to {ratios[-1]:+.0%})"
        )
