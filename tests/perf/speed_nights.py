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

from quantgate.config.schema import ThroughputWorkload
from quantgate.config.throughput import SPEED
from quantgate.core.results import Timing
from quantgate.core.rule import decide, worst
from quantgate.core.speeds import YARDSTICK_METRICS, speed_ratio
from quantgate.core.thresholds import SINGLE_TEST_LEVELS, Repeats, Thresholds
from quantgate.speed.gates import SpeedBaseline, SpeedMeasurement, compare
from quantgate.speed.history_gates import wants_another_run
from quantgate.speed.machine import Yardstick
from quantgate.speed.measure import ThroughputProbe
from quantgate.store.history import Past

MEASURED = Path(__file__).parent / "measured"
FIGURES = ("round_seconds", "mean_round_seconds", *YARDSTICK_METRICS)
# The rule was tuned on other builds, beside other kinds of neighbour.
ENGINES = ("vllm", "llamacpp", "transformers")
ON_ONE_CORE = {"context": 64, "threads": 1, "gpu_layers": 0}
TIMING = Timing("", "")


def engine_and_workload(name, logs):
    if name == "transformers":
        shape = ThroughputWorkload(requests=1, input_len=2, output_len=2)
        return real.engine(name, logs, "fp32"), shape
    if name == "vllm":
        fields = {"python": real.vllm_python(), "args": real.VLLM_ARGS, "env": real.ON_LOOPBACK}
        shape = ThroughputWorkload(requests=1, input_len=2, output_len=1)
        return real.engine(name, logs, "fp32", **fields), shape
    shape = ThroughputWorkload(requests=1, input_len=2, output_len=2)
    return real.engine(name, logs, "q6_k", args=ON_ONE_CORE), shape


def measure_history(scratch, name, minutes=20):
    """Times a build over and over. In a third of the runs, one or two neighbours share the core."""
    rng, rows = random.Random(name), []
    engine, workload = engine_and_workload(name, scratch)
    with engine:
        start, yardstick = time.monotonic(), Yardstick(engine)
        while (at := time.monotonic() - start) < 60 * float(minutes):
            count = rng.choice([0, 0, 0, 0, 1, 2])
            if name == "llamacpp":  # The others take too long to load.
                engine.unload()
            engine.peak_memory()
            with neighbours("bursts", count, rng.uniform(0.9, 1)):
                probe = ThroughputProbe(engine, workload, yardstick, str(rng.random()), True)
                metrics = probe.measure()
            figures = [round(math.log(metrics[figure]), 4) for figure in FIGURES]
            rows.append(json.dumps({"at": round(at), "neighbours": count, "figures": figures}))
            (MEASURED / f"nights-{name}.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
    yield f"{len(rows)} runs"


@cache
def measured(name, pause=Repeats.confirm_after):
    """Each run as a night, with the two later runs that would confirm it.

    Those are `pause` seconds apart, and have as many neighbours. After the last run, the series
    starts again.
    """
    rows = json.loads((MEASURED / f"nights-{name}.json").read_text())

    def after(index):
        ended = rows[min(index + 1, len(rows) - 1)]["at"]
        alike = [i for i, row in enumerate(rows) if row["neighbours"] == rows[index]["neighbours"]]
        return next((i for i in alike if i > index and rows[i]["at"] >= ended + pause), alike[0])

    nights = []
    for index, row in enumerate(rows):
        used = [index, after(index), after(after(index))]
        nights.append(row | {"used": used, "runs": [rows[i]["figures"] for i in used]})
    return nights


def other_nights(nights, night):
    """Those that can be the history of `night`."""
    return [one for index, one in enumerate(nights) if index not in night["used"]]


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
            for night in nights:
                for _ in range(histories):
                    past = rng.choice(other_nights(nights, night), 20, replace=False)
                    verdict = worst(gate.verdict for gate in judged(past, night, slowdown))
                    found["slow" if night["neighbours"] else "quiet"][verdict] += 1
                    rise = night["runs"][0][0] + math.log1p(slowdown) - past[-1]["runs"][0][0]
                    plain.append(rise > math.log(1.1))
            found["all"] = found["quiet"] + found["slow"]
            for kind, verdicts in found.items():
                shares = ", ".join(f"{v} {n / verdicts.total():.1%}" for v, n in verdicts.items())
                yield f"{name}, {slowdown:.0%} slower, {kind} nights: {shares}"
            yield f"{name}, {slowdown:.0%} slower: `median:10%` fails {np.mean(plain):.1%}"
        hasty = measured(name, pause=0)
        verdicts = [
            worst(gate.verdict for gate in judged(past, night))
            for night in hasty
            for past in (
                rng.choice(other_nights(hasty, night), 20, replace=False) for _ in range(5)
            )
        ]
        failed = verdicts.count("fail") / len(verdicts)
        yield f"{name}, unchanged, with no wait between the repeats: fail {failed:.1%}"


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
