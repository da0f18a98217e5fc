"""The self-test's changes, judged by quantgate's drift gates and by two rules in common use."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import tomli_w
from msgspec import to_builtins
from perf import replay, rules
from support import real
from support.tiny import write_random_experts

from quantgate import Engine
from quantgate.config.matrix import load_matrix
from quantgate.config.selection import Selection
from quantgate.diagnose.selftest import SelfTest
from quantgate.diagnose.trials import TRIALS
from quantgate.drift import gates
from quantgate.files import write_atomic
from quantgate.progress import silent

HERE = Path(__file__).parent
# One thread, so that two builds can be measured at once.
ARGS = {"batch_size": 34, "threads": 1}
FIGURES = ("accepted_kl", "kl", "own_logprob_shift", "decode_gap")
HELD_OUT = {"prompts": str(HERE / "held_out.jsonl")}
# Thresholds are chosen on the first, and reported on the others.
SETS = {
    "135M": (real.MODEL, {}),
    "360M": ("HuggingFaceTB/SmolLM2-360M-Instruct", HELD_OUT),
    "gpt2": ("openai-community/gpt2", HELD_OUT),
    "moe": (None, HELD_OUT),
}


def fails_top5(left, right):
    """At the first token that differs, each side's token must be in the other's top five."""
    for ours, theirs in zip(left.positions(), right.positions(), strict=False):
        if ours.token != theirs.token:
            return ours.token not in dict(theirs.top[:5]) or theirs.token not in dict(ours.top[:5])
    return False


@contextmanager
def watching():
    """Keeps the logprobs of each greedy pass, and the prompts that were last judged."""
    seen = SimpleNamespace(decoded=[], prompts=[], baseline=None)
    generate, judge = Engine.generate_with_logprobs, gates.compare

    def generating(*arguments):
        answers, logprobs = generate(*arguments)
        seen.decoded.append(logprobs)
        return answers, logprobs

    def judging(prompts, baseline, *arguments):
        seen.prompts, seen.baseline = prompts, baseline
        return judge(prompts, baseline, *arguments)

    with (
        mock.patch.object(Engine, "generate_with_logprobs", generating),
        mock.patch.object(gates, "compare", judging),
    ):
        yield seen


def selftest_of(scratch, model, quantization, drift):
    # The rules that it is compared with see no more than a server gives.
    entry = {"model": model, "quantization": ["bf16", quantization], "args": ARGS, "trace": False}
    settings = {"false_alarms": 1, "variants": [entry], "drift": drift}
    write_atomic(scratch / "matrix.toml", tomli_w.dumps(settings))
    matrix = load_matrix(scratch / "matrix.toml", Selection())
    return SelfTest(matrix, [*matrix.variants.values()][1], scratch, scratch, silent)


def presets(scratch, quantization="w8a8", *only):
    """Each preset on a sound build and on its fault, and the default workload on all the faults."""
    faults = {trial.preset: name for name, trial in TRIALS.items() if trial.preset}
    workloads = {
        "long-context": {"preset": "long-context", "max_length": 2048},
        "long-answers": {"preset": "long-answers", "max_tokens": 256},
        "under-load": {"preset": "under-load", "max_prompts": 32},
        "default": {},
    }
    for workload in only or workloads:
        selftest = selftest_of(scratch / workload, real.MODEL, quantization, workloads[workload])
        selftest.record()
        for name in ["precision", faults[workload]] if workload in faults else faults.values():
            finding = selftest.run(TRIALS[name])
            yield f"{workload}, {name}: {finding.verdict}: {finding.reason}"


def measure(scratch, size, quantization, *names):
    """Adds to measured/drift-SIZE-QUANTIZATION.json, from which the tables are made."""
    model, workload = SETS[size]
    model = model or str(write_random_experts(scratch / "moe"))
    selftest = selftest_of(scratch, model, quantization, {"max_tokens": 32, **workload})
    with watching() as seen:
        selftest.record()
    bf16, accepted = seen.decoded[0], seen.decoded[-1]
    baseline, noise = seen.prompts, to_builtins(seen.baseline.noise[""])
    yield f"noise: {noise}"
    file = HERE / "measured" / f"drift-{size}-{quantization}.json"
    stored = json.loads(file.read_text()) if names and file.exists() else {}
    if names == ("harmless",):
        names = [name for name, trial in TRIALS.items() if trial.harmless and not trial.timed]
    for name in names or [
        name for name, trial in TRIALS.items() if not (trial.timed or trial.preset)
    ]:
        with watching() as seen:
            finding = selftest.run(TRIALS[name])
        pairs, decoded = list(zip(baseline, seen.prompts, strict=False)), (seen.decoded or [[]])[0]
        stored[name] = {
            "outcome": finding.outcome,
            "verdict": finding.verdict,
            "reason": finding.reason,
            **{key: round(finding.metrics[key], 4) for key in FIGURES if finding.metrics.get(key)},
            "exact_text": any(old.answer.text != new.answer.text for old, new in pairs),
            "top5": any(map(fails_top5, accepted, decoded)),
            "top5_against_bf16": any(map(fails_top5, bf16, decoded)),
        }
        if pairs:
            stored[name]["noise"] = noise
            stored[name]["prompts"] = [_noise(old, new) for old, new in pairs]
        rows = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in stored.items())
        file.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        shown = ", ".join(f"{key} {stored[name][key]}" for key in FIGURES if key in stored[name])
        yield f"{name}: {finding.outcome}, {finding.verdict}: {shown}"


def _noise(old, new):
    """One prompt's tokens, accepted KL, KL, own shift, and its decoded tokens and decode gap."""
    shift = abs(old.own_logprobs - new.own_logprobs).sum()
    kls, gaps = (old.forced.kl.sum(), new.forced.kl.sum()), new.decode_gaps
    return [round(float(total), 4) for total in (new.positions, *kls, shift, len(gaps), gaps.sum())]


def table(scratch):
    """quantgate's verdicts are those of today's gates on the stored figures."""
    verdicts = {
        (build, name): rules.drift(prompts, noise, "w8a8" not in build, rules.ALONE)
        for build, name, prompts, noise in replay.drift_changes()
    }
    yield "set | rule | harmless flagged | graded faults caught | other faults caught"
    for file in sorted(HERE.glob("measured/drift-*.json")):
        rows = {
            n: r
            for n, r in json.loads(file.read_text()).items()
            if r["outcome"] not in ("not applicable", "error")
        }
        for name, row in rows.items():
            row["quantgate"] = verdicts.get((file.stem, name), row["verdict"]) == "fail"
        groups = [
            [name for name in rows if TRIALS[name].harmless],
            [name for name in rows if TRIALS[name].edit],
            # A changed template stops the run before it has measured anything.
            [name for name in rows if name.startswith(("decode", "bos", "long"))],
        ]
        for rule in ("quantgate", "exact_text", "top5", "top5_against_bf16"):
            flagged = {name for name, row in rows.items() if row[rule]}
            counts = (f"{len(flagged & set(group))}/{len(group)}" for group in groups)
            yield " | ".join([file.stem, rule, *counts])
        missed = [name for name in groups[1] + groups[2] if not rows[name]["quantgate"]]
        yield f"{file.stem} missed: {', '.join(missed)}"
