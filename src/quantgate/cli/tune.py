"""`quantgate tune`: choose a precision for each module, build the checkpoint, and measure it."""

import math
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from quantgate.checkpoints.fetch import detect_label
from quantgate.cli.arguments import add_options, terminal_status
from quantgate.config import options
from quantgate.config.options import option
from quantgate.config.quantizations import quantization_named
from quantgate.config.schema import DriftWorkload
from quantgate.config.settings import Settings
from quantgate.diagnose.tune.search import Request, Tuned, tune
from quantgate.engines.registry import check_engines
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.report.figures import nats, printable
from quantgate.report.terminal import table_lines

_WIDTHS = range(2, 9)
_BUDGETS = {
    "max-bits": option("the most bits a weight, with the scales", "B", float),
    "max-kl": option("the most KL from the reference, as it is gated", "K", float),
}


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Run the same command again to resume. docs/tune.md says more."
    budget = parser.add_mutually_exclusive_group(required=True)
    for name, spec in _BUDGETS.items():
        budget.add_argument(f"--{name}", **spec)
    parser.add_argument("--out", required=True, **option("the folder to write in", "DIR", Path))
    widths = "the bit widths to choose from (default: 4,8 for compressed-tensors, all for GGUF)"
    parser.add_argument("--widths", **option(widths, "N,N..."))
    shown_options = ("prompts", "max-prompts", "prompt-seed", "max-tokens")
    add_options(
        parser,
        model={name: spec for name, spec in options.MATRIX.items() if name != "checkpoint"},
        prompts={name: options.DRIFT[name] for name in shown_options},
    )
    request, status = _request(parser.parse_args(argv)), terminal_status()
    try:
        tuned = tune(request, status, status.say)
    finally:
        status.clear()
    print("\n".join(map(printable, _lines(tuned))))
    return 0


def _request(parsed: Namespace) -> Request:
    limit = parsed.max_bits if parsed.max_kl is None else parsed.max_kl
    if not 0 < limit < math.inf:
        raise InputError(f"the budget must be a positive number, not {limit:g}")
    words = [word.strip() for word in parsed.widths.split(",")] if parsed.widths else []
    if not {*words} <= {*map(str, _WIDTHS)}:
        raise InputError(f"--widths takes numbers from 2 to 8, as in 4,8, not {parsed.widths!r}")
    settings = Settings.of(parsed)
    if len(parsed.qg_quant or ()) != 1 or "," in parsed.qg_quant[0]:
        raise InputError("give --quant once, as in --quant w4a16 or --quant q4_k_m")
    if quantization_named(parsed.qg_quant[0]).builder == "gguf" and not parsed.qg_engine:
        settings = replace(settings, given={**settings.given, "engine": ["llamacpp"]})
    matrix = settings.matrix(detect_label)
    check_engines(matrix)
    # A listed checkpoint is what tuning replaces.
    variants = {(v.engine, v.model): v for v in reversed([*matrix.variants.values()])}
    if len(variants) != 1:
        ids = ", ".join(matrix.variants)
        raise InputError(f"tune builds one variant. With --engine and --model, choose from: {ids}")
    [variant] = variants.values()
    plain = (table for table in matrix.drift.values() if not (table.preset or table.task))
    return Request(
        variant=replace(variant, checkpoint=None, checkpoint_revision=None),
        reference=matrix.reference_of(variant),
        table=next(plain, DriftWorkload()),
        out=parsed.out.absolute(),
        max_bits=parsed.max_bits,
        max_kl=parsed.max_kl,
        widths=sorted({*map(int, words)}),
    )


def _lines(tuned: Tuned) -> list[str]:
    kl, bits = tuned.measured
    points = sorted([(*point, "estimated") for point in tuned.nearby] + [(bits, kl, "measured")])
    rows = [[f"{size:.2f}", nats(drift), how] for size, drift, how in points]
    forms = ", ".join(f"{share:.0%} in {label}" for label, share in tuned.forms.items())
    gate = f"quantgate run --config {shlex.quote(shown(tuned.files[-1]))}"
    return [
        f"KL {nats(kl)} at {bits:.2f} bits a weight, on {tuned.held_out} held-out prompts.",
        f"Of its groups of modules: {forms}.",
        "",
        *table_lines(["bits", "KL", ""], rows, colour=False),
        "",
        *(f"Wrote {shown(file)}" for file in tuned.files),
        f"To record its snapshots, and then to gate it:  {gate} --snapshot-update",
    ]
