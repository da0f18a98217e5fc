"""The drift gates as pure functions: what fails, and that nothing worse ever stops failing."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantgate import Completion
from quantgate.config.variant import Budget
from quantgate.core.results import Check
from quantgate.core.rule import RED, decide
from quantgate.core.thresholds import Thresholds
from quantgate.drift.accepted import Accepted
from quantgate.drift.gates import compare
from quantgate.drift.kl import Divergence
from quantgate.drift.limits import Baseline
from quantgate.drift.metrics import PromptDrift
from quantgate.drift.noise import Noise
from quantgate.report.wording import reason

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
    return Baseline(accepted=accepted, coverage=accepted.coverage, decode_gaps={"": 0.001}, **more)


def thresholds_of(level=0.05, kl=0.5, **limits):
    return Thresholds.of(limits, Budget(kl=kl), {"drift": level})


def judged(prompts, baseline, thresholds=None):
    gates, problem = compare(prompts, baseline, thresholds or thresholds_of())
    build = "bf16" if baseline.is_reference else "nf4"
    check = Check(
        id="", kind="drift", variant=build, engine="", model="", quantization=build, workload=""
    )
    return check.judged(map(decide, gates), problem)


def verdict(kls, level=0.05, accepted=0.02):
    prompts = [prompt(number, kl) for number, kl in enumerate(kls)]
    return judged(prompts, baseline_of([accepted] * len(kls)), thresholds_of(level)).verdict


@pytest.mark.parametrize(("broken", "expected"), [(0, "pass"), (1, "pass"), (2, "fail")])
def test_a_few_broken_prompts_fail_in_a_matrix_of_any_size(broken, expected):
    assert verdict([0.25] * broken + [0.02] * (32 - broken), level=1e-6) == expected


@pytest.mark.parametrize(
    ("accepted", "expected"), [(0.001, "inconclusive"), (0.02, "fail"), (0.1, "fail")]
)
def test_one_ruined_prompt_in_thirty_never_passes(accepted, expected):
    """It raises KL 3.4 times. At the lowest KL, it loses under `ruined_nats`."""
    assert verdict([73 * accepted] + [accepted] * 29, 1e-6, accepted) == expected


@pytest.mark.parametrize("ruined", [0.03, 0.1, 0.2, 0.3, 5])
def test_a_regression_still_fails_when_a_prompt_is_ruined_too(ruined):
    assert verdict([0.023, 0.027] * 15 + [ruined]) == "fail"


@pytest.mark.parametrize(
    ("kl_error", "level", "expected"),
    [(0, 0.05, "fail"), (0, 1e-6, "fail"), (0.05, 0.05, "fail"), (0.05, 1e-6, "pass")],
)
def test_a_larger_matrix_takes_more_evidence_of_a_noisy_build(kl_error, level, expected):
    prompts = [prompt(number, kl) for number, kl in enumerate([0.018, 0.034] * 16)]
    baseline = baseline_of([0.02] * 32, noise={"": Noise(kl_error=kl_error)})
    assert judged(prompts, baseline, thresholds_of(level)).verdict == expected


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
    thresholds = thresholds_of(draw(st.sampled_from([0.05, 1e-4])))
    return figures, baseline, thresholds


def prompts_of(figures):
    return [prompt(number, *row) for number, row in enumerate(figures.T)]


@settings(max_examples=120)
@given(runs_near_a_limit(), st.data())
def test_a_worse_prompt_never_gets_a_better_verdict(run, data):
    figures, baseline, thresholds = run
    before = judged(prompts_of(figures), baseline, thresholds).verdict
    figure, number = data.draw(st.integers(0, 2)), data.draw(st.integers(0, figures.shape[1] - 1))
    figures[figure, number] *= data.draw(st.sampled_from([1.1, 2, 5, 10, 20, 100]))
    after = judged(prompts_of(figures), baseline, thresholds).verdict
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
    assert judged(prompts, baseline, thresholds).verdict in RED


@pytest.mark.parametrize("gaps", [NOTHING, np.zeros(TOKENS)])
def test_empty_answers_fail_whatever_the_logprobs_show(gaps):
    sound = [replace(prompt(number, 0.02), decode_gaps=gaps) for number in range(8)]
    emptied = [replace(one, answer=replace(ANSWER, text=" ")) for one in sound]
    verdicts = [judged(p, Baseline()).verdict for p in (sound, emptied)]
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
    assert judged(now, Baseline(coverage=Accepted.of("", {}, then).coverage)).verdict == expected


@pytest.mark.parametrize(
    ("level", "limits", "is_blind"),
    [(0.05, {}, False), (1e-5, {}, True), (1e-5, {"ratio": 1.5, "own_logprob": 0.045}, False)],
)
def test_a_large_matrix_says_when_noise_hides_a_doubled_kl(level, limits, is_blind):
    baseline = baseline_of([0.02] * 8, noise={"": Noise(kl=0.008, kl_error=0.22)})
    thresholds = thresholds_of(level, **limits)
    unchanged, worse = (
        judged([prompt(number, kl) for number in range(8)], baseline, thresholds).verdict
        for kl in (0.02, 0.046)
    )
    assert (unchanged, worse) == ("pass", "inconclusive" if is_blind else "fail")


def test_switching_own_logprobs_off_adds_the_accepted_kl_to_the_decode_limit():
    prompts = [prompt(number, 0.02, gap=0.02) for number in range(8)]
    verdicts = [
        judged(prompts, baseline_of([0.02] * 8), thresholds_of(**own)).verdict
        for own in ({}, {"own_logprob": np.inf})
    ]
    assert verdicts == ["fail", "pass"]


@pytest.mark.parametrize(("kls", "expected"), [([0.02] * 4, "pass"), ([0.05] * 4, "inconclusive")])
def test_under_five_prompts_cannot_fail_a_mean(kls, expected):
    assert verdict(kls) == expected


def test_logprobs_equal_to_the_references_are_not_from_a_quantized_build():
    prompts = [prompt(number, 0.0) for number in range(8)]
    assert judged(prompts, Baseline()).verdict == "pass"
    assert judged(prompts, Baseline(is_unverified=True)).verdict == "invalid"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, "pass"),
        ({"answer": replace(ANSWER, text="another")}, "inconclusive"),
        ({"answer": replace(ANSWER, text="")}, "fail"),
        ({"is_decoded": False}, "invalid"),
    ],
)
def test_without_logprobs_only_unchanged_answers_pass(change, expected):
    before = [replace(prompt(number, 0.0), **LOSSES["no logprobs"]) for number in range(8)]
    baseline = Baseline(accepted=Accepted.of("hash", {}, before))
    assert judged([replace(one, **change) for one in before], baseline).verdict == expected


@pytest.mark.parametrize(("limits", "times"), [({}, 2.1), ({"ratio": 1.02}, 1.5)])
def test_too_few_prompts_to_fail_do_not_pass_a_large_rise(limits, times):
    prompts = [prompt(number, 0.1 * times) for number in range(4)]
    check = judged(prompts, baseline_of([0.1] * 4), thresholds_of(**limits))
    assert check.verdict == "inconclusive"


def test_an_accepted_decode_gap_may_not_grow_past_what_an_update_takes():
    baseline = replace(baseline_of([0.1] * 8), decode_gaps={"": 0.2})
    prompts = [prompt(number, 0.1, gap=0.38) for number in range(8)]
    assert judged(prompts, baseline, thresholds_of(kl=0.25)).failed_gates == {"decode_gap"}


def test_luck_in_single_prompts_does_not_make_a_sound_build_inconclusive():
    """In a mixture of experts at 8 bits, one flipped expert is much of a small KL."""
    before = [prompt(number, 0.1) for number in range(8)]
    baseline = baseline_of([0.1] * 8, noise={"": Noise(kl_error=0.5)})
    assert judged(before, baseline, thresholds_of(level=1e-5)).verdict == "pass"
    doubled = [prompt(number, 0.25) for number in range(8)]
    assert judged(doubled, baseline, thresholds_of(level=1e-5)).verdict != "pass"


@pytest.mark.parametrize(
    ("kl", "noise", "expected", "words"),
    [
        (0.01, 0.008, "pass", "is within the limit of 0.0157"),
        (0.02, 0.008, "pass", "is within noise of the limit of 0.0157"),
        (0.03, 0.008, "fail", "is over the limit of 0.0157"),
        (0.03, 0.03, "inconclusive", "the reference varies so much"),
    ],
)
def test_a_reference_is_held_to_its_own_noise(kl, noise, expected, words):
    baseline = Baseline(is_reference=True, reference_noise={"": Noise(kl=noise)})
    check = judged([prompt(number, kl) for number in range(8)], baseline, thresholds_of(kl=0.005))
    assert (check.verdict, words in reason(check)) == (expected, True)
