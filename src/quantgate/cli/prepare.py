"""`quantgate prepare`: build a matrix's checkpoints ahead of a run."""

from argparse import ArgumentParser

from quantgate.accuracy.tasks.registry import extras_for_tasks
from quantgate.checkpoints.fetch import detect_label, load_tokenizer
from quantgate.cli.arguments import add_options, say, terminal_status
from quantgate.config import options
from quantgate.config.settings import Settings
from quantgate.engines.loading import weights_for
from quantgate.engines.registry import check_engines
from quantgate.engines.requirements import requirements_for
from quantgate.errors import QuantgateError, Unsupported
from quantgate.files import write_atomic


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Prints each variant's id and the path of its weights, separated by a tab."
    add_options(parser, matrix=options.MATRIX, run={k: options.RUN[k] for k in ("out", "strict")})
    parser.add_argument(
        "--requirements",
        action="store_true",
        help="build nothing, and print the packages that the engines and the builds need",
    )
    parsed = parser.parse_args(argv)
    settings = Settings.of(parsed)
    if parsed.requirements:
        matrix = settings.matrix_offline()
        extras = extras_for_tasks(matrix.task_tables)
        for line in requirements_for(matrix.variants.values(), extras):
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
            status.clear()
            say(f"{'skipped' if skipped else 'failed'}: {variant.id}: {error}")
        else:
            ready += 1
            status.clear()
            print(f"{variant.id}\t{weights or '(on its server)'}", flush=True)
    return 1 if failed or not ready else 0
