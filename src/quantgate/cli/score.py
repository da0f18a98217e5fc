"""`quantgate score`: grade stored outputs, with no engine."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from quantgate.accuracy.batch.outputs import (
    Peers,
    graded_rows,
    unchecked_note,
    unfinished,
    why_mixed,
)
from quantgate.accuracy.tasks.base import Task, model_label
from quantgate.cli import arguments
from quantgate.cli.arguments import say, terminal_status
from quantgate.data.layouts import Row
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.report.accuracy import spread_line, summary_lines
from quantgate.report.figures import printable


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = (
        "Graded rows go to standard output as JSON Lines, the summary to standard error."
    )
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="files of answers; several runs also get a mean",
    )
    parser.add_argument("--task", required=True, metavar="NAME", help=arguments.TASK_NAMES)
    parser.add_argument("--config", metavar="FILE", help="the matrix file, for a task of your own")
    arguments.add_for_grading(parser)
    parsed = parser.parse_intermixed_args(argv)
    groups: dict[str, tuple[Task, list[Path]]] = {}
    for file in dict.fromkeys(parsed.files):
        if not file.exists():
            raise InputError(f"cannot read {file}: No such file or directory")
        task = arguments.task_for_grading(parsed, parsed.task, file)
        groups.setdefault(task.spec.name, (task, []))[1].append(file)
    for task, files in groups.values():
        with closing(task):
            summarize(task, files, print_rows=True)
    return 0


def summarize(task: Task, files: Sequence[Path], print_rows: bool = False) -> int:
    """Grade each file and print its summary. Returns the number of rows with an error."""
    status, runs, peers = terminal_status(), [], Peers(files)
    models: dict[Path, set[str]] = {file: set() for file in files}
    for file in files:
        tally = task.tally()
        for number, row in enumerate(graded_rows(task, file, peers), 1):
            tally.add(row)
            if number == 1:
                models[file].add(model_label(row))
            if print_rows:
                _write(row)
            status(f"grading {file.name}, row {number}")
        status.clear()
        sys.stdout.flush()
        runs.append(tally.figures())
        notes = tally.notes()
        if warning := unfinished(file, tally.outcomes.total()):
            notes.append(warning)
        say("\n".join(summary_lines(f"{task.spec.name}: {shown(file)}", runs[-1], notes)))
    if problem := why_mixed(models):
        say(printable(f"No mean is given. {problem}."))
    elif spread := spread_line(task.spec.name, runs):
        say("\n".join(filter(None, [spread, unchecked_note(files)])))
    return int(sum(figures["errors"] or 0 for figures in runs))


def _write(row: Row) -> None:
    # As bytes, so that the locale cannot change the encoding.
    sys.stdout.buffer.write(msgspec.json.encode(row))
    # A second write, because under `python -u` a partial write raises only on the next call.
    sys.stdout.buffer.write(b"\n")
