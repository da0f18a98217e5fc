"""The speed rules, on simulated times."""

import math

import numpy as np
import pytest
from scipy import stats
from support.gated import overall
from support.timings import as_runs, interleaved, pair_test

from quantgate.config.throughput import SPEED
from quantgate.config.variant import Budget
from quantgate.core.results import Timing
from quantgate.core.rule import decide, worst
from quantgate.core.thresholds import Repeats, Thresholds
from quantgate.speed.gates import SpeedBaseline, SpeedMeasurement, compare
from quantgate.speed.history_gates import history_gates
from quantgate.speed.prediction import RunCost
from quantgate.store.history import Past

LIMITS = Thresholds()
UNCONFIRMED = Thresholds(repeats=Repeats(confirmations=0))
STEADY = [0.01, -0.01, 0.0, 0.02, -0.02] * 2


def in_turn(costs):
    """The verdict when each pair has loads of its own, and it stops at the first final one."""
    for count in range(LIMITS.repeats.pairs, len(costs) + 1):
        test = as_runs(costs[:count])
        gate = test.slowdown()
        if test.need(gate) is None:
            break
    return decide(gate).verdict


def history(epochs, runs, limits=LIMITS):
    past = [[*map(RunCost, epoch)] for epoch in epochs]
    return [*map(decide, history_gates(past, [*map(RunCost, runs)], limits))]


def against_history(epochs, runs):
    return worst(gate.verdict for gate in history(epochs, runs))


def test_on_enough_pairs_the_bounds_are_scipys():
    costs = np.random.default_rng(0).uniform(-0.2, 0.4, 30)
    expected = stats.ttest_1samp(costs, 0).confidence_interval
    # With a single look, there is nothing to correct for.
    test = as_runs(costs, Thresholds(repeats=Repeats(pairs=30, max_pairs=30)))
    low, high = np.log1p(decide(test.slowdown()).interval)
    assert (low, high) == pytest.approx((expected(0.98).low, expected(0.95).high))


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_looking_after_every_pair_keeps_the_error_rate(noise):
    draws = np.random.default_rng(0).normal(0, noise, (2500, 40))
    # A failure takes a t of over 3, so only draws that ever stray this far are worth a look.
    strays = (draws.cumsum(1) / np.sqrt((draws**2).cumsum(1)))[:, 4:].max(1) > 2
    assert sum(in_turn(costs) == "fail" for costs in draws[strays].tolist()) <= 0.01 * len(draws)


def test_the_upper_bound_on_five_pairs_covers():
    draws = np.random.default_rng(0).normal(0, 0.1, (400, 5))
    assert np.mean([as_runs(costs).slowdown().estimate.high < 0 for costs in draws]) <= 0.025


def test_a_fifth_slower_is_caught_and_a_trifle_is_not():
    draws = np.random.default_rng(0).normal(0, 0.1, (100, 40)) + math.log(1.2)
    assert np.mean([in_turn(costs) == "fail" for costs in draws.tolist()]) > 0.97
    assert in_turn([0.03, 0.031, 0.029, 0.03, 0.03]) == "pass"


def test_an_undecided_comparison_says_how_many_more_pairs():
    assert decide(as_runs([0.3, -0.2, 0.1, 0.25, -0.1]).slowdown()).more_needed > 5


@pytest.mark.parametrize(
    ("required", "verdict"), [(1.4, "pass"), (1.52, "inconclusive"), (2.5, "fail")]
)
def test_a_required_speedup(required, verdict):
    costs = [-math.log(ratio) for ratio in (1.45, 1.55, 1.5, 1.48, 1.52)]
    assert decide(as_runs(costs).speedup(required)).verdict == verdict


@pytest.mark.parametrize("runs", [5, 8])
def test_the_prediction_interval_covers_one_more_run(runs):
    draws = np.random.default_rng(0).normal(0, 0.1, (2000, runs + 1)).tolist()
    low, high = np.array([history([d[:-1]], d[-1:], UNCONFIRMED)[0].interval for d in draws]).T
    assert 0.004 < np.mean(low > 0) < 0.02
    assert 0.035 < np.mean(high < 0) < 0.07


def test_the_bounds_of_a_step_are_those_of_a_t_test_on_one_run():
    past = [5 * cost for cost in STEADY]
    expected = stats.ttest_ind([0.1], past).confidence_interval
    low, high = np.log1p(history([past], [0.1], UNCONFIRMED)[0].interval)
    assert (low, high) == pytest.approx((expected(0.98).low, expected(0.9).high))


def test_the_bounds_of_a_creep_are_those_of_a_t_test_on_both_ends():
    first, last = [10 * cost for cost in STEADY], [0.3 + 10 * cost for cost in STEADY[:9]]
    expected = stats.ttest_ind([*last, np.mean(last)], first).confidence_interval
    low, high = np.log1p(history([first + last], [1.0])[1].interval)
    assert (low, high) == pytest.approx((expected(0.98).low, expected(0.9).high))


def test_a_history_too_noisy_to_rule_out_twice_the_least_change_is_no_pass():
    noisy = [10 * cost for cost in STEADY]
    assert against_history([noisy], [0.0]) == "measured"
    assert against_history([4 * noisy], [0.0]) == "inconclusive"


def test_an_outlier_does_not_blind_the_history():
    assert against_history([[*STEADY, 1.5, -1.0]], [0.2]) == "fail"


def test_a_change_under_the_minimum_passes_however_steady_the_history():
    assert against_history([[0.0] * 9], [0.09]) == "pass"


def test_too_little_history_says_how_much_is_missing():
    [gate] = history([STEADY[:3]], [0.5])
    assert (gate.verdict, gate.more_needed) == ("measured", 2)


def test_an_accepted_level_is_gated_at_once_with_the_earlier_noise():
    verdicts = [against_history([STEADY, [0.5]], [cost]) for cost in (0.52, 0.7)]
    assert verdicts == ["pass", "fail"]


def test_a_creep_is_caught_and_a_fix_turns_it_green():
    creeping = [0.004 * night + STEADY[night % 10] / 2 for night in range(60)]
    nights = {n: history([creeping[:n]], [creeping[n]]) for n in range(5, 60)}
    first = next(n for n, gates in nights.items() if any(g.verdict == "fail" for g in gates))
    assert [gate.name for gate in nights[first] if gate.verdict == "fail"] == ["speed_creep"]
    assert creeping[first] < math.log(1.16)
    assert against_history([creeping[:first]], [0.0]) == "pass"


class TestResidentPairs:
    def verdicts(self, slowdown, round_noise, load_noise, count=100):
        rng = np.random.default_rng(0)
        gates = [interleaved(rng, slowdown, round_noise, load_noise) for _ in range(count)]
        assert sum(not gate.basis.by_loads for gate in gates) <= count / 100
        return [gate.verdict for gate in gates]

    @pytest.mark.parametrize("rounds", [0.1, 0.3])
    def test_stopping_early_keeps_the_error_rate(self, rounds):
        assert self.verdicts(0, rounds, 0).count("fail") <= 1

    def test_a_few_loads_cover_what_differs_between_them(self):
        assert self.verdicts(0, 0.01, 0.03).count("fail") <= 100 / 30

    @pytest.mark.parametrize("rounds", [0.01, 0.08])
    def test_a_tenth_slower_is_caught(self, rounds):
        assert self.verdicts(0.1, rounds, 0.015).count("fail") >= 85

    def test_the_same_speed_passes(self):
        assert self.verdicts(0, 0.08, 0.015).count("pass") >= 95

    def test_loads_that_are_unlike_call_for_reloading(self):
        test = pair_test([[0.5] * 5, [0.5] * 5, [0.03] * 5])
        assert (overall([test.slowdown()]), test.need(test.slowdown())) == (
            "inconclusive",
            "reloading",
        )

    @pytest.mark.parametrize(("cost", "loads"), [(0.0, 1), (1.0, 1), (1.0, 2)])
    def test_too_few_pairs_of_loads_decide_nothing(self, cost, loads):
        test = pair_test([[cost] * 5] * loads)
        for gate in (test.slowdown(), test.speedup(0.9)):
            assert (overall([gate]), test.need(gate)) == ("inconclusive", "loads")


class TestYardstick:
    QUIET = tuple(RunCost(cost, (0, -cost / 2, cost / 2)) for cost in STEADY)

    def gates(self, past, own, yardstick, **options):
        run = RunCost(math.log(own), (math.log(yardstick), 0, 0))
        return history_gates([past], [run], LIMITS, **options)

    def verdict(self, *arguments, **options):
        return overall(self.gates(*arguments, **options))

    def with_slow_nights(self, slope, scatter=0.01):
        nights = ((0.7, 1), (0.6, -1), (-0.2, 0), (0.8, -1), (0.5, 1), (0.7, 0))
        return [*self.QUIET, *(RunCost(slope * y + scatter * e, (y, 0, 0)) for y, e in nights)]

    def test_a_slow_night_is_no_regression_and_hides_none(self):
        past = self.with_slow_nights(1)
        assert [self.verdict(past, own, 2) for own in (2, 2.4)] == ["pass", "fail"]

    @pytest.mark.parametrize(
        ("costs", "verdict"), [((0.2, 0.05, 0.2), "fail"), ((0.9, 0.05, 0.05), "pass")]
    )
    def test_the_slowest_run_is_left_out(self, costs, verdict):
        assert against_history([STEADY], costs) == verdict

    def test_a_fast_night_hides_no_regression(self):
        assert self.verdict(self.with_slow_nights(1), 1.0, 0.8) == "fail"

    @pytest.mark.parametrize("on_cpu", [True, False])
    def test_a_busy_host_excuses_no_engine_that_has_never_felt_one(self, on_cpu):
        past = self.with_slow_nights(0)
        assert [self.verdict(past, own, 2, on_cpu=on_cpu) for own in (1, 1.25)] == ["pass", "fail"]

    @pytest.mark.parametrize("on_cpu", [True, False])
    def test_the_first_slow_night_is_undecided_unless_the_answer_is_plain(self, on_cpu):
        verdicts = [self.verdict(self.QUIET, own, 2, on_cpu=on_cpu) for own in (1, 2, 5, 10)]
        assert verdicts == ["pass", "inconclusive", "inconclusive", "fail"]

    def test_an_engine_that_is_erratic_on_slow_nights_is_still_gated_on_quiet_ones(self):
        past = self.with_slow_nights(2.5, scatter=0.3)
        assert [self.verdict(past, own, 1) for own in (1, 1.2)] == ["pass", "fail"]
        assert self.verdict(past, 2**2.5 * 1.3, 2) == "inconclusive"

    @pytest.mark.parametrize("runs", [1, 4, 10, 16])
    @pytest.mark.parametrize("machine", [0.5, 1, 2, 3])
    @pytest.mark.parametrize("gpu_is_slowed", [False, True])
    def test_three_times_slower_is_never_green(self, runs, machine, gpu_is_slowed):
        past, options = self.with_slow_nights(1)[:runs], {"gpu_is_slowed": gpu_is_slowed}
        verdict = self.verdict(past, 3 * machine, machine, may_wait=True, **options)
        assert verdict in ("fail", "inconclusive")

    @pytest.mark.parametrize("machine", [0.7, 1, 2, 9])
    def test_the_stated_limits_predict_the_verdict(self, machine):
        past = self.with_slow_nights(1, scatter=0.08)
        for own in machine * np.geomspace(0.8, 4, 40):
            step = decide(self.gates(past, own, machine)[0])
            basis = step.basis
            assert (1 + basis.measured) / (1 + basis.allowed_for) == pytest.approx(1 + step.value)
            assert (step.verdict == "fail") == (step.value > basis.fails_above)
            assert (step.verdict == "pass") == (step.value <= basis.passes_up_to)

    def test_it_learns_which_kind_of_slowness_the_engine_feels(self):
        nights = np.random.default_rng(0).uniform(0, 0.5, (20, 3))
        past = [RunCost(1.5 * parts[2], parts) for parts in nights]

        def verdict(*yardstick):
            return overall(history_gates([past], [RunCost(0.6, yardstick)], LIMITS))

        assert (verdict(0.1, 0.1, 0.4), verdict(0.4, 0.4, 0.25)) == ("pass", "fail")


@pytest.mark.parametrize(
    ("memory", "verdict"),
    [([2**29], "pass"), ([2**31], "fail"), ([2**31, 2**29], "pass"), ([0], "invalid")],
)
def test_the_best_run_is_held_to_a_limit_on_memory(memory, verdict):
    measurement = SpeedMeasurement([{"peak_memory_bytes": one} for one in memory], Timing("", ""))
    thresholds = Thresholds(budget=Budget(kl=0.0, peak_memory_gib=1))
    gates, problem = compare(measurement, SpeedBaseline(metrics=[SPEED]), thresholds)
    assert (problem.verdict if problem else overall(gates)) == verdict


@pytest.mark.parametrize(("speed", "verdict"), [(100.0, "pass"), (70.0, "fail")])
def test_runs_that_timed_another_yardstick_still_gate(speed, verdict):
    past = [Past(Timing("", "", yardstick="old"), {SPEED: 100 + cost}) for cost in STEADY]
    measurement = SpeedMeasurement([{SPEED: speed}], Timing("", "", yardstick="new"))
    gates, _ = compare(measurement, SpeedBaseline(metrics=[SPEED], history=past), LIMITS)
    assert overall(gates) == verdict
