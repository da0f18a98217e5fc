"""A chat server's drift snapshot: how it answered and what it could do when it was accepted."""

from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct, structs

from quantgate.data.stored import compact, damaged
from quantgate.drift.chat.identity import Total, mean_of
from quantgate.store.migrations import FormatName, read_migrated
from quantgate.store.snapshots import Summary, WorkloadFingerprint, document, summary_of

_FORMAT: FormatName = "quantgate-chat-accepted"


class AcceptedAnswer(Struct, frozen=True):
    id: str
    # For the reader of a diff.
    text: str
    # By metric.
    totals: dict[str, Total]


class AcceptedChat(Struct, frozen=True):
    fingerprint: WorkloadFingerprint
    provenance: dict[str, str]
    # The names of those that passed.
    behaviours: list[str]
    prompts: list[AcceptedAnswer]

    @classmethod
    def read(cls, path: Path) -> Self:
        accepted = read_migrated(path, cls, _FORMAT)
        if any(total.tokens < 1 for one in accepted.prompts for total in one.totals.values()):
            raise damaged(path, "an answer in it has no tokens")
        return accepted

    @property
    def totals(self) -> dict[str, dict[str, Total]]:
        found: dict[str, dict[str, Total]] = {}
        for answer in self.prompts:
            for metric, total in answer.totals.items():
                found.setdefault(metric, {})[answer.id] = total
        return found

    @property
    def summary(self) -> Summary:
        figures: Summary = {metric: mean_of(by_id) for metric, by_id in self.totals.items()}
        figures |= {"prompts": len(self.prompts), "behaviours": ", ".join(self.behaviours)}
        return summary_of(figures, self.provenance)

    def text(self) -> Iterator[str]:
        head = {"summary": self.summary, **msgspec.to_builtins(structs.replace(self, prompts=[]))}
        del head["prompts"]
        return document(_FORMAT, head, "prompts", map(compact, self.prompts))
