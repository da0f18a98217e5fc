"""Two files of greedy outputs, side by side."""

from pathlib import Path
from typing import Any

from quantgate.batch.score_files import NotComparable
from quantgate.errors import InputError
from quantgate.gates.text import common_prefix, mean_prefix_kept
from quantgate.text import read_text
from quantgate.workloads.records import MAX_JSON_DOCUMENT, parse_json


def read_greedy(path: Path) -> dict[str, str] | None:
    """Each prompt's text, or None if `path` is some other kind of file."""
    if path.suffix.lower() != ".json" or path.is_dir():
        return None
    text = read_text(path, MAX_JSON_DOCUMENT)
    try:
        document = parse_json(text, path)
    except InputError as error:
        if "Extra data" in str(error):  # JSON Lines under another name.
            return None
        raise
    if not isinstance(document, dict) or not all(isinstance(v, dict) for v in document.values()):
        return None
    for name, entry in document.items():
        if entry.get("error"):
            raise NotComparable(
                f"{path}: {name!r} has an error in place of an answer ({entry['error']})"
            )
        if not isinstance(entry.get("text"), str):
            raise InputError(f'{path}: {name!r} must be {{"text": ..., "token_ids": ...}}')
    return {name: entry["text"] for name, entry in document.items()}


def compare_greedy(reference: dict[str, str], new: dict[str, str], label: str) -> dict[str, Any]:
    if odd := sorted(reference.keys() ^ new.keys()):
        raise NotComparable(
            f"the prompts differ: {len(odd)} are in one file only, such as {odd[0]!r}"
        )
    if not reference:
        raise NotComparable("the files hold no prompts")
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
    }
