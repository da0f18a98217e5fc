"""`quantgate.run` and `quantgate.check`: the checks from Python, without pytest.

# What is public

These keep working in later releases: the commands and their options, the matrix keys,
`QUANTGATE_CACHE`, the stored formats, test ids such as
`test_drift[vllm-SmolLM2-135M-Instruct-gptq-default]`, the fixtures, the names on this page, and the
entry points `quantgate.engines` and `quantgate.engine_specs`.

Every submodule is internal, and the wording of messages and reports may change.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec import structs

from quantgate.checkpoints.fetch import detect_label
from quantgate.config import options as declared
from quantgate.config.settings import Settings
from quantgate.core.results import CheckSpec, Kind
from quantgate.errors import InputError, nearest
from quantgate.progress import silent
from quantgate.runner.runner import Runner
from quantgate.standalone.check import OPTIONS, check_targets
from quantgate.store.recorder import FAILED, Recorder
from quantgate.store.results import Results
from quantgate.store.snapshots import Store

# The shipped tests, in their running order. Checks get the ids that `quantgate run` gives them.
_TESTS: dict[Kind, str] = {
    "accuracy": "test_accuracy",
    "drift": "test_drift",
    "speed": "test_throughput",
}


def run(
    config: str | os.PathLike[str] | None = None,
    *,
    kinds: Iterable[str] | None = None,
    update: bool = False,
    **options: Any,
) -> Results:
    """Run the checks of a matrix, write `results.json`, and return the results.

    `kinds` chooses among "drift", "speed" and "accuracy". `update` records snapshots, as
    `--snapshot-update` does. `options` are those of `quantgate run`, with underscores. One that may
    be repeated takes a list, and `arg` and `checkpoint` also take a dict.

    The result has the fields of `results.json` as attributes, and `ok`, which is true if the
    command would exit with 0. A failed check is a result. A run that cannot start raises
    `InputError`.
    """
    # The folder comes first, so that a run that is refused for another option is recorded too.
    places = _given({"config": config, "out": options.get("out")})
    with closing(Recorder(Settings.at(places, Path.cwd()).out)) as recorder:
        recorder.claim()
        try:
            settings = Settings.at(_given({"config": config, **options}), Path.cwd())
            recorder.results.allowed += settings.allowed_verdicts
            matrix = settings.matrix(detect_label)
            store = Store(settings.snapshots, settings.out, matrix.history)
            with Runner(matrix, store, options=settings.run_options()) as runner:
                chosen = _kinds(kinds)
                if kinds is not None:
                    recorder.results.warnings += _kinds_without_work(runner, settings, chosen)
                _run_checks(runner, recorder, chosen, update)
        except InputError as error:
            recorder.refuse(str(error))
            raise
        verdicts = {check.verdict for check in recorder.results.checks}
        status = FAILED if verdicts & settings.failing_verdicts else 0
        recorder.finish(status, all_skipped=verdicts == {"skipped"})
    return recorder.results


def check(
    *targets: str | os.PathLike[str], card: str | os.PathLike[str] | None = None, **options: Any
) -> Results:
    """Say whether checkpoints are sound, as `quantgate check` does, and return the results.

    `options` are those of that command, with underscores. No snapshot is read or written.
    """
    given = _given(options)
    if unused := sorted(given.keys() - {name.replace("-", "_") for name in OPTIONS}):
        raise InputError(f"{unused[0]} is an option of `run`, and has no effect on a check")
    settings, file = Settings.at(given, Path.cwd()), Path(card) if card else None
    return check_targets([*map(str, targets)], settings, file, silent)


def _run_checks(runner: Runner, recorder: Recorder, kinds: list[Kind], update: bool) -> None:
    shard, ids = runner.shard(update, kinds)
    matrix = runner.matrix
    planned = {id_: [*map(_as_test, runner.plan(matrix.variants[id_], kinds))] for id_ in ids}
    if not any(planned.values()):
        raise InputError(f"{matrix.path} has no workload for {' or '.join(kinds)}")
    recorder.begin([*chain(*planned.values())], shard, matrix.history, matrix.warnings)
    for warning in recorder.results.warnings:
        logging.getLogger("quantgate").warning(warning)
    for id_, specs in planned.items():
        if specs:
            recorder.add(runner.run_build(matrix.variants[id_], specs, update, recorder.add))


def _as_test(spec: CheckSpec) -> CheckSpec:
    test = _TESTS[spec.kind]
    return structs.replace(spec, id=f"benchmarks/{test}.py::{test}[{spec.variant}-{spec.workload}]")


def _kinds_without_work(runner: Runner, settings: Settings, asked: list[Kind]) -> list[str]:
    """Refuse a kind that was asked for and would not be checked, or if skips may pass, warn."""
    found = [
        f"{runner.matrix.path} has no workload for {kind}: add one, or take it out of `kinds`"
        for kind in asked
        if not runner.workloads.names(kind)
    ]
    if found and "skipped" in settings.failing_verdicts:
        raise InputError(found[0])
    return found


def _kinds(kinds: Iterable[str] | None) -> list[Kind]:
    if kinds is None:
        return list(_TESTS)
    chosen = [kinds] if isinstance(kinds, str) else list(kinds)
    if not chosen:
        raise InputError("`kinds` is empty. Leave it out to run every kind.")
    if unknown := [kind for kind in chosen if kind not in _TESTS]:
        raise InputError(f"unknown kind {unknown[0]!r}. {nearest(str(unknown[0]), _TESTS)}")
    return [kind for kind in _TESTS if kind in chosen]


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments, as the command line would have given them."""
    specs = {name.replace("-", "_"): spec for name, spec in declared.ALL.items()}
    given: dict[str, Any] = {}
    for name, value in options.items():
        if name not in specs:
            raise InputError(f"unknown option {name!r}. {nearest(name, specs)}")
        if value is not None and value is not False:
            given[name] = _converted(name, value, specs[name])
    return given


def _converted(name: str, value: Any, spec: Mapping[str, Any]) -> Any:
    if spec["action"] == "store_true":
        if value is not True:
            raise InputError(f"{name} takes True or False, not {value!r}")
        return True
    if isinstance(value, Mapping):
        value = [f"{key}={_as_typed(one)}" for key, one in value.items()]
    texts = [*map(str, value)] if isinstance(value, list | tuple) else [str(value)]
    try:
        return texts if spec["action"] == "append" else spec["type"](",".join(texts))
    except ValueError:
        raise InputError(f"{name} takes {spec['type'].__name__}, not {value!r}") from None


def _as_typed(value: object) -> str:
    """A value as `--arg` takes it. With these separators, JSON is TOML."""
    is_text = isinstance(value, str | os.PathLike)
    return str(value) if is_text else json.dumps(value, separators=(", ", " = "))
