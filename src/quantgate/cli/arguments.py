"""What the subcommands share: their options, the tasks that those name, and the terminal."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantgate.accuracy.tasks.base import Task
from quantgate.accuracy.tasks.registry import BUILT_IN, SPEC_TYPES, TaskTables
from quantgate.accuracy.tasks.spec import Options
from quantgate.config import options
from quantgate.config.options import option
from quantgate.config.parse import parse_matrix
from quantgate.config.schema import MatrixFile
from quantgate.config.settings import matrix_above
from quantgate.report.terminal import Status

TASK_NAMES = f"{', '.join(BUILT_IN)}, lm_eval:NAME, or a task of the matrix file"
_COMMON: dict[str, Options] = {
    "data": {
        **options.TASK_DATA,
        "data-config": option("the data set's configuration", "NAME"),
        "split": option("the data set's split", "NAME"),
        "subset": option("with --limit: `first` (default) or `random`", "HOW"),
        "subset-seed": option("seeds a random subset", "N", int),
    },
    "prompting": {
        "system": option("a system message", "TEXT"),
        "chat": options.flag("use the chat template, which lm-eval's tasks leave out by default"),
        "no-chat": options.flag("send plain text, with no chat template"),
    },
    "sampling": {
        "max-tokens": option("the longest answer", "N", int),
        **options.SAMPLING,
        "seed": option("run N is seeded with this plus N", "N", int),
        "runs": option("how many runs", "N", int),
        "stop": option("end an answer before this text; may be repeated", "TEXT", many=True),
        "repetition-penalty": option("1 turns it off", "X", float),
        "frequency-penalty": option("0 turns it off", "X", float),
        "presence-penalty": option("0 turns it off", "X", float),
    },
}
_PREFIX = "task_key_"


def add_options(
    parser: ArgumentParser, prefix: str = "qg_", first: Sequence[str] = (), /, **groups: Options
) -> None:
    """Declare groups of options by title. Each is parsed into `prefix` and its name.

    Those named in `first` are the common ones, which `--help` lists before any group.
    """
    every = {name: spec for declared in groups.values() for name, spec in declared.items()}
    for name in first:
        parser.add_argument(f"--{name}", dest=prefix + name.replace("-", "_"), **every[name])
    for title, declared in groups.items():
        group = parser.add_argument_group(title)
        for name in (name for name in declared if name not in first):
            group.add_argument(f"--{name}", dest=prefix + name.replace("-", "_"), **declared[name])


def terminal_status() -> Status:
    return Status(
        lambda text: print(text, end="", file=sys.stderr, flush=True), sys.stderr.isatty()
    )


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def add_for_generating(parser: ArgumentParser) -> None:
    own = {name: o for spec in SPEC_TYPES for name, o in spec.options.items()}
    add_options(parser, _PREFIX, ("data", "limit"), **_COMMON, **{"for some tasks": own})
    add_for_grading(parser)


def add_for_grading(parser: ArgumentParser) -> None:
    own = {name: o for spec in SPEC_TYPES for name, o in spec.grading_options.items()}
    add_options(parser, _PREFIX, **{"for grading some tasks": own})


def task_keys(parsed: Namespace) -> dict[str, Any]:
    """The task keys that were set on the command line."""
    values = {k.removeprefix(_PREFIX): v for k, v in vars(parsed).items() if k.startswith(_PREFIX)}
    keys = {key: value for key, value in values.items() if value is not None}
    if keys.pop("no_chat", False):
        keys["chat"] = False
    return keys


def matrix_file(parsed: Namespace) -> tuple[MatrixFile, Path]:
    """The matrix file and its path, for commands that run no engine. It need not exist."""
    path = Path(parsed.config or matrix_above(Path.cwd()) or options.CONFIG_NAME).absolute()
    return parse_matrix(path) if parsed.config or path.exists() else MatrixFile(), path


def task_for_grading(parsed: Namespace, name: str, file: Path) -> Task:
    matrix, path = matrix_file(parsed)
    return TaskTables(matrix.tasks, path).for_grading(name, file, task_keys(parsed))
