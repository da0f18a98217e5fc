"""A folder of earlier runs' results."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct, field

from quantgate.data.stored import OtherFormat, read_stored
from quantgate.errors import InputError
from quantgate.store.results import FORMAT, VERSION, Results
from quantgate.verdicts.check import Timing

# The variant, its model and the workload.
Series = tuple[str, str, str]


class Past(Struct):
    timing: Timing
    metrics: dict[str, float | None]


class _Check(Struct):
    variant: str
    model: str
    workload: str
    verdict: str
    metrics: dict[str, float | None]
    timing: Timing | None = None
    provenance: dict[str, str] = field(default_factory=dict)


class _Night(Struct):
    """No more of `Results` than the gate reads."""

    started: str
    checks: list[_Check]


class History(Struct):
    """Each series oldest first, with what its last run ran on. No run in it failed."""

    series: list[tuple[Series, list[Past], dict[str, str]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def of(self, series: Series) -> tuple[list[Past], dict[str, str]]:
        return next(((runs, last) for key, runs, last in self.series if key == series), ([], {}))


def result_files(folder: Path) -> Iterator[Path]:
    """Those that may hold results. Others are passed over without being read whole."""
    for path in sorted(folder.rglob("*.json")):
        try:
            with path.open("rb") as file:
                head = file.read(200).replace(b"\0", b"")
        except OSError:
            head = b""
        # By name too, so that a damaged file is reported and not passed over.
        if FORMAT.encode() in head or re.match(r"results\.json|\d{4}-\d\d-\d\dT", path.name):
            yield path


def read_history(folder: Path) -> History:
    """A file that cannot be read is named and left out: it must not turn a night red."""
    history, nights = History(), []
    for path in result_files(folder):
        try:
            nights.append(read_stored(path, _Night, FORMAT, VERSION))
        except OtherFormat:
            continue
        except InputError as error:
            history.problems.append(f"Left out of the history: {error}")
    runs: dict[Series, dict[str, Past]] = defaultdict(dict)
    last = {}
    for night in sorted(nights, key=lambda night: night.started):
        # Two tests of one variant and workload timed one process: that is one run.
        timed = {(c.variant, c.model, c.workload): c for c in night.checks if c.timing}
        for key, check in timed.items():
            if check.timing and check.verdict in ("pass", "inconclusive"):
                runs[key][check.timing.id] = Past(check.timing, check.metrics)
                last[key] = check.provenance
    history.series = [(key, list(found.values()), last[key]) for key, found in runs.items()]
    return history


def add_to_history(folder: Path, results: Results) -> None:
    results.write(folder / f"{results.started[:19].replace(':', '-')}-{results.run}.json")
