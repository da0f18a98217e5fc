"""`results.json`: every check of one run."""

import secrets
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct, field, structs

from quantgate.config.throughput import SPEED
from quantgate.core.results import Check
from quantgate.core.rule import GREEN, Verdict, overall
from quantgate.errors import InputError
from quantgate.files import digest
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


class Results(Struct, kw_only=True):
    """One run: its checks, and how it ended."""

    format: str = FORMAT
    version: int = VERSION
    quantgate: str
    # Tells this run from any other.
    run: str = field(default_factory=lambda: secrets.token_hex(4))
    started: str
    # As pytest's. None while the run is going, and so also if it was killed.
    exit_status: int | None = None
    shard: Shard | None = None
    # What is wrong with the run as a whole.
    problems: list[str] = field(default_factory=list)
    # What the user should know, though it fails nothing.
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    def all_problems(self) -> list[str]:
        if self.exit_status is None:
            return [*self.problems, "The run did not finish."]
        explained = self.problems or any(c.verdict not in GREEN for c in self.checks)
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


def with_relative_speeds(checks: Sequence[Check]) -> list[Check]:
    """The checks, with each timing's speed over that of its reference on the same hardware.

    The reference may have been timed by another worker or shard.
    """

    def key(check: Check, build: str) -> tuple[str, ...]:
        hardware = check.timing.hardware if check.timing else ""
        return check.kind, check.engine, check.model, build, check.workload, hardware

    speeds = {key(check, check.build): check.metrics.get(SPEED) for check in checks}
    found = []
    for check in checks:
        own, theirs = check.metrics.get(SPEED), speeds.get(key(check, check.reference))
        # At a fixed request rate, every build has the same throughput.
        if own and theirs and "request_rate" not in check.metrics:
            check = structs.replace(check, metrics=check.metrics | {"relative_speed": own / theirs})
        found.append(check)
    return found


# Under a day, so that a shard left over from last night shows.
_ONE_NIGHT = timedelta(hours=20)


def merge_shards(parts: Sequence[Results]) -> Results:
    """Join shards into one run. A missing, unfinished or empty shard is one of its problems."""
    # A run that ended before it had planned any check does not say which shard it was.
    unstarted = [part for part in parts if not (part.shard or part.checks)]
    problems = [f"A run made no check. {' '.join(p.all_problems())}".strip() for p in unstarted]
    parts = [part for part in parts if part not in unstarted]
    if not parts:
        raise InputError(f"no shard has results. {problems[0]}")
    shards = [part.shard for part in parts if part.shard]
    if len(shards) < len(parts):
        raise InputError("only the results of runs with the shard option can be merged")
    if len({(shard.count, shard.matrix) for shard in shards}) > 1:
        raise InputError("these shards are of different matrices, options or numbers of shards")
    by_index = {shard.index: part for shard, part in zip(shards, parts, strict=True)}
    if len(by_index) < len(parts):
        indices = [shard.index for shard in shards]
        raise InputError(f"shard {max(indices, key=indices.count)} is there twice: keep one")
    count = shards[0].count
    for index in range(1, count + 1):
        part = by_index.get(index)
        found = part.all_problems() if part else ["Its results are missing."]
        if part and not (found or part.checks):
            found = ["It made no check."]
        problems += [f"Shard {index} of {count}: {problem}" for problem in found]
    checks = with_relative_speeds([c for index in sorted(by_index) for c in by_index[index].checks])
    order = {variant: at for at, variant in enumerate(shards[0].variants)}
    checks.sort(key=lambda check: order.get(check.variant, len(order)))
    if all(check.verdict == "skipped" for check in checks):
        problems.append("Nothing was judged.")
    times = sorted(datetime.fromisoformat(part.started) for part in parts)
    if times[-1] - times[0] > _ONE_NIGHT:
        problems.append(
            f"A shard is stale: one began at {times[0]:%F %R}, another at {times[-1]:%F %R}."
        )
    return Results(
        quantgate=parts[0].quantgate,
        run=digest(sorted(part.run for part in parts))[:8],
        started=min(part.started for part in parts),
        exit_status=max(int(bool(problems)), *(part.exit_status or 0 for part in parts)),
        problems=problems,
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        checks=checks,
    )
