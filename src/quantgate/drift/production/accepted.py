"""The snapshot of the `production` preset: a build's own figures when it was accepted."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct

from quantgate.data.stored import compact
from quantgate.store.migrations import FormatName, read_migrated
from quantgate.store.snapshots import Summary, document, summary_of

_FORMAT: FormatName = "quantgate-production-accepted"


class AcceptedProduction(Struct, frozen=True):
    provenance: dict[str, str]
    # The size of the run: its tokens, its longest context and its largest wave.
    size: dict[str, int]
    unlikely_rate: float
    # Of speculative decoding, if that was on: the share of drafts kept, and its standard error.
    acceptance: tuple[float, float] | None
    # Each group's name and gap. The whole has no name.
    gaps: list[tuple[str, float]]

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_migrated(path, cls, _FORMAT)

    @property
    def summary(self) -> Summary:
        figures = {"decode_gap": dict(self.gaps).get(""), **self.size}
        figures["acceptance_rate"] = self.acceptance[0] if self.acceptance else None
        return summary_of(figures, self.provenance)

    def text(self) -> Iterator[str]:
        head = {"summary": self.summary, **msgspec.to_builtins(self)}
        del head["gaps"]
        return document(_FORMAT, head, "gaps", map(compact, self.gaps))
