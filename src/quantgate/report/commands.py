"""The commands that a check suggests, made from the command line of its run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from quantgate.config import options
from quantgate.masking import shell_command
from quantgate.verdicts.check import Check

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

    def to_record(self, check: Check) -> str:
        """Records the reference, and accepts every variant against it."""
        more = ["-k", _test_name(check).partition("[")[0]] if self._has("k") else []
        own = check.build.replace("+", "-")
        if check.variant.removesuffix(own) + check.reference.replace("+", "-") not in self.variants:
            more.append(self._option(f"quant={check.reference.partition('+')[0]}"))
            if not self._has("quant") and not self._has_unlabelled_checkpoint:
                more.append(self._option(f"quant={check.quantization}"))
        return self._updating(more)

    def to_accept(self, check: Check) -> str:
        if check.kind == "speed":
            return self._with([self._option("accept-speed"), "-k", _test_name(check)])
        return self._updating(["-k", _test_name(check)])

    def to_accept_files(self, check: Check) -> str:
        return self._updating([self._option("accept-files"), "-k", _test_name(check)])

    def to_rerun(self, check: Check) -> str:
        """Only a timing needs the history, of which a rerun would become a night."""
        return self._with(["-k", _test_name(check)], *["history"] * (check.kind != "speed"))

    def to_explain(self, check: Check) -> str:
        """With quantgate's own options, and none of pytest's."""
        kept, words = [], iter(self.words)
        for word in words:
            name, is_ours = _name(word), word.startswith("--qg-") or self.words[0] != "pytest"
            if is_ours and word.startswith("--") and name in options.ALL:
                takes_next = "=" not in word and options.ALL[name]["action"] != "store_true"
                given = [word.replace("--qg-", "--", 1), *([next(words, "")] if takes_next else [])]
                kept += given if name not in options.NOT_FOR_EXPLAIN else []
        return shell_command(["quantgate", "explain", *kept, "-k", check.label])

    def _updating(self, more: list[str]) -> str:
        # Recording is not a night of the speed history.
        return self._with(["--snapshot-update", *more], "history")

    def _with(self, more: list[str], *dropped_options: str) -> str:
        # A shard would record too little, and adds nothing to the history.
        dropped = {"shard", "k", *dropped_options}
        kept, words = [], iter(self.words)
        for word in words:
            if _name(word) in dropped:
                if "=" not in word and (word.startswith("--") or word == "-k"):
                    next(words, None)
            elif _name(word) not in _DROPPED_FLAGS:
                # A node id with parameters would leave the reference out.
                kept.append(word.partition("[")[0] if "::" in word and word[0] != "-" else word)
        return shell_command([*kept, *more])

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


def option_words(given: Mapping[str, Any], prefix: str) -> Iterator[str]:
    """`Settings.given`, as words of a command line."""
    for key, value in given.items():
        option = prefix + key.replace("_", "-")
        for one in value if isinstance(value, list) else [value]:
            yield option if one is True else f"{option}={one}"


def _name(word: str) -> str:
    """The option that `word` names, or nothing."""
    if word.startswith("--"):
        return word[2:].partition("=")[0].removeprefix("qg-")
    return word[1:2] if word.startswith("-") else ""


def _test_name(check: Check) -> str:
    """A `-k` expression for the check's test, or for those that a pooled verdict rests on."""
    return " or ".join(id_.rpartition("::")[2] for id_ in check.details.get("members", [check.id]))
