"""Decides which output files are runs of one setup, so that their scores may be averaged."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any

from quantgate.accuracy.batch.outputs import Meta, meta_path, setting_changes
from quantgate.config.variant import portable_name
from quantgate.errors import InputError
from quantgate.files import shown

_OWN_TO_A_RUN = ("run", "seed")


def stored_settings(rows: Path) -> dict[str, Any]:
    """The settings in an output file's meta file. Empty if there is none, or another tool's."""
    with suppress(InputError):
        return Meta.read(rows).settings
    return {}


def conflict(stored: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Why two runs may not be averaged, going by the settings that are known for both."""
    shared = {key: other[key] for key in other if key in stored and key not in _OWN_TO_A_RUN}
    if changed := setting_changes(stored, shared):
        return f"their settings differ ({'; '.join(changed)})"
    if "seed" in stored and stored["seed"] == other.get("seed") and stored.get("temperature"):
        return f"both are sampled with seed {stored['seed']}, so one repeats the other"
    return None


def why_mixed(models: Mapping[Path, set[str]]) -> str | None:
    """Why these files may not be averaged. `models` has the labels in each file's rows."""
    settings = {path: stored_settings(path) for path in models}
    for left, right in combinations(models, 2):
        ours, theirs = models[left], models[right]
        if settings[left] and settings[right]:
            # The meta files identify the weights, whose folder may differ between machines.
            ours, theirs = ({*map(portable_name, labels)} for labels in (ours, theirs))
        if ours != theirs:
            return (
                f"{shown(left)} is from {min(ours, default='no model')} and {shown(right)} from "
                f"{min(theirs, default='no model')}, so they are not runs of one build"
            )
        if problem := conflict(settings[left], settings[right]):
            return f"{shown(left)} and {shown(right)} cannot be averaged: {problem}"
    return None


def unchecked_note(files: Sequence[Path]) -> str | None:
    """A warning for a mean over files of which only some say what they were made with."""
    unknown = [file for file in files if not stored_settings(file)]
    if not 0 < len(unknown) < len(files):
        return None
    return (
        f"{shown(unknown[0])} is averaged with the other runs unchecked: "
        f"{meta_path(unknown[0]).name} is missing or cannot be read."
    )
