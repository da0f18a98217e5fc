"""Judges changed copies of a variant against its snapshots, and bisects lists of them."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from quantgate.config.matrix import Matrix
from quantgate.config.parse import resolve_path, resolve_program
from quantgate.config.settings import RunOptions
from quantgate.config.variant import Variant
from quantgate.core.results import Check, CheckSpec, Kind
from quantgate.core.rule import RED, WORST_FIRST
from quantgate.errors import InputError
from quantgate.progress import Progress
from quantgate.runner.build import Build
from quantgate.runner.runner import Runner
from quantgate.store.results import Results
from quantgate.store.snapshots import Store

# In `git bisect`'s terms.
Outcome = Literal["good", "bad", "skip"]
_ORDER: tuple[Kind, ...] = ("drift", "accuracy", "speed")


def outcome(check: Check) -> Outcome:
    """A check's verdict for bisecting. An engine that loads and then crashes is bad too."""
    has_crashed = check.cause == "engine" and check.diagnosis and check.diagnosis.has_loaded
    if check.verdict == "fail" or has_crashed:
        return "bad"
    return "good" if check.verdict == "pass" else "skip"


class Judge:
    """Makes checks for `explain`. Each load has a folder of its own under `out`, for its log."""

    def __init__(
        self, matrix: Matrix, snapshots: Path, out: Path, progress: Progress, options: RunOptions
    ) -> None:
        self.matrix, self.out, self.loads = matrix, out, 0
        self._snapshots, self.progress, self._options = snapshots, progress, options

    def select(self, pattern: str | None, last_run: Path) -> dict[Variant, list[CheckSpec]]:
        """The checks whose label holds `pattern`.

        With no pattern: those that failed in the last run, or else all the drift checks.
        """
        with self._runner() as runner:
            variants = self.matrix.variants.values()
            planned = [(v, spec) for v in variants for spec in runner.plan(v, _ORDER)]
        if pattern:
            pattern = pattern.casefold().replace("test_", "").replace("throughput", "speed")
            chosen = [(v, c) for v, c in planned if _matches(pattern, c.label.casefold())]
            if not any(kind in pattern for kind in get_args(Kind)):
                chosen = [(v, c) for v, c in chosen if c.kind == "drift"] or chosen
        else:
            failed = _failed_in(last_run)
            chosen = [(v, c) for v, c in planned if c.label in failed]
            chosen = chosen or [(v, c) for v, c in planned if c.kind == "drift"]
        if not chosen:
            examples = ", ".join(check.label for _, check in planned[:4])
            raise InputError(f"no check matches {pattern or 'drift'!r}. There are {examples}, ...")
        return {v: [c for other, c in chosen if other is v] for v, _ in chosen}

    @contextmanager
    def loaded(self, variant: Variant) -> Iterator[tuple[Runner, Build]]:
        self.loads += 1
        # A load that left out the snapshot's trace could pass for that reason alone.
        variant = replace(variant, trace=variant.trace is not False)
        with self._runner() as runner, runner.load(variant) as build:
            yield runner, build

    def judge(self, variant: Variant, planned: Sequence[CheckSpec]) -> Check:
        """Load a variant, and return the first of these checks that fails, or else the worst."""
        with self.loaded(variant) as (runner, build):
            return first_failure(runner, build, planned)

    def _runner(self) -> Runner:
        store = Store(self._snapshots, self.out / f"load-{self.loads}", self.matrix.history)
        return Runner(self.matrix, store, self.progress, replace(self._options, quick=False))


def first_failure(runner: Runner, build: Build, planned: Sequence[CheckSpec]) -> Check:
    """The first of these checks that fails, or else the worst."""
    done = []
    for spec in planned:
        done.append(runner.run(CheckSpec.of(spec.kind, build.variant, spec.workload), build))
        if done[-1].verdict == "fail":
            break
    return min(done, key=lambda check: WORST_FIRST.index(check.verdict))


def _matches(pattern: str, label: str) -> bool:
    """Match as pytest's -k does, without brackets. A build may be written as it is in a table."""

    def holds(term: str) -> bool:
        is_there = term.removeprefix("not ").strip().replace("+", "-") in label
        return is_there != term.startswith("not ")

    choices = [either.split(" and ") for either in pattern.split(" or ")]
    return any(all(holds(term.strip()) for term in terms) for terms in choices)


def _failed_in(results: Path) -> set[str]:
    try:
        checks = Results.read(results).checks
    except InputError:
        return set()
    return {check.label for check in checks if check.verdict in RED}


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
    suspect = "".join(f" The likeliest cause is {one}." for one in check.suspects[:1])
    failure = f"On {names[bad]}, {check.reason.removesuffix('.')}.{suspect}"
    if skipped:
        return f"The first bad one is {names[bad]} or among {skipped}, which {why}. {failure}"
    if bad == 0:
        return f"Even the oldest, {names[0]}, is bad. {failure}"
    return f"The first bad one is {names[bad]}, and {names[good]} before it passes. {failure}"
