"""Parses the command line and hands over to a subcommand."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from quantgate.errors import QuantgateError

# Each is a module beside this one, with `main(parser, argv)`. Only the one in use is imported.
_COMMANDS = {
    "run": "measure throughput and gate drift, with the shipped tests",
    "init": "write a quantgate.toml and an example test",
    "prepare": "build and cache the quantized checkpoints of a matrix",
    "generate": "run a task on a model, and write the answers to files",
    "score": "grade stored answers, with no engine",
    "compare": "compare two sets of stored answers, item by item",
    "selftest": "plant faults in your model, and show which the gates catch",
    "merge": "put the shards of a run together",
    "report": "write a report on one run, two, or a folder of nights",
}
EXIT_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that is not UTF-8.
    parser = argparse.ArgumentParser(
        prog="quantgate", description="Gate the speed and the quality drift of quantized LLMs."
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    chosen = parser.parse_args(words[:1])
    if chosen.version:
        print("quantgate", import_module("importlib.metadata").version("pytest-quantgate"))
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return EXIT_BAD_INPUT
    command = import_module(f"quantgate.cli.{chosen.command}")
    try:
        return int(command.main(commands.choices[chosen.command], words[1:]))
    except QuantgateError as error:
        print(f"quantgate: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("quantgate: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
