"""Named metrics: what each of lm-eval's says about one item, and their figure over many."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# Where there is no gold answer: the share of the reference's tool calls that a build makes too,
# and the share of its other replies in which the build makes none.
SAME_CALL, SAME_RESTRAINT = AGREEMENTS = "same_as_reference", "no_call_as_reference"
# The share of the gold tool calls that it makes.
RIGHT_CALL = "right_call"
# In multiple choice, the right choice's share of the probability. It shows a change on far fewer
# items than flips do. A quantized build may be less sure and no less right, so it is gated only
# against the build's own accepted scores.
GOLD_PROBABILITY = "gold_probability"
# For files that do not give their metrics' directions.
_LOWER_IS_BETTER = ("bits_per_byte", "brier_score", "ter", "wer", "cer")


class ItemValue(NamedTuple):
    value: float
    weight: float = 1.0
    # For a metric of classes: the gold one and the chosen one.
    labels: tuple[int, ...] = ()


def metric_name(metric: str, filter_name: str) -> str:
    """A metric's name under a filter, as in lm-eval's results, but with no ",none"."""
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def is_perplexity(name: str) -> bool:
    """Whether a metric is a perplexity. Its items' values are kept as logarithms."""
    return "perplexity" in name.partition(",")[0]


def is_usually_lower_better(name: str) -> bool:
    return is_perplexity(name) or name.partition(",")[0] in _LOWER_IS_BETTER


def is_of_classes(name: str) -> bool:
    """Whether a metric comes from the confusion matrix, and so is not a mean over items."""
    metric = name.partition(",")[0]
    return "f1" in metric or metric == "mcc"


def class_figure(name: str, cells: Mapping[tuple[int, ...], int], is_binary: bool) -> float:
    """MCC, or F1: that of class 1 if there are two, and else the mean over the classes.

    `cells` counts the items by their gold and their chosen class.
    """
    gold, chosen = Counter[int](), Counter[int]()
    for (gold_class, chosen_class), count in cells.items():
        gold[gold_class] += count
        chosen[chosen_class] += count
    right = Counter({label: cells.get((label, label), 0) for label in gold})
    if "f1" in name:
        classes = [1] if is_binary else [*(gold + chosen)]
        return sum(2 * right[c] / (gold[c] + chosen[c] or 1) for c in classes) / (len(classes) or 1)
    n = gold.total()
    spreads = math.prod(n * n - sum(k * k for k in side.values()) for side in (gold, chosen))
    return (n * right.total() - sum(gold[c] * chosen[c] for c in gold)) / (math.sqrt(spreads) or 1)


def figure(name: str, total: float, weight: float) -> float:
    """A metric over many items, from the sums of their weighted values and of their weights."""
    mean = total / weight if weight else 0.0
    return math.exp(min(mean, 700)) if is_perplexity(name) else mean


def read_metric(name: str, logged: Any) -> ItemValue | None:
    """An item's score, from what lm-eval logs. None if only the task's own code can read it."""
    metric = name.partition(",")[0]
    match logged:
        case bool() | int() | float() if is_perplexity(metric):
            return ItemValue(-logged if logged <= 0 else math.log(logged))
        case bool() | int() | float():
            return ItemValue(float(logged))
        case [float(likelihood), int(count)] if is_perplexity(metric) or metric == "bits_per_byte":
            unit = 1.0 if is_perplexity(metric) else math.log(2)
            return ItemValue(-likelihood / unit / max(count, 1), count)
        case [int(gold), int(chosen)] if type(gold) is int and is_of_classes(metric):
            return ItemValue(float(gold == chosen), labels=(gold, chosen))
        case [int(gold), [*chances]] if metric == "brier_score":
            return ItemValue(sum((p - (n == gold)) ** 2 for n, p in enumerate(chances)))
        case [int(gold), [*likelihoods]] if metric == "likelihood" and 0 <= gold < len(likelihoods):
            return ItemValue(likelihoods[gold])
        case [str() | [str(), *_] as gold, str(output) | [str(output)]]:
            return _sentence_score(metric, output, [gold] if isinstance(gold, str) else gold)
        case [_, *_] if all(isinstance(one, int | float) and 0 <= one <= 1 for one in logged):
            return ItemValue(sum(logged) / len(logged), len(logged))
    return None


def _sentence_score(metric: str, output: str, references: Sequence[str]) -> ItemValue | None:
    """One sentence's score, from 0 to 1, on a metric that lm-eval takes over the corpus."""
    import sacrebleu

    if metric == "ter":
        # Its search for shifts is far from linear. Past this, each further word is an insertion.
        words, longest = output.split(), 4 * max(len(text.split()) for text in references) + 4
        found = sacrebleu.sentence_ter(" ".join(words[:longest]), references)
        return ItemValue(found.score / 100 + len(words[longest:]) / max(found.ref_length, 1))
    if metric == "bleu":
        return ItemValue(min(sacrebleu.sentence_bleu(output, references).score / 100, 1.0))
    if metric in ("chrf", "chrf++"):
        order = 2 if metric == "chrf++" else 0
        return ItemValue(sacrebleu.sentence_chrf(output, references, word_order=order).score / 100)
    return None
