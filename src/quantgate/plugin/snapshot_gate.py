"""The part of `drift` and `accuracy` that makes `assert value == snapshot` a gate."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import pytest
from syrupy.assertion import SnapshotAssertion

from quantgate.engines.engine import Engine
from quantgate.plugin.extension import assert_through, wants_update
from quantgate.plugin.items import checks_of, conclude
from quantgate.plugin.places import command_with
from quantgate.plugin.run import Run
from quantgate.store.results import Kind
from quantgate.store.snapshots import Outcome, ReferenceUnusable, Slot


class SnapshotGate(ABC):
    """Measured on first use. Public: `== snapshot` and `metrics`."""

    kind: ClassVar[Kind]

    def __init__(self, run: Run, item: pytest.Item, engine: Engine, workload: str) -> None:
        self._run, self._item, self._engine, self._workload = run, item, engine, workload
        self._check = checks_of(item)[self.kind]

    @property
    def metrics(self) -> dict[str, float | None]:
        """The figures that `results.json` holds."""
        if not self._check.metrics:
            self._catch_up()
            with self._advising():
                self._measure()
        return dict(self._check.metrics)

    def __eq__(self, snapshot: object) -> bool:
        """True, or the test fails here with the whole story: pytest cuts a diff to a few lines."""
        __tracebackhide__ = True
        if not isinstance(snapshot, SnapshotAssertion):
            raise TypeError(f"{self.kind} compares with `snapshot`; for figures use its `metrics`")
        slot = self._slot()
        self._check.notes.clear()
        self._catch_up()
        with self._advising():
            outcome = self._judge(update=wants_update(snapshot, slot))
        self._check.changes = outcome.changes
        self._check.notes += [note.replace("{update}", self._update()) for note in outcome.notes]
        verdict = outcome.judgement.verdict
        within = verdict in ("pass", "inconclusive")
        assert_through(snapshot, slot, outcome.snapshot, within_limits=within, write=outcome.write)
        if outcome.write:
            self._run.peers.return_snapshot(slot.own)
        if not within:
            self._check.details["next"] = self._next_step(outcome)
        conclude(self._item, self._check, outcome.judgement)
        return True

    def __repr__(self) -> str:
        return f"<{self.kind} of {self._engine.variant.id} on {self._workload}>"

    @abstractmethod
    def _slot(self) -> Slot: ...

    @abstractmethod
    def _measure(self) -> None:
        """Fill in the check's figures, without a verdict."""

    @abstractmethod
    def _judge(self, update: bool) -> Outcome:
        """Fill in the check's figures, and hold them to the snapshots."""

    @abstractmethod
    def _over_limit(self) -> str:
        """How to allow what an update refuses to accept."""

    def _catch_up(self) -> None:
        """Under xdist the reference may be on another worker, and the snapshots on another host."""
        run, variant, own = self._run, self._engine.variant, self._slot().own
        if run.is_recording and not variant.is_reference:
            for other in run.matrix.family(variant):
                if other.build == variant.reference:
                    run.peers.await_reference(other.id, run.status)
        run.peers.fetch_snapshots([own, own.with_name(f"{variant.reference}.json")])

    def _update(self, *more: str) -> str:
        return command_with(self._run.config, "--snapshot-update", *more)

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except ReferenceUnusable:
            variant, option = self._engine.variant, self._run.config.option
            listed = {(v.engine, v.model, v.build) for v in self._run.matrix.variants.values()}
            more = ["-k", self.kind] if option.keyword else []
            if (variant.engine, variant.model, variant.reference) not in listed:
                more.append(f"--qg-quant={variant.reference.partition('+')[0]}")
                more += [] if option.qg_quant else [f"--qg-quant={variant.quantization}"]
            lead = (
                f"To record the reference from {variant.reference}, and accept the rest against it:"
            )
            self._check.details["next"] = [lead, f"  {self._update(*more)}"]
            raise

    def _next_step(self, outcome: Outcome) -> list[str]:
        if not outcome.can_update:
            failed = outcome.judgement.verdict == "fail"
            return [f"{self._over_limit()}, then run:", f"  {self._update()}"] if failed else []
        if self._engine.variant.is_reference:
            lead = "If the change is intended, record the reference and accept each variant again:"
            return [lead, f"  {self._update()}"]
        return [f"To accept this {self.kind}:", f"  {self._update('-k', self._item.name)}"]
