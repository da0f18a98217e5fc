"""`quantgate report`: one run, two, or a folder of nights."""

import os
import sys
from argparse import ArgumentParser
from pathlib import Path

from quantgate.cli.arguments import say
from quantgate.data.stored import refuse_overwriting
from quantgate.errors import InputError, trying_to
from quantgate.files import shown, write_atomic
from quantgate.report.markdown import COMMENT_BYTES, SUMMARY_BYTES, as_markdown
from quantgate.report.tables import as_csv
from quantgate.store.history import Runs, read_runs
from quantgate.store.recorder import discard

_LEAST_ROOM = 1000


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = (
        "The last run is reported, against the one before it. With no file named, Markdown is "
        "printed. It is also added to $GITHUB_STEP_SUMMARY if that is set. The exit status is 0 "
        "whatever the verdict."
    )
    parser.add_argument(
        "runs",
        nargs="+",
        type=Path,
        metavar="DIR",
        help="a run's results or a folder of them; older first",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="one self-contained page")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="fits a pull request comment")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="every check of every run")
    parsed = parser.parse_intermixed_args(argv)
    writers = {parsed.html: _html, parsed.markdown: as_markdown, parsed.csv: as_csv}
    targets = [path for path in (parsed.html, parsed.markdown, parsed.csv) if path]
    if len({path.resolve() for path in targets}) < len(targets):
        raise InputError("each format needs a file of its own")
    for path in targets:
        refuse_overwriting(path)
    try:
        runs = read_runs(parsed.runs)
    except InputError:
        for path in targets:  # An earlier report would be taken for this one.
            discard(path)
        raise
    for problem in runs.problems:
        say(problem)
    for path in targets:
        write_atomic(path, writers[path](runs))
        say(f"Wrote {shown(path)}.")
    if not targets:
        sys.stdout.buffer.write(as_markdown(runs).encode())
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        _add_to_summary(Path(summary), runs)
    return 0


def _html(runs: Runs) -> str:
    from quantgate.report.html import as_html  # Importing matplotlib takes half a second.

    return as_html(runs)


def _add_to_summary(path: Path, runs: Runs) -> None:
    """Append what fits. GitHub drops a summary that is over its limit, with all that was in it."""
    with trying_to(f"write the job summary {path}"), path.open("ab") as file:
        room = SUMMARY_BYTES - file.tell() - 1
        if room < _LEAST_ROOM:
            say(f"The job summary is full, so nothing was added to {path}.")
        else:
            file.write(b"\n" + as_markdown(runs, min(room, 4 * COMMENT_BYTES)).encode())
