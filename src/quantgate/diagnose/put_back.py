"""Puts changed arguments, variables and config keys back, to find the one that does the harm."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from quantgate.allow_list import HASHED
from quantgate.checkpoints.declared import read_config
from quantgate.config.variant import Variant
from quantgate.core.results import Check
from quantgate.core.rule import GREEN
from quantgate.diagnose.judge import Judge
from quantgate.diagnose.plant import ModelCopy
from quantgate.errors import some
from quantgate.masking import HIDDEN
from quantgate.store.snapshots import UNSET

_MOST_TRIED_ALONE = 8
_NOUNS = {
    "arg": "the argument",
    "env": "the variable",
    "config": "the config key",
    "chat_template_kwargs": "the template variable",
}


@dataclass(frozen=True)
class ChangedSetting:
    # The first part of its provenance key, and the rest.
    section: str
    name: str
    old: str
    new: str

    def is_known(self, variant: Variant) -> bool:
        """Whether the snapshot holds its old value: not a hash, a mask or the end of a path."""
        value: Any = variant.args if self.section == "arg" else None
        for key in self.name.split("."):
            value = value.get(key) if isinstance(value, Mapping) else None
        is_path = isinstance(value, str) and Path(value).is_absolute()
        return self.old == UNSET or not (
            is_path or any(mark in self.old for mark in (HIDDEN, *HASHED))
        )

    def __str__(self) -> str:
        old, new = (v.strip("()") if v.startswith("(") else v for v in (self.old, self.new))
        return f"{_NOUNS[self.section]} {self.name} ({old} -> {new})"


def changed_settings(check: Check) -> list[ChangedSetting]:
    """The settings that differ from the snapshot's, in the order of the check's suspects."""
    changed = (check.diagnosis and check.diagnosis.changed) or {}
    found = []
    for key, (old, new) in changed.items():
        section, _, name = key.partition(".")
        if section in _NOUNS:
            found.append(ChangedSetting(section, name, old, new))
    order = {suspect.where: at for at, suspect in enumerate(check.suspects)}
    return sorted(found, key=lambda setting: order.get(setting.name, -1))


class Conclusion(NamedTuple):
    # Whether settings explain the failure.
    is_cause: bool
    text: str
    # The failure that is left with all of them put back.
    remaining: Check


def find_harmful(
    judge: Judge,
    variant: Variant,
    weights: Path | None,
    check: Check,
    say: Callable[[str], None],
) -> Conclusion:
    """Judge the variant with its changed settings put back: all together, then each alone."""
    settings = changed_settings(check)
    known = [
        one for one in settings if one.is_known(variant) and (weights or one.section != "config")
    ]
    untried = _listed([one for one in settings if one not in known])
    if untried:
        untried = f" The snapshot lacks the old value of {untried}, so that was not tried."

    def judged(chosen: Sequence[ChangedSetting]) -> Check:
        with put_back(variant, weights, chosen, judge.out) as restored:
            found = judge.judge(restored, [check])
        say(f"With {_listed(chosen)} put back: {found.verdict}: {found.reason}")
        return found

    if not known:
        return Conclusion(False, untried.strip(), check)
    together, listed = judged(known), _listed(known)
    is_unchanged = _ends_alike(together, check)
    if together.verdict == "fail" or is_unchanged:
        rest = "" if is_unchanged else f": then {together.reason}"
        text = f"Putting back {listed} does not restore the accepted result{rest}.{untried}"
        return Conclusion(False, text, together)
    for one in known[:_MOST_TRIED_ALONE]:
        alone = together if len(known) == 1 else judged([one])
        rest = ", though the other changes stay" if len(known) > 1 else ""
        if alone.verdict == "pass":
            text = f"The cause is {one}: with that put back the check passes{rest}."
            return Conclusion(True, text, alone)
        if alone.verdict == together.verdict == "inconclusive":
            text = f"The cause is likely {one}: with that put back it is only inconclusive{rest}."
            return Conclusion(True, text, alone)
    if together.verdict in (*GREEN, "inconclusive"):
        tried = min(len(known), _MOST_TRIED_ALONE)
        text = f"None of the {tried} that were tried alone ends the failure, but all do: {listed}."
        return Conclusion(True, text, together)
    return Conclusion(
        False, f"With {listed} put back it cannot be judged: {together.reason}", check
    )


def _ends_alike(one: Check, other: Check) -> bool:
    """Whether two checks got the same figures, and ended at the same point for the same cause."""

    def ending(check: Check) -> tuple[object, ...]:
        has_loaded = check.diagnosis and check.diagnosis.has_loaded
        return check.cause, has_loaded, [(gate.name, gate.value) for gate in check.gates]

    return ending(one) == ending(other)


@contextmanager
def put_back(
    variant: Variant, weights: Path | None, settings: Sequence[ChangedSetting], scratch: Path
) -> Iterator[Variant]:
    """The variant with these settings at their old values. `weights` is never changed."""
    tables: dict[str, dict[str, Any]] = {
        "arg": deepcopy({**variant.args}),
        "env": {**variant.env},
        "chat_template_kwargs": deepcopy({**variant.chat_template_kwargs}),
        "config": read_config(weights) if weights else {},
    }
    # Removals go first, as a table may have become a plain value.
    for one in sorted(settings, key=lambda setting: setting.old != UNSET):
        _set(tables[one.section], one.name, one.old, is_text=one.section == "env")
    variant = replace(
        variant,
        args=tables["arg"],
        env=tables["env"],
        chat_template_kwargs=tables["chat_template_kwargs"],
    )
    scratch.mkdir(parents=True, exist_ok=True)
    with patch.dict(os.environ), tempfile.TemporaryDirectory(dir=scratch) as folder:
        for one in settings:
            if one.section == "env":
                os.environ.pop(one.name, None)
        if weights and any(one.section == "config" for one in settings):
            copy = ModelCopy(weights, Path(folder, weights.name))
            copy.write("config.json", json.dumps(tables["config"]))
            if not (variant.checkpoint or variant.tokenizer):  # It stands in for the model itself.
                variant = replace(variant, tokenizer=str(copy.folder))
            variant = replace(variant, checkpoint=str(copy.folder), checkpoint_revision=None)
        yield variant


def _set(table: dict[str, Any], name: str, text: str, is_text: bool) -> None:
    """`name` is a path with dots, and a key may hold dots of its own."""
    inner = (k for k, v in table.items() if name.startswith(f"{k}.") and isinstance(v, dict))
    if "." in name and name not in table and not is_text:
        key = next(inner, name.partition(".")[0])
        if not isinstance(table.get(key), dict):
            table[key] = {}
        _set(table[key], name[len(key) + 1 :], text, is_text)
        if not table[key]:
            del table[key]
    elif text == UNSET:
        table.pop(name, None)
    else:
        # A string such as "1" is stored as a number is. Then the present value tells which it was.
        now = table.get(name)
        is_text = is_text or (isinstance(now, str) and _parsed(now) != now)
        table[name] = text if is_text else _parsed(text)


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text


def _listed(settings: Sequence[ChangedSetting]) -> str:
    return some([*map(str, settings)], most=5)
