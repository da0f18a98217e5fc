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
_COMMANDS = {
    "check": "say whether checkpoints are sound, with nothing recorded first",
    "run": "measure throughput and gate drift, with the shipped tests",
    "explain": "confirm why a check fails, or show where a build's drift comes from",
    "tune": "choose each module's precision, and build the best checkpoint within a budget",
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
