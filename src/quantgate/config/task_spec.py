"""`[[tasks]]` and `[accuracy]` in the matrix file."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from msgspec import structs

from quantgate.accuracy.tasks.languages import language_code
from quantgate.config.paths import resolve_path, resolve_source
from quantgate.config.schema import BUILT_IN as BUILT_IN
from quantgate.config.schema import AccuracyRule as AccuracyRule
from quantgate.config.schema import TaskSpec as TaskSpec
from quantgate.config.schema import as_list
from quantgate.errors import InputError, nearest

SCORERS = ("exact", "numeric", "choice", "chrf", "json")
_REASONING = ("gsm8k", "math500", "gpqa")
# The keys that only some kinds of task take.
_ONLY_FOR = {
    "shots": _REASONING,
    "shots_data": _REASONING,
    "src": ("translation",),
    "tgt": ("translation",),
    "column": ("translation",),
    "references": ("translation",),
    "reference_column": ("translation",),
    "templates": ("health_literacy",),
    "template": ("own", "translation"),
    "template_file": ("own", "translation"),
    "scorer": ("own",),
    "answer_column": ("own",),
    "id_column": ("own",),
}


def pair_count(spec: TaskSpec) -> int:
    """How many tasks `spec` stands for, without looking for its files."""
    sides = (as_list(side or "en") for side in (spec.src, spec.tgt))
    return sum(src != tgt for src, tgt in product(*sides)) or 1


def expand_task(spec: TaskSpec, base: Path) -> Iterator[TaskSpec]:
    """Check `spec`, and resolve its paths. Translation becomes one task for each language pair."""
    try:
        _check(spec)
        if spec.kind != "translation":
            yield _resolved(spec, base, {})
            return
        sources, targets = (
            map(language_code, as_list(side or "en")) for side in (spec.src, spec.tgt)
        )
        pairs = [pair for pair in dict.fromkeys(product(sources, targets)) if pair[0] != pair[1]]
        if not pairs:
            raise InputError("set `src` and `tgt` to two different languages")
        for src, tgt in pairs:
            pair = structs.replace(
                spec, name=f"{spec.name}-{src}-{tgt}", task=spec.kind, src=src, tgt=tgt
            )
            yield _resolved(pair, base, {"{src}": src, "{tgt}": tgt})
    except InputError as error:
        raise InputError(f"task {spec.name!r}: {error}") from None


def _check(spec: TaskSpec) -> None:
    if spec.task and spec.task not in BUILT_IN:
        raise InputError(f"{spec.task!r} is not a built-in task. {nearest(spec.task, BUILT_IN)}")
    if spec.kind == "own" and not (
        spec.data and spec.scorer and (spec.template or spec.template_file)
    ):
        raise InputError(
            f"it is not built in. {nearest(spec.name, BUILT_IN)} A task of your own needs "
            "`data`, `template` and `scorer` under [[tasks]] in the matrix file."
        )
    for key, kinds in _ONLY_FOR.items():
        if getattr(spec, key) and spec.kind not in kinds:
            raise InputError(f"`{key}` does not apply to it")
    if spec.template and spec.template_file:
        raise InputError("give `template` or `template_file`, not both")
    if spec.kind in ("translation", "health_literacy") and not spec.data:
        raise InputError("it needs `data`: a file, a folder or a data set on the Hub")
    if spec.scorer and spec.scorer.lower() not in SCORERS and ":" not in spec.scorer:
        raise InputError(
            f"unknown scorer {spec.scorer!r}. {nearest(spec.scorer, SCORERS)} "
            "A function of your own is FILE.py:NAME or MODULE:NAME."
        )
    spec.sampling_with()


def _resolved(spec: TaskSpec, base: Path, fill: dict[str, str]) -> TaskSpec:
    changes: dict[str, str] = {}
    for key in ("data", "shots_data", "references", "data_config", "column", "reference_column"):
        if isinstance(text := getattr(spec, key), str):
            for placeholder, value in fill.items():
                text = text.replace(placeholder, value)
            is_source = key in ("data", "shots_data", "references")
            changes[key] = resolve_source(text, base, key) if is_source else text
    for key in ("templates", "template_file"):
        if text := getattr(spec, key):
            changes[key] = str(resolve_path(text, base))
    file, _, function = (spec.scorer or "").rpartition(":")
    if file.endswith(".py"):
        changes["scorer"] = f"{resolve_path(file, base)}:{function}"
    return structs.replace(spec, **changes)
