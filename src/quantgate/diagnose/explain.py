"""Confirms the cause of one variant's failure with further loads, and says it in a paragraph."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from quantgate.config.variant import Variant
from quantgate.core.results import Check, CheckSpec
from quantgate.core.rule import RED
from quantgate.diagnose.attribute import attribute
from quantgate.diagnose.judge import Judge, first_failure
from quantgate.diagnose.other_engine import Recorded, Seen, compare, on_other_engine, trace_of
from quantgate.diagnose.put_back import find_harmful
from quantgate.diagnose.reproduce import write_script
from quantgate.diagnose.sensitivity.protocol import ScoredText
from quantgate.drift.accepted import Accepted
from quantgate.drift.check import read_reference
from quantgate.drift.measure import Measurement, measure
from quantgate.drift.metrics import PromptDrift, chosen_logprobs
from quantgate.drift.reference import Reference
from quantgate.drift.workload import Workload
from quantgate.engines.registry import engine_spec
from quantgate.errors import QuantgateError
from quantgate.files import shown
from quantgate.report.causes import no_cause_found
from quantgate.report.drift import attribution_sentences
from quantgate.runner.build import Build
from quantgate.runner.runner import Runner
from quantgate.steps import Context
from quantgate.store.attribution import FILE

_BUDGETS = {"kl_budget", "top1_budget", "block_error", "weight_error"}


class Explanation:
    """Explains one variant. `say` is told the result of each load."""

    def __init__(
        self,
        judge: Judge,
        variant: Variant,
        other_engine: str | None,
        attributes: bool,
        say: Callable[[str], None],
    ) -> None:
        self._judge, self._variant, self._say = judge, variant, say
        self._other_engine, self._attributes = other_engine, attributes
        self._weights: Path | None = None
        self._recorded = Recorded({})
        self._drift: tuple[Workload, Seen] | None = None
        self._script, self._script_path = "", judge.out / variant.id / "reproduce.py"

    def of(self, planned: Sequence[CheckSpec]) -> tuple[Check, str]:
        """The first of these checks that fails, or else the worst, and the paragraph on it."""
        self._script_path.unlink(missing_ok=True)
        with self._judge.loaded(self._variant) as (runner, build):
            check, engine = first_failure(runner, build, planned), build.engine
            name = f"{check.variant}, {check.subject}"
            self._say(f"{name}: {check.verdict}: {check.reason}")
            if check.stands_alone:
                return (
                    check,
                    f"{name}: {check.reason}. There is no reference snapshot to examine it with.",
                )
            is_sound = _is_no_regression(check, self._variant) and bool(engine.weights)
            is_wanted = is_sound and self._attributes
            is_settled = is_sound and not (check.changes or self._other_engine)
            texts, drifts = _gated_texts(runner, build, check) if is_wanted else ([], [])
            weights = engine.weights if texts else None
            if check.diagnosis and check.verdict in RED:
                self._weights, _ = engine.known_setup()
            if check.verdict == "fail" and check.kind == "drift" and not is_settled:
                self._examine(runner, build, check)
        shares = self._attribution(check, weights, texts, drifts) if weights else []
        if check.verdict not in RED:
            state = "passes" if check.verdict == "pass" else f"is {check.verdict}"
            ending = "." if shares else ", so there is no failure to explain."
            return check, " ".join([f"{name} {state} now{ending}", *shares])
        if is_settled:
            state = "It has not regressed."
            if check.changes is None:
                state = "It has no accepted snapshot, so whether it has regressed cannot be judged."
            doubt = f"{state} To rule out a bad kernel, pass --other-engine."
            lead = f"{name} fails: {check.reason.removesuffix('.')}."
            return check, " ".join([lead, *(shares or [doubt])])
        verb = "fails" if check.verdict == "fail" else "cannot be judged"
        found = find_harmful(self._judge, self._variant, self._weights, check, self._say)
        sentences = [f"{name} {verb}: {check.reason.removesuffix('.')}.", found.text]
        if not found.is_cause:
            left = "" if found.remaining is check else "that is left "
            sentences += [
                f"The likeliest cause {left}is {s}." for s in found.remaining.suspects[:1]
            ]
            sentences += [no_cause_found(check), self._on_other_engine(check)]
        return check, " ".join(filter(None, [*sentences, self._script, *shares]))

    def _attribution(
        self,
        check: Check,
        weights: Path,
        texts: Sequence[ScoredText],
        drifts: Sequence[PromptDrift],
    ) -> list[str]:
        out, progress = self._script_path.parent, self._judge.progress
        self._say("Measuring each module's share of the KL. --no-attribution leaves that out.")
        try:
            found = attribute(check, self._variant, weights, texts, drifts, out, progress)
        except QuantgateError as error:
            cause = error.headline.removesuffix(".")
            return [f"Each module's share of the KL cannot be measured: {cause}."]
        found.write(out)
        return [
            "This is where its drift comes from.",
            *attribution_sentences(found),
            f"All the modules are in {shown(out / FILE)}, and the next HTML report has their heat "
            "map. `quantgate tune` spends more bits where they matter.",
        ]

    def _examine(self, runner: Runner, build: Build, check: Check) -> None:
        """Do all that needs the failing engine, while it is loaded."""
        if check.failed_gates == {"files"}:
            return  # No engine has a part in it.
        engine, probe = build.engine, build.drift_probe(check.workload)
        workload, measurement = probe.workload, _measurement(runner, build, check)
        self._recorded = _recorded(runner.context(build, check.workload), measurement.reference)
        traced = probe.trace(measurement.reference, calibrate=False)
        if not traced.values:
            traced = trace_of(engine, workload, measurement, calibrate=False)
        self._drift = workload, Seen(measurement, traced)
        measured, accepted = (workload, measurement), self._recorded.logprobs
        self._script = write_script(self._script_path, check, engine, measured, accepted)

    def _on_other_engine(self, check: Check) -> str:
        is_unloadable = check.verdict == "invalid" and not check.ran and self._weights is not None
        is_settled = check.remedy or (check.diagnosis and check.diagnosis.is_damaged)
        if not self._drift and (is_settled or not is_unloadable):
            return ""
        matrix, name = self._judge.matrix, self._other_engine
        other = on_other_engine(matrix, self._variant, self._weights, name)
        if other is None:
            advice = "list one that loads these weights in the matrix"
            if engine_spec(self._variant.engine).weights is None:
                advice = "name its `checkpoint` in the matrix"
            return f"A second engine would tell a bad checkpoint from a bad kernel: {advice}."
        try:
            with self._judge.loaded(other) as (_, build):
                _ = build.engine.info
                if not self._drift:
                    return f"The same checkpoint loads on {other.engine}."
                workload, now = self._drift
                found = measure(build.engine, workload, now.measurement.reference)
                seen = Seen(found, trace_of(build.engine, workload, found, calibrate=True))
        except QuantgateError as error:
            cause = error.headline.removesuffix(".")
            return f"The same checkpoint could not be run on {other.engine}: {cause}."
        return compare(check, self._recorded, now, seen, other.engine)


def _is_no_regression(check: Check, variant: Variant) -> bool:
    """Whether it is a quantized build's drift, which fails nothing but its budget."""
    fails_only_budgets = check.failed_gates <= _BUDGETS
    is_quantized = not (check.is_reference or variant.scheme.dtype)
    return bool(check.metrics.get("kl") and is_quantized and fails_only_budgets)


def _measurement(runner: Runner, build: Build, check: Check) -> Measurement:
    """What a drift check has measured. The probe still holds it."""
    probe = build.drift_probe(check.workload)
    reference = read_reference(runner.context(build, check.workload), probe)
    return probe.measure(reference, calibrate=False)


def _gated_texts(
    runner: Runner, build: Build, check: Check
) -> tuple[list[ScoredText], Sequence[PromptDrift]]:
    """What KL was measured on, and the drift on each."""
    prompts = build.drift_probe(check.workload).workload.prompts
    asked = {prompt.id: build.engine.tokenizer.encode(prompt) for prompt in prompts}
    drifts = _measurement(runner, build, check).prompts
    return [ScoredText(asked[d.id] + d.reference.tokens, len(asked[d.id])) for d in drifts], drifts


def _recorded(context: Context, reference: Reference) -> Recorded:
    if context.engine.variant.is_reference:
        logprobs = {id_: chosen_logprobs(one.logprobs) for id_, one in reference.answers.items()}
        return Recorded(logprobs, reference.trace)
    accepted = context.file.read_accepted(reference, Accepted.read, update=False).accepted
    if not accepted or accepted.kl is None:
        return Recorded({})
    return Recorded({row.id: np.array(row.logprobs) for row in accepted.prompts}, accepted.trace)
