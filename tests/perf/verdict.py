"""How long the default nf4 drift check takes, in full and as a quick run."""

import statistics
import subprocess
import sys
import time


def seconds(scratch, rounds=2):
    """Whole commands, in alternation."""
    command = [sys.executable, "-m", "quantgate", "run", "--quant=nf4", "-k", "drift"]
    found = {"in full": [], "--quick": []}
    for _ in range(int(rounds)):
        for name, more in zip(found, ([], ["--quick"]), strict=True):
            start = time.perf_counter()
            subprocess.run([*command, *more], cwd=scratch, check=True, capture_output=True)
            found[name].append(time.perf_counter() - start)
    for name, times in found.items():
        yield f"{name}: {statistics.fmean(times):.1f} s"
