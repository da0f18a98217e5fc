"""Simulated timings, for the speed gates' tests and their error rates."""

import math
from collections import deque
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

from scipy.optimize import brentq

from quantgate import Completion
from quantgate.core.rule import decide
from quantgate.core.thresholds import Thresholds
from quantgate.engines.protocol import Served
from quantgate.speed.paired_gates import PairTest


def pair_test(costs, shares_loads=True, thresholds=None):
    """`costs` has, for each pair of loads, the logarithms of its ratios of times."""
    thresholds = thresholds or Thresholds()
    return PairTest(costs, thresholds, thresholds.repeats.max_pairs, shares_loads)


def as_runs(costs, thresholds=None):
    """Each pair on loads of its own."""
    return pair_test([[cost] for cost in costs], False, thresholds)


def interleaved(rng, slowdown, round_noise, load_noise):
    """One comparison of resident builds. The noises are those of a single round and load."""
    costs, luck, shares_loads = [], 0.0, True
    while True:
        test = pair_test(costs, shares_loads)
        gate = test.slowdown()
        need = test.need(gate)
        if need is None:
            return decide(gate)
        if need == "reloading":
            costs, shares_loads = [], False
            continue
        if need == "loads":
            costs.append([])
            luck = rng.normal(0, load_noise * math.sqrt(2))
        costs[-1].append(math.log1p(slowdown) + luck + rng.normal(0, round_noise * math.sqrt(2)))


def simulated_engine(answer, stamps=lambda times: times):
    """`answer` gives a round's completions, timed from 0. `stamps` keeps what the engine tells."""

    def run_round(traffic, doing):
        answers = answer(traffic)
        seconds = max(one.times[-1] for one in answers)
        return Served([replace(one, times=stamps(one.times)) for one in answers]), seconds

    return SimpleNamespace(
        info=SimpleNamespace(keeps_cache=False),
        tokenizer=SimpleNamespace(ordinary_ids=[5, 6], start_ids=()),
        timing=lambda load: nullcontext(),
        peak_memory=lambda: None,
        gpu_processes=set,
        load_seconds=0,
        run_round=run_round,
    )


def through_a_queue(traffic, service):
    """The answers of a server that takes one request at a time, for `service` seconds each."""
    free, answers = 0.0, []
    for due in traffic.arrivals:
        free = max(free, due) + service
        times = (due, free - service / 2, free)
        answers.append(Completion(tokens=(5, 5), finish_reason="length", times=times))
    return answers


def md1_rate(service, wait, share):
    """The Poisson rate at which `share` of the requests to one steady worker wait under `wait`."""

    def within(rate):  # Erlang's formula for an M/D/1 queue.
        terms = (rate * (k * service - wait) for k in range(int(wait / service) + 1))
        total = sum(x**k / math.factorial(k) * math.exp(-x) for k, x in enumerate(terms))
        return (1 - rate * service) * total

    return brentq(lambda rate: within(rate) - share, 1e-9, 1 / service)


def scheduled(prompts, lengths, prefill=1.0, decode=1.0, budget=2048, seats=256):
    """Continuous batching with chunked prefill: the answers, each with all its timestamps.

    A step takes 50 us for each prompt token, and if it decodes, 2 ms plus 1/64 ms for each request.
    """
    waiting, running, now = deque(range(len(prompts))), [], 0.0
    left, times = [*map(len, prompts)], [[] for _ in prompts]
    while waiting or running:
        decoding = [n for n in running if not left[n]]
        room, answered = budget - len(decoding), []
        while room:
            n = next((n for n in running if left[n]), None)
            if n is None and (not waiting or len(running) == seats):
                break
            if n is None:
                running.append(n := waiting.popleft())
                times[n].append(now)
            chunk = min(room, left[n])
            left[n], room = left[n] - chunk, room - chunk
            answered += [] if left[n] else [n]
        now += prefill * 50e-6 * (budget - len(decoding) - room)
        now += decode * (0.002 + len(decoding) / 64_000) * bool(decoding)
        for n in decoding + answered:
            times[n].append(now)
        running = [n for n in running if len(times[n]) <= lengths[n]]
    return [
        Completion(tokens=(5,) * length, finish_reason="length", times=tuple(stamps))
        for length, stamps in zip(lengths, times, strict=True)
    ]
