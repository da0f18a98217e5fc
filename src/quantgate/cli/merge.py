"""`quantgate merge`: the shards of a run, as one.

# Details

Shards split the builds, and must all select the same tests. While recording, a build stays with its
reference. A shard reads the history, but only the merged run is added to it. A merge that is
refused replaces the last merge's results with its error.

The shards of one run have the same `QUANTGATE_RUN_ID`, or else the same run of GitHub Actions,
GitLab CI or Buildkite. `merge` must have the same id, or none. With an id, you can repeat a single
shard. A shard that began over 20 hours before another is always taken to be left from an earlier
run. Without an id, so is a shard in these cases:

- It began before the end of a run that another shard replaced, or before the last whole merge into
  `--out`, and the other shard began after that.
- It had ended when a shard with a lower number began again in a used folder.
- Every shard began before the last whole merge into `--out`.
"""

import sys
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.ownership import Output, locked
from quantgate.report.figures import printable
from quantgate.report.terminal import closing_lines
from quantgate.store.history import add_to_history, find_results
from quantgate.store.recorder import Recorder
from quantgate.store.results import Results, timestamp
from quantgate.store.shards import merge_shards, shared_run_id


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Exits with 1 if a shard failed, did not finish, is empty, stale or missing."
    parser.add_argument("shards", nargs="+", type=Path, metavar="DIR", help="searched for results")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets results.json")
    parser.add_argument("--history", type=Path, metavar="DIR", help="add the run to this history")
    parsed = parser.parse_args(argv)
    target = parsed.out / "results.json"
    try:
        merged = merge_shards(
            _read_parts(parsed.shards, target), _last_merge(target), shared_run_id()
        )
        merged.ended = timestamp()
        Output.RESULTS.check_replaceable(target)
        with locked(target):
            merged.write(target)
    except InputError as error:
        if not _is_shard(target):  # The last merge would be taken for this one.
            Recorder(parsed.out).supersede(str(error))
        raise
    if parsed.history:
        add_to_history(parsed.history, merged)
    lines = closing_lines(merged.checks, sys.stdout.isatty())
    lines += [printable(f"Warning: {warning}") for warning in merged.warnings]
    print("\n".join([*lines, *map(printable, merged.problems), f"Results: {shown(target)}"]))
    return 1 if merged.exit_status else 0


def _read_parts(places: list[Path], target: Path) -> list[Results]:
    parts = {}
    for file in (file for place in places for file in find_results(place)):
        part = Results.read(file)
        if file.resolve() != target.resolve():
            parts[part.run] = part
        elif part.shard:
            raise InputError(f"--out would overwrite the shard in {target.parent}")
    if not parts:
        raise InputError(f"there are no shards in {', '.join(map(str, places))}")
    return list(parts.values())


def _last_merge(target: Path) -> str:
    """When a whole run was last merged into `target`. One with a problem may yet be completed."""
    with suppress(InputError):
        last = Results.read(target)
        return last.follows if last.problems else last.ended
    return ""


def _is_shard(file: Path) -> bool:
    try:
        return Results.read(file).shard is not None
    except InputError:
        return False
