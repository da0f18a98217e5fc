"""Compares two files of greedy outputs. They have no score, so only a collapse can fail."""

import statistics
from pathlib import Path
from typing import Any

from quantgate.accuracy.batch.compare import NotPaired
from quantgate.accuracy.tasks.translation import sentence_chrf
from quantgate.core.statistics import common_prefix, mean_prefix_kept
from quantgate.core.thresholds import Thresholds
from quantgate.data.layouts import parsed_cell
from quantgate.data.records import MAX_JSON_DOCUMENT, parse_json
from quantgate.errors import InputError
from quantgate.text import read_text

# Harmless noise changes greedy text, but seldom its first word. At least this share must keep it.
_SAME_START = 0.25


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


def compare_greedy(reference: dict[str, str], new: dict[str, str], label: str) -> dict[str, Any]:
    if odd := sorted(reference.keys() ^ new.keys()):
        raise NotPaired(f"the prompts differ: {len(odd)} are in one file only, such as {odd[0]!r}")
    if not reference:
        raise NotPaired("the files hold no prompts")
    detail = [
        {
            "prompt": name,
            "exact": text == new[name],
            "common_prefix_chars": common_prefix(text, new[name]),
            "ref_chars": len(text),
        }
        for name, text in reference.items()
    ]
    exact = sum(text == new[name] for name, text in reference.items())
    return {
        "label": label,
        "prompts": len(detail),
        "exact_match": f"{exact}/{len(detail)}",
        "mean_prefix_kept": round(mean_prefix_kept((t, new[n]) for n, t in reference.items()), 4),
        "detail": detail,
        **_verdict(reference, new),
    }


def _verdict(reference: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """A verdict and its reason, or nothing if the answers have enough in common."""
    pairs = [(text, new[name]) for name, text in reference.items() if text.strip()]
    if 2 * len(pairs) < len(reference):
        raise NotPaired(
            f"{len(reference) - len(pairs)} of the reference's {len(reference)} answers are empty, "
            "so there is too little to compare with. Find out why, and generate it again."
        )
    emptied = sum(not after.strip() for _, after in pairs)
    if 2 * emptied > len(pairs):
        return {"verdict": "fail", "reason": f"{emptied} of {len(pairs)} answers have become empty"}
    likeness = statistics.fmean(sentence_chrf(after, before) for before, after in pairs)
    if likeness < Thresholds.min_likeness:
        reason = f"chrF++ {100 * likeness:.1f}: the answers have next to nothing in common"
        return {"verdict": "fail", "reason": reason}
    same = sum(before.split()[:1] == after.split()[:1] for before, after in pairs)
    if same < _SAME_START * len(pairs):
        reason = (
            f"only {same} of {len(pairs)} answers begin with the same word. Text alone cannot show "
            "that they are as good: gate on drift or on a task"
        )
        return {"verdict": "inconclusive", "reason": reason}
    return {}
