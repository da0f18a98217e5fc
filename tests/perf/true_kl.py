"""quantgate's KL beside the exact one, from every logprob of the same engines."""

import numpy as np
from support import real

from quantgate.data.prompts import read_prompts
from quantgate.drift.kl import divergence
from quantgate.drift.metrics import best_divergence, token_mean
from quantgate.drift.reference import ReferenceAnswer, as_stored


def every_logprob(engine, prompt, answer):
    size = len(engine.tokenizer.vocabulary)
    [packed] = engine._call("scoring", "score", [prompt], [answer], size).value
    found = np.full((len(answer), size), -np.inf, np.float32)
    rows = np.repeat(np.arange(len(answer)), packed.top.counts)
    found[rows, np.asarray(packed.top.ids)] = packed.top.logprobs
    return found


def estimated(reference, other):
    pairs = [(one.logprobs, as_stored(now)) for one, now in zip(reference, other, strict=True)]
    return [token_mean(kind(*pair).kl for pair in pairs) for kind in (best_divergence, divergence)]


def against_exact(scratch, name="transformers", builds="nf4,w8a8", prompts=12):
    fields = {}
    if name == "vllm":
        args = real.VLLM_ARGS | {"max_logprobs": -1}
        fields = {"python": real.vllm_python(), "args": args, "env": real.ON_LOOPBACK}
    with real.engine(name, scratch, real.QUICK, **fields) as engine:
        # Listing every token of a long prompt would take gigabytes.
        every = sorted(map(engine.tokenizer.encode, read_prompts(None)), key=len)
        asked = every[: int(prompts)]
        answers = engine.generate(asked, max_tokens=32)
        tokens = [answer.tokens for answer in answers]
        scored = engine.score_tokens(asked, tokens, [None] * len(asked))
        reference = [*map(ReferenceAnswer.of, answers, scored)]
        whole = [every_logprob(engine, *pair) for pair in zip(asked, tokens, strict=True)]
    for build in builds.split(","):
        with real.engine(name, scratch, build, **fields) as engine:
            # One at a time, as the exact figure is taken: batches round differently.
            rows = [
                ([p], [t], [one.wanted]) for p, t, one in zip(asked, tokens, reference, strict=True)
            ]
            ours, bound = estimated(reference, [engine.score_tokens(*row)[0] for row in rows])
            exact = token_mean(
                (np.exp(p) * (p - every_logprob(engine, prompt, answer))).sum(1)
                for p, prompt, answer in zip(whole, asked, tokens, strict=True)
            )
        yield (
            f"{name}, {build}, {sum(map(len, tokens))} positions: KL {ours:.4f} against "
            f"{exact:.4f} ({ours / exact:.0%}); the top tokens alone give {bound / exact:.0%}"
        )
