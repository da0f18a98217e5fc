"""The parts of tuning that need no model: the sample of texts, and the search for a budget."""

from pathlib import Path

import pytest

from quantgate import InputError
from quantgate.diagnose.sensitivity.client import sample
from quantgate.diagnose.sensitivity.protocol import ScoredText
from quantgate.diagnose.tune.allocate import Knapsack, Option
from quantgate.diagnose.tune.prompts import Measured
from quantgate.diagnose.tune.search import Built, smallest_within_kl


@pytest.mark.parametrize(("prompt", "answer"), [(32_000, 64), (10, 32_000), (32_000, 32_000)])
def test_long_texts_are_cut_around_the_start_of_the_answer(prompt, answer):
    found = sample([ScoredText(tuple(range(prompt + answer)), prompt)] * 8)
    assert [len(text.tokens) for text in found.values()] == [2048] * 4
    tokens, start = found[0].tokens, found[0].start
    assert (tokens[0], *tokens[start - 1 : start + 1]) == (0, prompt - 1, prompt)


@pytest.mark.parametrize("noise", [0.0021, 0.003, 0.02])
def test_a_budget_under_the_engines_noise_is_refused_after_few_builds(noise):
    options = {
        str(n): [Option("4", 4, 0.8**n / 100), Option("8", 8, 0.8**n / 1e5)] for n in range(40)
    }
    plans = []

    def build(plan):
        plans.append(plan)
        return Built(plan, Measured(plan.kl + noise, plan.bits), Path())

    with pytest.raises(InputError, match="nearest budget"):
        smallest_within_kl(Knapsack(options, 320, 0), 0.002, build)
    assert len(plans) <= 4


def test_uniform_plans_are_those_that_every_group_can_take():
    forms = [Option("g128", 4, 0.3), Option("g64", 5, 0.2), Option("g32", 6, 0.1)]
    plans = Knapsack({"a": forms, "b": forms[1:]}, 16, 0).uniform_within(6)
    assert [{*plan.choices.values()} for plan in plans] == [{"g32"}, {"g64"}]
