"""Puts the accuracy gates, a task's metrics and its flipped items into words."""

import statistics
from collections import Counter
from collections.abc import Sequence

from quantgate.core.payloads import Flips, Metrics, PowerBasis, ScoreBasis
from quantgate.core.rule import GateResult
from quantgate.errors import some
from quantgate.report.figures import Wording, percent, printable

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
        return Wording(_length(gate))
    if gate.name == "likeness":
        return Wording(_likeness(gate))
    basis, detectable = gate.basis, gate.min_detectable or 0.0
    if isinstance(basis, PowerBasis):
        return Wording("" if gate.verdict == "pass" else _power(gate, basis))
    if not isinstance(basis, ScoreBasis):
        return Wording("the baseline never calls a tool, so this task cannot show a lost call")
    if basis.zero_outcomes is not None:
        return Wording(_weak_baseline(gate, basis))
    against = "against its accepted scores, " if gate.name == "accuracy_regression" else ""
    if basis.is_share:
        seen = f"a drop of {100 * detectable:.1f} points"
        return Wording(against + _drop(gate, basis), seen)
    seen = f"a loss of {detectable:.1%}" if detectable else ""
    return Wording(against + _relative(gate, basis), seen)


def _power(gate: GateResult, basis: PowerBasis) -> str:
    more = f"use {basis.needed_size or 0:,} items or more, raising `limit` if it is set"
    ways = [more] if basis.needed_size else []
    ways += [f"set `runs = {basis.needed_runs}`"] if basis.needed_runs else []
    if basis.wider_limit:
        ways.append(f"accept a coarser gate with `max_drop = {basis.wider_limit:g}` on this task")
    return (
        f"on {basis.sample_size:,} items, this task can reliably rule out only a drop of "
        f"{100 * min(gate.value or 0, 1):.1f} points, and a pass must rule out "
        f"{100 * (gate.max_loss or 0):.3g}. Sound builds would often be inconclusive. To mend "
        f"that, {', or '.join(ways) or 'use more items'}. A noisier build may need more"
    )


def _weak_baseline(gate: GateResult, basis: ScoreBasis) -> str:
    advice = "use an easier task or a higher max_tokens"
    if gate.more_needed:
        advice = f"it takes about {gate.more_needed} more items"
    for outcome, count in (basis.zero_outcomes or {}).items():
        if outcome in _WEAKNESSES and 2 * count > (gate.sample_size or 0):
            advice = f"{count} of its answers {_WEAKNESSES[outcome]}"
    return (
        f"the baseline scores only {basis.baseline:.1%} on {gate.sample_size} items, so this task "
        f"cannot show a loss: {advice}"
    )


def _drop(gate: GateResult, basis: ScoreBasis) -> str:
    drop, low, high = (f"{100 * (one or 0):.1f}" for one in (gate.value, *basis.interval))
    tasks = f" of {basis.tasks} tasks" if basis.tasks else ""
    text = (
        f"{basis.score:.1%} against {basis.baseline:.1%} on {gate.sample_size} items{tasks}: "
        f"a drop of {drop} points [{low}, {high}]"
    )
    if gate.limit:
        text += f" where {100 * gate.limit:g} are tolerated"
    text += f", p = {basis.p_value:.2g}"
    if gate.verdict == "inconclusive":
        text += f". A drop of {100 * (gate.max_loss or 0):.3g} points is not ruled out"
        text += _more_items(gate)
    if basis.first_p_value is not None:
        text += (
            f" (a second look, with {basis.runs} runs of {gate.sample_size} items; "
            f"the first gave p = {basis.first_p_value:.2g})"
        )
    return text


def _relative(gate: GateResult, basis: ScoreBasis) -> str:
    text = (
        f"{basis.score:.4g} against {basis.baseline:.4g} on {gate.sample_size} items: "
        f"a loss of {gate.value:.1%}"
    )
    low, high = basis.interval
    if low is not None and high is not None:
        text += f" [{low:.1%}, {high:.1%}]"
    text += f" where {100 * (gate.limit or 0):g}% is tolerated, p = {basis.p_value:.2g}"
    if gate.verdict == "inconclusive":
        text += f". A loss of {gate.max_loss:.0%} is not ruled out{_more_items(gate)}"
    return text


def _likeness(gate: GateResult) -> str:
    endings = {
        "fail": ": they have next to nothing in common",
        "inconclusive": ", which shows likeness and not quality: harmless noise changes them too. "
        "Give the task gold answers, or a wider `max_drop`",
    }
    text = f"chrF++ {100 * (gate.value or 0):.1f} against the reference's own outputs"
    return text + endings.get(gate.verdict, "")


def _length(gate: GateResult) -> str:
    text = f"its answers are x{gate.value:.2f} as long as the reference's"
    if gate.verdict == "inconclusive":
        return f"{text}, and x{gate.max_loss:g} is not ruled out{_more_items(gate)}"
    side = "over" if gate.verdict == "fail" else "not surely over"
    return f"{text}, {side} your limit of x{gate.limit:g}"


def _more_items(gate: GateResult) -> str:
    return f": about {gate.more_needed} more items would decide it" if gate.more_needed else ""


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
        why = ", ".join(f"{count} {outcome}" for outcome, count in Counter(counts).most_common())
        lines.append(f"  {label}: {sum(counts.values())}" + (f" ({why})" if why else ""))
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
