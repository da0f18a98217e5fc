"""The options of one run, and the matrix and folders that follow from them."""

import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from quantgate.config import options
from quantgate.config.entries import Detect
from quantgate.config.formats import UNKNOWN
from quantgate.config.matrix import Matrix, default_matrix, load_matrix
from quantgate.config.parse import (
    parse_matrix,
    parse_value,
    resolve_path,
    resolve_program,
    resolve_source,
)
from quantgate.config.quantizations import by_quantization, canonical, is_label
from quantgate.config.schema import Preset
from quantgate.config.selection import Selection, TaskOptions
from quantgate.errors import InputError, nearest
from quantgate.files import head_of
from quantgate.masking import remember


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options that say how the checks are run. The others are a part of the matrix."""

    quick: bool = False
    accept_files: bool = False
    accept_regression: bool = False
    accept_speed: bool = False
    # Whether builds are judged against their reference alone, with no snapshot of their own.
    is_standalone: bool = False
    show_outputs: bool = False
    # The verdicts that make the run fail.
    failing_verdicts: frozenset[str] = frozenset({"fail", "invalid", "inconclusive", "skipped"})
    # As I/N.
    shard: str | None = None
    # The name of an option that was given and is only for servers.
    serving_option: str | None = None
    # The run's command line, from which the commands that it suggests are made.
    command: Sequence[str] = ("quantgate", "run")


@dataclass(frozen=True)
class Settings:
    """What a command line, or the arguments of `quantgate.run`, asked for."""

    # The options that were given, by name with underscores.
    given: Mapping[str, Any]
    # Paths in options are relative to `cwd`. `project` holds the default files and folders.
    cwd: Path
    project: Path

    @classmethod
    def of(cls, parsed: Namespace, cwd: Path | None = None, root: Path | None = None) -> Self:
        values = {name: getattr(parsed, options.dest(name), None) for name in options.ALL}
        given = {k.replace("-", "_"): value for k, value in values.items() if value is not None}
        return cls.at(given, cwd or Path.cwd(), root)

    @classmethod
    def at(cls, given: Mapping[str, Any], cwd: Path, root: Path | None = None) -> Self:
        """For a run that starts in `cwd`, which may be a sub-folder. `root` is pytest's."""
        return cls(given, cwd, _project(cwd, root, has_config=bool(given.get("config"))))

    def words(self, prefix: str) -> Iterator[str]:
        """The options as words of a command line, each name after `prefix`."""
        for key, value in self.given.items():
            option = prefix + key.replace("_", "-")
            for one in value if isinstance(value, list) else [value]:
                yield option if one is True else f"{option}={one}"

    def run_options(self, command: Sequence[str] = ()) -> RunOptions:
        """The options for the runner. By default `command` is the equivalent `quantgate run`."""
        get = self.given.get
        return RunOptions(
            quick=bool(get("quick")),
            accept_files=bool(get("accept_files")),
            accept_regression=bool(get("accept_regression")),
            accept_speed=bool(get("accept_speed")),
            show_outputs=bool(get("show_outputs")),
            failing_verdicts=self.failing_verdicts,
            shard=get("shard"),
            serving_option=next(filter(get, ("concurrency", "request_rate")), None),
            command=command or ["quantgate", "run", *self.words("--")],
        )

    @property
    def is_strict(self) -> bool:
        return bool(self.given.get("strict"))

    @property
    def is_default_matrix(self) -> bool:
        """Whether the shipped matrix runs only for want of another."""
        is_chosen = self.given.get("config") or self.given.get("model")
        return not is_chosen and self.matrix_file == default_matrix()

    @property
    def matrix_file(self) -> Path:
        if chosen := self.given.get("config"):
            return resolve_path(chosen, self.cwd)
        own = self.project / options.CONFIG_NAME
        return own if os.path.lexists(own) else default_matrix()

    @property
    def out(self) -> Path:
        return self._folder("out", options.DEFAULT_OUT)

    @property
    def snapshots(self) -> Path:
        return self._folder("snapshots", "snapshots")

    @property
    def history(self) -> Path | None:
        """Found without loading the matrix, whose files an xdist controller may not have."""
        if chosen := self.given.get("history"):
            return resolve_path(chosen, self.cwd)
        named = parse_matrix(self.matrix_file).speed.history
        return resolve_path(named, self.matrix_file.parent) if named else None

    @property
    def allowed_verdicts(self) -> list[Literal["inconclusive", "skipped"]]:
        """The verdicts that an option lets through."""
        get = self.given.get
        allowed: list[Literal["inconclusive", "skipped"]] = []
        if get("allow_inconclusive"):
            allowed.append("inconclusive")
        if get("allow_skips") and not get("no_skips"):
            allowed.append("skipped")
        return [] if self.is_strict else allowed

    @property
    def failing_verdicts(self) -> frozenset[str]:
        """The verdicts that make the run fail."""
        return RunOptions.failing_verdicts.difference(self.allowed_verdicts)

    def matrix(self, detect: Detect, task_keys: Mapping[str, Any] | None = None) -> Matrix:
        """`detect` labels the checkpoints that need it. `task_keys` are set on each task."""
        if not self.given.get("config") and self.matrix_file == default_matrix():
            _refuse_misnamed_matrix(self.cwd)
        selection = _selection(self.given, self.cwd, task_keys or {}, detect)
        matrix = load_matrix(self.matrix_file, selection, detect)
        if self.given.get("accept_speed") and not matrix.history:
            raise InputError(
                "accept-speed needs a history: name its folder with the history option"
            )
        if self.is_default_matrix:
            warning = (
                f"There is no {options.CONFIG_NAME} in this folder or above it, so the shipped "
                "matrix ran. `quantgate init` writes one."
            )
            return replace(matrix, warnings=[warning])
        return matrix

    def matrix_offline(self) -> Matrix:
        """With its references, and with no checkpoint opened to detect its label."""
        matrix = self.matrix(lambda source, revision: UNKNOWN)
        return matrix.joined_by(matrix.standby)

    def _folder(self, option: str, default: str) -> Path:
        chosen = self.given.get(option)
        return resolve_path(chosen, self.cwd) if chosen else self.project / default


def matrix_above(start: Path) -> Path | None:
    """The nearest matrix file, in `start` or a folder above it."""
    files = (folder / options.CONFIG_NAME for folder in _upwards(start))
    return next((file for file in files if os.path.lexists(file)), None)


def _refuse_misnamed_matrix(start: Path) -> None:
    """Raise for a file that is named almost as the matrix file is, and would be passed over."""
    for file in (file for folder in _upwards(start) for file in folder.glob("*.[tT][oO][mM][lL]*")):
        if re.fullmatch(r"(?i)\.?quant[-_]?gate\.toml(\.txt)?", file.name):
            raise InputError(f"{file} is not read: rename it to {options.CONFIG_NAME}")


def _project(cwd: Path, root: Path | None, has_config: bool) -> Path:
    """The folder with the matrix file, or else pytest's root, or else the one with snapshots."""
    if root:
        found = [file.parent for file in map(matrix_above, (cwd, root)) if file]
        return next((folder for folder in (cwd, root, *found) if folder in found), root)
    if has_config and _has_snapshots(cwd):
        return cwd
    file = matrix_above(cwd)
    return file.parent if file else next(filter(_has_snapshots, _upwards(cwd)), cwd)


def _upwards(start: Path) -> Iterator[Path]:
    """As far as the top of the git repository. A submodule, whose `.git` is a file, is within."""
    for folder in (start, *start.parents):
        yield folder
        if os.path.isdir(folder / ".git"):  # noqa: PTH112 (`Path.is_dir` can raise)
            return


def _has_snapshots(folder: Path) -> bool:
    return any(b'"quantgate-' in head_of(path) for path in folder.glob("snapshots/*/*/*/*.json"))


def _selection(
    given: Mapping[str, Any], cwd: Path, task: Mapping[str, Any], detect: Detect
) -> Selection:
    remember(given)  # Before an error can quote an option.
    variant = _subset(
        given, ["revision", "python", "timeout", "trust-remote-code", "trace", "price-per-hour"]
    )
    if not 0 < variant.get("price_per_hour", 1) <= 1e9:
        raise InputError(f"the price per hour must be above 0, not {variant['price_per_hour']}")
    if given.get("reference_engine"):
        variant["reference_engine"] = given["reference_engine"].lower()
    if given.get("adapter"):
        variant["adapter"] = resolve_source(given["adapter"], cwd, "adapter")
    if "python" in variant:
        variant["python"] = resolve_program(variant["python"], cwd)
    if not 0 < variant.get("timeout", 1) <= 1e7:
        raise InputError(
            f"the timeout must be a positive number of seconds, not {variant['timeout']}"
        )
    drift = _subset(given, options.DRIFT.keys() - {"preset", "accept-files", "trace", "quick"})
    if "prompts" in drift:
        drift["task"] = None
    if "prompt_seed" in drift:
        drift |= {"subset": "random", "subset_seed": drift.pop("prompt_seed")}
    if "prompts" in drift:
        drift["prompts"] = str(resolve_path(drift["prompts"], cwd))
    history, builder = given.get("history"), given.get("builder_python")
    checkpoints = [_checkpoint(text, cwd) for text in given.get("checkpoint", [])]
    labelled = [(label, source) for label, source in dict.fromkeys(checkpoints) if label]
    # Several checkpoints of one quantization are told apart by name, as unlabelled ones are.
    counts = Counter(label for label, _ in labelled)
    named = {
        resolve_source(source, cwd, "checkpoint"): canonical(label)
        for label, source in checkpoints
        if not label or counts[label] > 1
    }
    single = [(label, source) for label, source in labelled if counts[label] == 1]
    quantizations = map(canonical, _split(given.get("quant", [])))
    return Selection(
        engines=[name.lower() for name in _split(given.get("engine", []))],
        models=[resolve_source(model, cwd, "model") for model in given.get("model", [])],
        quantizations=[name for name in quantizations if name not in named.values()],
        presets=[*dict.fromkeys(map(_preset_named, _split(given.get("preset", []))))],
        checkpoints={
            name: resolve_source(source, cwd, "checkpoint")
            for name, source in by_quantization(single, "checkpoint").items()
        },
        unlabelled={source: label or detect(source, None) for source, label in named.items()},
        args={key.replace("-", "_"): parse_value(text) for key, text in _pairs(given, "arg")},
        variant=variant,
        drift=drift,
        throughput=_throughput_keys(given, cwd),
        tasks=TaskOptions(
            names=_split(given.get("task", [])),
            keys={**_subset(given, options.TASK_DATA), **task},
            cwd=cwd,
        ),
        only_engines=given.get("only_engines", ()),
        reference=given.get("reference"),
        builder_python=builder and resolve_program(builder, cwd),
        history=history and str(resolve_path(history, cwd)),
    )


def _throughput_keys(given: Mapping[str, Any], cwd: Path) -> dict[str, Any]:
    """A file that is named as an option replaces the keys that it cannot stand beside."""
    keys = _subset(
        given,
        options.THROUGHPUT.keys() - {"show-outputs", "history", "accept-speed", "price-per-hour"},
    )
    if file := keys.pop("throughput_prompts", None):
        path = str(resolve_path(file, cwd))
        keys = {"input_len": None, "lengths": None, "prompts": path, **keys}
    if file := keys.get("lengths"):
        replaced = dict.fromkeys(("prompts", "input_len", "output_len"))
        keys = {**replaced, **keys, "lengths": str(resolve_path(file, cwd))}
    for key in ("input_len", "output_len", "shared_prefix"):
        if keys.get(key) is not None:
            text = str(keys[key])
            ends = re.fullmatch(r"(\d+) *[-,] *(\d+)", text)
            keys[key] = {"min": int(ends[1]), "max": int(ends[2])} if ends else parse_value(text)
    for key in ("concurrency", "request_rate"):
        if keys.get(key, "sweep") not in ("sweep", "logged"):
            keys[key] = [parse_value(level) for level in _split([keys[key]])]
    if "slo" in keys:
        pairs = _pairs({"slo": _split(keys["slo"])}, "slo")
        keys["slo"] = {key: parse_value(text) for key, text in pairs}
    return keys


def _checkpoint(text: str, cwd: Path) -> tuple[str, str]:
    """Its label, which may be empty, and its source. A folder's own name may hold "="."""
    label, equals, source = text.partition("=")
    if not equals or not is_label(label) or os.path.lexists(resolve_path(text, cwd)):
        return "", text
    return label.strip(), source


def _preset_named(text: str) -> str:
    name = text.lower().replace("_", "-")
    if name not in get_args(Preset):
        raise InputError(f"unknown preset {text!r}. {nearest(name, get_args(Preset))}")
    return name


def _subset(given: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    keys = {name.replace("-", "_") for name in names}
    return {key: value for key, value in given.items() if key in keys}


def _split(values: list[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",")]


def _pairs(given: Mapping[str, Any], name: str) -> Iterable[tuple[str, str]]:
    for text in given.get(name, []):
        key, _, value = text.partition("=")
        if not key or not value:
            raise InputError(f"{name} takes {options.ALL[name]['metavar']}, not {text!r}")
        yield key.strip(), value
