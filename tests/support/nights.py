"""Made-up results, for the report's tests and its benchmark."""

import random
from datetime import UTC, datetime, timedelta

from quantgate import EngineInfo
from quantgate.store.results import Results
from quantgate.verdicts.check import Check, WorstPrompt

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
    provenance = {f"config.setting_{n}": str(n) for n in range(38)}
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
    return Results(quantgate="0.1.0", started=started.isoformat(), exit_status=0, checks=checks)


def hostile_night(number):
    """With text that a careless format would act on, in every place that takes text."""
    results = night(number, text=HOSTILE)
    for check in results.checks:
        check.model, check.notes = HOSTILE, [HOSTILE]
        if check.quantization == "awq":
            check.variant, check.name = HOSTILE, HOSTILE
            check.verdict, check.reason, check.changes = "fail", HOSTILE, [HOSTILE]
    results.exit_status = 1
    return results
