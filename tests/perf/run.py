"""Measures quantgate itself: `tox -e perf`, or `tox -e perf -- NAME...`."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from perf import harness, outside

BENCHMARKS = {
    "startup": harness.startup,
    "overhead": harness.overhead,
    "forced": harness.forced,
    "logits": harness.logits,
    "streaming": harness.streaming,
}
# These need llama.cpp's tools on PATH, and run only when named.
ON_REQUEST = {"llama-kl": outside.llama_kl, "llama-speed": outside.llama_speed}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as scratch:
            for line in (BENCHMARKS | ON_REQUEST)[name](Path(scratch)):
                print(f"{name}: {line}", flush=True)
