"""The layer trace, suspects and `explain`: what they cost, and how often they are right."""

import json
import os
import statistics
import subprocess
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest import mock

import numpy as np
import tomli_w
from safetensors.numpy import save_file
from support import real
from support.tiny import write_architecture, write_random_model

import quantgate
from quantgate import Engine
from quantgate.checkpoints.fingerprints import fingerprints
from quantgate.cli.main import main
from quantgate.diagnose.plant import ModelCopy
from quantgate.progress import silent
from quantgate.runner.runner import Runner

IN_ONE_LAYER = "down-x1.25,down-x2,layer-3bit,head,attention-x1.25,mlp-x1.25"


def _timing(function, seconds):
    def timed(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds.append(time.perf_counter() - start)

    return timed


def trace_time(scratch):
    """On the default workload. The load, which the trace does not lengthen, is left out."""
    options = {"model": real.MODEL, "snapshots": scratch / "snapshots", "out": scratch}
    for name in ("bf16", "nf4"):
        quantgate.run(kinds=["drift"], update=True, quant=name, **options)
        traces, checks = [], []
        with (
            mock.patch.object(Engine, "trace", _timing(Engine.trace, traces)),
            mock.patch.object(Runner, "run", _timing(Runner.run, checks)),
        ):
            for _ in range(3):
                assert quantgate.run(kinds=["drift"], quant=name, **options).ok
        trace = statistics.median(traces)
        rest = statistics.median(checks) - trace
        yield f"{name}: the trace adds {trace:.1f} s to {rest:.1f} s: {trace / rest:.0%}"
    folder = scratch / "large"
    folder.mkdir()
    random = np.random.default_rng(0)
    weight = random.normal(size=(4096, 8192)).astype(np.float16)
    save_file({f"layers.{n}.weight": weight for n in range(16)}, folder / "model.safetensors")
    seconds = []
    for _ in range(2):
        _timing(fingerprints, seconds)(folder, silent)
    yield f"fingerprints take {seconds[0]:.1f} s for 1 GiB, and then {seconds[1] * 1000:.0f} ms"


def snapshot_size(scratch):
    """Real recordings of the default workload. A model's width has no part in the size."""
    experts = {"num_hidden_layers": 48, "num_experts": 128, "moe_intermediate_size": 32}
    models = {
        "80 layers": write_random_model(scratch / "deep", num_hidden_layers=80),
        "48 layers of 128 experts": write_architecture(scratch / "moe", "qwen3_moe", **experts),
    }
    for name, model in models.items():
        snapshots = scratch / "snapshots" / model.name
        options = {"model": model, "snapshots": snapshots, "out": scratch}
        builds = ["bf16", "w4a16" if model.name == "deep" else "nf4"]
        assert quantgate.run(kinds=["drift"], update=True, quant=builds, **options).ok
        for file in sorted(snapshots.rglob("*.json")):
            stored = json.loads(file.read_text())
            yield (
                f"{name}, {file.stem}: {file.stat().st_size / 1e6:.2f} MB, with "
                f"{len(stored['trace']['blocks'])} blocks and {len(stored['tensors'])} fingerprints"
            )


def suspects(scratch, quantization="nf4", layers="4"):
    """Each fault of one layer, in seeded random layers of SmolLM2-135M-Instruct."""
    words = [f"--model={real.MODEL}", f"--quant={quantization}", "--max-prompts=8"]
    words += ["--max-tokens=16", f"--random-layers={layers}", f"--only={IN_ONE_LAYER}"]
    _output_of("selftest", *words, f"--out={scratch}")
    trials = json.loads((scratch / "selftest" / "selftest.json").read_text())["trials"]
    caught = [trial for trial in trials if trial["outcome"] == "caught"]
    for trial in trials:
        if not trial["suspect_is_right"]:
            yield "{change} in {planted_in}: {outcome} {suspect}".format(**trial)
    right = sum(bool(trial["suspect_is_right"]) for trial in caught)
    yield f"{quantization}: {len(caught)} of {len(trials)} caught, {right} named first"


def on_vllm(scratch):
    """`explain` on real vLLM, with a random Llama of six layers."""
    entry = {"engine": "vllm", "model": "model", "quantization": "bf16"}
    entry |= {"python": real.vllm_python(), "env": real.ON_LOOPBACK}

    def configure(**args):
        variant = {**entry, "args": real.VLLM_ARGS | args}
        matrix = {"variants": [variant], "drift": {"max_prompts": 8, "max_tokens": 8}}
        Path("quantgate.toml").write_text(tomli_w.dumps(matrix))

    with chdir(scratch):
        source = write_random_model(Path("model"), num_hidden_layers=6)
        configure()
        assert quantgate.run(kinds=["drift"], update=True).ok
        configure(
            block_size=64,
            max_num_seqs=3,
            max_model_len=900,
            seed=7,
            hf_overrides={"rms_norm_eps": 0.003},
        )
        yield _output_of("explain")
        [script] = Path("quantgate-results/explain").glob("*/reproduce.py")
        for name, text in {"as written": "0.003", "with the setting put back": "1e-06"}.items():
            script.write_text(script.read_text().replace("0.003}", f"{text}}}"))
            options = {"env": os.environ | real.ON_LOOPBACK, "capture_output": True, "text": True}
            run = subprocess.run([real.vllm_python(), script], **options)
            found = [line for line in run.stdout.splitlines() if line.startswith("The mean")]
            yield f"the script, {name}, exits with {run.returncode}: {found or run.stderr[-500:]}"
        configure()
        for number in range(8):
            copy = ModelCopy(source, Path(f"r{number}"))
            if number >= 5:
                copy.scale_down_proj(1.1)
        yield _output_of("explain", "--revisions", *(f"r{number}" for number in range(8)))
        yield _output_of("explain", "--checkpoint=bf16=r7")


def _output_of(*words):
    with redirect_stdout(StringIO()) as output:
        main(words)
    return " ".join(output.getvalue().split())
