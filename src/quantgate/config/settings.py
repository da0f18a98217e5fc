"""From parsed options to a matrix."""

from argparse import Namespace
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from quantgate.config import options
from quantgate.config.matrix import Matrix, load_matrix
from quantgate.config.parse import parse_value
from quantgate.config.paths import resolve_path, resolve_program, resolve_source
from quantgate.config.quantizations import quantization_named
from quantgate.config.selection import Selection, TaskOptions
from quantgate.engines.registry import check_engines, engine_spec
from quantgate.errors import InputError


def matrix_path(parsed: Namespace, cwd: Path, project: Path) -> Path | None:
    """None for the shipped matrix."""
    if chosen := _given(parsed, ["config"]).get("config"):
        return resolve_path(chosen, cwd)
    return path if (path := project / options.CONFIG_NAME).exists() else None


def matrix_from(
    parsed: Namespace, cwd: Path, project: Path, task: Mapping[str, Any] | None = None
) -> Matrix:
    """Paths in options are relative to `cwd`; `quantgate.toml` is looked for in `project`."""
    matrix = load_matrix(matrix_path(parsed, cwd, project), _selection(parsed, cwd, task or {}))
    check_engines(matrix)
    if _given(parsed, ["accept-speed"]) and not matrix.speed.history:
        raise InputError("accept-speed needs a history: name its folder with the history option")
    if _given(parsed, ["concurrency"]):
        for variant in matrix.variants.values():
            if not engine_spec(variant.engine).streams:
                raise InputError(
                    f"concurrency is for llamacpp and openai; {variant.engine} does not stream"
                )
    return matrix


def _selection(parsed: Namespace, cwd: Path, task: Mapping[str, Any]) -> Selection:
    given = _given(parsed, options.MATRIX)
    variant = _given(parsed, ["revision", "python", "timeout", "trust-remote-code"])
    if "python" in variant:
        variant["python"] = resolve_program(variant["python"], cwd)
    if not 0 < variant.get("timeout", 1) <= 1e7:
        raise InputError(
            f"the timeout must be a positive number of seconds, not {variant['timeout']}"
        )
    drift = _given(parsed, options.DRIFT)
    if "prompts" in drift:
        drift["task"] = None
    speed = _given(parsed, options.THROUGHPUT.keys() - {"show-outputs", "history", "accept-speed"})
    history = _given(parsed, ["history"]).get("history")
    if "throughput_prompts" in speed:
        speed = {"input_len": None, "prompts": speed.pop("throughput_prompts"), **speed}
    if "concurrency" in speed:
        speed["concurrency"] = [parse_value(level) for level in _split([speed["concurrency"]])]
    for workload in (drift, speed):
        if "prompts" in workload:
            workload["prompts"] = str(resolve_path(workload["prompts"], cwd))
    return Selection(
        engines=[name.lower() for name in _split(given.get("engine", []))],
        models=[resolve_source(model, cwd, "model") for model in given.get("model", [])],
        quantizations=[quantization_named(name).name for name in _split(given.get("quant", []))],
        checkpoints={
            quantization_named(name).name: resolve_source(source, cwd, "checkpoint")
            for name, source in _pairs(given, "checkpoint")
        },
        args={key.replace("-", "_"): parse_value(text) for key, text in _pairs(given, "arg")},
        variant=variant,
        drift=drift,
        throughput=speed,
        tasks=TaskOptions(
            names=_split(_given(parsed, ["task"]).get("task", [])),
            keys={**_given(parsed, options.TASK_DATA), **task},
            cwd=cwd,
        ),
        history=history and str(resolve_path(history, cwd)),
    )


def _given(parsed: Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name.replace("-", "_"): getattr(parsed, options.dest(name), None) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _split(values: list[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",")]


def _pairs(given: dict[str, Any], name: str) -> Iterable[tuple[str, str]]:
    for text in given.get(name, []):
        key, _, value = text.partition("=")
        if not key or not value:
            raise InputError(f"{name} takes {options.MATRIX[name]['metavar']}, not {text!r}")
        yield key.strip(), value
