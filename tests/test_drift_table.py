"""The reference's formulas for the drift gates are worked by hand, and must agree with the code."""

import math
import random
import re
from collections import defaultdict

import numpy as np
import pytest
from support.project import CHECKOUT

from quantgate import Completion
from quantgate.config.variant import Budget
from quantgate.core.rule import decide
from quantgate.core.thresholds import Thresholds
from quantgate.drift.accepted import Accepted, AcceptedPrompt
from quantgate.drift.gates import compare
from quantgate.drift.kl import Divergence
from quantgate.drift.ladder import Ladder
from quantgate.drift.limits import Baseline
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.noise import Noise

PAGE = " ".join((CHECKOUT / "docs" / "reference" / "gates.md").read_text().split())
TOKENS = 4


RULES = [
    (gate, *case)
    for gate, text in re.findall(r"\*\*`(\w+)`\.\*\*(.*?)(?=\*\*|##)", PAGE)
    for case in re.findall(
        r"- (?:If `(.*?)`|\w+): T is `(.*?)`, L is `(.*?)`(?:, noise `(.*?)`)?", text
    )
]
FORMULAS = re.findall(r"- `(first_gap|swing|below|above)` is `(.*?)`", PAGE)
# The gate, what is given, the prompts and the figure. Then the interval, limits and verdict.
EXAMPLES = [
    "kl_regression | accepted_kl=0.1 | 32 | 1.15 | 1.15 to 1.15 | 1.1, 2 | fail",
    "kl_regression | accepted_kl=0.1, kl_swing=0.02 | 32 | 1.15 | 0.906 to 1.4 | 1.1, 2 | pass",
    "kl_regression | accepted_kl=0.1, kl_swing=0.6 | "
    "32 | 1 | -0.448 to 2.32 | 1.1, 2 | inconclusive",
    "kl_regression | accepted_kl=0.004 | 32 | 1.4 | 1.4 to 1.4 | 1.5, 2 | pass",
    "kl_regression | accepted_kl=0.02 | 3 | 2.5 | -inf to 2.5 | 1.1, 2 | inconclusive",
    "own_logprobs | accepted_kl=0.1, noise_shift=0.02, is_calibrated=True | "
    "32 | 0.04 | 0.04 to 0.04 | 0.028, 0.0392 | fail",
    "own_logprobs | accepted_kl=0.1, noise_shift=0.02, is_weight_only=True | "
    "32 | 0.04 | 0.04 to 0.04 | 0.045, 0.063 | pass",
    "decode_gap | accepted_kl=0.03, accepted_gap=0.02, budget=0.15 | "
    "32 | 0.18 | 0.18 to 0.18 | 0.0392, 0.0784 | fail",
    "kl_budget | is_reference=True, budget=0.005, reference_noise=0.03 | "
    "32 | 0.03 | 0 to 0.06 | 0.0392, 0.04 | inconclusive",
]


def by_hand(gate, given, prompts, figure):
    """The interval, the limits and the verdict, from the page alone. None if no row applies."""
    names = defaultdict(float, given, max=max, min=min, exp=math.exp, z=1.6449, figure=figure)
    for name, condition, tolerance, largest, noise in RULES:
        if name == gate and eval(condition or "True", {}, names):
            for key, formula in [*FORMULAS, ("T", tolerance), *FORMULAS]:
                names[key] = eval(formula, {}, names)
            tolerance = names["T"]
            (below, above), largest = eval(noise or "0, 0", {}, names), eval(largest, {}, names)
            low, high = figure - below, figure + above
            if prompts < 5 and gate != "kl_budget":
                low = -math.inf
            verdict = "pass" if high <= largest else "inconclusive"
            return (low, high), (tolerance, largest), "fail" if low > tolerance else verdict
    return None


def by_the_gates(gate, given, prompts, figure):
    """The same from the product, on prompts that all have this figure."""
    given = defaultdict(float, given)
    kl = given["accepted_kl"] * (0.5 if given["has_improved"] else 1)
    kl = {"kl_budget": figure, "kl_regression": figure * given["accepted_kl"]}.get(gate, kl)
    shift, gap = (figure if gate == name else 0.0 for name in ("own_logprobs", "decode_gap"))
    answer, ones = Completion(tokens=(5,), finish_reason="length", text="text"), np.ones(TOKENS)
    forced = Divergence(kl * ones, ones, ones > 0)
    drifts = [
        PromptDrift(str(id_), (), answer, answer, forced, shift * ones, ones, gap * ones, 20)
        for id_ in range(prompts)
    ]
    rows = [
        AcceptedPrompt(p.id, given["accepted_kl"], 1, None, "", [0] * TOKENS, 20) for p in drifts
    ]
    noise = Noise(
        covers_kernels=bool(given["is_calibrated"]),
        kl=given["noise_kl"],
        logprob_shift=given["noise_shift"],
        kl_error=given["kl_error"],
        kl_swing=given["kl_swing"],
    )
    has_snapshot = given["is_accepted"] or given["is_reference"]
    baseline = Baseline(
        is_reference=bool(given["is_reference"]),
        accepted=Accepted("", {}, given["accepted_gap"], rows) if given["is_accepted"] else None,
        is_recording=not has_snapshot,
        noise={"": noise},
        reference_noise={"": Noise(kl=given["reference_noise"])},
        decode_gaps={"": given["accepted_gap"]} if has_snapshot else {},
        is_weight_only=bool(given["is_weight_only"] or given["is_reference"]),
        plain_kl=given["plain_kl"] or None,
        ladder=Ladder(noise=given["rung_kl"]),
        is_dense=bool(given["is_dense"]),
        is_other_engine=bool(given["is_other_engine"]),
    )
    gates = compare(drifts, baseline, Thresholds(budget=Budget(kl=given["budget"]))).gates
    for found in (decide(one) for one in gates if one.name == gate):
        low, high = found.interval
        return (
            (-math.inf if low is None else low, high),
            (found.limit, found.max_loss),
            found.verdict,
        )
    return None


def assert_same(found, expected, tolerance):
    assert (found is None) == (expected is None)
    if found:
        assert [*found[0], *found[1]] == pytest.approx(
            [*expected[0], *expected[1]], tolerance, 1e-5
        )
        assert found[2] == expected[2]


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_follows_from_the_table_and_from_the_gates(example):
    gate, given, prompts, figure, interval, limits, verdict = example.split(" | ")
    given = eval(f"dict({given})")
    case = gate, {"is_accepted": "is_reference" not in given, **given}, int(prompts), float(figure)
    printed = [*map(float, interval.split(" to "))], [*map(float, limits.split(","))], verdict
    assert_same(by_hand(*case), printed, 0.005)
    assert_same(by_the_gates(*case), printed, 0.005)


@pytest.mark.parametrize("gate", ["kl_budget", "kl_regression", "own_logprobs", "decode_gap"])
def test_the_table_gives_the_verdict_of_any_build(gate):
    rng, verdicts = random.Random(gate), set()
    for _ in range(100):
        role = rng.choice(["is_accepted", "is_accepted", "is_reference", "is_recording"])
        sizes = ("budget", "accepted_kl", "accepted_gap", "noise_kl", "noise_shift")
        given = {name: 10 ** rng.uniform(-3, -1) for name in (*sizes, "reference_noise")}
        given |= {name: rng.choice([0, 0.01, 0.3]) for name in ("kl_swing", "kl_error")}
        given |= {name: rng.random() < 0.5 for name in ("is_calibrated", "is_weight_only")}
        if role != "is_reference":
            kind, size = rng.choice(["plain_kl", "is_dense", "other"]), 10 ** rng.uniform(-3, -1)
            given |= {kind: size, "rung_kl": size / 5, "is_other_engine": rng.random() < 0.5}
        prompts = rng.choice([3, 8])
        given |= {role: True, "has_improved": prompts > 4 and rng.random() < 0.2}
        figure = (
            10 ** rng.uniform(-0.3, 0.7) if gate == "kl_regression" else 10 ** rng.uniform(-3, -0.7)
        )
        expected = by_hand(gate, given, prompts, figure)
        assert_same(by_the_gates(gate, given, prompts, figure), expected, 1e-3)
        verdicts.add(expected and expected[2])
    assert verdicts >= {"pass", "fail", "inconclusive"}
