"""Puts changed arguments, variables and config keys back, to find the one that does the harm."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from quantgate.checkpoints.declared import read_config
from quantgate.config.variant import Variant
from quantgate.diagnose.judge import Judge
from quantgate.diagnose.plant import ModelCopy
from quantgate.engines.provenance import HASHED
from quantgate.masking import HIDDEN
from quantgate.store.snapshots import UNSET
from quantgate.verdicts.check import ACCEPTABLE, Check

_NOUNS = {
    "arg": "the argument",
    "env": "the variable",
    "config": "the config key",
    "chat_template_kwargs": "the template variable",
}


@dataclass(frozen=True)
class Setting:
    # The first part of its provenance key, and the rest.
    section: str
    name: str
    old: str
    new: str

    @property
    def is_known(self) -> bool:
        """Whether the snapshot holds its old value, and not a hash or a mask of it."""
        return HIDDEN not in self.old and not self.old.startswith(HASHED)

    def __str__(self) -> str:
        return f"{_NOUNS[self.section]} {self.name} ({self.old} -> {self.new})"


def changed_settings(check: Check) -> list[Setting]:
    """In the order of the check's suspects."""
    found = [
        Setting(section, name, *values)
        for key, values in (check.details.get("changed") or {}).items()
        for section, _, name in [key.partition(".")]
        if section in _NOUNS
    ]
    order = {suspect.where: at for at, suspect in enumerate(check.suspects)}
    return sorted(found, key=lambda setting: order.get(setting.name, -1))


def find_harmful(
    judge: Judge,
    variant: Variant,
    weights: Path | None,
    check: Check,
    say: Callable[[str], None],
) -> tuple[bool, str]:
    """Whether settings explain the failure, and a sentence on what was tried."""
    settings = changed_settings(check)
    known = [one for one in settings if one.is_known and (weights or one.section != "config")]
    untried = _listed([one for one in settings if one not in known])
    untried = untried and f" The snapshot lacks the old value of {untried}, so that was not tried."

    def judged(some: Sequence[Setting]) -> Check:
        with put_back(variant, weights, some, judge.out) as restored:
            found = judge.judge(restored, [check])
        say(f"With {_listed(some)} put back: {found.verdict}: {found.reason}")
        return found

    if not known:
        return False, untried.strip()
    together = judged(known)
    if together.verdict == "fail" or together.reason == check.reason:
        return (
            False,
            f"Putting back {_listed(known)} does not restore the accepted result.{untried}",
        )
    for one in known:
        alone = together if len(known) == 1 else judged([one])
        if alone.verdict in ACCEPTABLE:
            result = "passes" if alone.verdict == "pass" else "is no longer a failure"
            rest = f", with the other {len(known) - 1} changes left in" * (len(known) > 1)
            return True, f"The cause is {one}: with that put back the check {result}{rest}."
    if together.verdict in ACCEPTABLE:
        return True, f"No one change restores the accepted result, but all do: {_listed(known)}."
    return False, f"With {_listed(known)} put back it cannot be judged: {together.reason}.{untried}"


@contextmanager
def put_back(
    variant: Variant, weights: Path | None, settings: Sequence[Setting], scratch: Path
) -> Iterator[Variant]:
    """A config is changed in a folder of links to `weights`."""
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
        value: Any = text
        if not is_text and not isinstance(table.get(name), str):
            with suppress(ValueError):
                value = json.loads(text)
        table[name] = value


def _listed(settings: Sequence[Setting]) -> str:
    more = f" and {len(settings) - 5} more" if len(settings) > 5 else ""
    return ", ".join(map(str, settings[:5])) + more
