"""Merges the shards of a run, and tells them from those that an earlier run left behind."""

import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice, permutations

from quantgate.core.speeds import with_machine_as_suspect, with_relative_speeds
from quantgate.errors import InputError
from quantgate.files import digest
from quantgate.store.results import Results

# The user's own, and then those of GitHub Actions, GitLab CI and Buildkite.
_RUN_VARIABLES = ("QUANTGATE_RUN_ID", "GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID")
# Under a day, so that a shard left over from last night shows.
_ONE_NIGHT = timedelta(hours=20)


def shared_run_id() -> str:
    """A hash of the id that all the shards of this run have. Empty if they are given none."""
    found = next(filter(None, map(os.environ.get, _RUN_VARIABLES)), None)
    return digest(found)[:8] if found else ""


def merge_shards(parts: Sequence[Results], last_merge: str = "", run_id: str = "") -> Results:
    """Join shards into one run. A missing, unfinished, empty or stale shard is a problem of it.

    `last_merge` is when a whole run was last merged in the same place, and `run_id` is the
    `shared_run_id` of the run that is merging them.
    """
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
    checks = with_machine_as_suspect(checks)
    order = {variant: at for at, variant in enumerate(shards[0].variants)}
    checks.sort(key=lambda check: order.get(check.variant, len(order)))
    if all(check.verdict == "skipped" for check in checks):
        problems.append("Nothing was judged.")
    problems += islice(_leftovers(by_index, last_merge), 1)
    if run_id and all(shard.run not in ("", run_id) for shard in shards):
        problems.append(
            "Every shard is left from another run than this one. If you mean to merge that run, "
            "set QUANTGATE_RUN_ID to its id."
        )
    if last_merge and not run_id and all(_time(p.started) < _time(last_merge) for p in parts):
        problems.append(
            f"Every shard began before the last merge in this place, at {_time(last_merge):%F %T}, "
            "so none is from a new run. To merge them again, choose another --out."
        )
    return Results(
        quantgate=parts[0].quantgate,
        run=digest(sorted(part.run for part in parts))[:8],
        started=min(part.started for part in parts),
        follows=last_merge,
        exit_status=max(int(bool(problems)), *(part.exit_status or 0 for part in parts)),
        problems=problems,
        allowed=[one for one in parts[0].allowed if all(one in p.allowed for p in parts)],
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        checks=checks,
    )


def _leftovers(by_index: Mapping[int, Results], last_merge: str) -> Iterator[str]:
    """A sentence for each shard that is from an earlier run than another."""
    for (index, old), (other, new) in permutations(by_index.items(), 2):
        ids = [part.shard.run for part in (old, new) if part.shard]
        age = _time(new.started) - _time(old.started)
        if age < timedelta(0) or (ids[0] and ids[0] == ids[1] and age <= _ONE_NIGHT):
            continue
        if any(ids) or _is_earlier_round(old, new, last_merge, is_later_shard=index > other):
            yield (
                f"Shard {index} is left from an earlier run: it began at "
                f"{_time(old.started):%F %T}, and shard {other} at {_time(new.started):%F %T}. Run "
                "them all again. To repeat only some, or to run them out of order, give them all "
                "the same QUANTGATE_RUN_ID."
            )


def _is_earlier_round(old: Results, new: Results, last_merge: str, is_later_shard: bool) -> bool:
    """By their times alone, whether two shards are from different runs. `old` began first."""
    began, newer = _time(old.started), _time(new.started)
    # One run ends before the next begins, so its end never lies between two shards of another.
    ends = (_time(end) for end in (new.follows, last_merge) if end)
    if newer - began > _ONE_NIGHT or any(began < end <= newer for end in ends):
        return True
    # Shards that do not overlap run in their order, so `new` began another round.
    return is_later_shard and bool(new.follows and old.ended) and _time(old.ended) <= newer


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text)
