"""How long the default nf4 drift check takes, beside an earlier release on the same machine."""

import json
import os
import statistics
import subprocess
import sys
import tarfile
import time

from support.project import CHECKOUT

RELEASE = "ac342f5"


def against_release(scratch, rounds=3, cpu="native"):
    """Whole commands, in alternation. With `cpu` set to avx2, torch is kept from AVX-512."""
    archive = scratch / "release.tar"
    subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=CHECKOUT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(scratch / "release", filter="data")
    hidden = [str(CHECKOUT / "tests" / "support" / "avx2")] * (cpu == "avx2")
    sides = {
        RELEASE: (scratch / "release", []),
        "now": (CHECKOUT, []),
        "--quick": (CHECKOUT, ["--quick"]),
    }
    seconds = {name: [] for name in sides}
    for turn in range(int(rounds)):
        for name, (tree, more) in [*sides.items()][:: -1 if turn % 2 else 1]:
            command = [sys.executable, "-m", "quantgate", "run", "--quant=nf4", "-k", "drift"]
            env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree / "src"), *hidden])}
            start = time.perf_counter()
            subprocess.run([*command, *more], cwd=scratch, env=env, check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
            results = json.loads((scratch / "quantgate-results" / "results.json").read_text())
            kl = results["checks"][0]["metrics"]["kl"]
            yield f"{name}: {seconds[name][-1]:.1f} s, KL {kl:.4f}"
    for name in ("now", "--quick"):
        ratios = [new / old for new, old in zip(seconds[name], seconds[RELEASE], strict=True)]
        yield f"{name} takes {statistics.median(ratios):.2f} of the release's time"
