"""Error rates of judging a chat server by its text, and tool calls on real servers."""

import os
import random
from contextlib import contextmanager
from dataclasses import replace

from support import real

import quantgate
from quantgate import Engine, Variant
from quantgate.checkpoints.calibration import calibration_file
from quantgate.checkpoints.fetch import fetch_weights
from quantgate.config.grids import Rung
from quantgate.config.variant import Recipe
from quantgate.core.rule import worst
from quantgate.core.thresholds import Thresholds
from quantgate.data.prompts import read_prompts
from quantgate.drift.chat.answers import Answer, Scored
from quantgate.drift.chat.identity import IdentityJudge, Placing, looks_at, mean_of, totals_of
from quantgate.drift.chat.measure import as_conversation, is_decided
from quantgate.drift.ladder import RUNGS
from quantgate.engines.protocol import ListedToken, ServerReply
from quantgate.progress import silent

MODEL = "ibm-granite/granite-4.0-350m"
PROMPTS, TOKENS, NIGHTS = 34, 32, 1000


@contextmanager
def engine_of(model, build, scratch):
    """`build` is a quantization, or the bits of a rung, which is saved as a dense model."""
    if build.isdigit():
        import torch
        from transformers import AutoModelForCausalLM

        from quantgate.engines.transformers.rounding import rounded

        loaded = AutoModelForCausalLM.from_pretrained(model)
        for layer in loaded.get_decoder().modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.data = rounded(layer.weight.data, Rung(int(build)).grid)
        loaded.save_pretrained(scratch / "rounded")
    fields = {"quantization": build}
    if build.isdigit():
        fields = {"quantization": "bf16", "checkpoint": str(scratch / "rounded")}
    with Engine(Variant(engine="transformers", model=model, **fields), scratch / build) as engine:
        yield engine


def as_reply(answer):
    rows = ([(p.token, p.logprob), *p.top] for p in answer.logprobs)
    return ServerReply(
        curl="",
        content=answer.text,
        finish_reason=answer.finish_reason,
        completion_tokens=len(answer.tokens),
        tokens=answer.tokens,
        logprobs=tuple(tuple(ListedToken(id_, "", value) for id_, value in row) for row in rows),
    )


class Scorer:
    def __init__(self, model):
        self.model, self.tokenizer, self._known = model, model.tokenizer, {}

    def logprobs(self, answers, bits=None):
        pairs = [(self.tokenizer.encode(one.prompt), one.tokens) for one in answers]
        if new := [pair for pair in pairs if (bits, pair) not in self._known]:
            with self.model.rounded_like(bits and Rung(bits)):
                found = self.model.score_tokens(*zip(*new, strict=True))
            self._known |= {(bits, pair): one for pair, one in zip(new, found, strict=True)}
        return [self._known[bits, pair] for pair in pairs]

    def scored(self, prompts, replies):
        answers = [Answer.of(*pair, self.tokenizer) for pair in zip(prompts, replies, strict=True)]
        pairs = zip(answers, self.logprobs(answers), strict=True)
        return [Scored.of(*pair, self.tokenizer) for pair in pairs]

    def placing(self, scored):
        answers = [one.answer for one in scored]
        rungs = {bits: totals_of(scored, self.logprobs(answers, bits)) for bits in RUNGS}
        return Placing.on(rungs, totals_of(scored))


def night(pool, rng):
    """The verdict on a server that claims bf16, on prompts drawn from the pool, and its tokens."""
    looks, drawn = looks_at(PROMPTS), rng.sample(pool, PROMPTS)
    for size in looks:
        gates = IdentityJudge(Thresholds(), len(looks)).identity(
            totals_of(drawn[:size]), None, True
        )
        if is_decided(gates):
            break
    return worst(gate.verdict for gate in gates), sum(len(s.answer.tokens) for s in drawn[:size])


def identity(scratch, model=MODEL, rates="bf16,nf4", rungs="4,5,6"):
    """Each build decodes in batches on transformers, and only its text is kept."""
    both = [*read_prompts(None), *read_prompts(str(calibration_file(Recipe())))]
    every = [as_conversation(replace(one, id=str(at))) for at, one in enumerate(both)]
    with engine_of(model, "bf16", scratch / "scorer") as reference:
        scorer = Scorer(reference)
        for build in filter(None, [*rates.split(","), *rungs.split(",")]):
            prompts = random.Random(0).sample(every, 24) if build.isdigit() else every
            with engine_of(model, build, scratch) as server:
                whole = [*map(as_reply, server.generate(prompts, max_tokens=TOKENS, logprobs=20))]
            texts = [replace(reply, tokens=(), logprobs=()) for reply in whole]
            if build.isdigit():
                by_text, by_kl = (scorer.placing(scorer.scored(prompts, r)) for r in (texts, whole))
                yield (
                    f"{build} bits: {by_text.bits:.2f} from text ({by_text.low:.2f} to "
                    f"{by_text.high:.2f}), and {by_kl.bits:.2f} from logprobs"
                )
                continue
            bare = [replace(reply, completion_tokens=None) for reply in texts]
            for shown, replies in {"text": texts, "text with no usage": bare}.items():
                pool, rng = scorer.scored(prompts, replies), random.Random(0)
                nights = [night(pool, rng) for _ in range(NIGHTS)]
                verdicts = [verdict for verdict, _ in nights]
                early = sum(verdict == "fail" and tokens <= 1000 for verdict, tokens in nights)
                yield (
                    f"{build} as bf16, by {shown}: gap {mean_of(totals_of(pool)['logit_gap']):.4f} "
                    f"on {sum(len(one.model) for one in pool)} of "
                    f"{sum(len(one.answer.tokens) for one in pool)} tokens; of {NIGHTS} checks, "
                    f"{verdicts.count('pass')} pass and {verdicts.count('fail')} fail, {early} "
                    f"within 1,000 tokens; {sum(t for _, t in nights) / NIGHTS:.0f} tokens a check"
                )


def tool_parsers(scratch, parsers="hermes,pythonic", model=MODEL):
    """The behaviours of vLLM with each tool parser. The first is the one that fits the model."""
    os.chdir(scratch)
    os.environ["OPENAI_API_KEY"] = real.KEY
    command = [*real.vllm_server_command(fetch_weights(model, None, silent)), "--dtype=float32"]
    for parser in parsers.split(","):
        flags = ["--enable-auto-tool-choice", f"--tool-call-parser={parser}"]
        with real.server([*command, *flags], scratch / "log", {"VLLM_NO_USAGE_STATS": "1"}) as url:
            entry = f'engine = "chat"\nmodel = "{model}"\nquantization = "bf16"\nladder = false'
            (scratch / "quantgate.toml").write_text(f"[[variants]]\n{entry}")
            given = {"arg": {"base_url": url}, "snapshots": parser}
            [check] = quantgate.run(kinds=["drift"], update=True, **given).checks
        outcomes = {one.name: one.outcome for one in check.behaviours}
        yield f"{parser}: {check.verdict}: {check.reason} {outcomes}"
