"""`quantgate prepare`: build a matrix's checkpoints ahead of a run, or list its packages."""

import re
from argparse import ArgumentParser
from collections.abc import Collection
from importlib.metadata import requires

from quantgate.accuracy.tasks.registry import extras_for_tasks
from quantgate.checkpoints.fetch import detect_label, load_tokenizer
from quantgate.cli.arguments import add_options, terminal_status
from quantgate.config import options
from quantgate.config.matrix import Matrix
from quantgate.config.settings import Settings
from quantgate.engines.loading import weights_for
from quantgate.engines.registry import check_engines, engine_spec
from quantgate.errors import QuantgateError, Unsupported
from quantgate.files import write_atomic

DISTRIBUTION = "pytest-quantgate"
# Pruning, and llama.cpp's converter, need torch.
_BUILDER_EXTRAS = {"compressor": "quantize", "sparse": "transformers", "gguf": "transformers"}


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Prints each build's id and the path of its weights, separated by a tab."
    parser.usage = "%(prog)s [options]"
    add_options(
        parser,
        "qg_",
        ("config", "model", "quant"),
        matrix=options.MATRIX,
        run={k: options.RUN[k] for k in ("out", "strict")},
    )
    parser.add_argument(
        "--requirements",
        action="store_true",
        help="build nothing, and print the packages that the engines and the builds need",
    )
    parser.add_argument(
        "--builder-requirements",
        action="store_true",
        help="the same, for the environment that --builder-python is to name",
    )
    parsed = parser.parse_args(argv)
    settings = Settings.of(parsed)
    if parsed.requirements or parsed.builder_requirements:
        listing = requirements_for if parsed.requirements else builder_requirements
        for line in listing(settings.matrix_offline()):
            print(line)
        return 0
    matrix = settings.matrix(detect_label)
    check_engines(matrix)
    status = terminal_status()
    ready = failed = 0
    for variant in matrix.variants.values():
        log = settings.out / "logs" / f"{variant.id}.log"
        write_atomic(log, "")
        try:
            weights = weights_for(variant, load_tokenizer(variant, status), log, status)
        except QuantgateError as error:
            skipped = isinstance(error, Unsupported)
            if not skipped or parsed.qg_strict:
                failed += 1
            status.say(f"{'skipped' if skipped else 'failed'}: {variant.id}: {error}")
        else:
            ready += 1
            status.clear()
            print(f"{variant.id}\t{weights or '(on its server)'}", flush=True)
    return 1 if failed or not ready else 0


def extras_for(matrix: Matrix) -> list[str]:
    """The extras that a matrix needs. Whatever has its own interpreter needs none."""
    found = {*extras_for_tasks(matrix.task_tables)}
    for variant in matrix.variants.values():
        spec = engine_spec(variant.engine)
        if spec.extra and not variant.python:
            found.add(spec.extra)
        if spec.takes_messages and variant.ladder and not variant.recipe.python:
            found.add("transformers")  # The model scores the server's answers.
        builder = "gguf" if spec.weights == "gguf" else variant.scheme.builder
        if builder and spec.weights and not variant.checkpoint and not variant.recipe.python:
            found.add(_BUILDER_EXTRAS[builder])
    return sorted(found)


def requirements_for(matrix: Matrix) -> list[str]:
    """The lines of a requirements file: the packages of those extras, and the engines' plugins."""
    lines = _packages(extras_for(matrix))
    for variant in (variant for variant in matrix.variants.values() if not variant.python):
        lines += engine_spec(variant.engine).plugins(variant)
    return sorted(set(lines))


def builder_requirements(matrix: Matrix) -> list[str]:
    """The packages that build checkpoints, and that run the unquantized model for other engines."""
    builds = ["quantize"] if "quantize" in extras_for(matrix) else []
    return sorted({*_packages(["transformers", *builds]), *_packages([None])})


def _packages(extras: Collection[str | None]) -> list[str]:
    """The requirements of these extras. None stands for quantgate's own."""
    declared = (
        re.fullmatch(r"(.+?)(?:; extra == .([\w-]+).)?", one)
        for one in requires(DISTRIBUTION) or ()
    )
    return [found[1] for found in declared if found and found[2] in extras]
