"""Runs a throughput workload on an engine: warm-up rounds, then timed ones."""

import math
import secrets
import statistics
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count, pairwise

from quantgate.config.schema import ThroughputWorkload
from quantgate.config.throughput import ENERGY, MAX_RATE, PHASE_RATES
from quantgate.core.payloads import Metrics
from quantgate.engines.engine import Engine
from quantgate.engines.protocol import Traffic
from quantgate.errors import EngineError, InputError
from quantgate.speed.gpu import GpuMonitor
from quantgate.speed.machine import Reading, Yardstick, as_metrics
from quantgate.speed.metrics import (
    Round,
    cache_metrics,
    median_rate,
    serving_metrics,
    speed_metrics,
)
from quantgate.speed.requests import Requests
from quantgate.speed.sweep import Search, search, sweep_metrics

# Engines cache whole blocks, so a chance match of a leading token or two is no cache hit.
_CHANCE_MATCH = 4
# For a history, rounds are added until their ratio to the yardstick has this standard error, or
# there are this many, or they have taken this long.
_PRECISION, _MOST_ROUNDS, _MOST_SECONDS = 0.02, 36, 60.0
# Rounds that are within this factor of each other need no more, whatever the yardstick does.
_STEADY = 1.01

# Calls a function so many times. The function runs one round and returns the engine's seconds.
Timer = Callable[[Callable[[], float], int], None]


def run_rounds(timed_round: Callable[[], float], rounds: int) -> None:
    for _ in range(rounds):
        timed_round()


class RequestsFailed(EngineError):
    def __init__(self, message: str, count: int) -> None:
        super().__init__(message)
        self.count = count


class ThroughputProbe:
    """One run of a workload. Runs with the same `salt` have the same prompts.

    With `adds_rounds`, it goes on past the workload's rounds while the timing is noisy.
    """

    def __init__(
        self,
        engine: Engine,
        workload: ThroughputWorkload,
        yardstick: Yardstick | None = None,
        salt: str = "",
        adds_rounds: bool = False,
    ) -> None:
        self._adds_rounds = adds_rounds
        self.gpu = GpuMonitor(())
        self.engine, self.workload, self._yardstick = engine, workload, yardstick
        self.rounds: list[Round] = []
        # The yardstick's, from before the first timed round to after the last.
        self.readings: list[Reading] = []
        self.searches: list[Search] = []
        # A server may still have the prompts of an earlier run with this seed in its cache.
        salt = secrets.token_hex(8) if engine.info.keeps_cache else salt
        self.requests = Requests(workload, engine.tokenizer, salt)
        self._numbers = count(1)
        if file := workload.lengths or workload.prompts:
            self._refuse_overlong(file)

    def measure(self, timer: Timer = run_rounds) -> Metrics:
        workload = self.workload

        def timed_round() -> float:
            done = len(self.rounds)
            is_planned = done < workload.rounds
            label = f"round {done + 1} of {workload.rounds}" if is_planned else f"round {done + 1}"
            self.rounds.append(self._round(label, has_phases=is_planned))
            self._read_yardstick()
            return self.rounds[-1].seconds

        with self.warmed_up(workload.warmup):
            self.gpu = GpuMonitor(self.engine.gpu_processes())
            self._read_yardstick()
            timer(timed_round, workload.rounds)
            while self._needs_another_round():
                timed_round()
            metrics = self._metrics(self.rounds, searches=workload.rounds)
        metrics |= as_metrics(self.readings) if self.readings else {}
        return metrics | {"load_seconds": self.engine.load_seconds}

    def sample(self, wanted: Collection[str], label: str) -> Metrics:
        """One round, within `warmed_up`. Metrics that take further work are there if `wanted`."""
        one = self._round(label, has_phases=any(name in wanted for name in PHASE_RATES))
        return self._metrics([one], searches=int(MAX_RATE in wanted))

    @contextmanager
    def warmed_up(self, rounds: int) -> Iterator[None]:
        with self.engine.timing(self.requests.load):
            for number in range(1, rounds + 1):
                self._run(self._traffic(), f"warm-up {number} of {rounds}")
            # Read and dropped, so that the next reading covers the timed rounds alone.
            self.engine.peak_memory()
            yield

    def _refuse_overlong(self, file: str) -> None:
        traffic = self.requests.for_round(0)
        requests = zip(traffic.prompts, traffic.answer_lengths, strict=True)
        for number, request in enumerate(requests, 1):
            if problem := self.engine.overflow(*request):
                raise InputError(
                    f"request {number} from {file} {problem}: leave it out, or raise that length"
                )

    def _metrics(self, rounds: list[Round], searches: int) -> Metrics:
        workload, metrics = self.workload, speed_metrics(rounds)
        if not workload.request_rate:
            metrics["prefill_tokens_per_second"] = median_rate(one.prefill_rate for one in rounds)
            metrics["decode_tokens_per_second"] = median_rate(one.decode_rate for one in rounds)
        if self.requests.share_prefixes:
            metrics |= cache_metrics(rounds)
        if workload.is_sweep and searches:
            # Its throughput stays that of the saturated rounds.
            found = self._sweep(metrics, searches)
            metrics = found | metrics | {ENERGY: found[ENERGY]}
        elif workload.is_served:
            metrics |= serving_metrics(rounds, workload)
        return metrics | {"peak_memory_bytes": self.engine.peak_memory()}

    def _sweep(self, saturated: Metrics, searches: int) -> Metrics:
        """The highest request rate that meets the SLO, with the latencies at that rate."""
        slo, most, self.searches = self.workload.slo, saturated["requests_per_second"] or 0.0, []
        assert slo

        def run(number: int, rate: float) -> Metrics:
            label = f"search {number + 1} of {searches}, at {rate:.3g} requests/s"
            rounds = [self._run(self._traffic(rate, number), label)]
            self._read_yardstick()
            return speed_metrics(rounds) | serving_metrics(rounds, self.workload)

        for number in range(searches):
            near = self.searches[0].rate if number else None
            if near != 0:  # If no rate meets the SLO, one search is enough.
                self.searches.append(search(partial(run, number), slo.share, most, near))
        return sweep_metrics(self.searches, saturated["round_spread"])

    def _round(self, label: str, has_phases: bool) -> Round:
        """With `has_phases`, prefill is timed alone too, unless timestamps set it apart."""
        found = self._run(self._traffic(), label)
        if not has_phases or self.workload.request_rate or found.phases.prefill_seconds:
            return found
        traffic = self._traffic()
        one_token = replace(traffic, sampling=replace(traffic.sampling, max_tokens=1), lengths=())
        seconds = self._run(one_token, f"the prefill of {label}").seconds
        return replace(found, prefill_only_seconds=seconds)

    def _read_yardstick(self) -> None:
        if self._yardstick:
            last_round = self.rounds[-1].seconds if self.rounds else 0
            self.readings.append(self._yardstick.read(last_round))

    def _needs_another_round(self) -> bool:
        seconds = [one.seconds for one in self.rounds]
        if not self._adds_rounds or len(seconds) >= _MOST_ROUNDS or sum(seconds) >= _MOST_SECONDS:
            return False
        around = map(statistics.geometric_mean, pairwise(one.seconds for one in self.readings))
        ratios = [math.log(own / read) for own, read in zip(seconds, around, strict=True)]
        if len(ratios) < 3:
            return True
        is_steady = max(seconds) <= _STEADY * min(seconds)
        return not is_steady and statistics.stdev(ratios) / math.sqrt(len(ratios)) > _PRECISION

    def _traffic(self, rate: float | None = None, search: int = 0) -> Traffic:
        return self.requests.for_round(next(self._numbers), rate, search)

    def _run(self, traffic: Traffic, label: str) -> Round:
        """Time one round. A failed request is an error, and so is a cache hit that is not meant."""
        start = time.perf_counter()
        with self.gpu.watching() as energy:
            served, seconds = self.engine.run_round(traffic, f"in {label}")
            wall_seconds = time.perf_counter() - start
        if served.errors:
            failed, requests = len(served.errors), len(traffic.prompts)
            reason = f"{failed} of {requests} requests failed in {label}: {served.errors[0]}"
            if self.workload.request_rate and not self.workload.streams:
                reason += " If the server turns away what it has no room for, set `concurrency`."
            raise RequestsFailed(reason, failed)
        hits = (answer.cached_tokens for answer in served.completions)
        cached = sum(tokens for tokens in hits if tokens > _CHANCE_MATCH)
        if cached and not self.requests.share_prefixes:
            raise EngineError(f"{cached} prompt tokens of {label} came from a prefix cache")
        return Round(seconds, wall_seconds, traffic.prompts, served, joules=energy.joules)
