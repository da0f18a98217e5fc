"""The speed rules, on simulated times."""

import math

import numpy as np
import pytest
from scipy import stats
from support.timings import as_runs, interleaved

from quantgate.speed.history_gates import Run, history_gates, yardstick_gates
from quantgate.speed.paired_gates import Costs, slowdown_gate, speedup_gate
from quantgate.core.results import overall
from quantgate.core.thresholds import Thresholds

LIMITS = Thresholds()
STEADY = [0.01, -0.01, 0.0, 0.02, -0.02] * 2


def decide(costs):
    return slowdown_gate(as_runs(costs), LIMITS).verdict


def against_history(epochs, runs, limits=LIMITS):
    return overall(history_gates(epochs, runs, limits))


def test_the_interval_of_the_pairs_is_scipys():
    costs = [0.1, 0.3, 0.15, 0.22, 0.05]
    low, high = map(math.expm1, stats.ttest_1samp(costs, 0).confidence_interval())
    assert slowdown_gate(as_runs(costs), LIMITS).interval == pytest.approx((low, high))


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_looking_after_every_pair_keeps_the_error_rate(noise):
    draws = np.random.default_rng(0).normal(0, noise, (2500, LIMITS.max_pairs)).tolist()
    assert np.mean([decide(costs) == "fail" for costs in draws]) <= 0.01


def test_a_fifth_slower_is_caught_and_a_trifle_is_not():
    draws = np.random.default_rng(0).normal(0, 0.1, (300, LIMITS.max_pairs)) + math.log(1.2)
    assert np.mean([decide(costs) == "fail" for costs in draws.tolist()]) > 0.97
    assert decide([0.03, 0.031, 0.029, 0.03, 0.03]) == "pass"


def test_an_undecided_comparison_says_how_many_more_pairs():
    assert slowdown_gate(as_runs([0.3, -0.2, 0.1, 0.25, -0.1]), LIMITS).more_needed > 5


@pytest.mark.parametrize(
    ("required", "verdict"), [(1.4, "pass"), (1.52, "inconclusive"), (2.5, "fail")]
)
def test_a_required_speedup(required, verdict):
    costs = [-math.log(ratio) for ratio in (1.45, 1.55, 1.5, 1.48, 1.52)]
    assert speedup_gate(as_runs(costs), required, LIMITS).verdict == verdict


@pytest.mark.parametrize("runs", [5, 8])
def test_the_prediction_bound_covers_one_more_run(runs):
    limits = Thresholds(confirmations=0)
    draws = np.random.default_rng(0).normal(0, 0.1, (3000, runs + 1)).tolist()
    failed = [against_history([d[:-1]], d[-1:], limits) == "fail" for d in draws]
    assert 0.004 < np.mean(failed) < 0.02


def test_an_outlier_does_not_blind_the_history():
    assert against_history([[*STEADY, 1.5, -1.0]], [0.2]) == "fail"


def test_a_change_under_the_minimum_passes_however_steady_the_history():
    assert against_history([[0.0] * 9], [0.09]) == "pass"


def test_too_little_history_says_how_much_is_missing():
    [gate] = history_gates([STEADY[:3]], [5.0], LIMITS)
    assert (gate.verdict, gate.more_needed) == ("inconclusive", 2)


def test_an_accepted_level_is_gated_at_once_with_the_earlier_noise():
    verdicts = [against_history([STEADY, [0.5]], [cost]) for cost in (0.52, 0.7)]
    assert verdicts == ["pass", "fail"]


def test_a_creep_is_caught_and_a_fix_turns_it_green():
    creeping = [0.004 * night + STEADY[night % 10] / 2 for night in range(60)]
    nights = {n: history_gates([creeping[:n]], [creeping[n]], LIMITS) for n in range(5, 60)}
    first = next(n for n, gates in nights.items() if overall(gates) == "fail")
    assert [gate.name for gate in nights[first] if gate.verdict == "fail"] == ["speed_creep"]
    assert creeping[first] < math.log(1.16)
    assert against_history([creeping[:first]], [0.0]) == "pass"


class TestResidentPairs:
    def verdicts(self, slowdown, round_noise, load_noise, count=300):
        rng = np.random.default_rng(0)
        gates = [interleaved(rng, slowdown, round_noise, load_noise) for _ in range(count)]
        assert sum("by_loads" not in gate.details for gate in gates) <= count / 100
        return [gate.verdict for gate in gates]

    @pytest.mark.parametrize("rounds", [0.1, 0.3])
    def test_stopping_early_keeps_the_error_rate(self, rounds):
        assert self.verdicts(0, rounds, 0).count("fail") <= 0.01 * 300

    def test_a_few_loads_cover_what_differs_between_them(self):
        assert self.verdicts(0, 0.01, 0.03).count("fail") <= 300 / 30

    @pytest.mark.parametrize("rounds", [0.01, 0.08])
    def test_a_tenth_slower_is_caught(self, rounds):
        assert self.verdicts(0.1, rounds, 0.015).count("fail") >= 0.85 * 300

    def test_the_same_speed_passes(self):
        assert self.verdicts(0, 0.08, 0.015).count("pass") >= 0.95 * 300

    def test_loads_that_are_unlike_call_for_reloading(self):
        gate = slowdown_gate(Costs([[0.5] * 5, [0.5] * 5, [0.03] * 5]), LIMITS)
        assert (gate.verdict, gate.details["needs"]) == ("inconclusive", "reloading")

    def test_one_pair_of_loads_decides_nothing(self):
        for cost in (0.0, 1.0):
            gate = slowdown_gate(Costs([[cost] * 5]), LIMITS)
            assert (gate.verdict, gate.details["needs"]) == ("inconclusive", "loads")


class TestYardstick:
    QUIET = tuple(Run(cost, (0, -cost / 2, cost / 2)) for cost in STEADY)

    def verdict(self, past, own, yardstick, on_cpu=True):
        run = Run(math.log(own), (math.log(yardstick), 0, 0))
        return overall(yardstick_gates([past], [run], on_cpu, LIMITS))

    def with_slow_nights(self, slope):
        return [
            *self.QUIET,
            *(Run(slope * y + e, (y, 0, 0)) for y, e in ((0.7, 0.01), (0.6, -0.01), (-0.2, 0))),
        ]

    def test_a_slow_night_is_no_regression_and_hides_none(self):
        past = self.with_slow_nights(1)
        assert [self.verdict(past, own, 2) for own in (2, 2.4)] == ["pass", "fail"]

    @pytest.mark.parametrize(
        ("costs", "verdict"),
        [((0.2, 0.05, 0.2), "fail"), ((0.2, 0.05, 0.05), "pass"), ((0.05, 0.2, 0.2), "pass")],
    )
    def test_one_confirmation_in_two_is_enough(self, costs, verdict):
        runs = [Run(cost, (0, 0, 0)) for cost in costs]
        assert overall(yardstick_gates([self.with_slow_nights(1)], runs, True, LIMITS)) == verdict

    def test_a_fast_night_hides_no_regression(self):
        assert self.verdict(self.with_slow_nights(1), 1.0, 0.8) == "fail"

    @pytest.mark.parametrize("on_cpu", [True, False])
    def test_a_busy_host_excuses_no_engine_that_has_never_felt_one(self, on_cpu):
        past = self.with_slow_nights(0)
        assert [self.verdict(past, own, 2, on_cpu) for own in (1, 1.25)] == ["pass", "fail"]

    @pytest.mark.parametrize("on_cpu", [True, False])
    def test_the_first_slow_night_is_undecided_unless_the_answer_is_plain(self, on_cpu):
        verdicts = [self.verdict(self.QUIET, own, 2, on_cpu) for own in (1, 2, 4)]
        assert verdicts == ["pass", "inconclusive", "fail"]

    def test_it_learns_which_kind_of_slowness_the_engine_feels(self):
        nights = np.random.default_rng(0).uniform(0, 0.5, (20, 3))
        past = [
            Run(1.5 * arithmetic, (waiting, memory, arithmetic))
            for waiting, memory, arithmetic in nights
        ]

        def verdict(*yardstick):
            return overall(yardstick_gates([past], [Run(0.6, yardstick)], True, LIMITS))

        assert (verdict(0.1, 0.1, 0.4), verdict(0.4, 0.4, 0.25)) == ("pass", "fail")
