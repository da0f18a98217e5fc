"""The folders of a run, and the command that would repeat it."""

import shlex
from pathlib import Path

import pytest

from quantgate.matrix.sources import resolve_path
from quantgate.options import CONFIG_NAME, DEFAULT_OUT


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
    return shlex.join([*(word for word in words if word != "--snapshot-update"), *more])
