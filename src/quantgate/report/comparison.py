"""The output of `quantgate compare`: its JSON, and its lines for the terminal."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from quantgate.accuracy.batch.greedy import GreedyComparison
from quantgate.accuracy.drop import MetricComparison
from quantgate.accuracy.gates import deciding, length_metrics
from quantgate.accuracy.pooled import recovery
from quantgate.core.rule import WORST_FIRST, Verdict, decide, finite
from quantgate.core.statistics import Ratio, common_prefix, mean_prefix_kept
from quantgate.report.accuracy import flip_lines, with_interval, wording
from quantgate.report.figures import percent, printable


class Report(NamedTuple):
    verdict: Verdict
    json: dict[str, Any]
    lines: list[str]


def greedy_report(found: GreedyComparison, label: str) -> Report:
    detail = [
        {
            "prompt": name,
            "exact": before == after,
            "common_prefix_chars": common_prefix(before, after),
            "ref_chars": len(before),
        }
        for name, (before, after) in found.texts.items()
    ]
    exact = f"{sum(before == after for before, after in found.texts.values())}/{len(detail)}"
    kept = round(mean_prefix_kept(found.texts.values()), 4)
    result = {"prompts": len(detail), "exact_match": exact, "mean_prefix_kept": kept}
    result["detail"] = detail
    lines = [f"{printable(label)}: {exact} exact, {percent(kept)} of the text kept"]
    if found.verdict != "pass":
        result |= {"verdict": found.verdict, "reason": found.reason}
        lines.append(f"{found.verdict.upper()}: {found.reason}")
    return Report(found.verdict, result, lines)


def paired_report(
    comparisons: Sequence[MetricComparison], length: Ratio | None, lower_is_better: Collection[str]
) -> Report:
    """The output for these comparisons, of which the main one is first."""
    counted, main = deciding(comparisons), comparisons[0]
    result, lines = _as_json(_worst(counted)), []
    for one in (one for one in comparisons if not one.part or one in counted):
        where = one.gate.group + (", lower is better" if one.metric in lower_is_better else "")
        verdict = one.verdict.upper() if one in counted else "Not counted"
        said = wording(decide(one.gate))
        reason = said.in_full
        lines.append(
            printable(f"{verdict} ({where}): {reason}" if where else f"{verdict}: {reason}")
        )
        if one in counted:
            lines += flip_lines(one.flips)
            lines += [f"  would reliably catch: {said.detectable}"] if said.detectable else []
    if main.metric:
        result |= _by_metric([one for one in comparisons if not one.part], _worst(counted))
    tasks = _by_task(comparisons, main.metric)
    if tasks:
        result["tasks"] = {name: _as_json(one) for name, one in tasks.items()}
        lines.append(f"The verdict above pools {len(tasks)} tasks. Alone, each gives:")
        lines += [printable(f"  {one.gate.group}: {_figures(one)}") for one in tasks.values()]
    leading = [one for one in tasks.values() if one.metric == main.metric]
    averaged = leading if tasks and len(leading) == len(tasks) else [main]
    if recovered := recovery([one.falls for one in averaged if one.falls]):
        result |= recovered
        lines.append(f"Recovery: {with_interval(recovered, 'recovery', 100, 1)}%")
    if length:
        found = length_metrics(length)
        bounds = found["length_ratio_low"], found["length_ratio_high"]
        result["length_ratio"] = length.value
        result["length_interval"] = None if None in bounds else bounds
        times = with_interval(found, "length_ratio", 1, 2)
        lines.append(f"Length: its answers are {times} times as long as the reference's")
    return Report(_worst(counted).verdict, result, lines)


def _worst(comparisons: Iterable[MetricComparison]) -> MetricComparison:
    return min(comparisons, key=lambda one: WORST_FIRST.index(one.verdict))


def _by_metric(whole: Sequence[MetricComparison], decider: MetricComparison) -> dict[str, Any]:
    filters: dict[str, list[MetricComparison]] = {}
    for one in whole:
        filters.setdefault(_filter_of(one), []).append(one)
    return {
        "filter": _filter_of(decider),
        "filters": {name: _as_json(_worst(found)) for name, found in sorted(filters.items())},
        "metrics": {one.metric: _as_json(one) for one in whole},
    }


def _filter_of(comparison: MetricComparison) -> str:
    return comparison.metric.partition(",")[2] or "none"


def _by_task(comparisons: Sequence[MetricComparison], main: str) -> dict[str, MetricComparison]:
    """Each task's first failure, or else its result on the main metric."""
    parts = (one for one in comparisons if one.part)
    found: dict[str, MetricComparison] = {}
    for one in sorted(parts, key=lambda one: (one.verdict != "fail", one.metric != main)):
        found.setdefault(one.part, one)
    return dict(sorted(found.items()))


def _figures(comparison: MetricComparison) -> str:
    found, form = comparison.statistics, ".1%" if comparison.falls else ".4g"
    return f"{found.score:{form}} against {found.baseline:{form}}, p = {found.p_value:.2g}"


def _as_json(found: MetricComparison) -> dict[str, Any]:
    statistics, flips = found.statistics, found.flips
    said = wording(decide(found.gate))
    reason = said.in_full
    return {
        "verdict": found.verdict,
        **({"metric": found.metric.partition(",")[0]} if found.metric else {}),
        **({"task": found.part} if found.part else {}),
        "reason": f"{found.gate.group}: {reason}" if found.gate.group else reason,
        "could_see": said.detectable,
        "n": statistics.items,
        "reference": statistics.baseline,
        "new": statistics.score,
        "drop": statistics.drop,
        "interval": [finite(bound) for bound in statistics.interval],
        "p_value": statistics.p_value,
        "test": statistics.name,
        "right_to_wrong": statistics.right_to_wrong,
        "wrong_to_right": statistics.wrong_to_right,
        "causes": {"right_to_wrong": flips.right_to_wrong, "wrong_to_right": flips.wrong_to_right},
        "fallen": flips.fallen,
    }
