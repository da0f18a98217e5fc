"""Reads folders of earlier runs: as the speed gate's history, and as the runs of a report."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from quantgate.core.payloads import GpuCondition, Metrics
from quantgate.core.results import Check, CheckSpec, Timing
from quantgate.core.rule import RED
from quantgate.data.stored import OtherFormat
from quantgate.errors import InputError
from quantgate.files import head_of
from quantgate.store.attribution import Attribution, attributions_of
from quantgate.store.migrations import read_migrated
from quantgate.store.results import FORMAT, Results, Shard
from quantgate.store.shards import merge_shards

# The variant, its model and the workload.
Series = tuple[str, str, str]


class Past(Struct):
    timing: Timing
    metrics: Metrics


class _Ran(Struct):
    versions: dict[str, str] = field(default_factory=dict)


class CheckSummary(CheckSpec, frozen=True, kw_only=True):
    """The fields of a `Check` that trends and the speed gate need. It is much faster to read."""

    verdict: str
    reason: str
    metrics: Metrics
    timing: Timing | None = None
    ran: _Ran | None = None
    provenance: dict[str, str] = field(default_factory=dict)


class Night(Struct):
    """The fields of `Results` that trends and the speed gate need."""

    run: str
    started: str
    checks: list[CheckSummary]
    shard: Shard | None = None


class EarlierRuns(Struct):
    """One series of the history."""

    # The timings that did not fail, oldest first, and what the last of them ran on.
    runs: list[Past] = field(default_factory=list)
    provenance: dict[str, str] = field(default_factory=dict)
    # How many of the latest runs, in a row, were on a machine too disturbed to decide.
    disturbed: int = 0

    @property
    def baseline_gpu(self) -> list[GpuCondition]:
        """What slowed the GPU in the run that was last accepted, or else in the first."""
        accepted = [run for run in self.runs if run.timing.accepted] or self.runs[:1]
        return accepted[-1].timing.gpu if accepted else []


class History(Struct):
    """The timings in a folder of runs."""

    series: list[tuple[Series, EarlierRuns]] = field(default_factory=list)
    # The files that could not be read.
    problems: list[str] = field(default_factory=list)

    def of(self, series: Series) -> EarlierRuns:
        return next((earlier for key, earlier in self.series if key == series), EarlierRuns())


def result_files(folder: Path) -> Iterator[Path]:
    """The files under `folder` that may hold results. Only the start of each is read."""
    for path in sorted(folder.rglob("*.json")):
        # By name too, so that a damaged file is reported and not passed over.
        if FORMAT.encode() in head_of(path) or re.match(
            r"results\.json|\d{4}-\d\d-\d\dT", path.name
        ):
            yield path


def read_history(folder: Path) -> History:
    """The timings in a folder of runs. A file that cannot be read is named and left out."""
    history, nights = History(), []
    for path in result_files(folder):
        try:
            nights.append(read_migrated(path, Night, FORMAT))
        except OtherFormat:
            continue
        except InputError as error:
            history.problems.append(f"Left out of the history: {error}")
    series: dict[Series, EarlierRuns] = defaultdict(EarlierRuns)
    seen: set[tuple[Series, str]] = set()
    for night in sorted(nights, key=lambda night: night.started):
        # Two tests of one variant and workload timed one process: that is one run.
        timed = {(c.variant, c.model, c.workload): (c, c.timing) for c in night.checks if c.timing}
        for key, (check, timing) in timed.items():
            if (key, timing.id) in seen:
                continue
            seen.add((key, timing.id))
            earlier = series[key]
            earlier.disturbed = earlier.disturbed + 1 if timing.disturbed else 0
            if not timing.left_out and check.verdict not in RED:
                earlier.runs.append(Past(timing, check.metrics))
                earlier.provenance = check.provenance
    history.series = [*series.items()]
    return history


def add_to_history(folder: Path, results: Results) -> None:
    results.write(folder / f"{results.started[:19].replace(':', '-')}-{results.run}.json")


@dataclass(frozen=True)
class Runs:
    """What a report is made from."""

    latest: Results
    previous: Results | None
    # Oldest first, and ending with `latest`.
    nights: list[Night]
    # Files that could not be read.
    problems: list[str]
    # What `quantgate explain` left beside the latest run, with the check that each is of.
    attributions: Sequence[tuple[Check, Attribution]] = ()
    # A git revision, and what the snapshots accept now that they did not then.
    base: str | None = None
    accepted: Sequence[str] = ()


def find_results(place: Path) -> list[Path]:
    if not place.exists():
        raise InputError(f"cannot read {place}: No such file or directory")
    return list(result_files(place)) if place.is_dir() else [place]


def read_runs(places: Sequence[Path]) -> Runs:
    """The runs for a report, in the order of `places` and then by time. Shards are merged."""
    found: dict[str, tuple[Path, Night]] = {}
    problems: list[str] = []
    in_histories: set[str] = set()
    for place in places:
        files, nights = find_results(place), []
        # A history may be empty on its first night. The run to report may not.
        if not files and place == places[-1]:
            raise InputError(f"{place} holds no results.json")
        for file in files:
            try:
                nights.append((file, read_migrated(file, Night, FORMAT)))
            except InputError as error:
                # Leaving out a run's own file would pass an earlier run off as that one.
                if len(files) == 1 or file == place / "results.json":
                    raise
                problems += [] if isinstance(error, OtherFormat) else [f"Left out: {error}"]
        for file, night in sorted(nights, key=lambda entry: entry[1].started):
            found.pop(night.run, None)
            found[night.run] = (file, night)
        runs = {night.run for _, night in nights}
        is_history = len(runs) > 1 and place != places[-1]
        in_histories = in_histories | runs if is_history else in_histories - runs
    # An old night is reported as it was then.
    entries = [*found.values()]
    reported = entries[-1][1].started if entries else ""
    later = {night.run for _, night in entries if night.started > reported} & in_histories
    groups = _by_run([(file, night) for file, night in entries if night.run not in later])
    if not groups:
        raise InputError(" ".join(["There are no results to report.", *problems[:1]]))
    whole = [_whole([file for file, _ in group]) for group in groups[-2:]]
    joined = [
        Night(group[0][1].run, group[0][1].started, [c for _, part in group for c in part.checks])
        for group in groups
    ]
    latest, previous = whole[-1], whole[0] if len(whole) > 1 else None
    explained = [a for file, _ in groups[-1] for a in attributions_of(latest.checks, file.parent)]
    return Runs(latest, previous, joined, problems, explained)


def _by_run(files: list[tuple[Path, Night]]) -> list[list[tuple[Path, Night]]]:
    """Group the files: neighbouring shards of one matrix are one run until a number repeats."""
    groups: list[list[tuple[Path, Night]]] = []
    for file, night in files:
        shard, earlier = night.shard, [part.shard for _, part in (groups[-1] if groups else [])]
        joins = shard and all(
            s and (s.matrix, s.count) == (shard.matrix, shard.count) and s.index != shard.index
            for s in earlier
        )
        if joins and earlier:
            groups[-1].append((file, night))
        else:
            groups.append([(file, night)])
    return groups


def _whole(files: list[Path]) -> Results:
    parts = [Results.read(file) for file in files]
    return merge_shards(parts) if parts[0].shard else parts[0]
