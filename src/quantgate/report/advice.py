"""Adds the words to a judged check: its reason, its caveats and the command to run next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from quantgate.config import options
from quantgate.config.quantizations import QUANTIZATIONS
from quantgate.masking import shell_command
from quantgate.report import speed
from quantgate.report.formats import format_notes
from quantgate.report.reasons import could_see, file_difference, reason
from quantgate.report.task_summary import spread_line
from quantgate.verdicts.check import ACCEPTABLE, ALL_TASKS, Check
from quantgate.verdicts.thresholds import Thresholds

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
_IF_INTENDED = "Only if the change is intended, accept it:"
# By gate, the key that sets its limit.
_ACCURACY_BUDGETS = {
    "accuracy_drop": "accuracy_drop",
    "metric_loss": "relative_loss",
    "length_ratio": "length_ratio",
}
# With no budget, answers that are surely this many times as long are worth a note.
_NOTABLE_LENGTH = 1.1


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


def describe(check: Check, command: Command) -> None:
    """Fill in `reason`, `could_see`, `notes` and the next step, from the gates and the details."""
    check.reason, check.could_see = reason(check), could_see(check)
    check.notes = notes(check, command)
    if log := [line for gate in check.gates for line in gate.details.get("log", [])]:
        check.details["error"] = log
    if check.verdict not in ACCEPTABLE and (
        steps := [*_first_steps(check, command), *_remedy(check, command)]
    ):
        check.details["next"] = steps


def _first_steps(check: Check, command: Command) -> Iterator[str]:
    """Those that change no snapshot. One that is missing or stale needs neither."""
    is_down = check.verdict == "invalid" and check.details.get("is_engine_error")
    if (check.verdict == "fail" or is_down) and not check.details.get("update"):
        when = "Once its engine is up, run" if is_down else "Run"
        yield from (f"{when} it again:", f"  {command.to_rerun(check)}")
    has_changed = is_down and check.details.get("changed")
    if (check.verdict == "fail" or has_changed) and check.workload != ALL_TASKS:
        yield from ("Find the cause:", f"  {command.to_explain(check)}")


def notes(check: Check, command: Command) -> list[str]:
    return [*_engine_notes(check), *_NOTES[check.kind](check, command)]


def _remedy(check: Check, command: Command) -> list[str]:
    budget = f"[budget.{check.quantization}] in the matrix file"
    record, accept = f"  {command.to_record(check)}", f"  {command.to_accept(check)}"
    keys = [_ACCURACY_BUDGETS.get(gate.name) for gate in check.gates if gate.verdict == "fail"]
    key = " and ".join(f"`{key}`" for key in dict.fromkeys(keys) if key) or "`accuracy_drop`"
    is_tunable = (
        check.quantization in QUANTIZATIONS and QUANTIZATIONS[check.quantization].is_tunable
    )
    tune = ", and `quantgate tune` can build a checkpoint within it" * is_tunable
    raise_budget = {
        "drift": f"--snapshot-update never accepts drift over budget{tune}. If this much is "
        f"acceptable, raise it under {budget}, then run:",
        "accuracy": "--snapshot-update never accepts such a loss against the reference. If it is "
        f"acceptable, set {key} under {budget}, then run:",
    }
    steps = {
        "record_reference": [
            f"To record the reference from {check.reference}, and accept the rest against it:",
            record,
        ],
        "record_all": [
            "Only if the change is intended, record the reference and accept each variant again:",
            record,
        ],
        "accept": [
            _IF_INTENDED if check.verdict == "fail" else f"To accept this {check.kind}:",
            accept,
        ],
        "raise_budget": [raise_budget.get(check.kind, ""), accept],
        "raise_decode_gap": [
            "--snapshot-update never accepts so wide a decode gap. Suspect the KV cache, the "
            "prefix cache and the decoding kernels. If this much is acceptable, set `decode_gap` "
            "under [regression] in the matrix file, then run:",
            accept,
        ],
        "accept_files": [
            "Copy the model's file into the checkpoint. If it is meant to be served as it is:",
            f"  {command.to_accept_files(check)}",
        ],
        "accept_speed": [_IF_INTENDED, accept],
    }
    if snapshot := check.details.get("snapshot"):
        return [
            "Give the engine its logprobs back. To gate on less from now on, delete "
            f"{snapshot}, then run:",
            record if check.is_reference else accept,
        ]
    return steps.get(check.details.get("remedy", ""), [])


def _engine_notes(check: Check) -> Iterator[str]:
    if unused := check.details.get("unused_template_kwargs"):
        yield (
            f"The chat template of {check.model} has no variable {' or '.join(unused)}, so that "
            "part of `chat_template_kwargs` changes nothing."
        )
    yield from format_notes(check)


def _drift_notes(check: Check, command: Command) -> Iterator[str]:
    details, used = check.details, check.metrics.get("prompts")
    if not used:
        return
    if details.get("quick"):
        yield (
            "This was a quick run: drift was judged by teacher-forced scoring alone. It did not "
            "look at decoding (its kernels, the KV cache and the sampler), at empty or looping "
            "answers, or at the layer trace."
        )
    if check.metrics["kl"] is None:
        yield f"{check.variant}: KL is unavailable, as there are no logprobs."
    if details.get("prompts_listed", 0) > used:
        yield (
            f"Drift workload {check.workload!r} used {used} of "
            f"{'over ' * details['more_listed']}{details['prompts_listed']:,} prompts; "
            "`max_prompts` sets how many, and `subset` which."
        )
    for why, count in details.get("left_out", {}).items():
        yield f"Drift workload {check.workload!r} passed over {count:,} rows that {why}."
    if details.get("verbatim"):
        yield (
            f"The snapshots of {check.workload!r} hold its messages as they are written, with any "
            "last answer, so they were sent that way. To send them as a server would: "
            f"{command.to_record(check)}"
        )
    if details.get("update") and check.is_reference and used < Thresholds.min_prompts:
        yield f"With under {Thresholds.min_prompts} prompts, only gross faults can fail."
    if "replaced" in details:
        yield (
            f"The reference snapshot of {check.variant} was replaced "
            f"({'; '.join(details['replaced']) or 'its logprobs moved'}). Any variant that this "
            "run did not accept is invalid until it is accepted again."
        )
    if details.get("update") and check.is_reference and check.metrics["reference_empty_rate"]:
        yield (
            f"{check.variant}: {check.metrics['reference_empty_rate']:.0%} of the reference's "
            f"answers on {check.workload!r} are empty, and show little drift."
        )
    if check.is_reference and "forgotten" in details:
        yield (
            f"{check.variant} itself does not recall the start of most prompts of "
            f"{' and '.join(details['forgotten'])}, so a build that forgets it may pass there."
        )
    if details.get("update") == "stored" and (gap := details.get("wide_decode_gap")):
        yield (
            f"{check.variant} was accepted with a decode gap of {gap:.4f} on {check.workload!r}, "
            "which its noise does not explain. Unless its KV cache is quantized, its decoding may "
            "be faulty already."
        )
    yield from _calibration_notes(check, command)
    yield from _trace_notes(check)
    if count := details.get("changed_tensors"):
        yield (
            f"{check.variant}: {count:,} of its tensors changed since the snapshot, and no gate "
            f"failed on these prompts. Most of all: {'; '.join(details['most_changed'])}."
        )
    yield from _file_notes(check, command)
    if details.get("improved"):
        yield f"{check.variant} has improved. To make that the baseline: {command.to_accept(check)}"
    if "shipped_from" in details:
        yield (
            f"The shipped snapshot is from {details['shipped_from']} and this is "
            f"{check.provenance['device_type']}, so only the budget applies. "
            f"Record your own with: {command.to_record(check)}"
        )


def _file_notes(check: Check, command: Command) -> Iterator[str]:
    for one in check.details.get("files", []):
        ending = "" if one["harmless"] else " This has been accepted."
        if ending and check.details["files_unjudged"]:
            ending = (
                " Its snapshot is from before files were compared, so this is not yet a failure. "
                f"Correct it, or accept it: {command.to_accept_files(check)}"
            )
        yield f"{check.variant}: {file_difference(one)}.{ending}"


def _calibration_notes(check: Check, command: Command) -> Iterator[str]:
    state = check.details.get("calibration")
    if state == "missing":
        yield (
            "Drift snapshots with no measured noise have the default limits. "
            "Recording them again with --snapshot-update sets the limits from it."
        )
    if state == "other_device":
        yield (
            f"The noise of {check.variant} was measured on other hardware, so no limit is below "
            f"its default. To measure it here: {command.to_accept(check)}"
        )
    if error := check.details.get("calibration_error"):
        yield (
            f"The noise of {check.variant} could not be measured on other kernels, so its limits "
            f"on {check.workload!r} may stay at their defaults: {error}"
        )


def _trace_notes(check: Check) -> Iterator[str]:
    trace = check.details.get("trace", {})
    about = trace.get("about")
    texts = {
        "missing": "Drift snapshots with no layer trace are judged without one. Recording them "
        "again with --snapshot-update adds it.",
        "needs_load": f"No layer trace was taken on {check.engine}: that takes one more load, in "
        "eager mode. To ask for it, set `trace = true` on the variant.",
        "unavailable": f"{check.variant} is judged without a layer trace: its engine gives none.",
        "error": f"{check.variant} is judged without a layer trace: {about}",
        "partial": f"The layer trace of {check.variant} leaves out {about}, which gave no output. "
        "A fault in one of them shows in the next block.",
        "waived": f"Blocks of {check.variant} have left their noise, which is not gated since "
        f"{about}. Set `layer_trace` in its budget to gate it.",
    }
    if trace:
        yield texts[trace["state"]]


def _accuracy_notes(check: Check, command: Command) -> Iterator[str]:
    details, items = check.details, check.metrics.get("items") or 0
    yield from (f"{check.workload}: {note}" for note in details.get("task_notes", []))
    if spread := spread_line(f"{check.variant}, {check.workload}", details.get("runs", [])):
        yield spread
    if details.get("first_release"):
        yield (
            "Task snapshots from release 0.1 are graded by its rules, as their scores were. "
            "Recording them again with --snapshot-update brings the corrected graders, answer "
            "lengths, and the verdict across tasks."
        )
    has_budget = any(gate.name == "length_ratio" for gate in check.gates)
    if (check.metrics.get("length_ratio_low") or 0) > _NOTABLE_LENGTH and not has_budget:
        yield (
            f"{check.variant} writes x{check.metrics['length_ratio']:.2f} as many tokens as the "
            f"reference on {check.workload}, which takes as much from its speed-up. To gate that, "
            "set `length_ratio` in its budget."
        )
    if items < details.get("reference_items", 0):
        yield (
            f"{check.workload}: paired on the same {items} of the reference's "
            f"{details['reference_items']} items."
        )
    if details.get("accepted_items", items) < items:
        yield (
            f"The accepted snapshot of {check.variant} holds only {details['accepted_items']} of "
            f"these {items} items. To accept them all: {command.to_accept(check)}"
        )


_NOTES: dict[str, Callable[[Check, Command], Iterator[str]]] = {
    "drift": _drift_notes,
    "accuracy": _accuracy_notes,
    "speed": lambda check, _: speed.notes(check),
}
