"""What the workloads of images and of production traffic catch, and what they cost."""

import os
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from support import real
from support.in_process import InProcess
from support.loaded import LoadedProject, Server
from support.traffic import REPAIRED, SPECULATING, WITH_SUPPORT, write_confident_model, write_matrix
from support.vision import FAULTS, with_fault

import quantgate
from quantgate import Engine
from quantgate.checkpoints.fetch import fetch_weights
from quantgate.config.matrix import load_matrix
from quantgate.config.sampling import Sampling
from quantgate.config.selection import Selection
from quantgate.data.prompts import read_prompts
from quantgate.drift.production.measure import unlikeliness
from quantgate.engines import host
from quantgate.engines.logprobs import Logprobs
from quantgate.progress import silent
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def images(scratch, model=VISION_MODEL, builds="bf16,nf4", faults="tower,projector,mean"):
    """The default workload of images: sound builds are recorded, and faults are then gated."""
    os.chdir(scratch)
    sound = shutil.copytree(fetch_weights(model, None, silent), scratch / "sound" / "model")

    def checks(folder, **options):
        start = time.monotonic()
        with patch("quantgate.engines.loading.Remote", InProcess):
            found = quantgate.run(kinds=["drift"], model=folder, preset="images", **options).checks
        return found, time.monotonic() - start

    for build in builds.split(","):
        [check], seconds = checks(sound, quant=build, update=True)
        yield f"{build}: {check.verdict} in {seconds:.0f} s: {check.reason}"
    for fault in filter(FAULTS.get, faults.split(",")):
        right = with_fault(sound, scratch / fault / "model", fault)
        [check], seconds = checks(scratch / fault / "model", quant="bf16")
        yield (
            f"{right}: {check.verdict} {sorted(check.failed_gates)} in {seconds:.0f} s, at KL "
            f"{check.metrics.get('kl')}. The first suspect: {[*map(str, check.suspects[:1])]}"
        )


class Kept(Engine):
    """It stays loaded from one run to the next, and may misread a part of each prompt."""

    fault, served = None, 0

    def unload(self):
        pass

    def __exit__(self, *error):
        pass

    def generate_with_logprobs(self, prompts, sampling):
        answers, logprobs = super().generate_with_logprobs(prompts, sampling)
        for at, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            if start := self.fault and self.fault(self, prompts, prompt, answer):
                # As if the blocks of another text were read. The last tokens are computed afresh.
                read = prompt[:start] + (40,) * len(prompt[start:-8]) + prompt[start:][-8:]
                [wrong], [logprobs[at]] = super().generate_with_logprobs([read], sampling)
                answers[at] = replace(wrong, cached_tokens=answer.cached_tokens)
        self.served += len(prompts) * sampling.max_tokens
        return answers, logprobs


# Each gives the first token that is misread, if any is.
IN_VLLM = {
    "past 4,000 shared tokens": lambda _, wave, prompt, answer: (
        answer.cached_tokens > 4000 and 4000
    ),
    "in full batches": lambda _, wave, prompt, answer: len(wave) >= 40 and len(prompt) // 2,
    "after sustained load": lambda engine, _, prompt, answer: (
        engine.served > 2500 and len(prompt) // 2
    ),
}


def on_vllm(scratch, runs=20, sampler="repaired"):
    """Sound runs with other seeds against one snapshot, and then faults, on a random model.

    With another `sampler`, vLLM keeps the fault that `support.vllm_repair` mends.
    """
    os.chdir(scratch)
    model, engines = write_confident_model(scratch / "model"), {}
    args = real.VLLM_ARGS | SPECULATING | {"max_model_len": 8192, "max_num_seqs": 48}
    # Room for five of the longest conversations, so that the cache has to evict.
    args |= {"kv_cache_memory_bytes": 5 * 6144 * 512}
    entry = {"engine": "vllm", "python": real.vllm_python(), "args": args, "ladder": False}
    if sampler == "repaired":
        entry |= {"args": args | REPAIRED, "env": WITH_SUPPORT}

    def engine(variant, logs, progress):
        kept = engines.setdefault(repr(variant.args), Kept(variant, logs))
        kept.served = 0
        return kept

    def run(keys, update=False):
        write_matrix(model, entry, keys)
        if not keys:
            text = Path("quantgate.toml").read_text()
            Path("quantgate.toml").write_text(text.replace('preset = "production"', ""))
        matrix = load_matrix(scratch / "quantgate.toml", Selection())
        runner = Runner(
            matrix, Store(scratch / "snapshots", scratch / "out"), engine_factory=engine
        )
        [variant] = matrix.variants.values()
        return runner.run_build(variant, runner.plan(variant, ["drift"]), update)[0]

    try:
        for seed in range(int(runs) + 1):
            check = run({"subset_seed": seed}, update=not seed)
            yield f"seed {seed}: {check.verdict}: {check.metrics} {check.failed_gates or ''}"
            if check.update == "refused":
                yield check.reason
                return
        assert run({}, update=True).verdict == "pass"
        for seed, (name, fault) in enumerate(IN_VLLM.items(), 100):
            with patch.object(Kept, "fault", staticmethod(fault)):
                plain, check = run({}), run({"subset_seed": seed})
            yield f"{name}: the default workload: {plain.verdict}. {check.verdict}: {check.reason}"
    finally:
        for one in engines.values():
            one.close()


def corruption(scratch, rate=3e-4, tokens=100_000):
    """The sampler of transformers draws a few tokens evenly from a random model's vocabulary."""
    import torch

    from quantgate.engines.transformers.decoding import Decoder

    os.chdir(scratch)
    model, sample, chance = (
        write_confident_model(scratch / "model"),
        Decoder._sample,
        random.Random(0),
    )

    def corrupt(self, scores):
        tokens = sample(self, scores).tolist()
        wrong = (chance.randrange(scores.shape[-1]) for _ in tokens)
        return torch.tensor(
            [w if chance.random() < float(rate) else t for t, w in zip(tokens, wrong, strict=True)]
        )

    entry = {"quantization": "fp32", "args": {"batch_size": 64}}
    write_matrix(model, entry, {"total_tokens": int(tokens), "max_length": 1024, "max_tokens": 48})
    for name, draw in ("corrupt", corrupt), ("sound", sample):
        with (
            patch("quantgate.engines.loading.Remote", InProcess),
            patch.object(Decoder, "_sample", draw),
        ):
            [check] = quantgate.run(kinds=["drift"], update=True).checks
        yield f"{name}: {check.verdict}: {check.reason} {check.metrics}"


def unlikely_tokens(scratch, model=real.MODEL, prompts=16, tokens=48):
    """How often a sound and a random token are counted, by a trained model's distribution."""
    import torch
    from transformers import AutoModelForCausalLM

    variant = quantgate.Variant(engine="transformers", model=model, quantization="fp32")
    with Engine(variant, scratch) as engine:
        asked = [*map(engine.tokenizer.encode, read_prompts(None)[: int(prompts)])]
        answers = engine.generate(asked, max_tokens=int(tokens), temperature=1.0, ignore_eos=True)
    loaded, rows = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), []
    for prompt, answer in zip(asked, answers, strict=True):
        logits = loaded(torch.tensor([prompt + answer.tokens])).logits[0, len(prompt) - 1 : -1]
        rows.append(logits.detach().double().log_softmax(-1))
    every, rng = torch.cat(rows), np.random.default_rng(0)
    (top, ids), size = every.topk(20), every.shape[1]
    plain = Sampling(temperature=1.0)
    for sampling in plain, replace(plain, temperature=0.7, top_p=0.8, top_k=20):
        caught, sound = [], []
        for _ in range(200):
            drawn = rng.integers(size, size=len(every))
            chosen = every[range(len(every)), drawn].numpy()
            rows = Logprobs(drawn, chosen, ids.numpy(), top.numpy())
            shortfalls, is_freak = unlikeliness(rows, rows, sampling, size)
            caught.append((shortfalls > 4.5) | is_freak)
            # A sampler with a cut-off never draws such a token. For others, weigh it by its chance.
            sound.append(caught[-1] * np.exp(chosen) * size * (sampling == plain))
        yield (
            f"temperature {sampling.temperature}, top_p {sampling.top_p}: {np.mean(caught):.0%} of "
            f"random tokens are counted, and {np.mean(sound):.1e} of sound ones"
        )


def scale(scratch, sizes="125000,250000,500000,1000000"):
    """The time and the peak memory outside the engine, each in a process of its own."""
    for size in sizes.split(","):
        code = f"from perf.traffic import _once; _once({str(scratch / size)!r}, {size})"
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        yield subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()


def _once(folder, size):
    project = LoadedProject(Path(folder), Server(), total_tokens=size)
    start = time.perf_counter()
    check = project.run(update=True)
    own = time.perf_counter() - start - sum(project.server.seconds)
    peak = host.take_peak_resident(os.getpid()) / 2**20
    tokens = check.metrics["generated_tokens"]
    print(f"{tokens:,} tokens: {check.verdict}, {own:.1f} s, {peak:.0f} MiB")
