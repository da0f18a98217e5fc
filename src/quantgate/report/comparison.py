"""The output of `quantgate compare` on scores: its JSON, and its lines for the terminal."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from quantgate.accuracy.drop import Comparison
from quantgate.accuracy.gates import deciding
from quantgate.accuracy.pooled import Falls, recovery
from quantgate.report.accuracy import sentences, with_interval
from quantgate.report.figures import printable
from quantgate.report.task_summary import flip_lines
from quantgate.verdicts.check import WORST_FIRST, GateResult


def paired_report(
    comparisons: Sequence[Comparison], length: GateResult | None, lower_is_better: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """`comparisons` are on every metric and task, the main one first."""
    counted, main = deciding(comparisons), comparisons[0]
    result, lines = _as_json(_worst(counted)), []
    for one in (one for one in comparisons if not one.part or one in counted):
        where = one.gate.group + ", lower is better" * (one.metric in lower_is_better)
        verdict = one.gate.verdict.upper() if one in counted else "Not counted"
        reason, could_see = sentences(one.gate)
        lines.append(printable(f"{verdict}{where and f' ({where})'}: {reason}"))
        if one in counted:
            lines += flip_lines(one.causes, one.fallen, one.statistics.is_binary)
            lines.append(f"  could have seen: {could_see}")
    if main.metric:
        result |= _by_metric([one for one in comparisons if not one.part], _worst(counted))
    tasks = _by_task(comparisons, main.metric)
    if tasks:
        result["tasks"] = {name: _as_json(one) for name, one in tasks.items()}
        lines.append(f"The verdict above pools {len(tasks)} tasks. Alone, each gives:")
        lines += [printable(f"  {one.gate.group}: {_figures(one)}") for one in tasks.values()]
    leading = [one for one in tasks.values() if one.metric == main.metric]
    falls = [Falls.of(one) for one in (leading if len(leading) == len(tasks) > 0 else [main])]
    if recovered := recovery([*filter(None, falls)]):
        result |= recovered
        lines.append(f"Recovery: {with_interval(recovered, 'recovery', 100, 1)}%")
    if length:
        result |= {"length_ratio": length.value, "length_interval": length.interval}
        lines.append(f"Length: {sentences(length)[0]}")
    return result, lines


def _worst(comparisons: Iterable[Comparison]) -> Comparison:
    return min(comparisons, key=lambda one: WORST_FIRST.index(one.gate.verdict))


def _by_metric(whole: Sequence[Comparison], decider: Comparison) -> dict[str, Any]:
    filters: dict[str, list[Comparison]] = {}
    for one in whole:
        filters.setdefault(_filter_of(one), []).append(one)
    return {
        "filter": _filter_of(decider),
        "filters": {name: _as_json(_worst(found)) for name, found in sorted(filters.items())},
        "metrics": {one.metric: _as_json(one) for one in whole},
    }


def _filter_of(comparison: Comparison) -> str:
    return comparison.metric.partition(",")[2] or "none"


def _by_task(comparisons: Sequence[Comparison], main: str) -> dict[str, Comparison]:
    """Each task's first failure, or else its result on the main metric."""
    parts = (one for one in comparisons if one.part)
    found: dict[str, Comparison] = {}
    for one in sorted(parts, key=lambda one: (one.gate.verdict != "fail", one.metric != main)):
        found.setdefault(one.part, one)
    return dict(sorted(found.items()))


def _figures(comparison: Comparison) -> str:
    found, form = comparison.statistics, ".1%" if comparison.is_share else ".4g"
    return f"{found.new:{form}} against {found.reference:{form}}, p = {found.p_value:.2g}"


def _as_json(found: Comparison) -> dict[str, Any]:
    statistics = found.statistics
    reason, could_see = sentences(found.gate)
    return {
        "verdict": found.gate.verdict,
        **({"metric": found.metric.partition(",")[0]} if found.metric else {}),
        **({"task": found.part} if found.part else {}),
        "reason": f"{found.gate.group}: {reason}" if found.gate.group else reason,
        "could_see": could_see,
        "n": statistics.n,
        "reference": statistics.reference,
        "new": statistics.new,
        "drop": statistics.drop,
        "interval": statistics.interval if found.is_share else found.gate.interval,
        "p_value": statistics.p_value,
        "test": statistics.test,
        "right_to_wrong": statistics.right_to_wrong,
        "wrong_to_right": statistics.wrong_to_right,
        "causes": found.causes,
        "fallen": found.fallen,
    }
