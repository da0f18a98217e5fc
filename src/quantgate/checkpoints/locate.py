"""The weights that a variant loads."""

from pathlib import Path

from quantgate.checkpoints.fetch import fetch_weights
from quantgate.matrix.variant import Variant
from quantgate.progress import Progress


def locate_weights(variant: Variant, log: Path, progress: Progress) -> Path:
    if variant.checkpoint:
        return fetch_weights(variant.checkpoint, variant.checkpoint_revision, progress)
    return fetch_weights(variant.model, variant.revision, progress)
