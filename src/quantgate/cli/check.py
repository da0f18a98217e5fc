"""`quantgate check`: whether checkpoints are sound, with nothing recorded first."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from quantgate.cli.arguments import add_options, terminal_status
from quantgate.config import options
from quantgate.config.options import option
from quantgate.config.settings import Settings
from quantgate.files import shown
from quantgate.report.card import as_screen, has_card
from quantgate.report.figures import printable
from quantgate.standalone.check import OPTIONS, check_targets

_REWORDED = {
    "model": option("the unquantized model, if the targets do not name it", "MODEL", many=True),
    "quant": option("build this from an unquantized target; a server's format", "QUANT", many=True),
    "task": option("also compare accuracy on this task; may be repeated", "NAME", many=True),
}


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Exits with 0 only if every target is sound. docs/check.md says more."
    about = "a checkpoint's folder or Hub id, a GGUF file, or a server's URL"
    parser.add_argument("targets", nargs="+", metavar="TARGET", help=about)
    parser.add_argument("--card", **option("write a section for a model card", "FILE", Path))
    others = {name: options.ALL[name] for name in OPTIONS if name not in _REWORDED}
    add_options(parser, **{"what to compare": _REWORDED, "as for quantgate run": others})
    parsed, status = parser.parse_intermixed_args(argv), terminal_status()
    settings = Settings.of(parsed)
    try:
        results = check_targets(parsed.targets, settings, parsed.card, status)
    finally:
        status.clear()
    lines = as_screen(results, sys.stdout.isatty())
    lines += map(printable, results.problems)
    if parsed.card:
        lines.append(f"{'Wrote' if has_card(results) else 'Did not write'} {shown(parsed.card)}")
    print("\n".join(lines))
    return results.exit_status or 0
