"""What a test item has to do with quantgate, and the checks that it carries."""

import warnings
from typing import NoReturn

import pytest

from quantgate.engines.engine import Engine
from quantgate.plugin.run import current_run
from quantgate.report.failure import failure_note
from quantgate.store.results import Check, Kind
from quantgate.verdicts.gate import Judgement

WORKLOAD_FIXTURES: dict[Kind, str] = {
    "drift": "_qg_drift_workload",
    "speed": "_qg_speed_workload",
    "accuracy": "_qg_task",
}
_CHECKS = pytest.StashKey[dict[Kind, Check]]()


class InconclusiveWarning(UserWarning):
    """A check had too little data to decide."""


def variant_id(item: pytest.Item) -> str:
    """Empty for a test that does not use quantgate."""
    return _parameters(item).get("qg_variant", "")


def workloads_of(item: pytest.Item) -> dict[Kind, str]:
    given = _parameters(item)
    return {kind: given[name] for kind, name in WORKLOAD_FIXTURES.items() if name in given}


def checks_of(item: pytest.Item) -> dict[Kind, Check]:
    """One for each measuring fixture that the test uses. A check with no reason is still open."""
    if _CHECKS not in item.stash:
        variant = current_run(item.config).matrix.variants[variant_id(item)]
        item.stash[_CHECKS] = {
            kind: Check(
                id=item.nodeid,
                kind=kind,
                variant=variant.id,
                engine=variant.engine,
                model=variant.model_name,
                quantization=variant.quantization,
                name=variant.name,
                reference=variant.reference,
                workload=workload,
            )
            for kind, workload in workloads_of(item).items()
        }
    return item.stash[_CHECKS]


def note_engine(check: Check, engine: Engine) -> None:
    check.ran, check.provenance = engine.info, engine.provenance
    check.metrics["weight_bytes"] = engine.info.weight_bytes
    check.metrics["bits_per_weight"] = engine.info.bits_per_weight
    if engine.info.quantization is None:
        check.notes.append(
            f"{check.variant}: the weights cannot be seen, so its label is unverified."
        )
    if engine.info.kernels == "expanded":
        check.notes.append(
            f"{check.variant} ran on weights expanded to dense {engine.info.dtype}: its drift is "
            "the quantization's, but its speed and memory are not."
        )


def conclude(item: pytest.Item, check: Check, judgement: Judgement) -> None:
    """Record the verdict, and make it the test's."""
    __tracebackhide__ = True
    check.verdict, check.reason = judgement.verdict, judgement.reason
    check.could_see = judgement.could_see
    if check.verdict == "inconclusive" and not item.config.option.qg_strict:
        warnings.warn_explicit(
            f"{check.variant}: {check.reason}", InconclusiveWarning, str(item.path), lineno(item)
        )
    elif check.verdict != "pass":
        pytest.fail(failure_note(check), pytrace=False)


def skip(item: pytest.Item, reason: str) -> NoReturn:
    __tracebackhide__ = True
    if item.config.option.qg_strict or item.config.option.qg_no_skips:
        pytest.fail(f"SKIPPED, which this run counts as a failure: {reason}", pytrace=False)
    raise pytest.skip.Exception(reason, _use_item_location=True)


def lineno(item: pytest.Item) -> int:
    return (item.location[1] or 0) + 1


def _parameters(item: pytest.Item) -> dict[str, str]:
    callspec = getattr(item, "callspec", None)
    return callspec.params if callspec else {}
