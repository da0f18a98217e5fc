"""`quantgate selftest`: plant faults in the user's model, and show which the gates catch.

# Details

It records snapshots in a scratch folder, makes each change below to a scratch copy of your model,
and runs your gates with your limits. A change counts as flagged if it would make a run red. Each
change takes one drift check, and each of the two on speed takes four to six loads. A fault goes
into the checkpoint where its format allows, and otherwise into the model, which is quantized again.
A change that cannot be made, such as any to a server's weights, is listed as not applicable.

Recording measures its noise with `batch` and `kernel`, so `precision` is the independent test of
the limits. `forget`, `late-keys` and `prefix-cache` are for the presets `long-context`,
`long-answers` and `under-load`.
"""

import json
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from quantgate.checkpoints.fetch import detect_label
from quantgate.cli.arguments import add_options, terminal_status
from quantgate.config import options
from quantgate.config.settings import Settings
from quantgate.core.payloads import layer_of
from quantgate.diagnose.selftest import Finding, SelfTest
from quantgate.diagnose.trials import TRIALS, Trial
from quantgate.errors import InputError, QuantgateError, nearest
from quantgate.files import shown
from quantgate.ownership import Output
from quantgate.report.figures import nats, printable, times
from quantgate.report.terminal import table_lines

_NOT_HERE = ("history", "accept-speed", "accept-files", "show-outputs", "quick")
_HEADS = ["change", "KL", "vs accepted", "own shift", "decode gap", "trace"]
_HEADS += ["first suspect", "verdict", "outcome"]


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = (
        "Your model and snapshots are not touched. Exits with 1 on a false alarm, on an error, or "
        f"if no fault was caught. The changes: {', '.join(TRIALS)}."
    )
    parser.add_argument("--only", metavar="NAME[,NAME...]", help="make only these changes")
    parser.add_argument(
        "--random-layers",
        metavar="N",
        type=int,
        default=0,
        help="plant each fault of one layer N times, in seeded random layers and not in the middle",
    )
    parser.usage = "%(prog)s [options]"
    add_options(
        parser,
        "qg_",
        ("model", "quant", "engine"),
        matrix=options.MATRIX,
        drift={k: v for k, v in options.DRIFT.items() if k not in _NOT_HERE},
        throughput={k: v for k, v in options.THROUGHPUT.items() if k not in _NOT_HERE},
        accuracy=options.ACCURACY,
        run={name: options.RUN[name] for name in ("out", "allow-inconclusive")},
    )
    parsed = parser.parse_args(argv)
    if not 0 <= parsed.random_layers <= 1000:
        raise InputError(f"--random-layers takes a count up to 1000, not {parsed.random_layers}")
    trials = [t for one in _chosen(parsed.only) for t in one.in_random_layers(parsed.random_layers)]
    settings = Settings.of(parsed)
    matrix = settings.matrix(detect_label)
    variants = list(matrix.variants.values())
    out = settings.out / "selftest"
    status, stored, sound = terminal_status(), [], True
    _save(out, [])
    # Beside the results: a temporary folder may be too small for a model.
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=out) as scratch:
        for variant in [v for v in variants if not v.is_reference] or variants:
            failing, findings = settings.failing_verdicts, []
            selftest = SelfTest(matrix, variant, Path(scratch), out, status, failing)
            try:
                if not all(trial.timed for trial in trials):
                    selftest.record()
            except QuantgateError as error:
                status.say(f"{variant.id} cannot be tested: {error}")
                sound = False
                continue
            for number, trial in enumerate(trials, 1):
                finding = selftest.run(trial)
                findings.append(finding)
                status.say(f"{variant.id}, {number}/{len(trials)}: {trial.name}: {finding.outcome}")
                row = {"variant": variant.id, "change": trial.name, "harmless": trial.harmless}
                stored.append(row | {k: v for k, v in vars(finding).items() if k != "trial"})
                _save(out, stored)
            print("\n".join(["", variant.id, *_lines(findings)]), flush=True)
            sound &= _is_sound(findings)
    print(f"Reasons and figures: {shown(out / 'selftest.json')}")
    return 0 if sound else 1


def _chosen(only: str | None) -> list[Trial]:
    names = [name.strip().lower() for name in only.split(",")] if only else [*TRIALS]
    for name in names:
        if name not in TRIALS:
            raise InputError(f"unknown change {name!r}. {nearest(name, TRIALS)}")
    return [TRIALS[name] for name in dict.fromkeys(names)]


def _is_sound(findings: Sequence[Finding]) -> bool:
    seen = {finding.outcome for finding in findings}
    # A changed template is `invalid` at any threshold, so it shows nothing about the gates.
    has_failed = any(finding.verdict == "fail" for finding in findings)
    is_blind = not has_failed and ("missed" in seen or not seen & {"quiet", "caught"})
    return not is_blind and not seen & {"false alarm", "error"}


def _lines(findings: Sequence[Finding]) -> Iterator[str]:
    yield from table_lines(_HEADS, [*map(_row, findings)], sys.stdout.isatty())
    for one in findings:
        name, preset = one.trial.name, one.trial.preset
        if one.trial.timed or one.outcome in ("false alarm", "error", "not applicable"):
            yield printable(f"{name}: {one.reason}")
        if preset and one.outcome == "missed":
            yield f"{name}: the drift preset {preset} is made to catch this."
        if one.suspect_is_right is False:
            yield printable(f"{name}: the first suspect was {one.suspect or 'nothing'}")
    if judged := [f.suspect_is_right for f in findings if f.suspect_is_right is not None]:
        yield f"The first suspect was right for {sum(judged)} of {len(judged)} faults."
    count = [finding.outcome for finding in findings].count
    yield (
        f"Caught {count('caught')} of {count('caught') + count('missed')} faults; falsely flagged "
        f"{count('false alarm')} of {count('false alarm') + count('quiet')} harmless changes."
    )


def _row(finding: Finding) -> list[str]:
    get, layer = finding.metrics.get, layer_of(finding.planted_in)
    kl, accepted = get("kl"), get("accepted_kl")
    place = "" if layer is None else f" (layer {layer})"
    return [
        f"{finding.trial.name}: {finding.trial.about}{place}",
        nats(kl),
        times(kl / accepted if kl and accepted else None),
        nats(get("own_logprob_shift")),
        nats(get("decode_gap")),
        times(get("layer_trace")),
        {True: "right", False: "wrong", None: "-"}[finding.suspect_is_right],
        finding.verdict,
        finding.outcome,
    ]


def _save(out: Path, trials: list[dict[str, Any]]) -> None:
    document = {"format": "quantgate-selftest", "version": 1, "trials": trials}
    text = json.dumps(document, indent=1, allow_nan=False)
    Output.SELFTEST.write(out / "selftest.json", text + "\n")
