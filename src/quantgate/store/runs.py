"""The runs that a report covers: the last two whole, and no more of the rest than their figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct, field

from quantgate.data.stored import OtherFormat, read_stored
from quantgate.errors import InputError
from quantgate.store.history import result_files
from quantgate.store.results import FORMAT, VERSION, Results, Shard, merge_shards
from quantgate.verdicts.check import Kind


class _Ran(Struct):
    versions: dict[str, str] = field(default_factory=dict)


class Point(Struct):
    """A check, as far as trends and tables of figures need it."""

    id: str
    kind: Kind
    variant: str
    engine: str
    model: str
    quantization: str
    workload: str
    verdict: str
    reason: str
    metrics: dict[str, float | None]
    ran: _Ran | None = None


class Night(Struct):
    run: str
    started: str
    checks: list[Point]
    shard: Shard | None = None


@dataclass(frozen=True)
class Runs:
    latest: Results
    previous: Results | None
    # Oldest first, and ending with `latest`.
    nights: list[Night]
    # Files that could not be read.
    problems: list[str]


def find_results(place: Path) -> list[Path]:
    if not place.exists():
        raise InputError(f"cannot read {place}: No such file or directory")
    return list(result_files(place)) if place.is_dir() else [place]


def read_runs(places: Sequence[Path]) -> Runs:
    """In the order of `places`, and by time within each. The shards of one run are merged."""
    found: dict[str, tuple[Path, Night]] = {}
    problems: list[str] = []
    for place in places:
        files, nights = find_results(place), []
        # A history may be empty on its first night. The run to report may not.
        if not files and place == places[-1]:
            raise InputError(f"{place} holds no results.json")
        for file in files:
            try:
                nights.append((file, read_stored(file, Night, FORMAT, VERSION)))
            except InputError as error:
                # Leaving out a run's own file would pass an earlier run off as that one.
                if len(files) == 1 or file == place / "results.json":
                    raise
                problems += [] if isinstance(error, OtherFormat) else [f"Left out: {error}"]
        for file, night in sorted(nights, key=lambda entry: entry[1].started):
            found.pop(night.run, None)
            found[night.run] = (file, night)
    groups = _by_run(list(found.values()))
    if not groups:
        raise InputError(" ".join(["There are no results to report.", *problems[:1]]))
    whole = [_whole([file for file, _ in group]) for group in groups[-2:]]
    joined = [
        Night(group[0][1].run, group[0][1].started, [c for _, part in group for c in part.checks])
        for group in groups
    ]
    return Runs(whole[-1], whole[0] if len(whole) > 1 else None, joined, problems)


def _by_run(files: list[tuple[Path, Night]]) -> list[list[tuple[Path, Night]]]:
    """Neighbouring shards of one matrix are one run, until a shard's number comes again."""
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
