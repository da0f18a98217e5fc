"""Asks a chat server until the evidence decides, and has the model score what it answers."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from quantgate.config.grids import Peer, Rung
from quantgate.config.sampling import MAX_LOGPROBS, Sampling
from quantgate.core.payloads import Behaviour
from quantgate.core.rule import Gate
from quantgate.data.chat import with_tools_as_text
from quantgate.data.prompts import Prompt
from quantgate.drift.chat.answers import Answer, Scored
from quantgate.drift.chat.identity import (
    IdentityJudge,
    Placing,
    Totals,
    looks_at,
    mean_of,
    shift_if_ignored,
    totals_of,
)
from quantgate.drift.ladder import RUNGS
from quantgate.drift.workload import Workload
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import Logprobs
from quantgate.engines.protocol import Question, ServerReply, samplings
from quantgate.errors import EngineError, InputError
from quantgate.steps import not_passing

# By behaviour, a setting that moves the ranks of sampled tokens far if it is ignored.
SAMPLINGS = {"temperature": Sampling(temperature=0.5), "top_p": Sampling(temperature=1, top_p=0.5)}


class _Refusal(EngineError):
    def __init__(self, reply: ServerReply) -> None:
        super().__init__(reply.refusal)
        self.reply = reply


@dataclass(frozen=True)
class Identity:
    """The evidence on which model a server runs."""

    scored: list[Scored] = field(default_factory=list)
    totals: Totals = field(default_factory=dict)
    # The plain peer of the quantization that it claims, in its place.
    peer: Totals | None = None
    gates: list[Gate] = field(default_factory=list)

    @property
    def peer_gap(self) -> float:
        return mean_of(self.peer["logit_gap"]) if self.peer else 0.0


class Examiner:
    """Puts one workload to a chat server. `model` is the unquantized model on transformers."""

    def __init__(
        self, server: Engine, model: Engine, workload: Workload, judge: IdentityJudge
    ) -> None:
        self._server, self._model, self._judge = server, model, judge
        self._max_tokens, self._tokenizer = workload.sampling.max_tokens, server.tokenizer
        # In an order that takes in all their kinds early, since it may stop early.
        prompts = [*map(as_conversation, workload.prompts)]
        self._prompts = random.Random(0).sample(prompts, len(prompts))

    def identity(
        self, peer: Peer | None, accepted: Totals, may_stop: Callable[[Sequence[Gate]], bool]
    ) -> Identity:
        """Greedy answers, or for a server that has none, answers at a temperature of 1."""
        is_greedy, judge, found = self._server.info.decodes_greedily, self._judge, Identity()
        sampling, in_peer = Sampling(temperature=0.0 if is_greedy else 1.0), list[Logprobs]()
        for scored in self._looks(sampling):
            in_peer += self._in_place(peer, scored[len(in_peer) :]) if peer else []
            found = Identity(
                scored, totals_of(scored), totals_of(scored, in_peer) if peer else None
            )
            if is_greedy:
                is_dense = bool(self._server.variant.scheme.dtype)
                gates = judge.identity(found.totals, found.peer, is_dense)
                if not_passing(gates):
                    finest = totals_of(scored, self._in_place(Rung(RUNGS[0]), scored))
                    gates = judge.identity(found.totals, found.peer, is_dense, finest)
                found = replace(found, gates=[*gates, *judge.regression(found.totals, accepted)])
            else:
                gate = judge.ranks("", scored, sampling, found.peer_gap)
                found = replace(found, totals={}, gates=[gate])
            if may_stop(found.gates):
                break
        return found

    def placing(self, found: Identity) -> Placing:
        """Score the same answers on each rung of the ladder, and put the server among them."""
        rungs = {b: totals_of(found.scored, self._in_place(Rung(b), found.scored)) for b in RUNGS}
        return Placing.on(rungs, found.totals)

    def samplers(self, gap: float) -> Iterator[tuple[Behaviour, list[Gate]]]:
        """Whether it honours each sampling setting. `gap` is what its weights may cost."""
        skipped = self._server.variant.args.get("skip", ())
        for name, sampling in (pair for pair in SAMPLINGS.items() if pair[0] not in skipped):
            try:
                for scored in self._looks(sampling):
                    gate = self._judge.ranks(name, scored, sampling, gap)
                    is_ruled_out = gate.estimate.high < shift_if_ignored(scored, sampling) + gap / 2
                    if gate.verdict == "fail" or (gate.verdict == "pass" and is_ruled_out):
                        break
            except _Refusal as refusal:
                yield Behaviour(name, "absent", str(refusal), refusal.reply.curl), []
                continue
            if gate.verdict == "fail":
                yield Behaviour(name, "fail", curl=scored[0].answer.reply.curl), [gate]
            elif gate.verdict == "pass" and is_ruled_out:
                yield Behaviour(name, "pass"), [gate]
            else:
                yield (
                    Behaviour(
                        name,
                        "untested",
                        "the model was too sure of its tokens for sampling to show",
                    ),
                    [gate],
                )

    def would_end(self, prompt: Prompt, reply: ServerReply) -> bool:
        [scored] = self._scored([Answer.of(prompt, reply, self._tokenizer)])
        return scored.passes_an_end(self._tokenizer)

    def _looks(self, sampling: Sampling) -> Iterator[list[Scored]]:
        """All the answers so far, at each look."""
        sampling = replace(sampling, max_tokens=self._max_tokens, logprobs=MAX_LOGPROBS)
        scored: list[Scored] = []
        for size in looks_at(len(self._prompts)):
            prompts = self._prompts[len(scored) : size]
            sent = [*map(self._server.as_sent, prompts)]
            for prompt, tokens in zip(prompts, sent, strict=True):
                if problem := self._server.overflow(tokens, sampling.max_tokens):
                    raise InputError(f"prompt {prompt.id!r} {problem}")
            questions = [*map(Question, sent, samplings(sent, sampling))]
            replies = self._server.ask(questions, "answering")
            for reply in replies:
                if reply.refusal:
                    raise _Refusal(reply)
                if reply.finish_reason not in ("stop", "length"):
                    raise EngineError(f"the server ended an answer with {reply.finish_reason!r}")
            pairs = zip(prompts, replies, strict=True)
            scored = scored + self._scored([Answer.of(*pair, self._tokenizer) for pair in pairs])
            yield scored

    def _scored(self, answers: Sequence[Answer]) -> list[Scored]:
        pairs = zip(answers, self._logprobs(answers), strict=True)
        return [Scored.of(answer, logprobs, self._tokenizer) for answer, logprobs in pairs]

    def _in_place(self, like: Rung | Peer, scored: Sequence[Scored]) -> list[Logprobs]:
        with self._model.rounded_like(like):
            return self._logprobs([one.answer for one in scored])

    def _logprobs(self, answers: Sequence[Answer]) -> list[Logprobs]:
        prompts = [self._tokenizer.encode(answer.prompt) for answer in answers]
        return self._model.score_tokens(prompts, [answer.tokens for answer in answers])


def is_decided(gates: Sequence[Gate]) -> bool:
    verdicts = {gate.verdict for gate in gates}
    return "fail" in verdicts or verdicts == {"pass"}


def as_conversation(prompt: Prompt) -> Prompt:
    """A form in which the whole answer comes back as text. Plain text becomes a user's message."""
    if prompt.text is not None:
        return replace(prompt, text=None, messages=[{"role": "user", "content": prompt.text}])
    return with_tools_as_text(prompt)
