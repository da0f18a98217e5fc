"""Puts the accuracy gates, a task's metrics and its flipped items into words."""

import statistics
from collections import Counter
from collections.abc import Sequence

from quantgate.core.payloads import Flips, Metrics, PowerBasis, ScoreBasis
from quantgate.core.rule import GateResult
from quantgate.errors import some
from quantgate.report.figures import Wording, count, percent, printable

# By the outcome of a weak baseline's answers, what is wrong with them.
_WEAKNESSES = {
    "truncated": "were cut off, so raise max_tokens",
    "unparsed": "hold nothing that can be graded, so check the prompt and the chat template",
}
_LABELS = {"chrf": "chrF++", "bleu": "BLEU", "valid_json_rate": "valid JSON rate"}
_HEADLINES = ("accuracy", "chrf", "mean_score")
_SHARES = ("accuracy", "coverage", "mean_score")
# These metrics keep their names, and the four digits of lm-eval's own tables.
_LM_EVAL = "lm_eval:"


def wording(gate: GateResult) -> Wording:
    """Why an accuracy gate got its verdict, and what it could have detected."""
    if gate.name == "length_ratio":
        return _length(gate)
    if gate.name == "likeness":
        return _likeness(gate)
    basis = gate.basis
    if isinstance(basis, PowerBasis):
        return Wording("") if gate.verdict == "pass" else _power(gate, basis)
    if not isinstance(basis, ScoreBasis):
        return Wording("the baseline never calls a tool, so this task cannot show a lost call")
    if basis.zero_outcomes is not None:
        return _weak_baseline(gate, basis)
    return (_drop if basis.is_share else _relative_loss)(gate, basis)


def _power(gate: GateResult, basis: PowerBasis) -> Wording:
    more = f"use at least {basis.needed_size or 0:,} items (the task's `limit` key may cap them)"
    ways = [more] if basis.needed_size else []
    ways += [f"set `runs = {basis.needed_runs}`"] if basis.needed_runs else []
    if basis.wider_limit:
        ways.append(
            f"set `max_drop = {basis.wider_limit:g}` in its [[tasks]] table, which lets a drop "
            f"of up to {100 * basis.wider_limit:g} points go unnoticed"
        )
    return Wording(
        f"this task is too small to gate: with {basis.sample_size:,} items, even an unchanged "
        f"build can rule out only a drop of over {100 * min(gate.value or 0, 1):.1f} points, and a "
        f"pass must rule out {100 * (gate.max_loss or 0):.3g}",
        advice="Sound builds would often be inconclusive. To fix that, "
        f"{', or '.join(ways) or 'use more items'}. Noisier builds need more items.",
    )


def _weak_baseline(gate: GateResult, basis: ScoreBasis) -> Wording:
    advice = _more_items(gate) or "Use an easier task or a higher max_tokens."
    for outcome, answers in (basis.zero_outcomes or {}).items():
        if outcome in _WEAKNESSES and 2 * answers > (gate.sample_size or 0):
            advice = f"{answers} of its answers {_WEAKNESSES[outcome]}."
    return Wording(
        f"the baseline scores only {basis.baseline:.1%} on {gate.sample_size} items, so this task "
        "cannot show a loss",
        advice=advice,
    )


def _scores(gate: GateResult, basis: ScoreBasis, form: str) -> str:
    baseline = "the accepted" if gate.name == "accuracy_regression" else "the reference's"
    tasks = f" of {basis.tasks} tasks" if basis.tasks else ""
    return (
        f"it scores {basis.score:{form}} against {baseline} {basis.baseline:{form}} on "
        f"{gate.sample_size} items{tasks}"
    )


def _drop(gate: GateResult, basis: ScoreBasis) -> Wording:
    drop, low, high = (f"{100 * (one or 0):.1f}" for one in (gate.value, *basis.interval))
    facts = [f"95% interval: {low} to {high}", f"p = {basis.p_value:.2g}"]
    if gate.limit:
        facts.append(f"{100 * gate.limit:g} are tolerated")
    elif gate.verdict == "fail":
        facts.append("too large to be chance")
    advice = []
    if gate.verdict == "inconclusive":
        advice += [f"A drop of {100 * (gate.max_loss or 0):.3g} points is not ruled out."]
        advice += [_more_items(gate)]
    if basis.first_p_value is not None:
        advice.append(
            f"This is a second measurement, with {count(basis.runs, 'answer')} to each of "
            f"{gate.sample_size} items: the first gave p = {basis.first_p_value:.2g}."
        )
    return Wording(
        f"{_scores(gate, basis, '.1%')}, a drop of {drop} points ({'; '.join(facts)})",
        f"a drop of {100 * (gate.min_detectable or 0):.1f} points",
        " ".join(filter(None, advice)),
    )


def _relative_loss(gate: GateResult, basis: ScoreBasis) -> Wording:
    low, high = basis.interval
    facts = [] if low is None or high is None else [f"95% interval: {low:.1%} to {high:.1%}"]
    facts += [f"p = {basis.p_value:.2g}", f"{100 * (gate.limit or 0):g}% is tolerated"]
    advice = ""
    if gate.verdict == "inconclusive":
        advice = f"A loss of {gate.max_loss:.0%} is not ruled out. {_more_items(gate)}".strip()
    return Wording(
        f"{_scores(gate, basis, '.4g')}, a loss of {gate.value:.1%} ({'; '.join(facts)})",
        f"a loss of {gate.min_detectable:.1%}" if gate.min_detectable else "",
        advice,
    )


def _likeness(gate: GateResult) -> Wording:
    text = f"its outputs score chrF++ {100 * (gate.value or 0):.1f} against the reference's outputs"
    if gate.verdict == "inconclusive":
        advice = (
            "That measures similarity and not quality, and harmless noise lowers it too. Give the "
            "task gold answers, or a wider `max_drop`."
        )
        return Wording(text, advice=advice)
    return Wording(text + (": they have next to nothing in common" * (gate.verdict == "fail")))


def _length(gate: GateResult) -> Wording:
    text = f"its answers are {gate.value:.2f} times as long as the reference's"
    if gate.verdict == "inconclusive":
        text += f", and {gate.max_loss:g} times is not ruled out"
        return Wording(text, advice=_more_items(gate))
    return Wording(f"{text} (your limit is {gate.limit:g})")


def _more_items(gate: GateResult) -> str:
    return f"About {gate.more_needed} more items would decide it." if gate.more_needed else ""


def with_interval(metrics: Metrics, name: str, scale: float, digits: int) -> str:
    """A metric with its `_low` and `_high` bounds."""
    value, *bounds = (metrics.get(name + ending) for ending in ("", "_low", "_high"))
    known = [f"{scale * one:.{digits}f}" for one in bounds if one is not None and abs(one) < 1e9]
    text = "" if value is None else f"{scale * value:.{digits}f}"
    return f"{text} [{', '.join(known)}]" if len(known) == 2 else text


def summary_lines(title: str, figures: Metrics, notes: Sequence[str]) -> list[str]:
    shown = {_label(k): _figure(k, v) for k, v in figures.items()}
    width = max(map(len, shown))
    rows = [f"  {label:<{width}}  {value}" for label, value in shown.items()]
    return [printable(title), *rows, *(f"  {printable(note)}" for note in notes)]


def spread_line(name: str, runs: Sequence[Metrics]) -> str | None:
    """The mean and the standard deviation of the headline figure, over several runs."""
    known = [key for key in _HEADLINES if all(run.get(key) is not None for run in runs)]
    if not known or len(runs) < 2:
        return None
    key = known[0]
    values = [run[key] or 0.0 for run in runs]
    mean, spread, low, high = (
        _figure(key, v)
        for v in (statistics.fmean(values), statistics.stdev(values), min(values), max(values))
    )
    spread_text = f"{mean} ± {spread} (standard deviation), {low} to {high}"
    return f"{name}, {len(runs)} runs: {_label(key)} {spread_text}"


def flip_lines(flips: Flips) -> list[str]:
    """How many items changed each way, why, and the first few that got worse."""
    labels = ("items that fell", "items that rose")
    if flips.is_binary:
        labels = ("right to wrong", "wrong to right")
    lines = []
    for label, counts in zip(labels, (flips.right_to_wrong, flips.wrong_to_right), strict=True):
        why = ", ".join(f"{n} {outcome}" for outcome, n in Counter(counts).most_common())
        lines.append(
            f"  {label}: {sum(counts.values())}" + f" ({why})" * bool({*counts} - {"wrong"})
        )
    if flips.fallen:
        lines.append(f"  worse now: {some(flips.fallen, most=8)}")
    return [printable(line) for line in lines]


def _label(name: str) -> str:
    return name if name.startswith(_LM_EVAL) else _LABELS.get(name, name.replace("_", " "))


def _figure(name: str, value: float | None) -> str:
    if value is None:
        return "-"
    if name.startswith(_LM_EVAL):
        return f"{value:.4f}"
    if name in _SHARES or name.endswith("_rate"):
        return percent(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"
