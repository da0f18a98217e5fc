"""Putting the shards of a run together."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec import structs

from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.results.checks import Results, fill_relative_speeds

# Under a day, so that a shard left over from last night shows.
_ONE_NIGHT = timedelta(hours=20)


def merge_shards(parts: Sequence[Results]) -> Results:
    """One run. A shard that is missing or unfinished is one of its problems."""
    shards = [part.shard for part in parts if part.shard]
    if len(shards) < len(parts):
        raise InputError("only the results of runs with the shard option can be merged")
    if len({(shard.count, shard.matrix) for shard in shards}) > 1:
        raise InputError("these shards are of different matrices, options or numbers of shards")
    by_index = {shard.index: part for shard, part in zip(shards, parts, strict=True)}
    if len(by_index) < len(parts):
        indices = [shard.index for shard in shards]
        raise InputError(f"shard {max(indices, key=indices.count)} is there twice: keep one")
    count, problems = shards[0].count, []
    for index in range(1, count + 1):
        part = by_index.get(index)
        found = part.all_problems() if part else ["Its results are missing."]
        problems += [f"Shard {index} of {count}: {problem}" for problem in found]
    checks = [
        structs.replace(c, metrics={**c.metrics})
        for i in sorted(by_index)
        for c in by_index[i].checks
    ]
    order = {variant: at for at, variant in enumerate(shards[0].variants)}
    checks.sort(key=lambda check: order.get(check.variant, len(order)))
    fill_relative_speeds(checks)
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
        checks=checks,
    )
