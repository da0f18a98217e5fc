"""Error rates by seeded simulation, through the real gate functions."""

import math
from collections import Counter
from functools import cache
from itertools import product

import numpy as np
from msgspec import structs
from perf import rules, speed_nights
from perf.sound_nights import speed_verdict
from support.nights import named_fastest
from support.noisy import Gpu, NoisyProject

from quantgate import Variant
from quantgate.accuracy.drop import DropTest, compare_scores
from quantgate.accuracy.pooled import pooled_check
from quantgate.accuracy.scores import Score
from quantgate.core.payloads import AccuracyPayload
from quantgate.core.results import Check, CheckSpec
from quantgate.core.rule import worst
from quantgate.core.statistics import Flipped
from quantgate.core.thresholds import Thresholds

ITEMS, ACCURACY, LIMITS = 1319, 0.75, Thresholds()
NIGHT = rules.NIGHT


def flips(rng, drop, size):
    return rng.multinomial(ITEMS, [0.05 + drop / 2, 0.05 - drop / 2, 0.9], size)[:, :2]


def fails(down, up, alpha, items=ITEMS):
    """The accuracy gate's failures, from the counts alone. The replay runs the gate itself."""
    return Flipped(down, up, items).p_value() < alpha and (down - up) / items >= LIMITS.min_drop


def compared(before, now, alpha):
    sides = ({str(at): Score(one, "") for at, one in enumerate(side)} for side in (before, now))
    return compare_scores(*sides, DropTest(Thresholds(levels={"accuracy": alpha})))


def pooled(scratch, nights=2000):
    """One build's five tasks in the night of 50 checks, from item scores through the real gates."""
    rng, nights = np.random.default_rng(0), int(nights)
    variant = Variant(engine="vllm", model="org/model", quantization="w4a16")

    @cache
    def judged(down, up):
        before = [0] * up + [1] * (round(ITEMS * ACCURACY))
        before += [0] * (ITEMS - len(before))
        return compared(before, [1] * up + [0] * down + before[up + down :], NIGHT["accuracy"])

    def as_check(number, found):
        check = Check.begin(CheckSpec.of("accuracy", variant, str(number)))
        return structs.replace(check, payload=AccuracyPayload(against_reference=found.falls))

    for drops in ([0] * 5, [0.01] * 5, [0.015] * 5, [0.02] * 5, [0.03, 0, 0, 0, 0]):
        alone = either = 0
        for _ in range(nights):
            tasks = [judged(*flips(rng, drop, 1)[0].tolist()) for drop in drops]
            checks = [as_check(number, found) for number, found in enumerate(tasks)]
            has_failed = any(found.verdict == "fail" for found in tasks)
            alone += has_failed
            either += has_failed or pooled_check(checks, Thresholds(levels=NIGHT)).verdict == "fail"
        yield (
            f"drops of {drops}: {either / nights:.1%} of {nights} nights are red, and "
            f"{alone / nights:.1%} by a task alone"
        )


def accuracy(scratch):
    """10% of the items flip, at true drops of 0, 1, 2, 3 and 5 points."""
    # Two independent samples, at a one-sided 5%.
    unpaired = 1.645 * math.sqrt(2 * 0.25 / ITEMS)
    compared_rules = {
        "quantgate": lambda down, up: fails(down, up, LIMITS.alpha),
        "a fixed 8 points": lambda down, up: (down - up) / ITEMS > 0.08,
        f"unpaired z ({100 * unpaired:.1f} points)": lambda down, up: (
            (down - up) / ITEMS > unpaired
        ),
    }
    draws = [flips(np.random.default_rng(0), drop, 100_000) for drop in (0, 0.01, 0.02, 0.03, 0.05)]
    for name, rule in compared_rules.items():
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
    return compared(reference.tolist(), runs.mean(0).tolist(), alpha).verdict == "fail"


def night_power(scratch):
    """What sharing the false alarms over a night costs in detection."""
    rng = np.random.default_rng(0)
    for name, level in (("each check alone", rules.ALONE | {"accuracy": 0.01}), ("shared", NIGHT)):
        greedy = np.mean([fails(*pair, level["accuracy"]) for pair in flips(rng, 0.03, 20_000)])
        slow = Counter(speed_verdict(rng, level, 0.2)[0] for _ in range(1000))
        yield f"{name}: a 3-point drop fails {greedy:.0%}, and 20% slowdowns are {dict(slow)}"
    for drop in (0, 0.03):
        rate = np.mean(
            [sampled_fails(rng, drop, NIGHT["accuracy"]) for _ in range(4000 if drop else 40_000)]
        )
        yield f"shared, with a sampled task: a drop of {drop:.0%} fails {rate:.2%}"
    even = np.mean(
        [fails(*pair, 0.01 / sum(rules.TESTS.values())) for pair in flips(rng, 0.03, 20_000)]
    )
    yield f"split evenly among all the tests, a 3-point drop would fail {even:.0%}"


def fastest(scratch, histories=1000):
    """How often the report names one build the fastest, with timings drawn from measured nights."""
    speeds = [math.exp(-night["runs"][0][0]) for night in speed_nights.measured("llamacpp")]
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
            assert all(check.update == "stored" for check in project.run(update=True))
            for gpu.worse in [1] * runs + [2] * (runs // 2):
                checks = project.run()
                verdicts[gpu.worse][worst(check.verdict for check in checks)] += 1
                kls += [checks[1].metrics["kl"]] * (gpu.worse == 1)
        yield (
            f"{quantization}, KL from {min(kls):.3f} to {max(kls):.3f} by {swings_by}, decode gap "
            f"{checks[1].metrics['decode_gap']:.4f}: unchanged {dict(verdicts[1])}, "
            f"doubled {dict(verdicts[2])}"
        )
