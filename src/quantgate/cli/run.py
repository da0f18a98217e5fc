"""`quantgate run`: the shipped benchmarks, from any folder.

# Details

A run writes `results.json` and the engines' logs in `--out`. The sampling options apply to timed
rounds only: drift sets its own, and a task's are in its table. Under pytest, each option but
`--snapshot-update` and `-k` has the prefix `--qg-`.
"""

import atexit
import gc
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path

import pytest

from quantgate.cli.arguments import add_options
from quantgate.config import options
from quantgate.config.settings import Settings
from quantgate.errors import InputError
from quantgate.files import shipped_root
from quantgate.store.recorder import Recorder

_NO_REMOTE_WORKERS = (
    "workers given by --tx need tests of their own: run `quantgate init`, give each host a copy "
    "of the project, and call pytest"
)


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.usage = "%(prog)s [options] [pytest options]"
    parser.epilog = (
        "Any other option goes to pytest, such as -x. Exits with 0 only if every check was made, "
        "and none failed or was inconclusive."
    )
    parser.add_argument(
        "--snapshot-update",
        action="store_true",
        help="record the builds, in place of checking them",
    )
    parser.add_argument("-k", metavar="TEXT", help="only the checks that match, as in -k drift")
    add_options(parser, "qg_", options.COMMON, **options.GROUPS)
    try:
        parsed, rest = parser.parse_known_args(argv)
    except SystemExit as stop:
        if stop.code:
            _supersede_results(argv, "The run was refused: its command line is wrong.")
        raise
    if any(word.partition("=")[0] == "--tx" for word in rest):
        _supersede_results(argv, _NO_REMOTE_WORKERS)
        raise InputError(_NO_REMOTE_WORKERS)
    settings = Settings.of(parsed)
    root = shipped_root()
    # The installed package is not ours to write to.
    sys.dont_write_bytecode = True
    # Collecting the garbage of torch's modules at exit takes seconds, and frees nothing that lasts.
    atexit.register(gc.freeze)
    return pytest.main(
        [
            # An ini file and a root of our own keep the test ids the same in every folder, and
            # keep out the settings of whatever project this is run in.
            f"--config-file={Path(__file__).with_name('pytest.ini')}",
            f"--rootdir={root}",
            f"--confcutdir={root / 'benchmarks'}",
            f"--override-ini=cache_dir={settings.project / '.pytest_cache'}",
            f"--qg-launched-as={shlex.join(['quantgate', 'run', *argv])}",
            str(root / "benchmarks"),
            *settings.words("--qg-"),
            *(["--snapshot-update"] if parsed.snapshot_update else []),
            *([] if parsed.k is None else ["-k", parsed.k]),
            *rest,
        ]
    )


def _supersede_results(argv: list[str], problem: str) -> None:
    """Void the last results, for a run that is refused before pytest starts."""
    if not {"--collect-only", "--co"}.intersection(argv):
        given = {name: options.value_in(argv, f"--{name}") for name in ("config", "out")}
        Recorder(Settings.at(given, Path.cwd()).out).supersede(problem)
