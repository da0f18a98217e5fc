"""The self-test's changes, judged by quantgate's drift gates and by two rules in common use."""

import json
from pathlib import Path

import tomli_w
from support import real

from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.diagnose.selftest import Bench
from quantgate.diagnose.trials import TRIALS
from quantgate.progress import silent

HERE = Path(__file__).parent
# One thread, so that two builds can be measured at once.
ARGS = {"batch_size": 34, "threads": 1}
# Thresholds are chosen on the first, and reported on the second.
SETS = {
    "135M": (real.MODEL, {}),
    "360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", {"prompts": str(HERE / "held_out.jsonl")}),
}


def fails_top5(left, right):
    """At the first token that differs, each side's token must be in the other's top five."""
    for ours, theirs in zip(left.logprobs, right.logprobs, strict=False):
        if ours.token != theirs.token:
            return ours.token not in dict(theirs.top[:5]) or theirs.token not in dict(ours.top[:5])
    return False


def measure(scratch, size, quantization, *names):
    """Adds to measured/drift-SIZE-QUANTIZATION.json, from which the tables are made."""
    model, workload = SETS[size]
    entry = {"model": model, "quantization": ["bf16", quantization], "args": ARGS}
    settings = {"false_alarms": 1, "variants": [entry], "drift": {"max_tokens": 32, **workload}}
    (scratch / "matrix.toml").write_text(tomli_w.dumps(settings))
    matrix = load_matrix(scratch / "matrix.toml", Selection())
    bench = Bench(matrix, [*matrix.variants.values()][1], scratch, scratch / "logs", silent)
    bench.record()
    file = HERE / "measured" / f"drift-{size}-{quantization}.json"
    stored = json.loads(file.read_text()) if names and file.exists() else {}
    for name in names or [name for name, trial in TRIALS.items() if not trial.timed]:
        finding = bench.run(TRIALS[name])
        pairs = list(zip(bench.baseline, finding.prompts, strict=False))
        stored[name] = {
            "outcome": finding.outcome,
            "verdict": finding.judgement.verdict,
            "reason": finding.judgement.reason,
            "exact_text": any(old.free.text != new.free.text for old, new in pairs),
            "top5": any(fails_top5(old.free, new.free) for old, new in pairs),
            "top5_against_bf16": any(fails_top5(p.reference, p.free) for p in finding.prompts),
        }
        if TRIALS[name].harmless:
            stored[name]["prompts"] = [_noise(old, new) for old, new in pairs]
        rows = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in stored.items())
        file.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        keys = ("accepted_kl", "kl", "own_logprob_shift", "decode_gap")
        shown = ", ".join(f"{k} {finding.figures[k]:.4f}" for k in keys if k in finding.figures)
        yield f"{name}: {finding.outcome}, {finding.judgement.verdict}: {shown}"


def _noise(old, new):
    """One prompt's tokens, accepted KL, KL, own shift, and its decoded tokens and decode gap."""
    shift = sum(abs(a - b) for a, b in zip(old.own_logprobs, new.own_logprobs, strict=True))
    totals = (
        len(new.forced),
        old.total_kl,
        new.total_kl,
        shift,
        len(new.decode_gaps),
        sum(new.decode_gaps),
    )
    return [round(total, 4) for total in totals]


def table(scratch):
    yield "set | rule | harmless flagged | graded faults caught | other faults caught"
    for file in sorted(HERE.glob("measured/drift-*.json")):
        rows = {
            n: r
            for n, r in json.loads(file.read_text()).items()
            if r["outcome"] not in ("not applicable", "error")
        }
        groups = [
            [name for name in rows if TRIALS[name].harmless],
            [name for name in rows if TRIALS[name].edit],
            # A changed template stops the run before it has measured anything.
            [name for name in rows if name.startswith(("decode", "bos", "long"))],
        ]
        for rule in ("quantgate", "exact_text", "top5", "top5_against_bf16"):
            flagged = {
                name for name, row in rows.items() if row.get(rule, row["verdict"] == "fail")
            }
            counts = (f"{len(flagged & set(group))}/{len(group)}" for group in groups)
            yield " | ".join([file.stem, rule, *counts])
        missed = [name for name, row in rows.items() if row["outcome"] == "missed"]
        yield f"{file.stem} missed: {', '.join(missed)}"
