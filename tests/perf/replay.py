"""Replays stored measurements and seeded simulations through the gates.

`measured/verdicts.json` holds the verdicts that each case got when it was last frozen, a letter for
each draw. `replay` lists every verdict that a change to the rules has altered, and `replay:freeze`
stores the present ones.
"""

import json
from collections import Counter
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
from perf import rules, speed_nights
from support.noisy import Gpu, NoisyProject

MEASURED = Path(__file__).with_name("measured")
FROZEN = MEASURED / "verdicts.json"
LETTERS = {"pass": "p", "inconclusive": "?", "fail": "F", "invalid": "X", "measured": "m"}
HARMLESS_CHANGES = ("reload", "threads", "batch", "precision", "kernel")
LEVELS = {"alone": rules.ALONE, "night": rules.NIGHT}


def measured(name):
    return json.loads((MEASURED / name).read_text())


def drift_changes():
    """Each measured change, with a row of totals for each prompt.

    Where a fault has only its means, the rows of the `kernel` change are scaled to those.
    """
    for file in sorted(MEASURED.glob("drift-*.json")):
        changes = measured(file.name)
        for name, change in changes.items():
            if "kl" not in change:
                continue
            rows = np.array(change.get("prompts") or changes["kernel"]["prompts"])
            if "prompts" not in change:
                for total, count, key in (
                    (2, 0, "kl"),
                    (3, 0, "own_logprob_shift"),
                    (5, 4, "decode_gap"),
                ):
                    rows[:, total] *= change[key] * rows[:, count].sum() / rows[:, total].sum()
            yield file.stem, name, rows, changes["kernel"]["noise"]


def drift_cases(scratch):
    for (build, name, rows, noise), level in product(drift_changes(), LEVELS):
        rng, is_harmless = np.random.default_rng(0), name in HARMLESS_CHANGES
        samples = {
            "as measured": [rows],
            "32 prompts drawn": [rng.choice(rows, 32) for _ in range(20)],
            "8 prompts drawn": [rng.choice(rows, 8) for _ in range(20)],
        }
        for how, draws in samples.items():
            verdicts = [
                rules.drift(one, noise, "w8a8" not in build, LEVELS[level]) for one in draws
            ]
            yield f"{build}, {name}, {how}, {level}", is_harmless, verdicts


def gpu_cases(scratch):
    for quantization, swings_by in (("w4a16", "request"), ("fp8", "request"), ("w4a16", "load")):
        verdicts = {1: [], 1.5: [], 2: []}
        for seed in range(20):
            gpu = Gpu(seed, swings_by=swings_by)
            project = NoisyProject(scratch / f"{quantization}{swings_by}{seed}", gpu, quantization)
            project.run(update=True)
            for gpu.worse in [1] * 5 + [1.5, 2]:
                verdicts[gpu.worse].append(rules.worst(check.verdict for check in project.run()))
        for worse, found in verdicts.items():
            yield f"gpu, {quantization} by {swings_by}, KL x{worse}", worse == 1, found


def accuracy_cases(scratch):
    """A tenth of the items flip, or with partial scores, move by half."""
    judged = cache(rules.accuracy)
    for items, drop, tolerated, step, level in product(
        (198, 1319), (0, 0.02, 0.03, 0.05, 0.08), (0, 0.02), (1, 0.5), LEVELS
    ):
        shares = [0.05 + drop / 2, 0.05 - drop / 2, 0.9]
        flips = np.random.default_rng(0).multinomial(items, shares, 100).tolist()
        verdicts = [
            judged(items, down, up, step, tolerated, LEVELS[level]["accuracy"])
            for down, up, _ in flips
        ]
        name = f"accuracy, {items} items, drop {drop * step:g}, steps of {step}"
        yield f"{name}, {tolerated} tolerated, {level}", drop * step <= tolerated, verdicts


def pair_cases(scratch):
    for slowdown in (0, 0.1):
        some = [one["costs"] for one in measured("pairs.json") if one["slowdown"] == slowdown]
        yield f"pairs, measured, {slowdown:.0%} slower", not slowdown, [*map(rules.pairs, some)]
        for noises in ((0.02, 0.01), (0.02, 0.03), (0.02, 0.05), (0.1, 0.02)):
            rngs = map(np.random.default_rng, range(50))
            verdicts = [rules.interleaved(rng, slowdown, *noises).verdict for rng in rngs]
            yield f"pairs, noise {noises}, {slowdown:.0%} slower", not slowdown, verdicts


def history_cases(scratch):
    for name, slowdown, level in product(speed_nights.ENGINES, (0, 0.2), LEVELS):
        nights = speed_nights.measured(name)
        verdicts = [
            rules.worst(
                gate.verdict
                for gate in speed_nights.judged(
                    speed_nights.other_nights(nights[:at], night), night, slowdown, LEVELS[level]
                )
            )
            for at, night in enumerate(nights)
            if at >= 20
        ]
        yield f"history, {name}, {slowdown:.0%} slower, {level}", not slowdown, verdicts


CASES = {
    "drift": drift_cases,
    "gpu": gpu_cases,
    "accuracy": accuracy_cases,
    "pairs": pair_cases,
    "history": history_cases,
}


def replay(scratch, *words):
    """`words` may hold "freeze", and the names of the only families of cases to replay."""
    frozen = json.loads(FROZEN.read_text()) if FROZEN.exists() else {}
    for family in [word for word in words if word in CASES] or CASES:
        totals = {
            (kind, side): Counter() for kind in ("harmless", "faults") for side in ("was", "now")
        }
        for case, is_harmless, verdicts in CASES[family](scratch):
            now = "".join(LETTERS[verdict] for verdict in verdicts)
            was, kind = frozen.get(case, now), "harmless" if is_harmless else "faults"
            totals[kind, "was"].update(was)
            totals[kind, "now"].update(now)
            changed = Counter(f"{a} to {b}" for a, b in zip(was, now, strict=True) if a != b)
            if changed:
                yield f"{case} ({kind}): {dict(changed)}"
            frozen[case] = now
        for (kind, side), letters in totals.items():
            counts = ", ".join(f"{letters[letter]} {name}" for name, letter in LETTERS.items())
            yield f"TOTAL {family}, {kind}, {side}: {counts}"
    if "freeze" in words:
        FROZEN.write_text(json.dumps(frozen, indent=0) + "\n")
