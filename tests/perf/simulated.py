"""Error rates by seeded simulation, through the real gate functions."""

import json
import math
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from msgspec import to_builtins
from perf import speed_rules
from support.nights import named_fastest
from support.noisy import Gpu, NoisyProject

from quantgate import Variant
from quantgate.accuracy.drop import DropTest, compare_scores
from quantgate.accuracy.pooled import EVIDENCE, Evidence, Falls, pooled_checks
from quantgate.accuracy.scores import Score
from quantgate.drift.gates import bounded_verdict
from quantgate.drift.limits import Baseline, Limits
from quantgate.drift.noise import Noise
from quantgate.core.results import Check
from quantgate.core.rule import worst
from quantgate.core.statistics import Ratio, mcnemar, paired
from quantgate.core.thresholds import (
    POOLED_WEIGHT,
    SINGLE_TEST_LEVELS,
    Thresholds,
    share_false_alarms,
)

ITEMS, ACCURACY, LIMITS = 1319, 0.75, Thresholds()
# 20 drift checks, 20 timings against history and five tasks on two builds, all of them quantized.
TESTS = {"drift": 20 * 3, "speed": 20 * 2, "accuracy": 2 * (5 + POOLED_WEIGHT) * 2}
NIGHT = share_false_alarms(TESTS, 0.01)


def flips(rng, drop, size):
    return rng.multinomial(ITEMS, [0.05 + drop / 2, 0.05 - drop / 2, 0.9], size)[:, :2]


def fails(down, up, alpha):
    found = SimpleNamespace(p_value=mcnemar(down, up), drop=(down - up) / ITEMS)
    return DropTest(LIMITS).rejects(found, alpha)


def five_tasks_fail(rng, drops, alpha):
    """Whether a task fails alone, and whether they fail pooled."""
    tasks = np.array([flips(rng, drop, 1)[0] for drop in drops])
    down, up = tasks.sum(0)
    found = SimpleNamespace(p_value=mcnemar(down, up), drop=(down - up) / (ITEMS * len(drops)))
    together = DropTest(LIMITS).rejects(found, min(POOLED_WEIGHT * alpha, LIMITS.alpha))
    return any(fails(*pair, alpha) for pair in tasks), together


def pooled(scratch, nights=2000):
    """One build's five tasks in the night of 50 checks, from item scores through the real gates."""
    rng, thresholds = np.random.default_rng(0), Thresholds(levels=NIGHT)
    test, ids = DropTest(thresholds), [*map(str, range(ITEMS))]
    variant = Variant(engine="vllm", model="org/model", quantization="w4a16")

    @cache
    def judged(down, up):
        before = [0] * up + [1] * (round(ITEMS * ACCURACY))
        before += [0] * (ITEMS - len(before))
        now = [1] * up + [0] * down + before[up + down :]
        sides = (
            dict(zip(ids, (Score(v, "") for v in side), strict=True)) for side in (before, now)
        )
        return compare_scores(*sides, test)

    for drops in ([0] * 5, [0.01] * 5, [0.015] * 5, [0.02] * 5, [0.03, 0, 0, 0, 0]):
        alone = either = 0
        for _ in range(int(nights)):
            checks = []
            for number, drop in enumerate(drops):
                found = judged(*flips(rng, drop, 1)[0].tolist())
                checks.append(Check.planned("", "accuracy", variant, str(number)))
                checks[-1].set_gates([found.gate])
                evidence = Evidence(tasks=5, reference=Falls.of(found)).with_limits(thresholds)
                checks[-1].details[EVIDENCE] = to_builtins(evidence)
            alone += any(check.verdict == "fail" for check in checks)
            either += any(check.verdict == "fail" for check in [*checks, *pooled_checks(checks)])
        yield (
            f"drops of {drops}: {either / int(nights):.1%} of {nights} nights are red, and "
            f"{alone / int(nights):.1%} by a task alone"
        )


def accuracy(scratch):
    """10% of the items flip, at true drops of 0, 1, 2, 3 and 5 points."""
    # Two independent samples, at a one-sided 5%.
    unpaired = 1.645 * math.sqrt(2 * 0.25 / ITEMS)
    rules = {
        "quantgate": lambda down, up: fails(down, up, LIMITS.alpha),
        "a fixed 8 points": lambda down, up: (down - up) / ITEMS > 0.08,
        f"unpaired z ({100 * unpaired:.1f} points)": lambda down, up: (
            (down - up) / ITEMS > unpaired
        ),
    }
    draws = [flips(np.random.default_rng(0), drop, 100_000) for drop in (0, 0.01, 0.02, 0.03, 0.05)]
    for name, rule in rules.items():
        yield f"{name}: " + " / ".join(
            f"{np.mean([rule(*row) for row in rows]):.1%}" for rows in draws
        )


def sampled_fails(rng, drop, alpha):
    """A fifth of the items are coin tosses, which gives 10% flips. A suspect gets four runs."""
    unsure = rng.random(ITEMS) < 0.2
    chance = np.where(unsure, 0.5, rng.random(ITEMS) < ACCURACY)
    reference = (rng.random(ITEMS) < chance).astype(float)
    runs = (rng.random((4, ITEMS)) < chance - unsure * drop / 0.2).astype(float)
    down, up = int((reference > runs[0]).sum()), int((reference < runs[0]).sum())
    if not fails(down, up, LIMITS.alpha) or fails(down, up, alpha / 10):
        return fails(down, up, alpha)
    return DropTest(LIMITS).rejects(paired(reference.tolist(), runs.mean(0).tolist()), alpha)


def drift_fails(rng, measured, level):
    """One harmless change, on prompts drawn with replacement from those that it was measured on."""
    rows = measured["prompts"]
    lengths, accepted, kl, shifts, decoded, gaps = rng.choice(rows, len(rows)).T
    noise, thresholds = Noise(**measured["noise"]), Thresholds(kl=0.15, levels={"drift": level})
    baseline = Baseline(noise={"": noise}, decode_gaps={"": noise.decode_gap})
    limits = Limits(baseline, "", accepted.sum() / lengths.sum(), thresholds)
    figures = [
        (Ratio.of(kl, accepted), limits.ratio),
        (Ratio.of(gaps, decoded), limits.decode_gap),
        (Ratio.of(shifts, lengths), limits.own_logprobs),
    ]
    return any(bounded_verdict(*figure, thresholds) == "fail" for figure in figures)


def night(scratch, nights=1000):
    """Every night, every variant gets a harmless change: the worst case for false alarms."""
    rng, runs, nights = np.random.default_rng(0), speed_rules.unchanged_runs(), int(nights)
    harmless = [
        row
        for file in sorted(Path(__file__).parent.glob("measured/drift-360M-*.json"))
        for row in json.loads(file.read_text()).values()
        if row.get("prompts")
    ]

    def speed_fails(slowdown, level):
        """Nights drawn at random: a history of 20, then a run and two to confirm it."""
        drawn = [runs[at] for at in rng.choice(len(runs), 23, replace=False)]
        return speed_rules.history_fails(drawn[:20], drawn[20:], slowdown, level)

    for name, level in (
        ("each check alone", SINGLE_TEST_LEVELS | {"accuracy": 0.01}),
        ("shared", NIGHT),
    ):
        red = np.zeros((nights, 3), bool)
        for row in red:
            row[0] = any(
                drift_fails(rng, harmless[rng.integers(len(harmless))], level["drift"])
                for _ in range(20)
            )
            row[1] = any(speed_fails(0, level["speed"]) for _ in range(20))
            # Two builds, each against the reference and its accepted scores.
            row[2] = any(any(five_tasks_fail(rng, [0] * 5, level["accuracy"])) for _ in range(4))
        drift, speed, tasks = red.mean(0)
        yield (
            f"{name}: {red.any(1).mean():.2%} of {nights} nights are red "
            f"(drift {drift:.2%}, speed {speed:.2%}, accuracy {tasks:.2%})"
        )
        greedy = np.mean([fails(*pair, level["accuracy"]) for pair in flips(rng, 0.03, 20_000)])
        slow = np.mean([speed_fails(0.2, level["speed"]) for _ in range(1000)])
        yield f"{name}: a 3-point drop fails {greedy:.0%}, and a 20% slowdown {slow:.0%}"
    for drop in (0, 0.03):
        rate = np.mean(
            [sampled_fails(rng, drop, NIGHT["accuracy"]) for _ in range(4000 if drop else 40_000)]
        )
        yield f"shared, with a sampled task: a drop of {drop:.0%} fails {rate:.2%}"
    even = np.mean([fails(*pair, 0.01 / sum(TESTS.values())) for pair in flips(rng, 0.03, 20_000)])
    yield f"split evenly among all the tests, a 3-point drop would fail {even:.0%}"


def fastest(scratch, histories=1000):
    """How often the report names one build the fastest, with timings drawn from measured nights."""
    nights = json.loads(Path(__file__).with_name("measured").joinpath("nights.json").read_text())
    speeds = [night["speed"] for night in nights if not night["slowdown"]]
    rng = np.random.default_rng(0)
    yield f"the timings vary by {np.std(np.log(speeds)):.0%}"
    for builds, runs, gain in product((2, 5, 30), (3, 10, 20), (1, 2)):
        named = [named_fastest(rng, speeds, builds, runs, gain) for _ in range(int(histories))]
        rate = np.mean([name == "0" if gain > 1 else bool(name) for name in named])
        yield f"{builds} builds, {runs} runs, one x{gain} as fast: it is named {rate:.1%}"


def gpu_noise(scratch, recordings=20, runs=10):
    """Unchanged and worse runs of a scripted engine with a GPU's noise, after fresh recordings."""
    recordings, runs = int(recordings), int(runs)
    for quantization, swings_by in (("w4a16", "request"), ("fp8", "request"), ("w4a16", "load")):
        verdicts, kls = {1: Counter(), 2: Counter()}, []
        for seed in range(recordings):
            gpu = Gpu(seed, swings_by=swings_by)
            project = NoisyProject(
                scratch / f"{quantization}-{swings_by}-{seed}", gpu, quantization
            )
            assert all(check.details["update"] == "stored" for check in project.run(update=True))
            for gpu.worse in [1] * runs + [2] * (runs // 2):
                checks = project.run()
                verdicts[gpu.worse][worst(check.verdict for check in checks)] += 1
                kls += [checks[1].metrics["kl"]] * (gpu.worse == 1)
        yield (
            f"{quantization}, KL from {min(kls):.3f} to {max(kls):.3f} by {swings_by}, decode gap "
            f"{checks[1].metrics['decode_gap']:.4f}: unchanged {dict(verdicts[1])}, "
            f"doubled {dict(verdicts[2])}"
        )
