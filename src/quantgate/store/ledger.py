"""The list of the snapshots that have been recorded, which tells a lost one from a new one."""

import subprocess
from contextlib import suppress
from pathlib import Path

from quantgate.ownership import Output
from quantgate.text import read_lines

NAME = "recorded.txt"
_HEADER = """\
# The snapshots that quantgate has recorded here. Commit this file with them.
# If a listed snapshot goes missing, quantgate reports it as lost and does not record it afresh.
"""


def recorded_in(snapshots: Path) -> set[str]:
    """The paths, relative to the folder, of the snapshots that it is known to have held.

    git's last commit counts too, since it outlives the list and the folder itself.
    """
    return _listed(snapshots) | _committed(snapshots)


def update_ledger(snapshots: Path) -> None:
    """Add each snapshot that is there now. A line that another process overwrites comes back."""
    present = {file.relative_to(snapshots).as_posix() for file in snapshots.glob("*/*/*/*.json")}
    listed = _listed(snapshots)
    if not present <= listed:
        lines = (f"{name}\n" for name in sorted(listed | present))
        Output.LEDGER.write(snapshots / NAME, _HEADER + "".join(lines))


def _listed(snapshots: Path) -> set[str]:
    if not (snapshots / NAME).exists():
        return set()
    lines = (line.strip() for _, line in read_lines(snapshots / NAME))
    return {line for line in lines if line.endswith(".json") and not line.startswith("#")}


def _committed(snapshots: Path) -> set[str]:
    command = ["git", "--literal-pathspecs", "ls-tree", "-rz", "--name-only", "HEAD", "--"]
    with suppress(OSError, subprocess.SubprocessError):  # There is no git, or no repository.
        found = subprocess.check_output(
            [*command, snapshots.name], cwd=snapshots.parent, stderr=subprocess.DEVNULL, timeout=30
        )
        return {name.partition("/")[2] for name in found.decode(errors="replace").split("\0")}
    return set()
