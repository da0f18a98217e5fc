"""The commands that run no engine, as whole processes."""

import os
import statistics
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path

from support.nights import night

# In a small process of its own: a child's peak memory starts from its parent's.
PEAK = (
    "import resource, subprocess, sys; quiet = subprocess.DEVNULL;"
    "subprocess.run(sys.argv[1:], check=True, stdout=quiet, stderr=quiet);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def command(*words):
    """Seconds, and the peak in MiB."""
    start = time.perf_counter()
    peak = subprocess.check_output(
        [sys.executable, "-Sc", PEAK, sys.executable, "-m", "quantgate", *words]
    )
    return time.perf_counter() - start, int(peak) / 1024


def score(scratch):
    source = Path(os.environ["QUANTGATE_TEST_DATA"], "gsm8k", "outputs", "175b_verification.jsonl")
    lines = source.read_bytes().splitlines(keepends=True)
    for count, repeats in ((len(lines), 5), (10_000, 1), (100_000, 1)):
        (scratch / "rows.jsonl").write_bytes(b"".join(islice(cycle(lines), count)))
        runs = [command("score", "--task=gsm8k", scratch / "rows.jsonl") for _ in range(repeats)]
        seconds, peak = map(statistics.median, zip(*runs, strict=True))
        yield f"{count:,} rows: {seconds:.2f} s, {peak:.0f} MiB"


def report(scratch):
    for number in range(365):
        night(number, models=10).write(scratch / "nights" / f"{number}.json")
    read = sum(file.stat().st_size for file in (scratch / "nights").iterdir())
    page = scratch / "report.html"
    seconds = statistics.median(
        command("report", scratch / "nights", "--html", page)[0] for _ in range(3)
    )
    yield (
        f"365 nights of 50 variants ({read / 1e6:.0f} MB of results): "
        f"{seconds:.1f} s, {page.stat().st_size / 1e6:.1f} MB"
    )
