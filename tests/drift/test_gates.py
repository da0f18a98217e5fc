"""The drift gates as pure functions: what fails, and that nothing worse ever stops failing."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantgate import Completion
from quantgate.drift.gates import judge
from quantgate.drift.limits import Baseline
from quantgate.drift.metrics import Divergence, PromptDrift
from quantgate.drift.noise import Noise
from quantgate.drift.snapshot import Accepted, Evidence
from quantgate.core.rule import ACCEPTABLE
from quantgate.core.results import overall
from quantgate.core.thresholds import Thresholds

TOKENS = 32
ANSWER = Completion(tokens=(5,) * TOKENS, finish_reason="length", text="an answer")


def prompt(number, kl, shift=0.0, gap=0.001):
    ones = np.ones(TOKENS)
    forced = Divergence(kl * ones, ones, ones > 0)
    return PromptDrift(
        f"q{number}", (), ANSWER, ANSWER, forced, -ones - shift, ones, gap * ones, 20
    )


def baseline_of(kls, **more):
    before = [prompt(number, kl) for number, kl in enumerate(kls)]
    accepted = Accepted.of("hash", {}, before)
    evidence = Evidence.of(before)
    return Baseline(accepted=accepted, evidence=evidence, decode_gaps={"": 0.001}, **more)


def verdict(kls, level=0.05, accepted=0.02):
    prompts = [prompt(number, kl) for number, kl in enumerate(kls)]
    thresholds = Thresholds(kl=0.5, levels={"drift": level})
    return overall(judge(prompts, baseline_of([accepted] * len(kls)), thresholds))


@pytest.mark.parametrize(("broken", "expected"), [(0, "pass"), (1, "inconclusive"), (2, "fail")])
def test_a_few_broken_prompts_fail_in_a_matrix_of_any_size(broken, expected):
    assert verdict([0.25] * broken + [0.02] * (32 - broken), level=1e-6) == expected


@pytest.mark.parametrize("accepted", [0.001, 0.02, 0.1])
def test_one_ruined_prompt_in_thirty_fails(accepted):
    """It raises KL 3.4 times."""
    assert verdict([73 * accepted] + [accepted] * 29, 1e-6, accepted) == "fail"


@pytest.mark.parametrize("ruined", [0.03, 0.1, 0.2, 0.3, 5])
def test_a_regression_still_fails_when_a_prompt_is_ruined_too(ruined):
    assert verdict([0.023, 0.027] * 15 + [ruined]) == "fail"


@pytest.mark.parametrize(("level", "expected"), [(0.05, "fail"), (1e-6, "inconclusive")])
def test_a_larger_matrix_takes_more_evidence(level, expected):
    assert verdict([0.018, 0.034] * 16, level) == expected


@st.composite
def runs_near_a_limit(draw):
    """A baseline, limits, and a run in which one figure is about at its limit."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    count = draw(st.sampled_from([3, 6, 12, 30]))
    accepted = draw(st.sampled_from([0.002, 0.02, 0.1])) * rng.lognormal(0, 0.5, count)
    # KL / accepted KL, the shift in logprobs and the decode gap, as multiples of the default limit.
    figures = np.full((3, count), 0.5)
    level, spread = draw(st.floats(0.9, 1.8)), draw(st.floats(0, 0.5))
    figures[draw(st.integers(0, 2))] = level * rng.lognormal(0, spread, count)
    figures[0] = figures[0].clip(draw(st.sampled_from([0, 0.9])))
    figures *= np.array([1.1 * accepted, [0.045] * count, [0.005] * count])
    noise = Noise(covers_kernels=True, kl=0.001, logprob_shift=0.03, kl_error=0.05, worst_prompt=2)
    baseline = baseline_of(accepted, noise=draw(st.sampled_from([{}, {"": noise}])))
    thresholds = Thresholds(kl=0.5, levels={"drift": draw(st.sampled_from([0.05, 1e-4]))})
    return figures, baseline, thresholds


def prompts_of(figures):
    return [prompt(number, *row) for number, row in enumerate(figures.T)]


@settings(max_examples=120)
@given(runs_near_a_limit(), st.data())
def test_a_worse_prompt_never_gets_a_better_verdict(run, data):
    figures, baseline, thresholds = run
    before = overall(judge(prompts_of(figures), baseline, thresholds))
    figure, number = data.draw(st.integers(0, 2)), data.draw(st.integers(0, figures.shape[1] - 1))
    figures[figure, number] *= data.draw(st.sampled_from([1.1, 2, 5, 10, 20, 100]))
    after = overall(judge(prompts_of(figures), baseline, thresholds))
    order = ["pass", "inconclusive", "fail"]
    assert order.index(after) >= order.index(before)


NOTHING = np.empty(0)
LOSSES = {
    "no logprobs": {
        "forced": Divergence(NOTHING, NOTHING, NOTHING),
        "own_logprobs": NOTHING,
        "decode_gaps": NOTHING,
        "top_logprobs": 0,
    },
    "no decoding logprobs": {"decode_gaps": NOTHING},
}


@settings(max_examples=40)
@given(runs_near_a_limit(), st.sampled_from([*LOSSES, "fewer"]), st.data())
def test_less_evidence_is_never_acceptable(run, loss, data):
    figures, baseline, thresholds = run
    if loss == "fewer":  # For some of the prompts, whose KL it lowers.
        some, kept = data.draw(st.integers(1, figures.shape[1])), data.draw(st.integers(1, 19))
        figures[0, :some] *= kept / 20
        prompts = prompts_of(figures)
        prompts[:some] = [replace(one, top_logprobs=kept) for one in prompts[:some]]
    else:
        prompts = [replace(one, **LOSSES[loss]) for one in prompts_of(figures)]
    assert overall(judge(prompts, baseline, thresholds)) not in ACCEPTABLE


@pytest.mark.parametrize("gaps", [NOTHING, np.zeros(TOKENS)])
def test_empty_answers_fail_whatever_the_logprobs_show(gaps):
    sound = [replace(prompt(number, 0.02), decode_gaps=gaps) for number in range(8)]
    emptied = [replace(one, answer=replace(ANSWER, text=" ")) for one in sound]
    verdicts = [overall(judge(p, Baseline(), Thresholds(kl=0.5))) for p in (sound, emptied)]
    assert verdicts == ["pass", "fail"]


@pytest.mark.parametrize(
    ("gaps", "before", "after", "expected"),
    [
        (np.zeros(TOKENS), [3] + [20] * 9, [3] + [20] * 9, "pass"),
        (np.zeros(TOKENS), [3] + [20] * 9, [3] * 10, "invalid"),
        (NOTHING, [20] * 10, [14, 17] * 5, "pass"),
        (NOTHING, [20] * 10, [14] * 10, "invalid"),
        (NOTHING, [20] * 10, [0] + [20] * 9, "invalid"),
    ],
)
def test_logprobs_are_counted_for_each_prompt(gaps, before, after, expected):
    then, now = (
        [replace(prompt(n, 0.02), top_logprobs=top, decode_gaps=gaps) for n, top in enumerate(tops)]
        for tops in (before, after)
    )
    assert overall(judge(now, Baseline(evidence=Evidence.of(then)), Thresholds(kl=0.5))) == expected


@pytest.mark.parametrize(
    ("level", "limits", "is_blind"),
    [(0.05, {}, False), (1e-5, {}, True), (1e-5, {"ratio": 1.5}, False)],
)
def test_a_large_matrix_says_when_noise_hides_a_doubled_kl(level, limits, is_blind):
    baseline = baseline_of([0.02] * 8, noise={"": Noise(kl=0.008, kl_error=0.22)})
    thresholds = Thresholds.with_user_limits(limits, kl=0.5, levels={"drift": level})
    unchanged, worse = (
        overall(judge([prompt(number, kl) for number in range(8)], baseline, thresholds))
        for kl in (0.02, 0.046)
    )
    assert (unchanged, worse) == (("inconclusive",) * 2 if is_blind else ("pass", "fail"))


def test_switching_own_logprobs_off_adds_the_accepted_kl_to_the_decode_limit():
    prompts = [prompt(number, 0.02, gap=0.02) for number in range(8)]
    verdicts = [
        overall(judge(prompts, baseline_of([0.02] * 8), Thresholds.with_user_limits(own, kl=0.5)))
        for own in ({}, {"own_logprob": np.inf})
    ]
    assert verdicts == ["fail", "pass"]
