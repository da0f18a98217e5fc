"""Programs from conda-forge. As a script: FOLDER PACKAGE..."""

import shutil
import subprocess
import sys
from pathlib import Path


def create(folder, *packages):
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        sys.exit(f"{packages[0]} is installed from conda-forge: put micromamba on PATH")
    shutil.rmtree(folder, ignore_errors=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run([conda, "create", "-q", "-y", "-p", folder, *channel, *packages], check=True)


if __name__ == "__main__" and not Path(sys.argv[1], "bin").exists():
    create(Path(sys.argv[1]), *sys.argv[2:])
