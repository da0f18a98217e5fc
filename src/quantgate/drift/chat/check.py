"""The steps of a drift check on a chat server, which needs no snapshot of a reference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from msgspec import structs

from quantgate.config.grids import Peer, claimed_format
from quantgate.config.sampling import Sampling
from quantgate.core.payloads import Behaviour, ChatPayload, Metrics, WorstPrompt
from quantgate.core.results import Check, Problem
from quantgate.core.rule import Estimate, Gate, Limits
from quantgate.drift import behaviour
from quantgate.drift.chat.accepted import AcceptedAnswer, AcceptedChat
from quantgate.drift.chat.answers import Scored
from quantgate.drift.chat.identity import IdentityJudge, Placing, looks_at, mean_of
from quantgate.drift.chat.measure import SAMPLINGS, Examiner, Identity, as_conversation, is_decided
from quantgate.drift.metrics import token_mean
from quantgate.drift.probe import DriftProbe
from quantgate.engines.protocol import Question
from quantgate.errors import InputError
from quantgate.files import shown
from quantgate.steps import Comparison, Context, OwnSnapshot, Steps, failing
from quantgate.store.snapshots import changes

_WORST_PROMPTS, _GIST_CHARACTERS = 5, 300
# The prompts that are sent only to have their tokens counted.
_COUNTED = 12


_Baseline = OwnSnapshot[AcceptedChat]


@dataclass(frozen=True)
class _Findings:
    behaviours: list[Behaviour]
    identity: Identity = field(default_factory=Identity)
    placing: Placing = field(default_factory=lambda: Placing(None, None, None))
    # The gates on `temperature` and `top_p`.
    sampler_gates: list[Gate] = field(default_factory=list)
    # The prompt tokens and the completion tokens of all the requests.
    usage: tuple[int, int] = (0, 0)


class ChatDrift(Steps[_Baseline, _Findings]):
    """The server is held to the quantization that it claims, and to its accepted snapshot."""

    def __init__(self, context: Context, probe: DriftProbe) -> None:
        super().__init__(context)
        self._workload, self._plain = probe.workload, probe.plain_model(context.reference)
        self._fingerprint = probe.workload.fingerprint(self.engine.tokenizer)
        claimed = claimed_format(self.variant.quantization, self.variant.recipe.bits)
        self._peer = Peer(claimed, self.variant.recipe.group_size) if claimed else None

    def load(self) -> _Baseline:
        context, file = self.context, self.context.file
        found = context.read_own(AcceptedChat.read)
        if (stored := found.accepted) is None:
            return found
        problem = None
        if differences := stored.fingerprint.differences(self._fingerprint):
            # Its behaviours, and the prompts that have stayed, are still held to the snapshot.
            then, now = stored.fingerprint.prompts, self._fingerprint.prompts
            same = [one for one in stored.prompts if then.get(one.id) == now.get(one.id)]
            if context.update and stored.prompts and not same:
                problem = context.nothing_in_common("prompts")
            elif not context.update:
                listed = "; ".join(differences)
                message = f"{shown(file.own)} was recorded with another workload: {listed}."
                problem = Problem("not_accepted", message)
            stored = structs.replace(stored, prompts=same)
        return _Baseline(stored, problem, stored.provenance)

    def measure(self, baseline: _Baseline) -> _Findings:
        before = self.engine.tokens_asked
        found = self._examined(baseline) if self.variant.ladder else self._unexamined()
        accepted = baseline.accepted.behaviours if baseline.accepted else ()
        used = self.engine.tokens_asked
        return replace(
            found,
            behaviours=behaviour.with_losses(found.behaviours, accepted),
            usage=(used[0] - before[0], used[1] - before[1]),
        )

    def _unexamined(self) -> _Findings:
        engine, skipped = self.engine, self.variant.args.get("skip", ())
        if not self._workload.tries_behaviours:
            raise InputError(
                "answers about images cannot be judged without the unquantized model. With "
                "`ladder = false`, set `images = false` too."
            )
        found = behaviour.behaviours_of(engine)
        if "prompt_tokens" not in skipped:
            texts = [prompt for prompt in self._workload.prompts[:_COUNTED] if not prompt.images]
            sent = [engine.as_sent(as_conversation(prompt)) for prompt in texts]
            questions = [Question(one, Sampling(max_tokens=1, temperature=1.0)) for one in sent]
            replies = engine.ask(questions, "counting its prompts")
            found.insert(0, behaviour.prompt_tokens([*zip(map(len, sent), replies, strict=True)]))
        why = "a sampler cannot be judged without the unquantized model"
        found += [Behaviour(name, "untested", why) for name in SAMPLINGS if name not in skipped]
        if self.context.thresholds.source("kl") != "user":
            return _Findings(found)
        # The user's budget has no figure to judge.
        gates = IdentityJudge(self.context.thresholds, 1).identity({}, None, is_dense=False)
        return _Findings(found, Identity(gates=gates))

    def _examined(self, baseline: _Baseline) -> _Findings:
        engine, workload = self.engine, self._workload
        judge = IdentityJudge(self.context.thresholds, len(looks_at(len(workload.prompts))))

        def may_stop(gates: Sequence[Gate]) -> bool:
            """A snapshot holds every prompt, and those of a preset each test another thing."""
            needs_all = self.context.update or not workload.is_plain
            return bool(failing(gates)) or (is_decided(gates) and not needs_all)

        with self._plain.as_scorer() as model:
            examiner = Examiner(engine, model, workload, judge)
            accepted = baseline.accepted.totals if baseline.accepted else {}
            identity = examiner.identity(self._peer, accepted, may_stop)
            found = _Findings([], identity)
            if "prompt_tokens" not in self.variant.args.get("skip", ()):
                # How many tokens an image becomes is up to the server's processor.
                answers = (one.answer for one in identity.scored if not one.answer.prompt.images)
                asked = [(len(engine.tokenizer.encode(a.prompt)), a.reply) for a in answers]
                found.behaviours.extend([behaviour.prompt_tokens(asked)] if asked else [])
            if not workload.is_plain:
                return found
            if workload.tries_behaviours:
                found.behaviours.extend(behaviour.behaviours_of(engine, examiner.would_end))
            # The ranks of another model's tokens say nothing about the sampler.
            is_sound = engine.info.decodes_greedily and not failing(identity.gates)
            if is_sound and workload.tries_behaviours:
                gap = mean_of(identity.totals["logit_gap"]) if identity.totals else 0.0
                for one, gates in examiner.samplers(gap):
                    found.behaviours.append(one)
                    found.sampler_gates.extend(gates)
            return replace(found, placing=examiner.placing(identity)) if identity.totals else found

    def compare(self, measurement: _Findings, baseline: _Baseline) -> Comparison:
        identity, ranked = measurement.identity, {g.group for g in measurement.sampler_gates}
        others = [one for one in measurement.behaviours if one.name not in ranked]
        gates = [*identity.gates, *behaviour.behaviour_gates(others), *measurement.sampler_gates]
        least = self.context.thresholds.budget.top1_agreement
        if least:
            limits = Limits.budget(least, "user", higher_is_better=True)
            agreement = _top1_agreement(identity)
            estimate = Estimate(None) if agreement is None else Estimate.exact(agreement)
            gates.append(Gate("top1_budget", estimate, limits))
        problem = baseline.problem
        seen = baseline.accepted.totals.keys() if baseline.accepted else set()
        if lost := sorted(seen - identity.totals.keys()):
            needs = "its logprobs" if lost == ["kl"] else "greedy answers, and `ladder = true`"
            message = f"it was accepted on its `{lost[0]}`, which takes {needs}."
            problem = problem or Problem("lost_logprobs", message)
        return Comparison(gates, problem)

    def describe(self, check: Check, measurement: _Findings, baseline: _Baseline) -> Check:
        identity, variant = measurement.identity, self.variant
        lacks_peer = variant.ladder and not (variant.scheme.dtype or self._peer)
        payload = ChatPayload(
            snapshot=shown(self.context.file.own),
            shown=_what_was_shown(identity),
            is_greedy=self.engine.info.decodes_greedily,
            behaviours=measurement.behaviours,
            peer_error=f"plain rounding cannot imitate {variant.quantization}"
            if lacks_peer
            else None,
        )
        by_gap = sorted(identity.scored if identity.totals else (), key=_total_gap, reverse=True)
        check = structs.replace(check, payload=payload)
        is_broken = check.misbehaves or check.failed_gates & {
            "identity",
            "token_ranks",
            "top1_budget",
        }
        return structs.replace(
            check,
            metrics=_metrics(measurement),
            worst_prompts=[*map(self._as_text, by_gap[:_WORST_PROMPTS])],
            changes=changes(baseline.provenance, self.engine.provenance)
            if baseline.provenance
            else None,
            remedy=None if is_broken else "accept",
        )

    def snapshot(self, measurement: _Findings, baseline: _Baseline) -> Iterable[str]:
        totals, rows = measurement.identity.totals, []
        for answer in (one.answer for one in measurement.identity.scored):
            id_ = answer.prompt.id
            own = {metric: by_id[id_] for metric, by_id in totals.items() if id_ in by_id}
            rows.append(AcceptedAnswer(id_, answer.reply.content, own))
        passed = behaviour.passing(measurement.behaviours)
        return AcceptedChat(self._fingerprint, self.engine.provenance, passed, rows).text()

    def _as_text(self, scored: Scored) -> WorstPrompt:
        """The answer, with the token at which it is furthest from the model's choice."""
        tokenizer, answer = self.engine.tokenizer, scored.answer
        gaps = scored.figures()["logit_gap"]
        at = int(gaps.argmax()) if gaps.any() else None
        preferred = () if at is None else (int(scored.model.top_ids[at, 0]),)
        return WorstPrompt(
            id=answer.prompt.id,
            tags=list(answer.prompt.tags),
            prompt=answer.prompt.gist[-_GIST_CHARACTERS:],
            kl=None,
            accepted_kl=None,
            decode_gap=None,
            reference_text=tokenizer.decode(answer.tokens[:at] + preferred),
            text=tokenizer.decode(answer.tokens),
            first_divergence=at,
            reference_token=None if at is None else tokenizer.decode(preferred, special=True),
            token=None if at is None else tokenizer.decode([answer.tokens[at]], special=True),
            positions=[],
        )


def _total_gap(scored: Scored) -> float:
    return float(scored.figures()["logit_gap"].sum())


def _top1_agreement(identity: Identity) -> float | None:
    gaps = (one.figures()["logit_gap"] for one in identity.scored if identity.totals)
    return token_mean(one == 0 for one in gaps)


def _what_was_shown(identity: Identity) -> Literal["text", "token ids", "logprobs"] | None:
    if "kl" in identity.totals:
        return "logprobs"
    if any(one.answer.reply.tokens for one in identity.scored):
        return "token ids"
    return "text" if identity.scored else None


def _metrics(found: _Findings) -> Metrics:
    identity, placing = found.identity, found.placing
    means = {metric: mean_of(by_id) for metric, by_id in identity.totals.items()}
    peer = {metric: mean_of(by_id) for metric, by_id in (identity.peer or {}).items()}
    return {
        "logit_gap": means.get("logit_gap"),
        "plain_logit_gap": peer.get("logit_gap"),
        "kl": means.get("kl"),
        "plain_kl": peer.get("kl"),
        "top1_agreement": _top1_agreement(identity),
        "equivalent_bits": placing.bits,
        "equivalent_bits_low": placing.low,
        "equivalent_bits_high": placing.high,
        "prompts": len(identity.scored),
        "positions": sum(len(one.model) for one in identity.scored),
        "prompt_tokens": found.usage[0],
        "completion_tokens": found.usage[1],
    }
