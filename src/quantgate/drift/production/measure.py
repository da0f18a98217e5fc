"""Serves the traffic, and then scores each conversation again, alone and with no cache."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantgate.config.sampling import Sampling
from quantgate.drift.metrics import chosen_logprobs, decode_gaps
from quantgate.drift.production.traffic import PlannedConversation, TrafficPlan
from quantgate.engines.engine import Engine
from quantgate.engines.logprobs import NO_TOKEN, Floats, Logprobs
from quantgate.engines.protocol import Tokens
from quantgate.errors import Unsupported

# One token's gap counts up to this many nats. Rarer and larger ones are counted apart.
LARGEST_GAP = 3.0
# With no cut-off, a token is unlikely if one as rare is drawn once in so many times, at most.
UNLIKELY_CHANCE = 1e-5
# No logit is taken to be larger than this, which bounds what a repetition penalty can do.
_LARGEST_LOGIT = 30


class ServedRequest(NamedTuple):
    """One turn of a conversation, and the conditions under which it was served."""

    conversation: int
    prompt_tokens: int
    cached_tokens: int
    concurrency: int
    # The seconds from the start of the run to that of its wave.
    start: float


@dataclass
class _Transcript:
    conversation: PlannedConversation
    # All that follows the opening, and for each answer its request and the logprobs as served.
    rest: Tokens = ()
    answers: list[tuple[ServedRequest, Logprobs]] = field(default_factory=list)

    def next_prompt(self) -> Tokens:
        if self.answers:
            self.rest += self.conversation.follow_ups[len(self.answers) - 1]
        return self.conversation.opening + self.rest


@dataclass(frozen=True)
class ServedTraffic:
    transcripts: list[_Transcript]
    # For each wave: the tokens that speculative decoding drafted, and those that were accepted.
    speculation: list[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Rescored:
    """Each array has a row for each request, and a column for each token of its answer."""

    requests: list[ServedRequest]
    tokens: NDArray[np.int32]
    gaps: Floats
    # By how many nats the token was less likely than any that the sampler could have chosen.
    shortfalls: Floats
    # Whether sampling from the tail cannot explain it, however much the logprobs may be off.
    is_freak: NDArray[np.bool_]
    logprobs: Floats


def serve(engine: Engine, traffic: TrafficPlan) -> ServedTraffic:
    if engine.info.logprobs != "full":
        raise Unsupported("the preset `production` needs the logprobs of what the engine writes")
    transcripts: dict[int, _Transcript] = {}
    counts, prefixes, began = [engine.speculation()], set[tuple[str, int]](), time.monotonic()
    for wave in traffic.waves():
        own = [transcripts.setdefault(one.number, _Transcript(one)) for one in wave]
        known = [
            len(one.conversation.opening + one.rest)
            if one.answers
            else one.conversation.prefix[1] * (one.conversation.prefix in prefixes)
            for one in own
        ]
        prompts, start = [one.next_prompt() for one in own], time.monotonic() - began
        answers, logprobs = engine.generate_with_logprobs(prompts, traffic.sampling)
        for one, prompt, hit, answer, rows in zip(
            own, prompts, known, answers, logprobs, strict=True
        ):
            # A server need not say what came from its cache, so it is taken to keep all it can.
            cached = hit if engine.info.device_type == "server" else answer.cached_tokens
            request = ServedRequest(one.conversation.number, len(prompt), cached, len(wave), start)
            one.answers.append((request, replace(rows, top=rows.top.astype(np.float32))))
            one.rest += answer.tokens
        prefixes.update(one.prefix for one in wave)
        counts.append(engine.speculation())
    steps = np.diff(counts, axis=0).tolist()
    return ServedTraffic([*transcripts.values()], [(a, b) for a, b in steps if a > 0])


def rescore(engine: Engine, served: ServedTraffic, sampling: Sampling) -> Rescored:
    requests, rows, vocabulary = [], [], len(engine.tokenizer.ordinary_ids)
    for one in served.transcripts:
        opening = one.conversation.opening
        [whole] = engine.score_tokens([opening], [one.rest])
        for request, as_served in one.answers:
            start = request.prompt_tokens - len(opening)
            alone = whole[start : start + len(as_served)]
            gaps = decode_gaps(alone, as_served, is_greedy=False).clip(max=LARGEST_GAP)
            shortfalls, is_freak = unlikeliness(alone, as_served, sampling, vocabulary)
            requests.append(request)
            rows.append((as_served.tokens, gaps, shortfalls, is_freak, chosen_logprobs(alone)))
    return Rescored(requests, *map(np.array, zip(*rows, strict=True)))


def unlikeliness(
    alone: Logprobs, as_served: Logprobs, sampling: Sampling, vocabulary: int
) -> tuple[Floats, NDArray[np.bool_]]:
    """For each token: its `shortfalls` and `is_freak`, as `Rescored` has them."""
    top, chosen = alone.top, chosen_logprobs(alone)
    last = np.where(alone.top_ids == NO_TOKEN, 0, top).min(1)
    tail = (1 - np.exp(top).sum(1)).clip(1e-12)
    floor, is_freak = top[:, 0], np.zeros(len(top), bool)
    if temperature := sampling.temperature:
        weights, own, least = (
            np.exp((x.T - top[:, 0]) / temperature).T for x in (top, chosen, last)
        )
        # The most weight that the unlisted tokens can have, after the temperature.
        unlisted = least * (tail / np.exp(last) if temperature <= 1 else vocabulary)
        kept = sampling.top_p * (weights.sum(1) + unlisted) > (weights.cumsum(1) - weights).T
        kept[sampling.top_k or len(kept) :] = False
        # Where the sampler's cut-off is past the listed tokens, any token may have been in reach.
        is_open = kept[-1] & (sampling.top_k != len(kept))
        floor = np.where(is_open, -np.inf, np.where(kept.T, top, np.inf).min(1))
        chance = np.minimum(unlisted, vocabulary * own) / weights.sum(1)
        is_freak = (alone.top_ids != alone.tokens[:, None]).all(1) & (chance < UNLIKELY_CHANCE)
    excuse = _LARGEST_LOGIT * abs(math.log(sampling.repetition_penalty))
    believed = np.where(as_served.chosen > -np.inf, as_served.chosen, chosen)
    return np.maximum(floor - excuse, believed) - chosen, is_freak & (excuse == 0)
