"""Runs the targets of a check against a reference that is kept in the cache."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from msgspec import structs

from quantgate.checkpoints.cache import source_digest
from quantgate.checkpoints.fetch import fetch_weights
from quantgate.config.settings import Settings
from quantgate.config.variant import Variant
from quantgate.core.results import Check, CheckSpec, Invocation, Kind, NextStep
from quantgate.core.rule import GREEN
from quantgate.engines import host
from quantgate.engines.provenance import lora_facts
from quantgate.engines.registry import engine_spec
from quantgate.errors import InputError
from quantgate.files import cache_root, digest, shown, write_atomic
from quantgate.masking import shell_command
from quantgate.ownership import Output, sealed
from quantgate.progress import Progress
from quantgate.report.accepted import read_summary
from quantgate.report.card import as_card, has_card
from quantgate.report.wording import curl_steps
from quantgate.runner.runner import Runner
from quantgate.standalone.targets import as_options, matrix_of
from quantgate.store.recorder import FAILED, Recorder
from quantgate.store.results import Results
from quantgate.store.snapshots import SnapshotFile, Store

# Those of `quantgate run` that a check takes.
OPTIONS = (
    *("config", "engine", "reference-engine", "model", "quant", "revision", "arg", "python"),
    *("adapter", "reference", "builder-python"),
    *("timeout", "trust-remote-code", "prompts", "max-prompts", "prompt-seed", "max-tokens"),
    *("trace", "task", "data", "limit", "out", "allow-inconclusive"),
)


class _CachedReferences(Store):
    """Holds the reference alone, in a file for each thing that it may be asked."""

    def __init__(self, out: Path) -> None:
        super().__init__(cache_root() / "references", out)
        # By workload, a hash of all that the reference's answers depend on.
        self.keys: Mapping[str, str] = {}

    @cached_property
    def recorded(self) -> set[str]:
        return set()

    def write_snapshot(self, file: SnapshotFile, pieces: Iterable[str]) -> None:
        write_atomic(file.own, pieces)

    def holds(self, reference: Variant, workload: str) -> bool:
        file = self.snapshot(reference, workload).own
        with suppress(InputError):
            return file.exists() and bool(read_summary(file))
        return False

    def _file(self, relative: Path) -> SnapshotFile:
        own = self.snapshots / self.keys[relative.parent.name] / relative
        return SnapshotFile(own, shipped=own.with_suffix(".none"))


def check_targets(
    targets: Sequence[str], settings: Settings, card: Path | None, progress: Progress
) -> Results:
    """Judge each target, and write `results.json` and any section for a model card."""
    with closing(Recorder(settings.out)) as recorder:
        recorder.claim()
        try:
            if card:
                Output.CARD.check_replaceable(card)
            recorder.results.allowed += settings.allowed_verdicts
            _judge(as_options(targets, settings, progress), recorder, progress)
        except InputError as error:
            recorder.refuse(str(error))
            raise
        # Whatever may be allowed, a target that could not run has not been checked.
        is_red = any(
            check.verdict in settings.failing_verdicts for check in recorder.results.checks
        )
        recorder.finish(FAILED if is_red else 0, all_skipped=False)
    if card and has_card(recorder.results):
        Output.CARD.write(card, sealed(as_card(recorder.results)))
    return recorder.results


def _judge(settings: Settings, recorder: Recorder, progress: Progress) -> None:
    matrix, reference = matrix_of(settings)
    store = _CachedReferences(settings.out)
    options = replace(settings.run_options(), is_standalone=True, accept_regression=True)
    kinds: list[Kind] = ["drift", "accuracy"] if settings.given.get("task") else ["drift"]
    with Runner(matrix, store, progress, options) as runner:
        plans = {
            variant: [structs.replace(s, id=f"check[{s.variant}-{s.workload}]") for s in specs]
            for variant in matrix.variants.values()
            for specs in [runner.plan(variant, kinds)]
        }
        own = plans.pop(reference)
        if not own:
            raise InputError(f"{matrix.path} has no drift workload, so there is nothing to check")
        recorder.begin(
            [spec for specs in plans.values() for spec in specs], None, None, runner.matrix.warnings
        )
        if all(engine_spec(variant.engine).takes_messages for variant in plans):
            own = [spec for spec in own if spec.kind != "drift"]  # The server answers first.
        own = [spec for spec in own if not runner.workloads.is_production(spec.workload)]
        setup = _setup_of(reference, progress) if own else []
        store.keys = {
            spec.workload: digest([setup, runner.workloads.identity(spec.kind, spec.workload)])
            for spec in runner.plan(reference, kinds)
        }
        _record(runner, reference, [s for s in own if not store.holds(reference, s.workload)])
        for variant, specs in plans.items():
            checks = runner.run_build(variant, specs, on_progress=recorder.add)
            recorder.add([_with_next_step(check, settings) for check in checks])


def _setup_of(reference: Variant, progress: Progress) -> list[object]:
    source, revision = reference.source
    is_file = Path(source).is_file()
    weights = Path(source) if is_file else fetch_weights(source, revision, progress)
    versions = [version("pytest-quantgate"), host.versions("torch", reference.engine)]
    return [source_digest(weights, progress), repr(reference), versions, lora_facts(reference)]


def _record(runner: Runner, reference: Variant, specs: Sequence[CheckSpec]) -> None:
    for check in runner.run_build(reference, specs, update=True) if specs else ():
        if check.verdict in runner.options.failing_verdicts:
            raise InputError(
                f"{reference.model_name} on {reference.engine} cannot be the reference for "
                f"{check.subject}: {check.reason}"
            )


def _with_next_step(check: Check, settings: Settings) -> Check:
    """A gate's own advice is about snapshots, and a check has none."""
    if check.verdict in GREEN:
        text = "To record this result, so that later runs fail if the build gets worse:"
        words = ["quantgate", "run", *settings.words("--"), "--snapshot-update"]
    else:
        text, out = "To see the prompts and the tokens on which it goes wrong:", settings.out
        words = ["quantgate", "report", shown(out), "--html", shown(out / "report.html")]
    steps = [NextStep(text, Invocation(shell_command(words)))] if check.gates else []
    return structs.replace(check, next_steps=[*curl_steps(check), *steps])
