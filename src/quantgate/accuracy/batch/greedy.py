"""Compares two files of greedy outputs. They have no score, so only a collapse can fail."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quantgate.accuracy.batch.compare import NotPaired
from quantgate.accuracy.tasks.translation import sentence_chrf
from quantgate.core.rule import Estimate, Limits, Verdict, verdict_of
from quantgate.core.thresholds import Thresholds
from quantgate.data.layouts import parsed_cell
from quantgate.data.records import MAX_JSON_DOCUMENT, parse_json
from quantgate.errors import InputError
from quantgate.text import read_text

# Harmless noise changes greedy text, but seldom its first word. At least this share must keep it.
_SAME_START = 0.25


@dataclass(frozen=True)
class GreedyComparison:
    # Each prompt's text from the reference, and the new one.
    texts: dict[str, tuple[str, str]]
    verdict: Verdict
    reason: str = ""


def read_greedy(path: Path) -> dict[str, str] | None:
    """Each prompt's text, or None if `path` is some other kind of file."""
    if path.suffix.lower() != ".json" or path.is_dir():
        return None
    text = read_text(path, MAX_JSON_DOCUMENT)
    first_line, _, rest = text.strip().partition("\n")
    if rest and parsed_cell(first_line) is not None:  # JSON Lines under another name.
        return None
    document = parse_json(text, path)
    if not isinstance(document, dict) or not all(isinstance(v, dict) for v in document.values()):
        return None
    for name, entry in document.items():
        if entry.get("error"):
            raise NotPaired(
                f"{path}: {name!r} has an error in place of an answer ({entry['error']})"
            )
        if not isinstance(entry.get("text"), str):
            raise InputError(f'{path}: {name!r} must be {{"text": ..., "token_ids": ...}}')
    return {name: entry["text"] for name, entry in document.items()}


def compare_greedy(reference: dict[str, str], new: dict[str, str]) -> GreedyComparison:
    """Judge the new texts against the reference's, prompt by prompt."""
    if odd := sorted(reference.keys() ^ new.keys()):
        raise NotPaired(f"the prompts differ: {len(odd)} are in one file only, such as {odd[0]!r}")
    if not reference:
        raise NotPaired("the files hold no prompts")
    texts = {name: (text, new[name]) for name, text in reference.items()}
    pairs = [(before, after) for before, after in texts.values() if before.strip()]
    if 2 * len(pairs) < len(reference):
        raise NotPaired(
            f"{len(reference) - len(pairs)} of the reference's {len(reference)} answers are empty, "
            "so there is too little to compare with. Find out why, and generate it again."
        )
    for figure, limits, reason in _checks(pairs):
        verdict = verdict_of(Estimate.exact(figure), limits)
        if verdict != "pass":
            return GreedyComparison(texts, verdict, reason)
    return GreedyComparison(texts, "pass")


def _checks(pairs: list[tuple[str, str]]) -> Iterator[tuple[float, Limits, str]]:
    """Each figure, its limits, and what to say if it does not pass. The worst sign is first."""
    count = len(pairs)
    emptied = sum(not after.strip() for _, after in pairs)
    reason = f"{emptied} of {count} answers have become empty"
    yield emptied, Limits.budget(count / 2, "default"), reason
    likeness = statistics.fmean(sentence_chrf(after, before) for before, after in pairs)
    reason = f"chrF++ {100 * likeness:.1f}: the answers have next to nothing in common"
    yield likeness, Limits.budget(Thresholds.min_likeness, "default", higher_is_better=True), reason
    same = sum(before.split()[:1] == after.split()[:1] for before, after in pairs)
    reason = (
        f"only {same} of {count} answers begin with the same word. Text alone cannot show "
        "that they are as good: gate on drift or on a task"
    )
    yield same, Limits(0, _SAME_START * count, higher_is_better=True), reason
