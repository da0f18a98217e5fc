"""Rows from wherever they are: a file, a folder, or a data set on the Hub."""

from collections.abc import Collection, Iterator
from pathlib import Path

from quantgate.errors import InputError
from quantgate.workloads.records import Record, named_record, read_records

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
    is_file = path.is_absolute() and not path.is_dir()
    if is_file and path.suffix.lower() not in _DATASETS_ONLY:
        yield from read_records(path, columns)
        return
    import datasets

    datasets.disable_progress_bars()
    try:
        if is_file:
            builder = _DATASETS_ONLY[path.suffix.lower()]
            rows = datasets.load_dataset(
                builder, data_files=source, split="train", streaming=stream
            )
        else:
            # A folder with no dataset card has one configuration, which has no name.
            bare = path.is_absolute() and not (path / "README.md").exists()
            rows = datasets.load_dataset(
                source, None if bare else config, split=split, streaming=stream
            )
        for number, row in enumerate(rows, 1):
            yield named_record(f"{source}, row {number}", row, columns)
    except InputError:
        raise
    except Exception as error:  # `datasets`, Arrow and the Hub share no base class.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        advice = (
            ""
            if path.is_absolute()
            else (
                f" If it is gated, accept its terms at https://huggingface.co/datasets/{source} "
                "and run `hf auth login`. A local copy works too."
            )
        )
        raise InputError(f"cannot load the data set {source} ({cause}).{advice}") from None
