"""How often a night with nothing wrong is red, `inconclusive` included, through the real gates.

Drift and speed are resampled from measurements. Accuracy is drawn from a model of the items.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np
from msgspec import structs
from perf import replay, rules, speed_nights
from support.gated import items, stored
from support.project import CHECKOUT

from quantgate import Variant
from quantgate.accuracy.gates import TaskMeasurement, compare_task
from quantgate.accuracy.pooled import pooled_check
from quantgate.accuracy.power import power_gates
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.config.variant import Budget
from quantgate.core.payloads import AccuracyPayload
from quantgate.core.results import Check, CheckSpec
from quantgate.core.rule import GREEN, worst
from quantgate.core.thresholds import Thresholds, count_tests, share_false_alarms


@dataclass(frozen=True)
class Task:
    """Some of its items are coin tosses, so two runs differ on half of those."""

    size: int
    unsure: float
    # 0 for a greedy task, whose tosses are the rounding of the night.
    sampled_runs: int = 0
    max_drop: float | None = None

    def draw(self, rng, runs=None, drop=0.0):
        tossed, runs = round(self.unsure * self.size), runs or self.sampled_runs or 1
        heads = rng.binomial(runs, 0.5 - drop / self.unsure, tossed) / runs
        sure = np.arange(self.size - tossed) % 4 > 0
        return [*heads.tolist(), *sure.astype(float).tolist()]


# 10% of GSM8K's items flip between two runs, and 25% of GPQA's when it is sampled.
GSM8K, GPQA = Task(1319, 0.2), Task(198, 0.5, sampled_runs=1)
NIGHTS_OF_A_RECORDING = 50


@dataclass(frozen=True)
class Night:
    """The checks of a matrix."""

    levels: dict
    drift_checks: int
    # One for each gated metric of each timing.
    timings: int
    tasks: list
    # The drop that each build's budget tolerates. None for a reference.
    builds: list

    @classmethod
    def of_file(cls, name, tasks):
        matrix = load_matrix(CHECKOUT / "fixtures" / name, Selection())
        variants = matrix.variants.values()
        tests = count_tests(replace(matrix, history=CHECKOUT), len(matrix.drift), len(tasks))
        return cls(
            share_false_alarms(tests, matrix.false_alarms),
            len(variants) * len(matrix.drift),
            len(variants) * len(matrix.throughput) * (len(matrix.speed_metrics) or 1),
            tasks,
            [None if one.is_reference else one.budget.accuracy_drop for one in variants],
        )


def recorded(rng, night, task, tolerated):
    """The thresholds and the two snapshots of a recording, or None if it is refused."""
    budget = Budget(kl=0.0, accuracy_drop=tolerated or 0.0)
    thresholds = Thresholds(budget=budget, levels=night.levels).with_max_drop(task.max_drop)
    # A build with a budget really loses half of it.
    reference, own = (items(task.draw(rng, drop=drop)) for drop in (0, budget.accuracy_drop / 2))
    compared = compare_task(TaskMeasurement(own), stored(reference), None, thresholds).deciding
    gates = [one.gate for one in compared] + power_gates(compared, task.sampled_runs or None)
    if worst(gate.verdict for gate in gates) != "pass":
        return None
    return thresholds, stored(reference), None if tolerated is None else stored(own)


def accuracy_verdicts(rng, night, tolerated, refused):
    """One build's verdicts on its tasks, on each of the nights after one recording."""
    recordings = []
    for task in night.tasks:
        while not (recording := recorded(rng, night, task, tolerated)):
            refused[task] += 1
        recordings.append(recording)
    drop = (tolerated or 0) / 2
    scores = [
        [np.array([item.scores[0] for item in side.items]) for side in sides if side]
        for _, *sides in recordings
    ]
    for _ in range(NIGHTS_OF_A_RECORDING):
        tonight = [task.draw(rng, drop=drop) for task in night.tasks]
        is_clear = is_far_from_red(scores, tonight)
        yield "pass" if is_clear else judged(rng, night, tolerated, recordings, tonight)


def is_far_from_red(scores, tonight):
    """Saves time: no gate is red under 2.8 standard errors, at these levels and with power."""
    for side in zip(*scores, strict=True):
        falls = [before - now for before, now in zip(side, tonight, strict=True)]
        for one in (*falls, np.concatenate(falls)):
            if one.mean() > 2.8 * one.std() / math.sqrt(len(one)):
                return False
    return True


def judged(rng, night, tolerated, recordings, tonight):
    variant, checks, verdicts = Variant(engine="vllm", model="a/b", quantization="fp8"), [], []
    for task, (thresholds, *snapshots), first in zip(night.tasks, recordings, tonight, strict=True):
        now = TaskMeasurement(items(first))
        compared = compare_task(now, *snapshots, thresholds, tolerated is None)
        if task.sampled_runs and any(one.is_in_doubt for one in compared.deciding):
            more = task.draw(rng, 3 * task.sampled_runs, (tolerated or 0) / 2)
            now = replace(now, confirmation=items(np.average([first, more], 0, [1, 3]).tolist()))
            compared = compare_task(now, *snapshots, thresholds, tolerated is None)
        verdicts += [one.verdict for one in compared.deciding]
        payload = AccuracyPayload(
            against_reference=compared.against_reference.falls,
            against_accepted=compared.against_accepted and compared.against_accepted.falls,
            max_drop=task.max_drop,
        )
        check = Check.begin(CheckSpec.of("accuracy", variant, str(len(checks))))
        checks.append(structs.replace(check, payload=payload))
    pooled = pooled_check(checks, replace(thresholds, max_drop=Thresholds.max_drop))
    return worst([*verdicts, pooled.verdict] if pooled else verdicts)


@cache
def harmless_changes():
    return [
        (rows, noise, "w8a8" not in build)
        for build, name, rows, noise in replay.drift_changes()
        if name in replay.HARMLESS_CHANGES and "360M" in build
    ]


def drift_verdict(rng, levels):
    """One harmless change, on prompts drawn with replacement from those it was measured on."""
    rows, noise, is_weight_only = harmless_changes()[rng.integers(len(harmless_changes()))]
    return rules.drift(rng.choice(rows, len(rows)), noise, is_weight_only, levels)


def speed_verdict(rng, levels, slowdown=0.0, history=20, disturbed_runs=0):
    """Nights drawn at random: a history, and one to judge. Also whether it was too disturbed."""
    nights = speed_nights.measured(rng.choice(speed_nights.ENGINES))
    night = rng.choice(nights)
    past = rng.choice(speed_nights.other_nights(nights, night), history, replace=False)
    gates = speed_nights.judged(past, night, slowdown, levels, disturbed_runs)
    verdict = worst(gate.verdict for gate in gates)
    return verdict, verdict != "pass" and gates[0].basis.is_disturbed


def speed_verdicts(rng, levels, nights, history=20):
    """One build's verdicts on nights in a row."""
    disturbed_runs = 0
    for _ in range(nights):
        verdict, is_off = speed_verdict(rng, levels, 0.0, history, disturbed_runs)
        disturbed_runs = disturbed_runs + 1 if is_off else 0
        yield verdict


def red_share(verdicts):
    return sum(n for verdict, n in verdicts.items() if verdict not in GREEN) / verdicts.total()


def nights():
    mended = replace(GPQA, sampled_runs=16, max_drop=0.06)
    return {
        "50": Night(rules.NIGHT, 20, 20, [GSM8K] * 5, [0.0, 0.0]),
        "gpu": Night.of_file("gpu.toml", [GSM8K]),
        "gpu-24gb": Night.of_file("gpu-24gb.toml", [GSM8K]),
        "gpu-gpqa": Night.of_file("gpu.toml", [GSM8K, mended]),
    }


def red_nights(scratch, name="50", scale=1):
    """The checks are independent, so each kind is drawn alone and their rates are combined."""
    rng, night, scale = np.random.default_rng(0), nights()[name], float(scale)
    drift = Counter(drift_verdict(rng, night.levels) for _ in range(round(2000 * scale)))
    speed = Counter(speed_verdicts(rng, night.levels, round(60_000 * scale)))
    green = {
        "drift": (1 - red_share(drift)) ** night.drift_checks,
        "speed": (1 - red_share(speed)) ** night.timings,
        "accuracy": 1.0,
    }
    yield f"{name}: drift {dict(drift)}, speed {dict(speed)}"
    for tolerated, builds in Counter(night.builds).items():
        refused, recordings = Counter(), round(400 * scale)
        runs = (accuracy_verdicts(rng, night, tolerated, refused) for _ in range(recordings))
        verdicts = Counter(chain.from_iterable(runs))
        green["accuracy"] *= (1 - red_share(verdicts)) ** builds
        yield (
            f"{name}: tasks with a budget of {tolerated}: {dict(verdicts)}; {refused.total()} of "
            f"{recordings * len(night.tasks) + refused.total()} recordings of a task were refused"
        )
    parts = ", ".join(f"{kind} {1 - share:.2%}" for kind, share in green.items())
    yield f"{name}: {1 - math.prod(green.values()):.2%} of the nights are red ({parts})"


def small_task(scratch, recordings=500):
    """How often a recording of GPQA's 198 items is refused, as typed and as its advice has it."""
    rng, night = np.random.default_rng(0), Night.of_file("gpu.toml", [GSM8K, GPQA])
    for keys in ({}, {"sampled_runs": 16, "max_drop": 0.06}, {"max_drop": 0.22}):
        task = replace(GPQA, **keys)
        found = [recorded(rng, night, task, 0.0) for _ in range(int(recordings))]
        yield f"{keys or 'one run'}: {found.count(None)} of {len(found)} recordings are refused"
