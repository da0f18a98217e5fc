"""`quantgate init`: a starting point in the user's own project."""

from argparse import ArgumentParser
from pathlib import Path

from quantgate.files import shipped_root, write_atomic

_FILES = {"quantgate.toml": "quantgate.toml", "test_quantgate.py": "example_test.py"}


def main(parser: ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: here")
    folder: Path = parser.parse_args(argv).folder
    for name, template in _FILES.items():
        target = folder / name
        if target.exists() or target.is_symlink():
            print(f"Kept {target}: it is already there.")
        else:
            write_atomic(
                target, (shipped_root() / "fixtures" / "init" / template).read_text("utf-8")
            )
            print(f"Wrote {target}.")
    print(
        "Name your model in quantgate.toml, record with `pytest --snapshot-update`, "
        "and commit `snapshots`. From then on, `pytest` is the gate."
    )
    return 0
