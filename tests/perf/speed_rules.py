"""The interleaved speed gate on real runs."""

import json
import math
import statistics
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tomli_w
from support import real
from support.project import CHECKOUT
from support.timings import interleaved

from quantgate import Engine
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.engines import loading
from quantgate.runner.runner import Runner
from quantgate.store.snapshots import Store

MEASURED = Path(__file__).parent / "measured"
# llama.cpp loads in a second or two, and the measurements take hundreds of loads.
ENTRY = {
    "engine": "llamacpp",
    "model": real.MODEL,
    "quantization": "q8_0",
    "args": {"context": 64, "threads": 1, "gpu_layers": 0},
}
WORKLOAD = {"requests": 1, "input_len": 2, "output_len": 4}


class Slow(Engine):
    def _adapter(self):
        return "support.slow:SlowAdapter"


def speed_check(scratch, variants, slowdown, **speed):
    """Of the last variant, which is slowed. Also counts the loads."""
    file = scratch / "quantgate.toml"
    tables = {"variants": variants, "throughput": [WORKLOAD], "speed": speed, "false_alarms": 1}
    file.write_text(tomli_w.dumps(tables))
    matrix, loads = load_matrix(file, Selection()), []
    *_, variant = matrix.variants.values()

    def start(loaded, logs, progress):
        loads.append(loaded)
        if not slowdown or loaded.id != variant.id:
            return Engine(loaded, logs, progress)
        env = {"SLOWDOWN": str(slowdown), "PYTHONPATH": str(CHECKOUT / "tests")}
        return Slow(replace(loaded, env=env), logs, progress)

    store = Store(scratch, scratch / "out", matrix.history)
    with Runner(matrix, store, engine_factory=start) as runner:
        [check] = runner.run_build(variant, runner.plan(variant, ["speed"]))
    assert check.verdict != "invalid", check.gates
    return check, len(loads)


@contextmanager
def storing(name):
    """A function that adds a row to a file of measurements. The tokenizer is loaded only once."""
    rows, load, loaded = [], loading.load_tokenizer, []

    def load_once(variant, progress):
        loaded.extend([] if loaded else [load(variant, progress)])
        return loaded[0]

    def add(row):
        rows.append(json.dumps(row))
        (MEASURED / name).write_text("[\n" + ",\n".join(rows) + "\n]\n")

    with patch.object(loading, "load_tokenizer", load_once):
        yield add


def measure_pairs(scratch, count=40):
    """Comparisons through the real gate. In every fourth, one side is really 10% slower."""
    variants = [ENTRY, ENTRY | {"name": "new", "speed_against": "q8_0"}]
    with storing("pairs.json") as add:
        for number in range(int(count)):
            slowdown = 0.1 * (number % 4 == 3)
            check, loads = speed_check(scratch, variants, slowdown)
            speeds = check.payload.interleaved["q8_0"].loads
            costs = [[round(math.log(old / new), 4) for old, new in pairs] for pairs in speeds]
            add({"slowdown": slowdown, "verdict": check.verdict, "loads": loads, "costs": costs})
            seen = check.gates[0].value
            yield f"{slowdown:.0%} slower: {check.verdict}, {seen:+.0%}, {loads} loads"


def measured(name):
    return json.loads((MEASURED / name).read_text())


def table(scratch):
    for slowdown in (0, 0.1):
        some = [one for one in measured("pairs.json") if one["slowdown"] == slowdown]
        costs = [cost for one in some for pairs in one["costs"] for cost in pairs]
        yield (
            f"interleaved, {slowdown:.0%} slower: {dict(Counter(one['verdict'] for one in some))}, "
            f"in {min(one['loads'] for one in some)} to {max(one['loads'] for one in some)} loads "
            f"and {len(costs) / len(some):.0f} pairs; a pair is "
            f"{math.expm1(statistics.fmean(costs)):+.1%} ± {statistics.stdev(costs):.1%}"
        )
    rng = np.random.default_rng(0)
    for rounds, loads in ((0.02, 0.01), (0.02, 0.03), (0.02, 0.05), (0.1, 0.02)):
        shares = (
            statistics.fmean(
                interleaved(rng, s, rounds, loads).verdict == "fail" for _ in range(300)
            )
            for s in (0, 0.1)
        )
        yield (
            f"simulated, rounds vary by {rounds:.0%} and loads by {loads:.0%}: "
            f"{' / '.join(f'{share:.1%}' for share in shares)} fail unchanged and 10% slower"
        )
