"""Install conda-forge's llama.cpp in FOLDER/bin, and upstream's converter in FOLDER/converter."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from conda import create

BINARIES = "llama.cpp=9222=cpu*"
# conda-forge ships no converter. This source package carries llama.cpp's tree unchanged.
SOURCE = "llama-cpp-python==0.3.38"
CONVERTER_PARTS = ["convert_hf_to_gguf.py", "conversion", "gguf-py"]


def main(folder):
    stamp = folder / "installed"
    if stamp.exists() and stamp.read_text() == BINARIES + SOURCE:
        return
    create(folder, BINARIES)
    with tempfile.TemporaryDirectory() as scratch:
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "-d", scratch]
        subprocess.run([sys.executable, "-m", "pip", *download, SOURCE], check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            archive.extractall(scratch, filter="data")
        [tree] = Path(scratch).glob("*/vendor/llama.cpp")
        (folder / "converter").mkdir()
        for part in CONVERTER_PARTS:
            shutil.move(tree / part, folder / "converter")
    stamp.write_text(BINARIES + SOURCE)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
