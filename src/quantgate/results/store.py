"""Where snapshots are read from and written to."""

import filecmp
from dataclasses import dataclass
from pathlib import Path

from quantgate.files import shipped_root
from quantgate.matrix.variant import Variant


@dataclass(frozen=True)
class Slot:
    """One snapshot's place: the project's own file, and the shipped one that stands in for it."""

    own: Path
    shipped: Path

    @property
    def existing(self) -> Path | None:
        return next((path for path in (self.own, self.shipped) if path.exists()), None)

    @property
    def is_shipped(self) -> bool:
        """By content, since a clone of quantgate holds the shipped files as its own."""
        found = self.existing
        return bool(found and self.shipped.exists() and filecmp.cmp(found, self.shipped, False))


def slot(root: Path, variant: Variant, workload: str, build: str) -> Slot:
    relative = variant.folder / workload / f"{build}.json"
    return Slot(root / relative, shipped_root() / "snapshots" / relative)
