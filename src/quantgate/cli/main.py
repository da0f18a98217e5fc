"""Parses the command line and hands over to a subcommand."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from quantgate.errors import QuantgateError

# Each is a module beside this one, with `main(parser, argv)`. Only the one in use is imported.
COMMANDS = {
    "check": "say whether a quantized checkpoint is sound, with nothing recorded first",
    "run": "record builds, or check that their drift, speed and accuracy have not got worse",
    "report": "write an HTML, Markdown or CSV report on one run or on a history of runs",
    "explain": "confirm why a check fails, or show which modules a build's drift comes from",
    "init": "write a quantgate.toml, an example test and, if asked, CI workflows",
    "tune": "build the best mixed-precision checkpoint within a size or a KL budget",
    "selftest": "plant faults in a copy of your model, and show which the gates catch",
    "prepare": "build and cache the quantized checkpoints that quantgate.toml lists",
    "merge": "combine the results of a run that was split into shards",
    "generate": "run a task on one build, and write its answers to files",
    "score": "grade stored answers, with no engine",
    "compare": "compare two sets of stored answers, item by item",
}
EXIT_BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that is not UTF-8.
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except QuantgateError as error:
        return _exit_with(EXIT_BAD_INPUT, str(error))
    except KeyboardInterrupt:
        return _exit_with(130, "interrupted")
    except BrokenPipeError:  # As under `| head`.
        return _exit_with(141, None)
    except OSError as error:
        return _exit_with(EXIT_BAD_INPUT, _describe(error))


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="quantgate",
        description="Test the quality and the speed of quantized LLMs.",
        epilog="Start with `quantgate check`. `quantgate COMMAND --help` lists its options.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
    chosen = parser.parse_args(words[:1])
    if chosen.version:
        print("quantgate", import_module("importlib.metadata").version("pytest-quantgate"))
        return 0
    if chosen.command is None:
        parser.print_help(sys.stderr)
        return EXIT_BAD_INPUT
    command = import_module(f"quantgate.cli.{chosen.command}")
    return int(command.main(commands.choices[chosen.command], words[1:]))


def _describe(error: OSError) -> str:
    if error.filename:
        return f"{error.filename}: {error.strerror}"
    try:
        print(flush=True)  # A failed write does not say which file it was to.
    except OSError:
        return f"cannot write standard output: {error.strerror}"
    return str(error)


def _exit_with(status: int, message: str | None) -> int:
    if message:
        with suppress(OSError):
            print(f"quantgate: {message}", file=sys.stderr)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return status
