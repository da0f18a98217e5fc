"""`results.json`: every check of one run."""

import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct, field

from quantgate.core.results import Check
from quantgate.core.rule import GREEN, Verdict, overall
from quantgate.ownership import Output
from quantgate.store.migrations import VERSION, FormatName, read_migrated

FORMAT: FormatName = "quantgate-results"


class Shard(Struct):
    """Which part of a matrix a run covers."""

    # From 1.
    index: int
    count: int
    # A hash of what all the shards run together, and the ids of their variants.
    matrix: str
    variants: list[str]
    # A hash of the id that CI, or the user, gives all the shards of one run. Empty without one.
    run: str = ""


class Results(Struct, kw_only=True):
    """One run: its checks, and how it ended."""

    #: `quantgate-results`.
    format: str = FORMAT
    #: The format's version.
    version: int = VERSION
    #: The release that wrote it.
    quantgate: str
    #: The run's id.
    run: str = field(default_factory=lambda: secrets.token_hex(4))
    #: When the run began, in UTC.
    started: str
    #: When it ended. Empty if that is unknown.
    ended: str = ""
    #: When the shard or the merge whose results it replaced had ended.
    follows: str = ""
    #: As pytest's. Null while the run is going, and so also if it was killed.
    exit_status: int | None = None
    #: Which part of the matrix it covers, if it is a shard.
    shard: Shard | None = None
    #: The verdicts that an option let through.
    allowed: list[Verdict] = field(default_factory=list)
    #: What is wrong with the run as a whole.
    problems: list[str] = field(default_factory=list)
    #: What deserves a look, though it fails nothing.
    warnings: list[str] = field(default_factory=list)
    #: Each check: see the next table.
    checks: list[Check] = field(default_factory=list)

    def is_red(self, check: Check) -> bool:
        """Whether a check's verdict is one that fails this run."""
        return check.verdict not in (*GREEN, *self.allowed)

    def all_problems(self) -> list[str]:
        if self.exit_status is None:
            return [*self.problems, "The run did not finish."]
        explained = self.problems or any(map(self.is_red, self.checks))
        if self.exit_status and not explained:
            return [f"pytest exited with {self.exit_status}: see its output."]
        return self.problems

    @property
    def verdict(self) -> Verdict:
        """The overall verdict of the checks. A run that is incomplete or empty is `invalid`."""
        verdicts = [check.verdict for check in self.checks]
        judged = any(verdict != "skipped" for verdict in verdicts)
        return overall(verdicts if judged and not self.all_problems() else [*verdicts, "invalid"])

    @property
    def ok(self) -> bool:
        """Whether the run finished and would exit with 0."""
        return self.exit_status == 0

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_migrated(path, cls, FORMAT)

    def write(self, path: Path) -> None:
        # msgspec writes NaN and infinity as null.
        text = msgspec.json.format(msgspec.json.encode(self), indent=1).decode()
        Output.RESULTS.write(path, text + "\n")


def timestamp() -> str:
    """The present time, as results hold it."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")
