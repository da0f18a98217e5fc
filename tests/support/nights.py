"""Made-up results, for the report's tests and its benchmark."""

import math
import random
import re
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from quantgate import EngineInfo
from quantgate.core.payloads import SpeedPayload, WorstPrompt
from quantgate.core.results import Check, Invocation, NextStep, Problem
from quantgate.core.rule import GateResult
from quantgate.report.tradeoff import Candidate, Tradeoff, over_runs
from quantgate.store.results import Results

HOSTILE = "<script>alert(1)</script> | `a` ``` **b** [c](http://127.0.0.1/) @d $x^2$ &amp; =1+1"
BUILDS = {
    "bf16": (1, 0.0),
    "fp8": (1.3, 0.01),
    "w8a8": (1.2, 0.02),
    "gptq": (1.6, 0.06),
    "awq": (1.7, 0.05),
}


def night(number, models=1, text="The river rose overnight, and the ferry stayed in port. " * 4):
    """As large as a real run: five worst prompts of 64 tokens, and 40 facts of provenance."""
    rng = random.Random(number)
    versions = {"vllm": f"0.{32 + number // 40}.0", "torch": "2.13.0"}
    ran = EngineInfo(
        versions=versions, device_type="cuda", device="GPU", dtype="bf16", quantization=None
    )
    provenance = {f"config.setting_{n}": str(n) for n in range(36)}
    provenance |= {"weights": "0123", "device_type": "cuda"}
    provenance |= {f"version.{name}": value for name, value in versions.items()}
    size = -(-len(text) // 64)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    checks = []
    for model in range(models):
        for build, (speedup, kl) in BUILDS.items():
            worst = [
                WorstPrompt(
                    id=f"p{n}", tags=[], prompt=text, kl=kl, accepted_kl=kl, reference_text=text,
                    text=f"{text[:9]}!{text}", first_divergence=2, reference_token="a", token="b",
                    positions=[(piece, round(rng.expovariate(10), 4)) for piece in pieces],
                )
                for n in range(5)
            ]  # fmt: skip
            speed = 900 * speedup * rng.gauss(1, 0.02)
            metrics = {
                "drift": {
                    "kl": kl * rng.gauss(1, 0.01),
                    "top1_agreement": 1 - kl,
                    "exact_match": 0.3,
                },
                "speed": {
                    "output_tokens_per_second": speed,
                    "relative_speed": speedup,
                    "weight_bytes": 2**34 / speedup**2,
                },
                "accuracy": {"score": rng.gauss(0.8 - kl / 4, 0.005), "items": 1319},
            }
            variant = f"vllm-model{model}-{build}"
            checks += [
                Check(
                    id=f"test_{kind}[{variant}]", kind=kind, variant=variant, engine="vllm",
                    model=f"org/model{model}", quantization=build, verdict="pass", reason="fine",
                    workload="gsm8k" if kind == "accuracy" else "default", ran=ran,
                    metrics=figures | {f"other_{n}": rng.random() for n in range(12)},
                    provenance=dict(provenance), worst_prompts=worst if kind == "drift" else [],
                )
                for kind, figures in metrics.items()
            ]  # fmt: skip
    started = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=number)
    return Results(quantgate="0.3.0", started=started.isoformat(), exit_status=0, checks=checks)


def change(results, where=lambda check: True, **fields):
    """Give these fields to the checks that `where` picks. A table is merged into theirs."""

    def changed(check):
        tables = {k: getattr(check, k) | v for k, v in fields.items() if isinstance(v, dict)}
        return replace(check, **fields | tables)

    results.checks = [changed(check) if where(check) else check for check in results.checks]
    return results


def hostile_night(number):
    """With text that a careless format would act on, in every place that takes text."""
    results = change(night(number, text=HOSTILE), model=HOSTILE, notes=[HOSTILE])
    texts = {"variant": HOSTILE, "name": HOSTILE, "reason": HOSTILE, "changes": [HOSTILE]}
    results.exit_status = 1
    return change(results, lambda check: check.quantization == "awq", verdict="fail", **texts)


SHARED = "The ferry left at dawn.\n" * 40
WORSE, FLAKY, UNSURE = "vllm-model0-awq", "vllm-model1-fp8", "vllm-model2-awq"
DOWN = [f"vllm-model{model}-gptq" for model in (3, 4, 5)]


def troubled_night(number):
    """Of ten nights of 30 builds on six models. The last three models are on servers.

    WORSE gets other weights on the eighth night and fails from then on, but is down on the ninth.
    FLAKY is down on the fourth and the fifth, and DOWN on the last. UNSURE has too few items.
    """
    results = night(number + 35, models=6)
    results.checks = [_troubled(check, number) for check in results.checks]
    results.exit_status = int(any(c.verdict in ("fail", "invalid") for c in results.checks))
    return results


def _troubled(check, number):
    if number in {FLAKY: (3, 4), WORSE: (8,), **dict.fromkeys(DOWN, (9,))}.get(check.variant, ()):
        reason, step = (
            "cannot connect to its server",
            NextStep("Run it again:", Invocation("pytest")),
        )
        down = Check.begin(check).stopped_by(Problem("engine", reason))
        return replace(down, reason=reason, next_steps=[step])
    if check.model[-1] in "345":
        check = replace(check, provenance={"device_type": "server", "version.server": "unknown"})
    if check.kind == "drift":
        check.metrics["prompts"] = 34
        check = replace(check, gates=[GateResult(name="kl_budget", verdict="pass", limit=0.6)])
    if check.kind == "speed":
        check = replace(check, payload=SpeedPayload(round_seconds=[1, 1, 1]))
    if check.kind == "speed" and check.model == "org/model3":
        spans = ("ttft", "latency")
        check.metrics.update({f"{s}_p{p}": p / 100 for s in spans for p in (50, 90, 99)})
        check.metrics.update(errors=0, requests=64)
    if check.variant == UNSURE and check.kind == "accuracy":
        return replace(check, verdict="inconclusive", reason="too few items")
    is_worse = check.variant == WORSE and number >= 7 and check.kind != "speed"
    return _made_worse(check) if is_worse else check


def _made_worse(check):
    check.provenance["weights"] = "4567"
    check.metrics.update({"kl": 3.0} if check.kind == "drift" else {"score": 0.0})
    endings = [("It sank.", "It sailed on."), ("It sank.", ""), ("", "And then it sank.")]
    for at, (expected, own) in enumerate(endings if check.worst_prompts else []):
        check.worst_prompts[at] = replace(
            check.worst_prompts[at],
            reference_text=SHARED + expected,
            text=SHARED + own,
            kl=3.0,
            positions=[(word, 0.1) for word in re.findall(r"\S+\s*", SHARED + expected)],
        )
    step = NextStep("Run it again:", Invocation("pytest", [check.kind]))
    return replace(check, verdict="fail", reason="it got worse", next_steps=[step])


def write_troubled_nights(folder, count=10):
    for number in range(count):
        troubled_night(number).write(folder / f"{number}" / "results.json")
    return folder


def named_fastest(rng, speeds, builds, runs, gain):
    """The one build that a report names, if any. Build "0" is `gain` times as fast as the rest."""
    timings = rng.choice(speeds, (builds, runs))
    timings[0] *= gain
    means = over_runs([dict(enumerate(map(math.log, row))) for row in timings])
    candidates = [
        Candidate(str(n), mean, runs, None, None, "pass", "") for n, mean in enumerate(means)
    ]
    leader, *rivals = Tradeoff("model", candidates).contenders
    return None if rivals else leader.variant
