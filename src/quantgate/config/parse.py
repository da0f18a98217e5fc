"""Reads TOML into typed tables, with errors that name the place, and resolves the paths in it."""

import os
import re
import shutil
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from quantgate.config.schema import MatrixFile
from quantgate.errors import InputError, located, nearest
from quantgate.text import read_text

T = TypeVar("T")

_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)


def parse_matrix(path: Path) -> MatrixFile:
    """Read and validate a matrix file."""
    text = read_text(path, max_characters=1_000_000)
    try:
        data = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    for key, kind in _fields(_type_info(MatrixFile)).items():
        # `[drift]` is accepted for a single `[[drift]]`.
        if isinstance(kind, inspect.ListType) and isinstance(data.get(key), dict):
            data[key] = [data[key]]
    with located(path):
        return convert(data, MatrixFile)


def convert(data: object, kind: type[T]) -> T:
    """Validate plain data as `kind`. An error names the key, and suggests a correction."""
    _refuse_unknown_keys(data, _type_info(kind), "")
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        place = place.rstrip("`")
        problem = problem.replace(" | null", "")  # TOML has no way to write one.
        name_rule = "use up to 64 letters, digits, dots, dashes and underscores"
        problem = re.sub("Expected `str` matching regex .*", name_rule, problem)
        if place.endswith(("_drop", "agreement", "alpha", "attainment", "false_alarms")):
            problem += " (a fraction, so 0.02 is 2%)"
        elif place.endswith("put_len"):
            problem += ". Give one number, or a range such as { min = 64, max = 512 }"
        elif "request_rate" in place:
            problem += '. Give requests a second, a list of them, "sweep" or "logged". '
            problem += "For no limit, use `concurrency`"
        elif ".slo." in f".{place}":
            problem += ". Give a number of seconds, such as 0.5"
        place = re.sub(r"budget\[\.{3}]", "a [budget] table", place).replace("[...]", "")
        place = re.sub(r"\[(\d+)]", lambda match: f" #{int(match[1]) + 1}", place)
        raise InputError(f"{place.replace('.', ', ')}: {problem}" if place else problem) from None


def parse_value(text: str) -> Any:
    """A value typed on the command line: TOML where it reads as TOML, otherwise a string."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _fields(kind: inspect.Type) -> dict[str, inspect.Type]:
    if isinstance(kind, inspect.StructType | inspect.DataclassType):
        return {f.name: f.type for f in kind.fields}
    return {}


def _refuse_unknown_keys(data: object, kind: inspect.Type, place: str) -> None:
    fields = _fields(kind)
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            _refuse_unknown_keys(data, member, place)
    elif isinstance(kind, inspect.ListType) and isinstance(data, list):
        for number, item in enumerate(data, 1):
            _refuse_unknown_keys(item, kind.item_type, f"{place} #{number}")
    elif isinstance(kind, inspect.DictType) and isinstance(data, dict):
        for key, item in data.items():
            if isinstance(kind.key_type, inspect.LiteralType) and key not in kind.key_type.values:
                known = map(str, kind.key_type.values)
                raise InputError(f"unknown key {key!r} in {place}. {nearest(key, known)}")
            _refuse_unknown_keys(item, kind.value_type, f"{place}.{key}")
    elif fields and isinstance(data, dict):
        for key, item in data.items():
            if key not in fields:
                where = f" in {place}" if place else ""
                hint = " Engine arguments go under `args`." if "args" in fields else ""
                raise InputError(f"unknown key {key!r}{where}. {nearest(key, fields)}{hint}")
            _refuse_unknown_keys(item, fields[key], f"{place}, {key}" if place else key)


# `name`, `owner/name` or `owner/name/FILE.gguf`.
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*(/\w[\w./-]*\.gguf)?)?", re.ASCII)
_FILE_NAME = re.compile(r"([^/]*/)?[^/]*\.(gguf|jsonl?|[ct]sv|txt|parquet)", re.IGNORECASE)


def resolve_path(text: str, base: Path) -> Path:
    # Links are kept: a link's name keys the snapshots, and a virtual environment's python is one.
    return Path(os.path.normpath(base / Path(text).expanduser()))


def resolve_source(text: str, base: Path, what: str) -> str:
    """The absolute path, if `text` names something on disk; otherwise the Hub id."""
    path = resolve_path(text, base)
    if text and path.exists():
        return str(path)
    if _HUB_ID.fullmatch(text) and not _FILE_NAME.fullmatch(text):
        return text
    raise InputError(f"{what} {text!r} is not a Hub id, and there is nothing at {path}")


def resolve_program(text: str, base: Path) -> str:
    """The path of a program, from PATH if `text` is a bare name. It need not exist yet."""
    return str(resolve_path(text, base)) if "/" in text else shutil.which(text) or text
