"""The folders of a run, and the command that would repeat it."""

import shlex
from pathlib import Path

import pytest

from quantgate.config.matrix import default_matrix
from quantgate.config.options import CONFIG_NAME, DEFAULT_OUT
from quantgate.config.parse import parse_matrix
from quantgate.config.paths import resolve_path
from quantgate.config.settings import matrix_path
from quantgate.files import digest


def project_folder(config: pytest.Config) -> Path:
    """Where `quantgate.toml`, `snapshots` and the results are by default."""
    cwd = config.invocation_params.dir
    # Under `quantgate run`, pytest's root is inside the installed package.
    if config.option.qg_launched_as or (cwd / CONFIG_NAME).exists():
        return cwd
    return config.rootpath


def out_folder(config: pytest.Config) -> Path:
    return _folder(config, config.option.qg_out, DEFAULT_OUT)


def snapshot_folder(config: pytest.Config) -> Path:
    return _folder(config, config.option.qg_snapshots, "snapshots")


def history_folder(config: pytest.Config) -> Path | None:
    """Without loading the matrix: an xdist controller need not have the files that it names."""
    if given := config.option.qg_history:
        return resolve_path(given, config.invocation_params.dir)
    path = _matrix_file(config)
    named = parse_matrix(path).speed.history
    return resolve_path(named, path.parent) if named else None


def matrix_digest(config: pytest.Config) -> str:
    return digest(repr(parse_matrix(_matrix_file(config))))


def _matrix_file(config: pytest.Config) -> Path:
    found = matrix_path(config.option, config.invocation_params.dir, project_folder(config))
    return found or default_matrix()


def _folder(config: pytest.Config, given: str | None, default: str) -> Path:
    if given:
        return resolve_path(given, config.invocation_params.dir)
    return project_folder(config) / default


def command_with(config: pytest.Config, *more: str) -> str:
    """This run's command with more words. `--qg-` is dropped from them for `quantgate run`."""
    if launched := config.option.qg_launched_as:
        words = shlex.split(launched)
        more = tuple(word.replace("--qg-", "--") for word in more)
    else:
        words = ["pytest", *map(str, config.invocation_params.args)]
    dropped = ["--snapshot-update", "--qg-accept-speed", "--accept-speed"]
    valued = ["-k"] * ("-k" in more)
    if "--snapshot-update" in more:  # Recording is no night of the history.
        valued += ["--qg-history", "--history"]
    kept = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word not in dropped and before not in valued and word.partition("=")[0] not in valued
    ]
    return shlex.join([*kept, *more])
