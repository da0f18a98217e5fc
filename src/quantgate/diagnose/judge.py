"""Judges changed copies of a variant against the project's snapshots, and stores nothing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from quantgate.config.matrix import Matrix
from quantgate.config.variant import Variant
from quantgate.engines.engine import Engine
from quantgate.errors import InputError
from quantgate.progress import Progress
from quantgate.report.reasons import reason
from quantgate.session import Session
from quantgate.store.results import Results
from quantgate.store.snapshots import Store
from quantgate.verdicts.check import RED, WORST_FIRST, Check, Kind

# In `git bisect`'s terms.
Outcome = Literal["good", "bad", "skip"]
_ORDER: tuple[Kind, ...] = ("drift", "accuracy", "speed")


def outcome(check: Check) -> Outcome:
    """An engine that loads and then crashes, or gives NaN, is bad too."""
    if check.verdict == "fail" or (
        check.details.get("is_engine_error") and check.details["loaded"]
    ):
        return "bad"
    return "good" if check.verdict == "pass" else "skip"


class Judge:
    """Counts its loads. Each has a folder of its own under `out`, for its log."""

    def __init__(
        self,
        matrix: Matrix,
        snapshots: Path,
        out: Path,
        progress: Progress,
        options: Mapping[str, object],
    ) -> None:
        self.matrix, self.out, self.loads = matrix, out, 0
        self._snapshots, self.progress, self._options = snapshots, progress, options

    def select(self, pattern: str | None, last_run: Path) -> dict[Variant, list[Check]]:
        """The checks whose label holds `pattern`.

        With no pattern: those that failed in the last run, or else all the drift checks.
        """
        with self._session() as session:
            planned = [
                (variant, Check.planned("", kind, variant, name))
                for variant in self.matrix.variants.values()
                for kind in _ORDER
                for name in session.workloads(kind, variant)
            ]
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
    def loaded(self, variant: Variant) -> Iterator[tuple[Session, Engine]]:
        self.loads += 1
        # A load that left out the snapshot's trace could pass for that reason alone.
        variant = replace(variant, trace=variant.trace is not False)
        with self._session() as session, session.load(variant) as engine:
            yield session, engine

    def judge(self, variant: Variant, planned: Sequence[Check]) -> Check:
        """In one load."""
        with self.loaded(variant) as (session, engine):
            return first_failure(session, engine, planned)

    def _session(self) -> Session:
        store = Store(self._snapshots, self.out / f"load-{self.loads}", self.matrix.history)
        return Session(self.matrix, store, self.progress, {**self._options, "quick": False})


def first_failure(session: Session, engine: Engine, planned: Sequence[Check]) -> Check:
    """The first of these checks that fails, or else the worst."""
    done = []
    for one in planned:
        check = Check.planned("", one.kind, engine.variant, one.workload)
        session.run_check(check, engine)
        check.reason, check.details["loaded"] = reason(check), engine.has_loaded
        done.append(check)
        if check.verdict == "fail":
            break
    return min(done, key=lambda check: WORST_FIRST.index(check.verdict))


def _matches(pattern: str, label: str) -> bool:
    """As pytest's -k does, without brackets. A build may be written as it is in a table."""
    return any(
        all(
            (term.removeprefix("not ").strip().replace("+", "-") in label)
            != term.startswith("not ")
            for term in map(str.strip, either.split(" and "))
        )
        for either in pattern.split(" or ")
    )


def _failed_in(results: Path) -> set[str]:
    try:
        checks = Results.read(results).checks
    except InputError:
        return set()
    return {check.label for check in checks if check.verdict in RED}
