"""`quantgate report`: one run, two, or a folder of nights.

# Details

The exit status is 2 if the run cannot be read, and earlier reports under the given names are then
removed. A history's runs after the reported one are left out. The HTML page loads nothing and runs
no script. Results and reports quote your drift prompts and the model's answers, so share them as
you would those.

A run in which a build was down neither begins a failure nor ends one. The suggested commands are
made from the run's own command line, so run them where it ran. A rerun replaces
`quantgate-results`, and its report is at best `inconclusive` while it leaves out a check that was
red the run before.

Of a model's builds that passed, the fastest or the cheapest is named only if its 95% interval
is clear of every other's. Speed is that of the first throughput workload, and cost that of the
first sweep, if there is one. With three or more runs, the interval is over the last 20 of the same
workload, weights and hardware since the speed was last accepted, and what the builds have in common
in a run is taken out. With fewer, or if a build's speed has just failed, it comes from the last
run.

The figures under `--base` come from each snapshot's content, and not from its `summary`.
"""

import os
import sys
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

from quantgate.cli.arguments import say
from quantgate.config.settings import Settings
from quantgate.errors import InputError, trying_to
from quantgate.files import shown
from quantgate.ownership import Output
from quantgate.report.accepted import accepted_since
from quantgate.report.markdown import COMMENT_BYTES, SUMMARY_BYTES, as_markdown
from quantgate.report.tables import as_csv
from quantgate.store.history import Runs, read_runs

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
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one self-contained page")
    parser.add_argument(
        "--markdown", type=Path, metavar="FILE", help="write what fits a pull request comment"
    )
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write every check of every run")
    parser.add_argument(
        "--base", metavar="REF", help="also say how the snapshots differ from this git revision's"
    )
    parser.add_argument(
        "--snapshots", metavar="DIR", help="the folder that --base compares (default: snapshots)"
    )
    parsed = parser.parse_intermixed_args(argv)
    formats = {Output.HTML: parsed.html, Output.MARKDOWN: parsed.markdown, Output.CSV: parsed.csv}
    targets = {output: path for output, path in formats.items() if path}
    if len({path.resolve() for path in targets.values()}) < len(targets):
        raise InputError("each format needs a file of its own")
    try:
        for output, path in targets.items():
            output.check_replaceable(path)
        runs = _with_base(read_runs(parsed.runs), parsed.base, parsed.snapshots)
    except InputError:
        for output, path in targets.items():  # An earlier report would be taken for this one.
            output.discard(path)
        raise
    for problem in runs.problems:
        say(problem)
    writers = {Output.HTML: _html, Output.MARKDOWN: as_markdown, Output.CSV: as_csv}
    for output, path in targets.items():
        output.write(path, writers[output](runs))
        say(f"Wrote {shown(path)}.")
    if not targets:
        sys.stdout.buffer.write(as_markdown(runs).encode())
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        _add_to_summary(Path(summary), runs)
    return 0


def _with_base(runs: Runs, base: str | None, snapshots: str | None) -> Runs:
    if base is None:
        if snapshots:
            raise InputError("--snapshots is read only for --base")
        return runs
    folder = Settings.at({"snapshots": snapshots}, Path.cwd()).snapshots
    return replace(runs, base=base, accepted=accepted_since(base, folder))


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
