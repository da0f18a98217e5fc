"""`quantgate tune`: choose a precision for each module, build the checkpoint, and measure it.

# Details

`--quant` is `w4a16` or `w8a16` for round-to-nearest, `gptq`, `awq`, or a GGUF type. `--max-bits`
counts as `bits_per_weight` does. `--max-kl` keeps a margin of 6%, since the gate may run on other
hardware, and usually takes one to four builds, of which at most two are on disk. A budget that
cannot be met is refused, with the nearest one that can. An existing checkpoint is never
overwritten. The matrix file's `recipe`, `args` and `python` apply.

1. One backward pass over about 8,192 tokens, in texts cut to 2,048, estimates the KL that each
   candidate precision of each module would add. The estimate is of the second order, and runs high
   for very large errors. It is cached, so another budget costs only its build. The model is in
   memory once.
2. HiGHS picks one candidate for each group of modules, as a knapsack problem.
3. The drift check measures the result. A build with one precision throughout is measured too, if it
   is within half a bit of the mix, and the better is kept.

The KL is measured on held-out prompts, which under `--max-kl` also decide which build is kept. With
`--prompts`, the drift workload's are held out, and up to 32 more are for tuning. A short file is
halved, and needs at least eight. With none, it tunes on the recipe's `calibration` text, or else on
the model's answers to other shipped prompts.

- In compressed-tensors, the candidates are 4 or 8 bits in groups of 128, 64 or 32, which vLLM's
  Marlin kernels run. Modules that engines fuse, such as q, k and v, share one candidate, as do all
  the experts of a layer. Round-to-nearest errors stand in for those of GPTQ and AWQ.
- In GGUF, they are the K-quants from `q2_k` to `q6_k`, `iq4_xs` and `q8_0`. Where rows are no
  multiple of 256, they are `iq4_nl`, `q4_1`, `q5_0`, `q5_1` and `q8_0`. `llama-quantize` tries
  each, in files on disk. The embeddings and the head keep the types of `--quant`.

Activations and floating-point formats are not tuned. With other `--widths`, check that your engine
has a kernel for them. Tuned checkpoints have been run on transformers and llama.cpp, but not on a
GPU.
"""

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
from quantgate.diagnose.tune.search import Tuned, TuneRequest, tune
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
    parser.epilog = "Run the same command again to resume."
    parser.usage = "%(prog)s --quant QUANT (--max-bits B | --max-kl K) --out DIR [options]"
    budget = parser.add_mutually_exclusive_group(required=True)
    for name, spec in _BUDGETS.items():
        budget.add_argument(f"--{name}", **spec)
    parser.add_argument("--out", required=True, **option("the folder to write in", "DIR", Path))
    widths = "the bit widths to choose from (default: 4,8 for compressed-tensors, all for GGUF)"
    parser.add_argument("--widths", **option(widths, "N,N..."))
    shown_options = ("prompts", "max-prompts", "prompt-seed", "max-tokens")
    add_options(
        parser,
        "qg_",
        ("model", "quant", "prompts"),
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


def _request(parsed: Namespace) -> TuneRequest:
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
        raise InputError(f"tune makes one build. With --engine and --model, choose from: {ids}")
    [variant] = variants.values()
    plain = (table for table in matrix.drift.values() if not (table.preset or table.task))
    return TuneRequest(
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
