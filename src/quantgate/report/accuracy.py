"""Puts the accuracy gates into words: the reason for a verdict, and what could have been seen."""

from quantgate.verdicts.check import GateResult, Metrics


def sentences(gate: GateResult) -> tuple[str, str]:
    value, items = gate.value or 0.0, gate.sample_size
    if gate.name == "baseline_score":
        return (
            f"the reference scores {value:.1%} on {items} items, too little to tell a dead model "
            f"from it: {_weak_baseline_advice(gate)}",
            "nothing, however large the drop",
        )
    if gate.name == "length_ratio":
        return _length(gate), ""
    if gate.name in ("metric_loss", "metric_regression"):
        return _relative(gate), f"a loss of {gate.min_detectable or 0:.1%}"
    if gate.name == "likeness":
        endings = {
            "pass": "",
            "fail": ": they have next to nothing in common",
            "inconclusive": ", which shows likeness and not quality: only a fall from an accepted "
            "figure can fail",
        }
        text = f"chrF++ {100 * value:.1f} against the reference's own outputs"
        return text + endings[gate.verdict], ""
    return (_drop(gate), f"a drop of {100 * (gate.min_detectable or 0):.1f} points")


def _weak_baseline_advice(gate: GateResult) -> str:
    causes = {
        "truncated": "were cut off, so raise max_tokens",
        "unparsed": "hold nothing that can be graded, so check the prompt and the chat template",
    }
    for outcome, count in gate.details.get("zero_outcomes", {}).items():
        if outcome in causes and 2 * count > (gate.sample_size or 0):
            return f"{count} of its answers {causes[outcome]}"
    if gate.more_needed:
        return f"it takes at least {gate.more_needed} more items"
    return "use an easier task or a higher max_tokens"


def _drop(gate: GateResult) -> str:
    details = gate.details
    drop, low, high = (f"{100 * (v or 0):.1f}" for v in (gate.value, *(gate.interval or ())))
    tasks = f" of {details['tasks']} tasks" if "tasks" in details else ""
    text = "against its accepted scores, " if gate.name == "accuracy_regression" else ""
    text += (
        f"{details['score']:.1%} against {details['baseline_score']:.1%} on {gate.sample_size} "
        f"items{tasks}: a drop of {drop} points [{low}, {high}]"
    )
    if details["tolerated"]:
        text += f" where {100 * details['tolerated']:g} are tolerated"
    text += f", p = {details['p_value']:.2g}"
    if gate.verdict == "inconclusive":
        doubt = f"A drop of {100 * details['max_drop']:g} points is not ruled out"
        if details["fails_alone"]:
            doubt = f"Alone that would fail, but this matrix takes p < {details['alpha']:.2g}"
        text += f". {doubt}: about {gate.more_needed} more items would decide it"
    if "first_p_value" in details:
        text += (
            f" (a second look, with {details['runs']} runs of {gate.sample_size} items; "
            f"the first gave p = {details['first_p_value']:.2g})"
        )
    return text


def _relative(gate: GateResult) -> str:
    details, limit = gate.details, gate.limit or 0.0
    text = "against its accepted scores, " if gate.name == "metric_regression" else ""
    text += (
        f"{details['score']:.4g} against {details['baseline_score']:.4g} on {gate.sample_size} "
        f"items: a loss of {gate.value:.1%}"
    )
    if gate.interval:
        text += f" [{gate.interval[0]:.1%}, {gate.interval[1]:.1%}]"
    text += f" where {100 * limit:g}% is tolerated, p = {details['p_value']:.2g}"
    return text + ". More items would decide it" * (gate.verdict == "inconclusive")


def _length(gate: GateResult) -> str:
    text = f"its answers are x{gate.value:.2f} as long as the reference's"
    if gate.interval:
        text += f" [{gate.interval[0]:.2f}, {gate.interval[1]:.2f}]"
    if gate.limit:
        text += f", {'within' if gate.verdict == 'pass' else 'over'} your limit of x{gate.limit:g}"
    return text + f": about {gate.more_needed} more items would decide it" * bool(gate.more_needed)


def with_interval(metrics: Metrics, name: str, scale: float, digits: int) -> str:
    """A metric with its `_low` and `_high` bounds."""
    value, *bounds = (metrics.get(name + ending) for ending in ("", "_low", "_high"))
    known = [f"{scale * one:.{digits}f}" for one in bounds if one is not None and abs(one) < 1e9]
    text = "" if value is None else f"{scale * value:.{digits}f}"
    return f"{text} [{', '.join(known)}]" if len(known) == 2 else text
