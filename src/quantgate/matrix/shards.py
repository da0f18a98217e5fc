"""Splitting a matrix among the jobs of a CI system."""

import re
from collections.abc import Sequence

from quantgate.errors import InputError
from quantgate.matrix.variant import Variant


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"shard takes I/N with I from 1 to N, such as 1/4: not {text!r}")
    return int(match[1]), int(match[2])


def shard_of(variants: Sequence[Variant], index: int, count: int, recording: bool) -> list[str]:
    """The ids of shard `index`. While recording, a variant stays with its reference."""
    keys = [(v.folder, v.reference) if recording else v.id for v in variants]
    groups = list(dict.fromkeys(keys))
    if count > len(groups):
        what = (
            "references, and each variant is recorded beside its own" if recording else "variants"
        )
        raise InputError(
            f"{count} shards are too many: the matrix has {len(groups)} {what}. "
            f"Use at most {len(groups)}."
        )
    mine = groups[index - 1 :: count]
    return [variant.id for variant, key in zip(variants, keys, strict=True) if key in mine]
