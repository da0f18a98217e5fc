"""A folder of earlier runs' results."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, field

from quantgate.errors import InputError
from quantgate.results.checks import FORMAT, VERSION, Results
from quantgate.stored import OtherFormat, read_stored

# The variant, its model, the workload and the hash of its work.
Series = tuple[str, str, str, str]


class Timing(NamedTuple):
    hardware: str
    metrics: dict[str, float | None]
    # Whether this run was accepted as the new normal.
    accepted: bool


class _Check(Struct):
    kind: str
    variant: str
    model: str
    workload: str
    verdict: str
    metrics: dict[str, float | None]
    details: dict[str, Any] = field(default_factory=dict)
    provenance: dict[str, str] = field(default_factory=dict)


class _Night(Struct):
    """No more of `Results` than the gate reads."""

    run: str
    started: str
    checks: list[_Check]


class History(Struct):
    """Each series oldest first. Failed and invalid timings are not in it."""

    # With what the last of them ran on.
    timings: list[tuple[Series, list[Timing], dict[str, str]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def of(self, series: Series) -> list[Timing]:
        return next((timings for key, timings, _ in self.timings if key == series), [])

    def last_provenance(self, series: Series) -> dict[str, str]:
        return next((last for key, _, last in self.timings if key == series), {})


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
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder, so it cannot hold the history")
    history, nights = History(), {}
    for path in result_files(folder):
        try:
            night = read_stored(path, _Night, FORMAT, VERSION)
        except OtherFormat:
            continue
        except InputError as error:
            history.problems.append(f"Left out of the history: {error}")
        else:
            nights[night.run] = night  # One run may be there under two names.
    series: dict[Series, list[Timing]] = defaultdict(list)
    last = {}
    for night in sorted(nights.values(), key=lambda night: night.started):
        # Two tests of one variant and workload timed one process: that is one run.
        usable = {
            (c.variant, c.model, c.workload, c.details["work"]): c
            for c in night.checks
            if c.kind == "speed" and c.verdict in ("pass", "inconclusive") and "work" in c.details
        }
        for key, check in usable.items():
            hardware, accepted = check.details.get("hardware", ""), "accepted" in check.details
            series[key].append(Timing(hardware, check.metrics, accepted))
            last[key] = check.provenance
    history.timings = [(key, timings, last[key]) for key, timings in series.items()]
    return history


def add_to_history(folder: Path, results: Results) -> None:
    results.write(folder / f"{results.started[:19].replace(':', '-')}-{results.run}.json")
