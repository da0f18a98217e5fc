"""The gate against history, and the ratio to bf16, on real engines beside noisy neighbours.

Confine the measurements to one core with `taskset`, so that the neighbours share it.
"""

import json
import math
import random
import time
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
from support import real
from support.neighbours import neighbours

from quantgate import Engine, Variant
from quantgate.config.schema import ThroughputWorkload
from quantgate.config.throughput import SPEED
from quantgate.core.results import Timing
from quantgate.core.rule import decide, worst
from quantgate.core.speeds import YARDSTICK_METRICS, speed_ratio
from quantgate.core.thresholds import SINGLE_TEST_LEVELS, Thresholds
from quantgate.speed.gates import SpeedBaseline, SpeedMeasurement, compare
from quantgate.speed.history_gates import wants_another_run
from quantgate.speed.machine import Yardstick
from quantgate.speed.measure import ThroughputProbe
from quantgate.store.history import Past

MEASURED = Path(__file__).parent / "measured"
FIGURES = ("round_seconds", "mean_round_seconds", *YARDSTICK_METRICS)
# The rule was tuned on the first two, and not on the others.
ENGINES = ("vllm", "llamacpp", "distilgpt2", "q5_k_m")
ON_ONE_CORE = {"context": 64, "threads": 1, "gpu_layers": 0}
TIMING = Timing("", "")


def engine_and_workload(name, logs):
    if name == "distilgpt2":
        variant = Variant(engine="transformers", model=f"distilbert/{name}", quantization="fp32")
        return Engine(variant, logs), ThroughputWorkload(requests=2, input_len=4, output_len=2)
    if name == "q5_k_m":
        engine = real.engine("llamacpp", logs, name, args=ON_ONE_CORE)
        return engine, ThroughputWorkload(requests=1, input_len=1, output_len=2)
    if name == "vllm":
        fields = {"python": real.vllm_python(), "args": real.VLLM_ARGS, "env": real.ON_LOOPBACK}
        shape = ThroughputWorkload(requests=2, input_len=2, output_len=2)
        return real.engine(name, logs, real.QUICK, **fields), shape
    shape = ThroughputWorkload(requests=1, input_len=3, output_len=1)
    return real.engine(name, logs, "q4_0", args=ON_ONE_CORE), shape


def measure_history(scratch, name, minutes=30):
    """Adds nights of three runs. On a third of them, one or two neighbours share the core."""
    file = MEASURED / f"nights-{name}.json"
    rows = [*map(json.dumps, measured(name))] if file.exists() else []
    rng = random.Random(f"{name}{len(rows) or ''}")
    engine, workload = engine_and_workload(name, scratch)
    with engine:
        end, yardstick = time.monotonic() + 60 * float(minutes), Yardstick(engine)
        while time.monotonic() < end:
            count, runs = rng.choice([0, 0, 0, 0, 1, 2]), []
            if engine.variant.engine == "llamacpp":  # The others take too long to load.
                engine.unload()
            engine.peak_memory()
            with neighbours(
                "visits" if name in ENGINES[2:] else "memory", count, rng.uniform(0.9, 1)
            ):
                for _ in range(3):
                    probe = ThroughputProbe(engine, workload, yardstick, str(rng.random()), True)
                    metrics = probe.measure()
                    runs.append([round(math.log(metrics[figure]), 4) for figure in FIGURES])
            rows.append(json.dumps({"neighbours": count, "runs": runs}))
            file.write_text("[\n" + ",\n".join(rows) + "\n]\n")
    yield f"{len(rows)} nights"


@cache
def measured(name):
    return json.loads((MEASURED / f"nights-{name}.json").read_text())


def as_metrics(run, slowdown=0.0):
    metrics = dict(zip(FIGURES, map(math.exp, run), strict=True))
    metrics |= {name: metrics[name] * (1 + slowdown) for name in FIGURES[:2]}
    return metrics | {SPEED: 1 / metrics["round_seconds"]}


def judged(past, night, slowdown=0.0, levels=SINGLE_TEST_LEVELS, disturbed_runs=0):
    """The gates of one night, with as many of its runs as the check would make."""
    history = [Past(TIMING, as_metrics(one["runs"][0])) for one in past]
    baseline = SpeedBaseline(metrics=[SPEED], history=history, disturbed_runs=disturbed_runs)
    thresholds, runs = Thresholds(levels=levels), []
    for run in night["runs"]:
        runs.append(as_metrics(run, slowdown))
        gates = [*map(decide, compare(SpeedMeasurement(runs, TIMING), baseline, thresholds).gates)]
        if not wants_another_run(gates, len(runs), thresholds):
            break
    return gates


def history_table(scratch, *names, histories=20):
    """Each night against histories of 20 of the others, unchanged and with its times scaled up."""
    rng = np.random.default_rng(0)
    for name in names or ENGINES:
        nights = measured(name)
        times = [
            np.array([n["runs"][0][1] for n in nights if n["neighbours"] == c]) for c in range(3)
        ]
        slower = [f"{len(one)} at {math.exp(one.mean() - times[0].mean()):.1f}x" for one in times]
        yield f"{name}: {len(nights)} nights, {', '.join(slower)} the time"
        for slowdown in (0, 0.2, 2):
            found = {"quiet": Counter(), "slow": Counter()}
            plain = []
            for at, night in enumerate(nights):
                for _ in range(histories):
                    past = rng.choice(nights[:at] + nights[at + 1 :], 20, replace=False)
                    verdict = worst(gate.verdict for gate in judged(past, night, slowdown))
                    found["slow" if night["neighbours"] else "quiet"][verdict] += 1
                    rise = night["runs"][0][0] + math.log1p(slowdown) - past[-1]["runs"][0][0]
                    plain.append(rise > math.log(1.1))
            found["all"] = found["quiet"] + found["slow"]
            for kind, verdicts in found.items():
                shares = ", ".join(f"{v} {n / verdicts.total():.1%}" for v, n in verdicts.items())
                yield f"{name}, {slowdown:.0%} slower, {kind} nights: {shares}"
            yield f"{name}, {slowdown:.0%} slower: `median:10%` fails {np.mean(plain):.1%}"


def ratio_to_itself(scratch, name="llamacpp", runs=20):
    """Two loads of one build, one after the other, beside a neighbour that comes and goes."""
    engine, workload = engine_and_workload(name, scratch)
    ratios = []
    with engine, neighbours("visits", 1, 0.5):
        for _ in range(int(runs)):
            timings = []
            for _ in range(2):
                engine.unload()
                metrics = ThroughputProbe(engine, workload, Yardstick(engine)).measure()
                timings.append(Past(TIMING, metrics))
            ratios.append(speed_ratio(*timings))
            yield "{:.2f}x [{:.2f}, {:.2f}]".format(*ratios[-1])
    held = sum(one.low <= 1 <= one.high for one in ratios)
    values = [one.value for one in ratios]
    yield f"{held} of {len(ratios)} intervals hold 1"
    yield f"the ratios are {min(values):.2f} to {max(values):.2f}"
