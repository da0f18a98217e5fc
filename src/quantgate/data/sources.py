"""Rows from wherever they are: a file, a folder, or a data set on the Hub."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from quantgate.data.records import Record, named_record, read_records
from quantgate.errors import InputError

_DATASETS_ONLY = {".parquet": "parquet", ".arrow": "arrow"}


def read_source(
    source: str,
    columns: Collection[str],
    *,
    config: str | None = None,
    split: str = "train",
    stream: bool = False,
) -> Iterator[Record]:
    """`source` is an absolute path or a Hub id. All but text files go through `datasets`."""
    path = Path(source)
    if path.is_absolute() and path.is_dir() and config and (path / f"{config}.csv").is_file():
        # Through `datasets`, a cell that says "None" or "NA" would be lost.
        path /= f"{config}.csv"
    if is_file(str(path)) and path.suffix.lower() not in _DATASETS_ONLY:
        yield from read_records(path, columns)
        return
    import datasets

    datasets.disable_progress_bars()
    try:
        rows = datasets.load_dataset(**_arguments(source, config, split), streaming=stream)
        for number, row in enumerate(rows, 1):
            yield named_record(f"{source}, row {number}", row, columns)
    except InputError:
        raise
    except Exception as error:  # `datasets`, Arrow and the Hub share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = (
            "Name one file of it instead."
            if path.is_absolute()
            else f"If it is gated, accept its terms at https://huggingface.co/datasets/{source} "
            "and run `hf auth login`. A local copy can be given as `data`."
        )
        raise InputError(f"cannot load the data set {source} ({cause}). {advice}") from None


def is_file(source: str) -> bool:
    return Path(source).is_absolute() and not Path(source).is_dir()


def _arguments(source: str, config: str | None, split: str) -> dict[str, Any]:
    path = Path(source)
    if is_file(source):
        return {"path": _DATASETS_ONLY[path.suffix.lower()], "data_files": source, "split": "train"}
    card = path / "README.md"
    if path.is_absolute() and not (card.is_file() and b"config_name" in card.read_bytes()):
        # With no card to name its configurations, a folder has at most a subfolder for each.
        folder = config if config and (path / config).is_dir() else None
        return {"path": source, "data_dir": folder, "split": split}
    return {"path": source, "name": config, "split": split}
