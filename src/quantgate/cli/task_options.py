"""Options that set a task's keys, each under the key's own name."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from quantgate.accuracy.tasks.base import Task
from quantgate.accuracy.tasks.languages import LANGUAGES
from quantgate.accuracy.tasks.registry import make_task
from quantgate.config import options
from quantgate.config.options import option
from quantgate.config.parse import parse_matrix
from quantgate.config.schema import MatrixFile
from quantgate.config.selection import Selection
from quantgate.config.task_list import from_command_line, named_task, select_tasks
from quantgate.config.task_spec import BUILT_IN
from quantgate.errors import InputError

NAMES = f"{', '.join(BUILT_IN)}, or a task of the matrix file"
_GROUPS: dict[str, dict[str, dict[str, Any]]] = {
    "data": {
        **options.TASK_DATA,
        "data-config": option("the data set's configuration", "NAME"),
        "split": option("the data set's split", "NAME"),
        "subset": option("with --limit: `first` (default) or `random`", "HOW"),
        "subset-seed": option("seeds a random subset", "N", int),
        "column": option("the column to translate: a name, or a number if there is no header", "C"),
    },
    "prompting": {
        "shots": option("worked examples to show first", "N", int),
        "shots-data": option("where they come from (default: the training split)", "SOURCE"),
        "system": option("a system message", "TEXT"),
        "template-file": option("a prompt template, for translation or a task of your own", "FILE"),
        "templates": option("a folder with a template for each health-literacy label", "DIR"),
        "no-chat": options.flag("send plain text, with no chat template"),
    },
    "translation": {
        "src": option("the language to translate from (default: en)", "CODE[,CODE...]"),
        "tgt": option("the language to translate into (default: en)", "CODE[,CODE...]"),
        "references": option("reference translations row by row, or bf16's outputs.tsv", "FILE"),
        "reference-column": option("the column that holds them", "C"),
    },
    "sampling": {
        "max-tokens": option("the longest answer", "N", int),
        **options.SAMPLING,
        "seed": option("run N is seeded with this plus N", "N", int),
        "runs": option("how many runs", "N", int),
        "stop": option("end an answer before this text; may be repeated", "TEXT", many=True),
        "repetition-penalty": option("1 is none", "X", float),
        "frequency-penalty": option("0 is none", "X", float),
        "presence-penalty": option("0 is none", "X", float),
    },
}
_PREFIX = "task_key_"


def add(parser: ArgumentParser, *titles: str) -> None:
    for title in titles:
        group = parser.add_argument_group(title)
        for name, spec in _GROUPS[title].items():
            group.add_argument(f"--{name}", dest=_PREFIX + name.replace("-", "_"), **spec)


def given(parsed: Namespace) -> dict[str, Any]:
    values = {k.removeprefix(_PREFIX): v for k, v in vars(parsed).items() if k.startswith(_PREFIX)}
    keys = {key: value for key, value in values.items() if value is not None}
    if keys.pop("no_chat", False):
        keys["chat"] = False
    for key in {"src", "tgt"} & keys.keys():
        keys[key] = keys[key].split(",")
    for key in {"column", "reference_column"} & keys.keys():
        keys[key] = int(keys[key]) if keys[key].isdecimal() else keys[key]
    return keys


def matrix_file(parsed: Namespace) -> tuple[MatrixFile, Path]:
    """For commands that run no engine: the file's tasks and rules, if there is a file."""
    path = Path(parsed.config or options.CONFIG_NAME).absolute()
    return parse_matrix(path) if parsed.config or path.exists() else MatrixFile(), path


def task_for_grading(parsed: Namespace, name: str, file: Path) -> Task:
    """Grading needs no input data, and a translation's languages may come from its folder."""
    matrix, path = matrix_file(parsed)
    keys = {**from_command_line(given(parsed), Path.cwd()), "data": str(file.absolute())}
    if named_task(name, matrix).kind == "translation":
        pair = file.absolute().parent.name.lower().split("-")
        if len(pair) == 2 and set(pair) <= LANGUAGES.keys():
            keys = {"src": pair[0], "tgt": pair[1], **keys}
        elif "tgt" not in keys:
            raise InputError(f"{file} is not in a SRC-TGT folder: pass --src and --tgt")
    specs = select_tasks(matrix, path, Selection(tasks=[name], task=keys))
    if len(specs) > 1:
        raise InputError(f"{file} holds one language pair: pass one --src and one --tgt")
    return make_task(next(iter(specs.values())))
