"""The speed gates on real runs, beside pytest-benchmark's `median:10%`."""

import json
import math
import random
import statistics
from dataclasses import replace
from pathlib import Path

from support import real

from quantgate import Engine, Variant
from quantgate.checkpoints.fetch import load_tokenizer
from quantgate.config.schema import ThroughputWorkload
from quantgate.diagnose.trials import Slowed
from quantgate.engines import loading
from quantgate.engines.loading import weights_for
from quantgate.progress import silent
from quantgate.speed.gates import history_gates, slowdown_gate
from quantgate.speed.measure import ThroughputProbe
from quantgate.speed.metrics import SPEED
from quantgate.verdicts.check import overall
from quantgate.verdicts.thresholds import SINGLE_TEST_LEVELS, Thresholds

FILE = Path(__file__).parent / "measured" / "speed.json"
# The smaller model, since the measurement takes over a thousand loads.
ARGS = {"context": 64, "threads": 1, "gpu_layers": 0}
WORKLOAD = ThroughputWorkload(requests=1, input_len=2, output_len=4, warmup=0, rounds=3)
LIMITS = Thresholds()
RESAMPLES = 1000


def measure(scratch):
    """40 comparisons through the real gate. In every fourth, one side is really 20% slower."""
    old = Variant(engine="llamacpp", model=real.MODEL, quantization="q8_0", args=ARGS)
    tokenizer = load_tokenizer(old, silent)
    weights = weights_for(old, tokenizer, scratch / "build.log", silent)
    old = replace(old, model=str(tokenizer.folder), checkpoint=str(weights))
    loading.load_tokenizer = lambda *_: tokenizer  # Not timed, and a quarter of each load.
    new, stored = replace(old, name="new"), []
    for number in range(40):
        slowed, runs = number % 4 == 3, []
        costs = []
        while len(costs) < LIMITS.max_pairs and slowdown_gate(costs, LIMITS).more_needed:
            speeds = {}
            for variant in (old, new)[:: -1 if len(costs) % 2 else 1]:
                with (Slowed if slowed and variant is new else Engine)(variant, scratch) as engine:
                    speeds[variant.name] = ThroughputProbe(engine, WORKLOAD).measure()[SPEED]
                runs.append([variant.name or "old", round(speeds[variant.name], 3)])
            costs.append(math.log(speeds[""] / speeds["new"]))
        gate = slowdown_gate(costs, LIMITS)
        stored.append({"slowed": slowed, "verdict": gate.verdict, "runs": runs})
        FILE.write_text("[\n" + ",\n".join(map(json.dumps, stored)) + "\n]\n")
        yield f"{'slowed' if slowed else 'unchanged'}: {gate.verdict}: {gate.value:+.0%}"


def unchanged_costs():
    """Of every run that was not slowed, in the order in which they were made."""
    return [
        -math.log(speed)
        for one in json.loads(FILE.read_text())
        for side, speed in one["runs"]
        if side == "old" or not one["slowed"]
    ]


def history_fails(costs, at, slowdown, level=SINGLE_TEST_LEVELS["speed"], spacing=1):
    """Run `at` against the 20 before it, `spacing` apart. The next two confirm it."""
    past = costs[at - LIMITS.window * spacing : at : spacing]
    tonight = [cost + math.log1p(slowdown) for cost in costs[at : at + 1 + LIMITS.confirmations]]
    return overall(history_gates([past], tonight, Thresholds(levels={"speed": level}))) == "fail"


def interleaved(rng, ratios):
    """One comparison, on pairs drawn at random from the measured ones."""
    costs = []
    while (gate := slowdown_gate(costs, LIMITS)).more_needed and len(costs) < LIMITS.max_pairs:
        costs.append(math.log(rng.choice(ratios)))
    return gate


def table(scratch):
    comparisons, costs = json.loads(FILE.read_text()), unchanged_costs()
    noise = statistics.stdev(costs)
    yield f"{len(costs)} unchanged runs vary by {noise:.1%}"
    for slowed in (False, True):
        some = [one for one in comparisons if one["slowed"] == slowed]
        sides = [
            [[speed for side, speed in one["runs"] if side == s] for s in ("old", "new")]
            for one in some
        ]
        ratios = [old / new for olds, news in sides for old, new in zip(olds, news, strict=True)]
        rng = random.Random(0)
        gates = [interleaved(rng, ratios) for _ in range(RESAMPLES)]
        verdicts = [gate.verdict for gate in gates]
        yield (
            f"{'slowed' if slowed else 'unchanged'}: "
            f"interleaved fails {verdicts.count('fail')}/{RESAMPLES} "
            f"({verdicts.count('inconclusive')} inconclusive; "
            f"{statistics.fmean(gate.sample_size for gate in gates):.1f} pairs each); "
            f"median:10% fails {sum(ratio > 1.1 for ratio in ratios)}/{len(ratios)} single pairs; "
            f"measured slowdown {statistics.geometric_mean(ratios) - 1:+.1%}"
        )
    yield from history("as measured", costs)
    yield from history("noise scaled to 3%", [cost * 0.03 / noise for cost in costs])


def history(name, costs):
    # Five runs apart, a history spans minutes of this machine's moods, as nights would.
    nights = range(LIMITS.window * 5, len(costs) - LIMITS.confirmations)
    for slowdown in (0, 0.1, 0.2, 0.3):
        ours = statistics.fmean(history_fails(costs, at, slowdown, spacing=5) for at in nights)
        theirs = statistics.fmean(
            costs[at] + math.log1p(slowdown) - costs[at - 5] > math.log(1.1) for at in nights
        )
        yield (
            f"history, {name}, {len(nights)} nights slowed by {slowdown:.0%}: "
            f"quantgate {ours:.1%}, median:10% {theirs:.1%}"
        )
