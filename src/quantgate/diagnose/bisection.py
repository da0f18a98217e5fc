"""Finds the first bad one in a list of interpreters or revisions, in few loads."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from quantgate.config.parse import resolve_path, resolve_program
from quantgate.config.variant import Variant
from quantgate.core.results import Check
from quantgate.diagnose.judge import outcome
from quantgate.errors import InputError


def with_python(variant: Variant, python: str, cwd: Path) -> Variant:
    return require_python(replace(variant, python=resolve_program(python, cwd)))


def require_python(variant: Variant) -> Variant:
    """Refuse a mistyped interpreter, which would pass for an engine that cannot be judged."""
    if variant.python and not shutil.which(variant.python):
        raise InputError(f"there is no interpreter at {variant.python}")
    return variant


def at_revision(variant: Variant, revision: str, cwd: Path) -> Variant:
    """The variant at `revision`: a local checkpoint, or a branch, tag or commit on the Hub."""
    path, source = resolve_path(revision, cwd), variant.checkpoint or variant.model
    if path.exists():
        return replace(variant, checkpoint=str(path), checkpoint_revision=None)
    if Path(source).is_absolute():
        raise InputError(f"there is no checkpoint at {path}, and {source} is not on the Hub")
    if variant.checkpoint:
        return replace(variant, checkpoint_revision=revision)
    return replace(variant, revision=revision)


def first_bad(names: Sequence[str], judge: Callable[[int], Check]) -> str:
    """Bisect `names`, which are oldest first, and say which is the first bad one.

    Neither end is taken to be good or bad. One that cannot be judged is passed over.
    """
    good, bad = -1, len(names)
    checks: dict[int, Check] = {}
    while untried := [at for at in range(good + 1, bad) if at not in checks]:
        at = untried[len(untried) // 2]
        checks[at] = judge(at)
        if outcome(checks[at]) == "good":
            good = at
        elif outcome(checks[at]) == "bad":
            bad = at
    skipped = ", ".join(names[good + 1 : bad])
    why = f"could not be judged ({checks[good + 1].reason.removesuffix('.')})" if skipped else ""
    if bad == len(names):
        if not skipped:
            return (
                f"The last one, {names[-1]}, passes, so none is taken to be bad. "
                "The list must be oldest first."
            )
        before = f", and {names[good]} before that passes" if good >= 0 else ""
        return f"{skipped} {why}{before}."
    check = checks[bad]
    suspect = "".join(f" The first suspect is {one}." for one in check.suspects[:1])
    failure = f"On {names[bad]}, {check.reason.removesuffix('.')}.{suspect}"
    if skipped:
        return f"The first bad one is {names[bad]} or among {skipped}, which {why}. {failure}"
    if bad == 0:
        return f"Even the oldest, {names[0]}, is bad. {failure}"
    return f"The first bad one is {names[bad]}, and {names[good]} before it passes. {failure}"
