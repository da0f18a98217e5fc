"""The commands that a check suggests, made from the command line of its run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from quantgate.config import options
from quantgate.core.payloads import PooledPayload
from quantgate.core.results import Check, Invocation
from quantgate.masking import shell_command

# Flags that a suggested command drops: they change what is stored, or hide the checks to run.
_DROPPED_FLAGS = (
    "snapshot-update",
    "snapshot-update-new-only",
    "accept-speed",
    "accept-files",
    "quick",
    "lf",
    "last-failed",
)


@dataclass(frozen=True)
class Command:
    """The command line of a run, from which the suggested commands are made."""

    words: Sequence[str]
    # The ids of the variants that it runs, in all of its shards.
    variants: Sequence[str] = ()

    def to_record(self, check: Check) -> Invocation:
        """Records the reference, and accepts every variant against it."""
        more = []
        own = check.build.replace("+", "-")
        if check.variant.removesuffix(own) + check.reference.replace("+", "-") not in self.variants:
            more.append(self._option(f"quant={check.reference.partition('+')[0]}"))
            if not self._has("quant") and not self._has_unlabelled_checkpoint:
                more.append(self._option(f"quant={check.quantization}"))
        function = _tests(check)[0].partition("[")[0]
        return self._updating(more, [function] if self._has("k") else [])

    def to_accept(self, check: Check) -> Invocation:
        if check.kind == "speed":
            return self._with([self._option("accept-speed")], _tests(check))
        return self._updating([], _tests(check))

    def to_accept_files(self, check: Check) -> Invocation:
        return self._updating([self._option("accept-files")], _tests(check))

    def to_rerun(self, check: Check) -> Invocation:
        """Makes the check again. Only a timing keeps the history, which a rerun would join."""
        return self._with([], _tests(check), keeps_history=check.kind == "speed")

    def to_explain(self, check: Check) -> Invocation:
        """Runs `quantgate explain`, with quantgate's own options and none of pytest's."""
        kept, words = [], iter(self.words)
        for word in words:
            name, is_ours = _name(word), word.startswith("--qg-") or self.words[0] != "pytest"
            if is_ours and word.startswith("--") and name in options.ALL:
                given = [word.replace("--qg-", "--", 1)]
                if "=" not in word and options.ALL[name]["action"] != "store_true":
                    given.append(next(words, ""))
                kept += given if name not in options.NOT_FOR_EXPLAIN else []
        return Invocation(shell_command(["quantgate", "explain", *kept]), [check.label])

    def _updating(self, more: list[str], tests: list[str]) -> Invocation:
        # Recording is not a night of the speed history.
        return self._with(["--snapshot-update", *more], tests, keeps_history=False)

    def _with(self, more: list[str], tests: list[str], keeps_history: bool = True) -> Invocation:
        # A shard would record too little, and adds nothing to the history.
        dropped = {"shard", "k"} if keeps_history else {"shard", "k", "history"}
        kept, words = [], iter(self.words)
        for word in words:
            if _name(word) in dropped:
                if "=" not in word and (word.startswith("--") or word == "-k"):
                    next(words, None)
            elif _name(word) not in _DROPPED_FLAGS:
                # A node id with parameters would leave the reference out.
                kept.append(word.partition("[")[0] if "::" in word and word[0] != "-" else word)
        return Invocation(shell_command([*kept, *more]), tests)

    @property
    def _has_unlabelled_checkpoint(self) -> bool:
        return any(
            _name(word) == "checkpoint" and "=" not in (word.partition("=")[2] or following)
            for word, following in zip_longest(self.words, self.words[1:], fillvalue="")
        )

    def _has(self, option: str) -> bool:
        return option in map(_name, self.words)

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
