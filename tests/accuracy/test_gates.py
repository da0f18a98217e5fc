"""The accuracy gates, on bare scores."""

import math

import numpy as np
import pytest
from scipy import stats
from support.gated import items, right, task_gates

from quantgate.accuracy.drop import DropTest, compare_classes, compare_relative, compare_scores
from quantgate.accuracy.gates import length_gate
from quantgate.accuracy.scores import Score
from quantgate.core.rule import decide, verdict_of, worst
from quantgate.core.statistics import Ratio, paired_test
from quantgate.core.thresholds import Thresholds

# Seven flips give p = 0.008: a failure alone, but not at this level.
SHARED = Thresholds(levels={"accuracy": 0.003})


def column(values):
    return {str(n): Score(value, "") for n, value in enumerate(values)}


def verdict(*sides, **keys):
    return worst(gate.verdict for gate in task_gates(*sides, **keys))


def failure_rate(drop, test, trials=1500, n=1319):
    rng = np.random.default_rng(1)
    draws = rng.multinomial(n, [0.05 + drop / 2, 0.05 - drop / 2, 0.9], trials)
    failed = 0
    for (down, up, same), times in zip(*np.unique(draws, axis=0, return_counts=True), strict=True):
        before, now = [1] * down + [0] * up + [1] * same, [0] * down + [1] * (up + same)
        gate = test.gate(paired_test(before, now, test.alpha, test.tolerated))
        failed += times * (verdict_of(gate.estimate, gate.limits) == "fail")
    return failed / trials


def test_a_drop_at_the_tolerated_one_fails_as_rarely_as_none_does():
    assert failure_rate(0, DropTest(Thresholds())) < 0.015
    assert failure_rate(0.03, DropTest(Thresholds(), tolerated=0.03)) < 0.018


def test_the_drop_that_it_says_it_could_see_is_caught_four_times_in_five():
    test = DropTest(Thresholds())
    sides = column(right(1319, range(66))), column(right(1319, range(66, 132)))
    found = decide(compare_scores(*sides, test).gate)
    assert 0.74 < failure_rate(found.min_detectable, test) < 0.86


@pytest.mark.parametrize("count", [10, 100, 300])
def test_with_no_flips_it_claims_to_see_no_drop_that_would_not_fail(count):
    [gate] = task_gates(items(right(count)), items(right(count)))
    lost = math.ceil(gate.min_detectable * count - 1e-9)
    assert verdict(items(right(count)), items(right(count, range(lost)))) == "fail"


@pytest.mark.parametrize("count", [1, 10, 72])
def test_with_no_flips_it_asks_for_the_items_that_a_pass_takes(count):
    [gate] = task_gates(items(right(count)), items(right(count)))
    assert (gate.verdict, count + gate.more_needed) == ("inconclusive", 73)


@pytest.mark.parametrize(("lost", "expected"), [(19, "pass"), (20, "fail")])
def test_a_significant_drop_fails_from_a_whole_point(lost, expected):
    assert verdict(items(right(2000)), items(right(2000, range(lost)))) == expected


@pytest.mark.parametrize(("count", "expected"), [(300, "pass"), (100, "inconclusive")])
def test_a_drop_that_fails_only_alone_passes_if_the_largest_loss_is_ruled_out(count, expected):
    sides = items(right(count)), items(right(count, range(7)))
    assert (verdict(*sides), verdict(*sides, thresholds=SHARED)) == ("fail", expected)


def test_a_second_look_that_leaves_a_regression_in_doubt_is_no_pass():
    reference, now = items(right(100, range(30))), items(right(100, range(7)))
    sides = reference, now, items(right(100)), SHARED
    assert verdict(*sides) == verdict(*sides, confirmation=now) == "inconclusive"


def test_a_collapse_of_one_subtask_fails_its_group():
    many = items(right(1600), "many")
    found = task_gates(many + items(right(14), "few"), many + items([0.0] * 14, "few"))
    assert [(gate.group, gate.verdict) for gate in found] == [("", "pass"), ("few", "fail")]


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [(0, 0, "pass"), (3, 2, "pass"), (18, 18, "pass"), (18, 12, "inconclusive"), (18, 0, "fail")],
)
def test_a_further_metric_with_a_low_score_hides_no_large_drop(before, now, expected):
    sides = [
        items([{"acc": 1, "strict": n < solved} for n in range(200)]) for solved in (before, now)
    ]
    assert verdict(*sides) == expected


def test_less_probability_on_the_gold_choice_fails_only_against_accepted_scores():
    sure, unsure = (
        items([{"acc": 1, "gold_probability": probability + n % 5 / 100} for n in range(100)])
        for probability in (0.9, 0.8)
    )
    for accepted, failed in ((None, []), (unsure, []), (sure, ["gold_probability"])):
        found = task_gates(sure, unsure, accepted)
        assert [gate.group for gate in found if gate.verdict != "pass"] == failed


class TestLikeness:
    def verdict(self, score, count=100, **keys):
        return verdict(items([1.0] * count), items([score] * count), is_likeness=True, **keys)

    def test_only_a_collapse_fails_against_the_reference(self):
        assert [self.verdict(score) for score in (0.5, 0.05)] == ["pass", "fail"]
        assert self.verdict(0.5, accepted=items([0.6] * 100)) == "fail"

    def test_the_reference_passes_only_if_enough_items_stay_close(self):
        assert self.verdict(1.0, is_reference=True) == "pass"
        assert self.verdict(0.9, is_reference=True) == "inconclusive"
        assert self.verdict(1.0, count=5, is_reference=True) == "inconclusive"

    def test_accepted_scores_of_other_items_vouch_for_nothing(self):
        assert self.verdict(0.2, accepted=items([0.9] * 100, "other")) == "inconclusive"


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([11] * 20, "pass"),
        ([11, 13.5] * 10, "pass"),
        ([13] * 20, "fail"),
        ([3, 22] * 10, "inconclusive"),
        ([10] * 5, "inconclusive"),
    ],
)
def test_a_limit_on_length_has_to_rule_out_twice_its_growth(tokens, expected):
    gate = length_gate(Ratio.of(tokens, [10] * len(tokens)), 1.2, Thresholds())
    assert decide(gate).verdict == expected


class TestRelativeLoss:
    def compare(self, before, now, tolerated=0.05):
        test = DropTest(Thresholds(), tolerated=tolerated)
        return compare_relative(column(before), column(now), test, "perplexity", True)

    def test_its_bounds_are_those_of_scipys_t_on_the_logarithms(self):
        before, now = np.random.default_rng(0).uniform(2, 3, (2, 60))
        expected = stats.ttest_rel(now, before).confidence_interval
        low, high = decide(self.compare(before, now).gate).interval
        assert (low, high) == pytest.approx(np.expm1([expected(0.98).low, expected(0.95).high]))

    def test_two_texts_never_pass_but_can_be_ruined(self):
        found = [self.compare([2, 2], [now, now]).verdict for now in (2, 2.5, 3)]
        assert found == ["inconclusive", "inconclusive", "fail"]


@pytest.mark.parametrize("metric", ["f1", "mcc"])
class TestJackknife:
    def draw(self, rng, count):
        """The gold classes, and the choices of two builds that are each right 80% of the time."""
        gold = rng.random(count) < 0.3
        return gold, *(gold ^ (rng.random(count) < 0.2) for _ in range(2))

    def compare(self, metric, gold, *choices):
        sides = (
            {
                str(n): Score(float(labels[0] == labels[1]), "", labels=labels)
                for n, labels in enumerate(zip(map(int, gold), map(int, chosen), strict=True))
            }
            for chosen in choices
        )
        return compare_classes(*sides, DropTest(Thresholds(alpha=0.05)), metric).statistics

    def test_its_standard_error_is_that_of_leaving_out_each_item(self, metric):
        def figure(gold, chosen):
            if metric == "mcc":
                return stats.pearsonr(gold * 1.0, chosen * 1.0).statistic
            return 2 * (gold & chosen).sum() / (gold.sum() + chosen.sum())

        gold, old, new = self.draw(np.random.default_rng(0), 40)
        kept = ~np.eye(40, dtype=bool)
        drops = [figure(gold[one], old[one]) - figure(gold[one], new[one]) for one in kept]
        found = self.compare(metric, gold, old, new)
        assert found.drop == pytest.approx(figure(gold, old) - figure(gold, new))
        assert found.standard_error == pytest.approx(math.sqrt(39) * np.std(drops))

    def test_its_bounds_cover_and_agree_with_its_p_value(self, metric):
        rng = np.random.default_rng(0)
        found = [self.compare(metric, *self.draw(rng, 150)) for _ in range(250)]
        assert np.mean([one.interval[0] <= 0 <= one.interval[1] for one in found]) >= 0.93
        assert 0.02 < np.mean([one.lower_bound > 0 for one in found]) < 0.08
        assert all((one.lower_bound > 0) == (one.p_value < 0.05) for one in found)
