"""From TOML to typed tables, with errors that name the place and the nearest key."""

import re
import tomllib
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from quantgate.config.schema import MatrixFile
from quantgate.errors import InputError, nearest
from quantgate.text import read_text

T = TypeVar("T")


def parse_matrix(path: Path) -> MatrixFile:
    text = read_text(path, max_characters=1_000_000)
    try:
        data = tomllib.loads(text)
        for key, kind in _fields(inspect.type_info(MatrixFile)).items():
            # `[drift]` is accepted for a single `[[drift]]`.
            if isinstance(kind, inspect.ListType) and isinstance(data.get(key), dict):
                data[key] = [data[key]]
        return convert(data, MatrixFile)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def convert(data: object, kind: type[T]) -> T:
    _refuse_unknown_keys(data, inspect.type_info(kind), "")
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        if "matching regex" in problem:
            problem = "use up to 64 letters, digits, dots, dashes and underscores"
        elif place.rstrip("`").endswith(("_drop", "agreement", "alpha", "false_alarms")):
            problem += " (a fraction, so 0.02 is 2%)"
        place = re.sub(r"budget\[\.{3}]", "a [budget] table", place).replace("[...]", "")
        place = re.sub(r"\[(\d+)]", lambda match: f" #{int(match[1]) + 1}", place.rstrip("`"))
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
    if isinstance(kind, inspect.ListType) and isinstance(data, list):
        for number, item in enumerate(data, 1):
            _refuse_unknown_keys(item, kind.item_type, f"{place} #{number}")
    elif isinstance(kind, inspect.DictType) and isinstance(data, dict):
        for key, item in data.items():
            if isinstance(kind.key_type, inspect.LiteralType) and key not in kind.key_type.values:
                known = map(str, kind.key_type.values)
                raise InputError(f"unknown key {key!r} in {place}. {nearest(key, known)}")
            _refuse_unknown_keys(item, kind.value_type, f"{place}.{key}")
    elif (fields := _fields(kind)) and isinstance(data, dict):
        for key, item in data.items():
            if key not in fields:
                where = f" in {place}" if place else ""
                hint = " Engine arguments go under `args`." if "args" in fields else ""
                raise InputError(f"unknown key {key!r}{where}. {nearest(key, fields)}{hint}")
            _refuse_unknown_keys(item, fields[key], f"{place}, {key}" if place else key)
