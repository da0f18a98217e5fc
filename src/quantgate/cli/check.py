"""`quantgate check`: whether checkpoints are sound, with nothing recorded first.

# Details

Without `--model`, the unquantized model is the `base_model` of the target's model card, its
config's `_name_or_path` or a GGUF file's source, unless they disagree. The engine is llama.cpp for
a GGUF file, `chat` for a URL, and transformers for the rest. The reference runs on transformers, so
a fault of a converter or an engine shows too.

The budgets, workloads and tasks of a `quantgate.toml` apply. Its builds count only if they have the
same model, engine and `base_url`. The model's answers and its ladder are cached, so only the first
check of a model pays for them. Sound targets are listed first, by their equivalent bits less the
bits that they take.

`--card` leaves out a server's address, and never overwrites a file that you have edited.
"""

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
    "model": option(
        "the unquantized model (default: the one that the target names)", "MODEL", many=True
    ),
    "quant": option(
        "quantize the target this way first; for a URL, the quantization that it claims",
        "QUANT",
        many=True,
    ),
    "task": option("also compare accuracy on this task; may be repeated", "NAME", many=True),
}


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.usage = "%(prog)s TARGET... [options]"
    parser.epilog = (
        "Exits with 0 if every target passes, with 1 if one fails or cannot be loaded, and with 2 "
        "if the command is wrong. It writes results.json, and no snapshot."
    )
    about = "a checkpoint's folder or Hub id, a GGUF file, or a server's URL"
    parser.add_argument("targets", nargs="+", metavar="TARGET", help=about)
    parser.add_argument(
        "--card", **option("also write the result as a section for a model card", "FILE", Path)
    )
    others = {name: options.ALL[name] for name in OPTIONS if name not in _REWORDED}
    common = (*_REWORDED, "engine", "prompts")
    add_options(parser, "qg_", common, **{"other options": _REWORDED | others})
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
