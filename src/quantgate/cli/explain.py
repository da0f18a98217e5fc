"""`quantgate explain`: confirms why a check fails, by running it again with changes.

# Details

It exits with 0 whatever it finds, except under `--git-bisect`. For each failed check:

1. It runs the check again.
2. It puts back all the arguments, variables and config keys that have changed. If that helps, it
   puts back up to eight of them one at a time. A secret, a path or a long value cannot be put back,
   since the snapshot does not hold it.
3. If no setting explains a drift failure, it runs the checkpoint on a second engine:
   `--other-engine`, or else one that is listed or installed. If that agrees with the snapshot, the
   fault is in your engine. If it agrees with this run, the fault is in the checkpoint or in
   something that both engines share. It also names the first block at which they differ.
4. It writes `quantgate-results/explain/BUILD/reproduce.py`, which needs only the engine, and exits
   with 1 while the fault is there. The script holds the one prompt whose logprobs moved most, but
   no secret and no question of a gated data set. There is none if that prompt alone stays near its
   noise.

For a build that passes, or fails only its budget, it gives each module's share of the KL. That
takes one backward pass, the `transformers` extra, and memory and free disk for the unquantized
model. The shares are of the weights alone, so the output says how much of the measured KL they
explain. Scales that AWQ or SmoothQuant moved between layers are undone first. It does not work on a
rotated checkpoint or a server.

`--pythons` and `--revisions` take at most four loads for eight entries, and skip one that cannot be
judged. `--git-bisect` exits with 0 for a pass, and with 1 for a failure or for a crash or a NaN
after the load. It exits with 125 for an engine that does not start or an `inconclusive` verdict,
and with 128, which stops the bisection, for a mistake in the command or the snapshots.
"""

import textwrap
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence

from quantgate.checkpoints.fetch import detect_label
from quantgate.cli.arguments import add_options, say, terminal_status
from quantgate.config import options
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.core.results import Check, CheckSpec
from quantgate.core.rule import RED
from quantgate.diagnose.explain import Explanation
from quantgate.diagnose.judge import (
    Judge,
    at_revision,
    first_bad,
    outcome,
    require_python,
    with_python,
)
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError, QuantgateError
from quantgate.masking import mask
from quantgate.report.figures import printable

# What `git bisect run` takes for each outcome, and for a reason to stop.
_GIT_STATUS, _GIT_ABORT = {"good": 0, "bad": 1, "skip": 125}, 128


def main(parser: ArgumentParser, argv: list[str]) -> int:
    if "--git-bisect" not in argv:
        return _run(parser, argv)
    # git would take the usual status of a mistake for a bad commit.
    try:
        return _run(parser, argv)
    except SystemExit as stop:
        return _GIT_ABORT if stop.code else 0
    except QuantgateError as error:
        say(f"quantgate: {error}")
    except Exception:
        traceback.print_exc()
    return _GIT_ABORT


def _run(parser: ArgumentParser, argv: list[str]) -> int:
    _declare(parser)
    parsed = parser.parse_args(argv)
    settings, status = Settings.of(parsed), terminal_status()
    matrix, out = settings.matrix(detect_label), settings.out / "explain"
    judge = Judge(matrix, settings.snapshots, out, status, settings.run_options())
    chosen = judge.select(parsed.k, settings.out / "results.json")
    if name := parsed.other_engine:
        is_own = any(variant.engine == name for variant in chosen)
        if is_own or engine_spec(name).weights is None:
            raise InputError(f"--other-engine takes another engine that loads weights, not {name}")

    def tell(text: str) -> None:
        status.say(printable(mask(f"Load {judge.loads}. {text}")))

    def judged(name: str, variant: Variant, planned: Sequence[CheckSpec]) -> Check:
        check = judge.judge(variant, planned)
        tell(f"{name}: {check.verdict}: {check.reason}")
        return check

    if parsed.git_bisect:
        variant, planned = _only(chosen)
        check = judged(variant.id, require_python(variant), planned)
        if check.verdict == "invalid" and check.remedy:
            raise InputError("no commit can be judged until the snapshots are in order")
        return _GIT_STATUS[outcome(check)]
    if names := _listed(parsed):
        variant, planned = _only(chosen)
        change = with_python if parsed.pythons else at_revision
        variants = [change(variant, name, settings.cwd) for name in names]
        found = first_bad(names, lambda at: judged(names[at], variants[at], planned))
        _print(f"{variant.id}, with {judge.loads} of the {len(names)} loaded: {found}")
        return 0
    ways = parsed.other_engine, not parsed.no_attribution
    explained = [Explanation(judge, v, *ways, tell).of(planned) for v, planned in chosen.items()]
    failures = [text for check, text in explained if check.verdict in RED]
    status.clear()
    for paragraph in failures or [text for _, text in explained]:
        _print(paragraph)
    return 0


def _declare(parser: ArgumentParser) -> None:
    parser.epilog = "It takes the options of `quantgate run`, and changes no snapshot or history."
    parser.usage = "%(prog)s [-k TEXT] [options]"
    parser.add_argument(
        "-k",
        metavar="TEXT",
        help="the checks whose name, KIND[BUILD-WORKLOAD], holds TEXT (default: those that failed "
        "in the last run, or else the drift checks)",
    )
    parser.add_argument(
        "--no-attribution",
        action="store_true",
        help="do not measure each module's share of the KL, which loads the unquantized model",
    )
    ways = parser.add_mutually_exclusive_group()
    ways.add_argument("--other-engine", metavar="NAME", help="the engine to compare with")
    ways.add_argument(
        "--pythons", nargs="+", metavar="PATH", help="bisect these interpreters, oldest first"
    )
    ways.add_argument(
        "--revisions",
        nargs="+",
        metavar="REV",
        help="bisect these revisions on the Hub, or local checkpoints, oldest first",
    )
    ways.add_argument(
        "--git-bisect",
        action="store_true",
        help="for `git bisect run`: judge once, and exit with 0, 1, or 125 if it cannot be judged",
    )
    # `run`'s command line can be reused as it is. Those in `NOT_FOR_EXPLAIN` do nothing.
    add_options(parser, **options.GROUPS)


def _listed(parsed: Namespace) -> list[str]:
    words = parsed.pythons or parsed.revisions or []
    names = [part.strip() for word in words for part in word.split(",") if part.strip()]
    if words and len(set(names)) < max(len(names), 2):
        raise InputError("bisecting takes two or more different entries, oldest first")
    return names


def _only(chosen: Mapping[Variant, list[CheckSpec]]) -> tuple[Variant, list[CheckSpec]]:
    if len(chosen) > 1:
        ids = ", ".join(variant.id for variant in chosen)
        raise InputError(f"bisecting is for one build. Choose it with -k, from {ids}")
    return next(iter(chosen.items()))


def _print(paragraph: str) -> None:
    text = printable(mask(paragraph))
    print(f"\n{textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)}")
