"""`quantgate generate`: batch inference to files.

# Details

Rows stream to disk in input order, with `NAME_meta.json` beside them. A rerun with other settings
is refused. A prompt that does not fit in the context gets an `error` in its row, and the command
then exits with 1. `--task greedy` writes the greedy outputs of a prompt file.

Runs are averaged only if their meta files agree on the weights, the model config, the engine
arguments, the items, the prompts and the sampling, and if no two sampled runs have one seed. The
machine, the versions and capacity arguments such as `batch_size` may differ. Otherwise `generate`
refuses the run, `compare` is `invalid`, and `score` gives no mean. Copy a run together with its
meta file: without one, only the model and the quantization in its rows are checked.
"""

import re
from argparse import ArgumentParser, Namespace
from contextlib import closing
from pathlib import Path

from quantgate.accuracy.batch.generate import generate, plan_runs
from quantgate.accuracy.tasks.registry import matrix_tasks
from quantgate.checkpoints.fetch import detect_label
from quantgate.cli import arguments
from quantgate.cli.arguments import add_options, say, terminal_status
from quantgate.cli.score import summarize
from quantgate.config import options
from quantgate.config.matrix import Matrix
from quantgate.config.options import flag, option
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.engines.engine import Engine
from quantgate.engines.registry import check_engines
from quantgate.errors import InputError, nearest
from quantgate.files import shown

_OPTIONS = {
    "name": option("the output file's name, without its suffix", "NAME"),
    "run-offset": option("number the runs from N, to add to earlier ones", "N", int),
    "raw-cells": flag("do not escape TSV cells that look like formulas"),
    "variant": option("the id of the build to run, if the matrix has several", "ID"),
}


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Run the same command again to resume. The paths written are printed."
    names = option(arguments.TASK_NAMES, "NAME", many=True)
    parser.add_argument("--task", dest="qg_task", required=True, **names)
    parser.add_argument("--out", required=True, **option("the folder to write in", "DIR", Path))
    add_options(parser, "", output=_OPTIONS)
    add_options(parser, "qg_", ("model", "quant", "engine"), engine=options.MATRIX)
    parser.usage = "%(prog)s --task NAME --out DIR [options]"
    arguments.add_for_generating(parser)
    parser.set_defaults(run_offset=0)
    parsed = parser.parse_args(argv)
    _check(parsed)
    matrix = Settings.of(parsed).matrix(detect_label, arguments.task_keys(parsed))
    check_engines(matrix)
    tasks = list(matrix_tasks(matrix).selected.values())
    variant = _only_variant(matrix, parsed)
    out = parsed.out.absolute()
    name = parsed.name.removesuffix(".jsonl") if parsed.name else None
    runs = [run for task in tasks for run in plan_runs(task, variant, out, name, parsed.run_offset)]
    if len({run.path for run in runs}) < len(runs):
        raise InputError("two of these tasks would write one file: give each a command of its own")
    status = terminal_status()
    with Engine(variant, out / "logs", status) as engine:
        for run in runs:
            status.clear()
            try:
                generate(run, engine, parsed.raw_cells, say)
            finally:
                status.clear()
            print(shown(run.export_path), flush=True)
    errors = 0
    for task in tasks:
        with closing(task):
            errors += summarize(task, [run.path for run in runs if run.task is task])
    return 1 if errors else 0


def _check(parsed: Namespace) -> None:
    if parsed.run_offset < 0:
        raise InputError(f"--run-offset must be 0 or more, not {parsed.run_offset}")
    if parsed.name is not None and not re.fullmatch(r"\w[\w .+-]*", parsed.name):
        raise InputError(f"--name is a file's name, with no folder: not {parsed.name!r}")


def _only_variant(matrix: Matrix, parsed: Namespace) -> Variant:
    """The one variant that the options select. Without --quant, that is the reference."""
    variants = list(matrix.variants.values())
    if parsed.variant:
        if parsed.variant not in matrix.variants:
            raise InputError(
                f"no variant {parsed.variant!r}. {nearest(parsed.variant, matrix.variants)}"
            )
        return matrix.variants[parsed.variant]
    if not parsed.qg_quant:
        variants = [variant for variant in variants if variant.is_reference] or variants
    if len(variants) > 1:
        raise InputError(
            "generate runs one build. Narrow it with --engine, --model and --quant, or pass "
            f"--variant with one of: {', '.join(variant.id for variant in variants)}"
        )
    return variants[0]
