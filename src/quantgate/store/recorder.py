"""Keeps `results.json` and the history up to date while a run goes on.

# When results are replaced

`results.json` is rewritten after every check, so a killed run keeps what it finished. A run
replaces the last run's file at once if a `--qg-` option is on its command line, and otherwise when
it collects a quantgate test or gets SIGTERM before that. It also removes the last `report.html` and
`report.md` from that folder, and its own `--junitxml` file. So a run that is refused, is killed or
collects nothing is reported as `invalid`. If the new file cannot be written, the old one is
removed.

`--collect-only`, `--help` and a run that collects only other tests touch nothing. The history is
never cut.
"""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

from msgspec import Struct

from quantgate.core.results import Check, CheckSpec
from quantgate.core.speeds import with_machine_as_suspect, with_relative_speeds
from quantgate.errors import InputError, some
from quantgate.ownership import Busy, Output, locked
from quantgate.store.history import add_to_history
from quantgate.store.migrations import read_migrated
from quantgate.store.results import FORMAT, Results, Shard, timestamp

# pytest's exit statuses.
FAILED, USAGE_ERROR = 1, 4
# Where the workflows and the manual put reports on a run, beside its results.
_REPORTS = {"report.html": Output.HTML, "report.md": Output.MARKDOWN}


class _Times(Struct):
    started: str
    ended: str = ""
    follows: str = ""
    shard: Shard | None = None


class Recorder:
    """Writes the results at the start and after every check, so they are never an earlier run's.

    From its first write until `close`, no other run can write to the same folder.
    """

    def __init__(self, out: Path) -> None:
        self.path = out / "results.json"
        self.results = Results(quantgate=version("pytest-quantgate"), started=timestamp())
        self._planned: dict[tuple[str, str], int] = {}
        self._history: Path | None = None
        self._is_claimed = False
        self._lock = ExitStack()

    def close(self) -> None:
        self._lock.close()

    def claim(self) -> None:
        """Replace the last run's results at once, since this run may be killed at any moment."""
        self._try_to_write()  # `begin` reports a failure.

    def begin(
        self,
        planned: Sequence[CheckSpec],
        shard: Shard | None,
        history: Path | None,
        warnings: Sequence[str] = (),
    ) -> None:
        if history and history.exists() and not history.is_dir():
            raise InputError(f"{history} is not a folder, so it cannot hold the history")
        self._planned = {_key(check): at for at, check in enumerate(planned)}
        self._history, self.results.shard = history, shard
        self.results.warnings += warnings
        self._write()

    def refuse(self, problem: str) -> None:
        """Record that the run will not start."""
        self.results.problems, self.results.exit_status = [problem], USAGE_ERROR
        self._try_to_write()

    def supersede(self, problem: str) -> None:
        """Void any earlier results, as `refuse` does. It makes no new file."""
        with self._lock:
            if Output.RESULTS.is_at(self.path):
                self.refuse(problem)

    def add(self, checks: Sequence[Check]) -> None:
        """Record these checks. One that is made again replaces its earlier result."""
        made = {_key(check): check for check in [*self.results.checks, *checks]}
        planned = self._planned
        in_order = sorted(made.values(), key=lambda check: planned.get(_key(check), len(planned)))
        self.results.checks = with_relative_speeds(in_order)
        self._try_to_write()

    def finish(self, exit_status: int, all_skipped: bool) -> int:
        """End the run and return its exit status, which is a failure if it has a problem."""
        results = self.results
        if results.exit_status is not None:  # It was refused.
            return results.exit_status
        made = {_key(check) for check in results.checks if check.update != "pending"}
        missing = [
            id_.rpartition("::")[2] for id_, kind in self._planned if (id_, kind) not in made
        ]
        # Whether shards judged anything is decided when they are merged.
        if all_skipped and not results.shard:
            results.problems.append("Nothing was judged: every quantgate test was skipped.")
        if missing:
            results.problems.append(
                f"The run stopped early, and {len(missing)} of {len(self._planned)} checks were "
                f"never made or stored: {some(missing)}."
            )
        if not results.shard:
            results.checks = with_machine_as_suspect(results.checks)
        results.ended = timestamp()
        results.exit_status = exit_status or (FAILED if results.problems else 0)
        if problem := self._try_to_write():
            results.problems.append(problem)
            results.exit_status = exit_status or FAILED
            self._try_to_write()
        return results.exit_status

    def _write(self) -> None:
        if self._is_claimed:
            self.results.write(self.path)
        else:
            self._replace_last_run()
        # Shards join the history when they are merged, so that one is no baseline for another.
        if self._history and self.results.checks and not self.results.shard:
            add_to_history(self._history, self.results)

    def _replace_last_run(self) -> None:
        Output.RESULTS.check_replaceable(self.path)
        try:
            self._lock.close()  # After a write that failed, it is still held.
            self._lock.enter_context(locked(self.path))
            for name, output in _REPORTS.items():
                output.discard(self.path.with_name(name))
            self.results.follows = self.results.follows or _end_of_run(self.path)
            self.results.write(self.path)
        except Busy:
            raise
        except InputError as error:
            if Output.RESULTS.discard(self.path):
                raise
            raise InputError(f"{error}. That file holds an earlier run: do not use it.") from None
        self._is_claimed = True

    def _try_to_write(self) -> str | None:
        """Write, and return the problem if that fails."""
        try:
            self._write()
        except InputError as error:
            return str(error)
        return None


def _end_of_run(path: Path) -> str:
    """When the last shard that wrote `path` ended. Empty if none has."""
    with suppress(InputError):
        found = read_migrated(path, _Times, FORMAT)
        return (found.ended or found.started) if found.shard else found.follows
    return ""


def _key(check: CheckSpec) -> tuple[str, str]:
    return check.id, check.kind
