"""What the subcommands share."""

import sys
from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any

from quantgate.config import options
from quantgate.report.terminal import Status


def add_options(parser: ArgumentParser, **groups: Mapping[str, Mapping[str, Any]]) -> None:
    for title, declared in groups.items():
        group = parser.add_argument_group(title)
        for name, spec in declared.items():
            group.add_argument(f"--{name}", dest=options.dest(name), **spec)


def terminal_status() -> Status:
    return Status(
        lambda text: print(text, end="", file=sys.stderr, flush=True), sys.stderr.isatty()
    )


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
