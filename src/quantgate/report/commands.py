"""The commands that a check suggests, made from the command line of its run."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantgate.config import options
from quantgate.core.payloads import PooledPayload
from quantgate.core.results import Check, Invocation
from quantgate.masking import shell_command

# Flags that a suggested command drops: they change what is stored, or hide the checks to run.
_DROPPED_FLAGS = {"snapshot-update", "snapshot-update-new-only", "lf", "last-failed"}
_DROPPED_FLAGS |= {"accept-speed", "accept-files", "accept-regression", "quick"}


class _Argument(NamedTuple):
    """A word of a command line, with the next one if that is its value."""

    # The option that it names, without any `qg-`. Empty if it names none.
    name: str
    words: list[str]
    is_ours: bool


@dataclass(frozen=True)
class Command:
    """The command line of a run, from which the suggested commands are made."""

    words: Sequence[str]
    # The ids of the variants that it runs, in all of its shards.
    variants: Sequence[str] = ()

    def to_record(self, check: Check) -> Invocation:
        """The command that records the reference, and accepts every variant against it."""
        more = []
        own = check.build.replace("+", "-")
        reference = check.variant.removesuffix(own) + check.reference.replace("+", "-")
        if not check.reference_engine and reference not in self.variants:
            more.append(self._option(f"quant={check.reference.partition('+')[0]}"))
            if not self._values("quant") and all("=" in one for one in self._values("checkpoint")):
                more.append(self._option(f"quant={check.quantization}"))
        function = _tests(check)[0].partition("[")[0]
        return self._updating(check, more, [function] if self._values("k") else [])

    def to_accept(self, check: Check) -> Invocation:
        if check.kind == "speed":
            return self._with([self._option("accept-speed")], _tests(check))
        if not check.update:
            return self._updating(check, [], _tests(check))
        # A refused update stored none of the build's snapshots, so it is run again for them all.
        selected = [f"({terms})" for terms in self._values("k")[-1:] if terms]
        return self._updating(check, [], [" and ".join([f"{check.variant}-", *selected])])

    def to_accept_files(self, check: Check) -> Invocation:
        return self._updating(check, [self._option("accept-files")], _tests(check))

    def to_rerun(self, check: Check) -> Invocation:
        """The command that makes the check again. Only a timing keeps the history, to join it."""
        return self._with([], _tests(check), keeps_history=check.kind == "speed")

    def to_explain(self, check: Check) -> Invocation:
        """`quantgate explain`, with quantgate's own options and none of pytest's."""
        kept = ["quantgate", "explain"]
        for name, (option, *value), is_ours in self._arguments():
            if is_ours and name not in options.NOT_FOR_EXPLAIN:
                kept += [option.replace("--qg-", "--", 1), *value]
        return Invocation(shell_command(kept), [check.label])

    def _updating(self, check: Check, more: list[str], tests: list[str]) -> Invocation:
        starts_over = check.remedy == "restore_logprobs" or (
            check.problem and check.problem.is_lost
        )
        was_given = check.update and self._values("accept-regression")
        if check.has_regressed or starts_over or was_given:
            more = [*more, self._option("accept-regression")]
        # Recording is not a night of the speed history.
        return self._with(["--snapshot-update", *more], tests, keeps_history=False)

    def _with(self, more: list[str], tests: list[str], keeps_history: bool = True) -> Invocation:
        # A shard would record too little, and adds nothing to the history.
        dropped = {"shard", "k"} if keeps_history else {"shard", "k", "history"}
        kept = []
        for name, (word, *value), _ in self._arguments():
            if name not in dropped | _DROPPED_FLAGS:
                # A node id with parameters would leave the reference out.
                kept += [word.partition("[")[0] if "::" in word and not name else word, *value]
        return Invocation(shell_command([*kept, *more]), tests)

    def _arguments(self) -> Iterator[_Argument]:
        words = iter(self.words)
        for word in words:
            name = _name(word)
            is_ours = name in options.ALL and word.startswith(self._option(""))
            takes_value = word == "-k" or (is_ours and options.ALL[name]["action"] != "store_true")
            value = [next(words, "")] if takes_value and "=" not in word else []
            yield _Argument(name, [word, *value], is_ours)

    def _values(self, option: str) -> list[str]:
        given = (one.words for one in self._arguments() if one.name == option)
        return [re.sub("^(--[^=]+|-k)=?", "", "=".join(words)) for words in given]

    def _option(self, text: str) -> str:
        return f"--qg-{text}" if self.words[0] == "pytest" else f"--{text}"


def _name(word: str) -> str:
    """The option that `word` names, or nothing."""
    if word.startswith("--"):
        return word[2:].partition("=")[0].removeprefix("qg-")
    return word[1:2] if word.startswith("-") else ""


def _tests(check: Check) -> list[str]:
    """The name of the check's test, or of those that a pooled verdict rests on."""
    pooled = check.payload_as(PooledPayload)
    return [id_.rpartition("::")[2] for id_ in (pooled.members if pooled else [check.id])]
